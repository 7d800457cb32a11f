"""Converting weights between the layouts that checkpoints have.

spconv names a layout by its axes: RS for the kernel's, C for the input channels and K for the
output channels. spconv 2.2 and later have KRSC, spconv 1 and mmcv have RSCK, and the native
algorithm of spconv 2.0 and 2.1 has RSKC. In all three, the memory of a pointwise weight is an
(in, out) matrix, so it is only reshaped.
"""

from __future__ import annotations

import os
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from cvops.ops.sparse import _sequential
from cvops.registry.torch_internals import copy_stored_versions


def saved_layout() -> str:
    """Returns the layout that the user says checkpoints have, or "" if that is spconv's own."""
    layout = os.environ.get("SPCONV_SAVED_WEIGHT_LAYOUT", "")
    if layout not in ("", "KRSC", "RSKC", "RSCK"):
        raise ValueError(f"SPCONV_SAVED_WEIGHT_LAYOUT is {layout!r}; expected KRSC, RSKC or RSCK")
    return "" if layout == "KRSC" else layout


def _shape_in(layout: str, layer: Any) -> tuple[int, ...]:
    inputs, outputs = layer.in_channels // layer.groups, layer.out_channels
    if layout == "KRSC":
        return outputs, *layer.kernel_size, inputs
    return *layer.kernel_size, *((inputs, outputs) if layout == "RSCK" else (outputs, inputs))


def _check_shape(layout: str, layer: Any, key: str, weight: Tensor) -> None:
    if weight.shape != (expected := _shape_in(layout, layer)):
        raise ValueError(
            f"cannot convert the checkpoint: {key} has shape {tuple(weight.shape)}; expected the "
            f"other layout's, {expected} for {layout}"
        )


def _is_only_reshaped(layer: Any) -> bool:
    return layer._is_pointwise() and layer.groups == 1


def from_layout(layout: str, layer: Any, key: str, weight: Tensor) -> Tensor:
    """Returns a copy in spconv's layout of a weight that has the layout RSCK or RSKC."""
    _check_shape(layout, layer, key, weight)
    if not _is_only_reshaped(layer):
        weight = weight.movedim(-1 if layout == "RSCK" else -2, 0)
    return weight.reshape(_shape_in("KRSC", layer)).clone(memory_format=torch.contiguous_format)


def _to_mmcvs(layer: Any, key: str, weight: Tensor) -> Tensor:
    _check_shape("KRSC", layer, key, weight)
    if not _is_only_reshaped(layer):
        weight = weight.movedim(0, -1)
    return weight.reshape(_shape_in("RSCK", layer)).clone(memory_format=torch.contiguous_format)


def convert_state_dict(model: nn.Module, state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """Converts sparse convolutions' weights between mmcv's layout and spconv's.

    Args:
        model: the model that is to load the result. Each of its sparse convolutions decides the
            direction: spconv's layers take weights in mmcv's layout, and cvops' or mmcv's take
            spconv's.
        state_dict: a checkpoint in the other layout. It is not changed.

    Returns:
        A new state dict for `model`. All other entries are passed through.

    Raises:
        ValueError: if a weight does not have the other layout's shape.

    Example:
        >>> from cvops import SubMConv2d as Other
        >>> from cvops.compat.spconv import SubMConv2d
        >>> layer = SubMConv2d(4, 8, 3)
        >>> layer.load_state_dict(convert_state_dict(layer, Other(4, 8, 3).state_dict()))
        <All keys matched successfully>
    """
    converted: Any = OrderedDict(state_dict)
    copy_stored_versions(model.state_dict(), converted)
    layer: Any
    for name, layer in model.named_modules(remove_duplicate=False):
        key = f"{name}.weight".lstrip(".")
        if key not in converted or not _sequential.is_convolution(layer):
            continue
        if getattr(layer, "_weight_layout", "mmcv") == "spconv":
            converted[key] = from_layout("RSCK", layer, key, converted[key])
        else:
            converted[key] = _to_mmcvs(layer, key, converted[key])
    return converted
