"""Content-aware upsampling (Wang et al., "CARAFE", 2019)."""

from __future__ import annotations

from torch import Tensor, nn

from cvops.ops.core._arguments import describe, linear_in_first
from cvops.registry import Operator
from cvops.registry.checks import FLOAT_DTYPES, asserted, check_divides, check_range, check_tensor

__all__ = [
    "CARAFE",
    "CARAFEFunction",
    "CARAFENaive",
    "CARAFENaiveFunction",
    "CARAFEPack",
    "carafe",
    "carafe_naive",
]

_MAX_SIZE = 2**10


@asserted
def _check(
    features: Tensor, masks: Tensor, kernel_size: int, group_size: int, scale_factor: int
) -> None:
    axes, free = "N, C, H, W", (None,) * 4
    images, channels, height, width = check_tensor("features", features, FLOAT_DTYPES, axes, *free)
    check_range("kernel_size", kernel_size, 1, _MAX_SIZE)
    check_range("scale_factor", scale_factor, 1, _MAX_SIZE)
    if kernel_size % 2 == 0:
        raise ValueError(f"kernel_size is {kernel_size}; expected an odd number")
    check_divides("group_size", group_size, "features' C", channels)
    sizes = images, group_size * kernel_size**2, height * scale_factor, width * scale_factor
    check_tensor("masks", masks, FLOAT_DTYPES, "N, G*k*k, H*s, W*s", *sizes)


def _output(*, features: Tensor, masks: Tensor) -> Tensor:
    return features.new_empty(*features.shape[:2], *masks.shape[2:])


_operator = Operator(
    "carafe",
    "Tensor features, Tensor masks, int kernel_size, int group_size, int scale_factor",
    differentiable=("features", "masks"),
    check=_check,
    saves=linear_in_first,
    output=_output,
    multiply_adds=lambda *, features, kernel_size, scale_factor: (
        features.numel() * (kernel_size * scale_factor) ** 2
    ),
)


def carafe(
    features: Tensor, masks: Tensor, kernel_size: int, group_size: int, scale_factor: int
) -> Tensor:
    """Upsamples a map with a different filter for each output pixel.

    An output pixel is a weighted sum of the k x k input pixels around the one that it lies in.

    Args:
        features: (N, C, H, W), which counts as zero beyond its borders.
        masks: (N, G * k * k, H * s, W * s): for each group, the window's weights in row-major
            order. No softmax is applied.
        kernel_size: k, the side of the window of source pixels. It must be odd.
        group_size: G, the number of groups. Each has C / G consecutive channels and its own masks.
        scale_factor: s, the integer upsampling factor.

    Returns:
        (N, C, H * s, W * s) in the dtype of `features`.

    Example:
        >>> import torch
        >>> masks = torch.tensor([[[[1.0, 2], [3, 4]]]])
        >>> carafe(torch.full((1, 1, 1, 1), 10.0), masks, 1, 1, 2)
        tensor([[[[10., 20.],
                  [30., 40.]]]])
    """
    return _operator(features, masks, kernel_size, group_size, scale_factor)


class CARAFEFunction:
    """mmcv's class form of `carafe`.

    `apply` is that function, and takes the same arguments. This class is not a
    `torch.autograd.Function` or a module, and is never instantiated.

    Shape:
        - Input: `features` (N, C, H, W), and `masks` (N, G * k * k, H * s, W * s).
        - Output: (N, C, H * s, W * s).

    State dict:
        None.

    Example:
        >>> import torch
        >>> features, masks = torch.tensor([[[[1.0, 2]]]]), torch.ones(1, 1, 2, 4)
        >>> CARAFEFunction.apply(features, masks, 1, 1, 2)
        tensor([[[[1., 1., 2., 2.],
                  [1., 1., 2., 2.]]]])
    """

    apply = staticmethod(carafe)


class CARAFE(nn.Module):
    """Content-aware upsampling, whose masks the caller supplies.

    Each output pixel is a weighted sum of the k x k input pixels around the one that it lies in,
    and the masks hold the weights. This is `carafe` as a layer. `CARAFEPack` predicts the masks
    itself.

    Args:
        kernel_size: k, the side of the window of source pixels. It must be odd.
        group_size: G, the number of groups. Each has C / G consecutive channels and its own masks.
        scale_factor: s, the integer upsampling factor.

    Shape:
        - Input: `features` (N, C, H, W), and `masks` (N, G * k * k, H * s, W * s).
        - Output: (N, C, H * s, W * s).

    State dict:
        None. The layer has no parameters or buffers.

    Example:
        >>> import torch
        >>> features, masks = torch.tensor([[[[1.0, 2]]]]), torch.ones(1, 1, 2, 4)
        >>> CARAFE(kernel_size=1, group_size=1, scale_factor=2)(features, masks)
        tensor([[[[1., 1., 2., 2.],
                  [1., 1., 2., 2.]]]])
    """

    def __init__(self, kernel_size: int, group_size: int, scale_factor: int) -> None:
        super().__init__()
        self.kernel_size, self.group_size, self.scale_factor = kernel_size, group_size, scale_factor

    def forward(self, features: Tensor, masks: Tensor) -> Tensor:
        return carafe(features, masks, self.kernel_size, self.group_size, self.scale_factor)

    def extra_repr(self) -> str:
        return describe(self, "kernel_size", "group_size", "scale_factor")


# mmcv has a second, naive kernel for the same op. Here both names run the same code.
carafe_naive, CARAFENaiveFunction = carafe, CARAFEFunction


class CARAFENaive(CARAFE):
    """Another name for `CARAFE`, the content-aware upsampling whose masks the caller supplies.

    In mmcv this name selects a simpler kernel. Here both layers run the same code.

    Args:
        kernel_size: k, the side of the window of source pixels. It must be odd.
        group_size: G, the number of groups. Each has C / G consecutive channels and its own masks.
        scale_factor: s, the integer upsampling factor.

    Shape:
        - Input: `features` (N, C, H, W), and `masks` (N, G * k * k, H * s, W * s).
        - Output: (N, C, H * s, W * s).

    State dict:
        None. The layer has no parameters or buffers.

    Example:
        >>> import torch
        >>> features, masks = torch.randn(1, 4, 3, 3), torch.rand(1, 9, 6, 6)
        >>> torch.equal(CARAFENaive(3, 1, 2)(features, masks), CARAFE(3, 1, 2)(features, masks))
        True
    """


class CARAFEPack(nn.Module):
    """Content-aware upsampling that predicts its own masks.

    A 1 x 1 convolution compresses the channels, and a second convolution predicts the logits of
    each output pixel's window. Their softmax is the mask for `carafe`. A new layer's masks are
    nearly uniform.

    Args:
        channels: C, the channels of the input and of the result.
        scale_factor: s, the integer upsampling factor.
        up_kernel: the side of the window of source pixels. It must be odd.
        up_group: the number of channel groups, each with its own masks. It must divide C.
        encoder_kernel: the kernel size of the convolution that predicts the logits.
        encoder_dilation: the dilation of that convolution.
        compressed_channels: the channels between the two convolutions.

    Shape:
        - Input: (N, C, H, W).
        - Output: (N, C, H * s, W * s).

    State dict:
        `weight` and `bias` of `channel_compressor` and `content_encoder`.

    Example:
        >>> import torch
        >>> upsampled = CARAFEPack(8, scale_factor=2)(torch.ones(1, 8, 5, 5))
        >>> upsampled.shape
        torch.Size([1, 8, 10, 10])
        >>> round(upsampled[0, 0, 5, 5].item(), 4)  # a window's weights add up to 1
        1.0
    """

    def __init__(
        self,
        channels: int,
        scale_factor: int,
        up_kernel: int = 5,
        up_group: int = 1,
        encoder_kernel: int = 3,
        encoder_dilation: int = 1,
        compressed_channels: int = 64,
    ) -> None:
        super().__init__()
        self.channels, self.scale_factor = channels, scale_factor
        self.up_kernel, self.up_group = up_kernel, up_group
        self.encoder_kernel, self.encoder_dilation = encoder_kernel, encoder_dilation
        self.compressed_channels = compressed_channels
        self.channel_compressor = nn.Conv2d(channels, compressed_channels, 1)
        self.content_encoder = nn.Conv2d(
            compressed_channels,
            up_group * (up_kernel * scale_factor) ** 2,
            encoder_kernel,
            padding=encoder_dilation * (encoder_kernel - 1) // 2,
            dilation=encoder_dilation,
        )
        self.init_weights()

    def init_weights(self) -> None:
        nn.init.xavier_uniform_(self.channel_compressor.weight)
        nn.init.normal_(self.content_encoder.weight, std=0.001)
        for bias in self.channel_compressor.bias, self.content_encoder.bias:
            if bias is not None:
                nn.init.zeros_(bias)

    def kernel_normalizer(self, mask: Tensor) -> Tensor:
        """Turns the content encoder's logits into masks, whose weights add up to 1 in a window."""
        scale, taps = self.scale_factor, self.up_kernel**2
        weights = mask.unflatten(1, (self.up_group, taps, scale, scale)).softmax(2)
        # This is a pixel shuffle. torch's own has no gradient for an empty batch.
        return weights.permute(0, 1, 2, 5, 3, 6, 4).flatten(5).flatten(3, 4).flatten(1, 2)

    def feature_reassemble(self, x: Tensor, mask: Tensor) -> Tensor:
        return carafe(x, mask, self.up_kernel, self.up_group, self.scale_factor)

    def forward(self, x: Tensor) -> Tensor:
        logits = self.content_encoder(self.channel_compressor(x))
        return self.feature_reassemble(x, self.kernel_normalizer(logits))
