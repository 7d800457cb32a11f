"""What the deformable convolution layers share."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, fx, nn

from cvops.ops.convolution._deform_conv import convolve
from cvops.ops.convolution._larger_offsets import as_read
from cvops.ops.core._arguments import Size, describe, per_axis
from cvops.registry.checks import check_divides

fx.wrap("as_read")


class DeformConvLayer(nn.Module):
    """The base class that holds the options, and parameters that a subclass must initialise."""

    rank = 2
    # Tools that count or fold convolutions read these.
    transposed, output_padding = False, (0,)
    # The DCNv2 extension's Pack layers predict their offsets with an undilated convolution,
    # whatever their own dilation, and checkpoints depend on that.
    _has_undilated_offsets = False
    bias: nn.Parameter | None

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size,
        padding: Size,
        dilation: Size,
        groups: int,
        deform_groups: int,
        bias: bool,
    ) -> None:
        super().__init__()
        owner = type(self).__name__
        check_divides(f"{owner}: groups", groups, "in_channels", in_channels)
        check_divides(f"{owner}: groups", groups, "out_channels", out_channels)
        check_divides(f"{owner}: deform_groups", deform_groups, "in_channels", in_channels)
        self.in_channels, self.out_channels = in_channels, out_channels
        self.kernel_size, self.stride, self.padding, self.dilation = (
            per_axis(size, self.rank) for size in (kernel_size, stride, padding, dilation)
        )
        self.groups, self.deform_groups = groups, deform_groups
        self.weight = nn.Parameter(
            torch.empty(out_channels, in_channels // groups, *self.kernel_size)
        )
        self.register_parameter("bias", nn.Parameter(torch.zeros(out_channels)) if bias else None)

    def _convolve(self, input: Tensor, offset: Tensor, mask: Tensor | None = None) -> Tensor:
        geometry = self.stride, self.padding, self.dilation
        if self._has_undilated_offsets and max(self.dilation) > 1:
            offset, mask = (as_read(x, input, self.weight, *geometry) for x in (offset, mask))
        return convolve(
            self.rank,
            input,
            offset,
            mask,
            self.weight,
            self.bias,
            *geometry,
            self.groups,
            self.deform_groups,
        )

    def _convolve_modulated(self, input: Tensor, predicted: Tensor) -> Tensor:
        """Convolves with `predicted`, whose channels are the offsets, then the mask's logits."""
        offsets = predicted.shape[1] // (self.rank + 1) * self.rank
        return self._convolve(input, predicted[:, :offsets], predicted[:, offsets:].sigmoid())

    def _offset_layer(self, values_per_tap: int, **geometry: Any) -> nn.Conv2d | nn.Conv3d:
        """Returns a zeroed convolution that predicts offsets, by default shaped like this one."""
        names = ["kernel_size", "stride", "padding"]
        names += [] if self._has_undilated_offsets else ["dilation"]
        layer = (nn.Conv2d if self.rank == 2 else nn.Conv3d)(
            self.in_channels,
            values_per_tap * self.deform_groups * self.weight.shape[2:].numel(),
            **(geometry or {name: getattr(self, name) for name in names}),
        )
        set_to_zero(layer)
        return layer

    def extra_repr(self) -> str:
        sizes = describe(self, "in_channels", "out_channels", "kernel_size", "stride", "padding")
        groups = describe(self, "dilation", "groups", "deform_groups")
        return f"{sizes}, {groups}, bias={self.bias is not None}"


def set_to_zero(layer: nn.Module) -> None:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
