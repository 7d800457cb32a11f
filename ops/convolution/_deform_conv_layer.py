"""What the deformable convolution layers share, and the keys of their old checkpoints."""

from __future__ import annotations

import copy
from collections.abc import Mapping, MutableMapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from cvops.ops.convolution._deform_conv import convolve
from cvops.ops.core._arguments import Size, describe, per_axis
from cvops.registry.checks import check_divides

StateDict = TypeVar("StateDict", bound=MutableMapping[str, Any])


class DeformConvLayer(nn.Module):
    """Holds the geometry, and parameters that a subclass initialises."""

    rank = 2
    # Tools that count or fold convolutions read these.
    transposed, output_padding = False, (0,)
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
        geometry = self.stride, self.padding, self.dilation, self.groups, self.deform_groups
        return convolve(self.rank, input, offset, mask, self.weight, self.bias, *geometry)

    def _convolve_modulated(self, input: Tensor, predicted: Tensor) -> Tensor:
        """From an offset layer's result: the offsets, and then the mask's logits."""
        offsets = predicted.shape[1] // (self.rank + 1) * self.rank
        return self._convolve(input, predicted[:, :offsets], predicted[:, offsets:].sigmoid())

    def _offset_layer(self, values_a_tap: int, **geometry: Any) -> nn.Conv2d | nn.Conv3d:
        """A convolution that starts at zero, by default with this layer's geometry."""
        names = "kernel_size", "stride", "padding", "dilation"
        layer = (nn.Conv2d if self.rank == 2 else nn.Conv3d)(
            self.in_channels,
            values_a_tap * self.deform_groups * self.weight.shape[2:].numel(),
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


class ReadsOldKeys(nn.Module):
    """A Pack whose offset layer was stored beside it, as `NAME_offset`, before version 2."""

    _version = 2

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any
    ) -> None:
        # mmengine's loader shows a layer every key. torch's shows only those under its prefix.
        _move_old_keys(state_dict, prefix[:-1], metadata)
        super()._load_from_state_dict(state_dict, prefix, metadata, *rest)


def _move_old_keys(
    state_dict: MutableMapping[str, Any], pack: str, metadata: Mapping[str, Any]
) -> None:
    if (metadata.get("version") or 0) < ReadsOldKeys._version:
        for name in "weight", "bias":
            old, new = f"{pack}_offset.{name}", f"{pack}.conv_offset.{name}".lstrip(".")
            if old in state_dict and new not in state_dict:
                state_dict[new] = state_dict.pop(old)


def convert_old_dcn_keys(model: nn.Module, state_dict: StateDict) -> StateDict:
    """Returns a copy of an old checkpoint with the keys that the model's Packs have now.

    For a Pack named `a.conv2`, `a.conv2_offset.weight` becomes `a.conv2.conv_offset.weight`, and
    likewise the bias. A key moves only if the new one is missing and the stored version is below 2.
    Tensors are shared with the original, which is not changed.

    Example:
        >>> from cvops import DeformConv2dPack
        >>> model = nn.ModuleDict({"conv2": DeformConv2dPack(1, 1, 1)})
        >>> list(convert_old_dcn_keys(model, {"conv2_offset.bias": torch.zeros(2)}))
        ['conv2.conv_offset.bias']
    """
    converted, versions = copy.copy(state_dict), getattr(state_dict, "_metadata", {})
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, ReadsOldKeys):
            _move_old_keys(converted, name, versions.get(name, {}))
    return converted
