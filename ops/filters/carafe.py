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
    """Makes each pixel of a larger map as its own weighted sum of the pixels around its source.

    Args:
        features: (N, C, H, W), which counts as zero beyond its borders.
        masks: (N, G * k * k, H * s, W * s): each group's weights, row by row, used as given.
        kernel_size: k, which is odd.
        group_size: G, the number of groups. Each takes C / G consecutive channels.
        scale_factor: s.

    Returns:
        (N, C, H * s, W * s) in the features' dtype.

    Example:
        >>> import torch
        >>> masks = torch.tensor([[[[1.0, 2], [3, 4]]]])
        >>> carafe(torch.full((1, 1, 1, 1), 10.0), masks, 1, 1, 2)
        tensor([[[[10., 20.],
                  [30., 40.]]]])
    """
    return _operator(features, masks, kernel_size, group_size, scale_factor)


class CARAFEFunction:
    """`carafe` as mmcv spells it: `CARAFEFunction.apply(...)`."""

    apply = staticmethod(carafe)


class CARAFE(nn.Module):
    """`carafe` as a layer."""

    def __init__(self, kernel_size: int, group_size: int, scale_factor: int) -> None:
        super().__init__()
        self.kernel_size, self.group_size, self.scale_factor = kernel_size, group_size, scale_factor

    def forward(self, features: Tensor, masks: Tensor) -> Tensor:
        return carafe(features, masks, self.kernel_size, self.group_size, self.scale_factor)

    def extra_repr(self) -> str:
        return describe(self, "kernel_size", "group_size", "scale_factor")


# mmcv has a second kernel for the same op.
carafe_naive, CARAFENaiveFunction = carafe, CARAFEFunction


class CARAFENaive(CARAFE):
    """`CARAFE`, by the name of mmcv's other kernel."""


class CARAFEPack(nn.Module):
    """Upsamples with masks that it predicts, which start out nearly uniform."""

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
        """From the content encoder's logits to `carafe`'s masks, whose taps add up to 1."""
        scale, taps = self.scale_factor, self.up_kernel**2
        weights = mask.unflatten(1, (self.up_group, taps, scale, scale)).softmax(2)
        # A pixel shuffle, spelled out: torch's has no gradient for an empty batch.
        return weights.permute(0, 1, 2, 5, 3, 6, 4).flatten(5).flatten(3, 4).flatten(1, 2)

    def feature_reassemble(self, x: Tensor, mask: Tensor) -> Tensor:
        return carafe(x, mask, self.up_kernel, self.up_group, self.scale_factor)

    def forward(self, x: Tensor) -> Tensor:
        logits = self.content_encoder(self.channel_compressor(x))
        return self.feature_reassemble(x, self.kernel_normalizer(logits))
