"""Runs the deformable attention of Hugging Face transformers' models on cvops."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor

from cvops import ms_deform_attn
from cvops.compat import Declined
from cvops.compat._adapters.libraries.transformers import adapter
from cvops.ops.attention._multi_scale import starts_in_order

__all__ = ["install", "uninstall"]

_CLASS = "MultiScaleDeformableAttention"


def install() -> list[str]:
    """Routes the deformable attention of every model through cvops.

    It covers models that are built already and those imported later, and imports nothing itself.
    Calling it again is harmless. Returns the full names of what is patched so far.
    """
    adapter.install()
    return sorted(adapter.originals)


def uninstall() -> None:
    """Gives every model transformers' own code back."""
    adapter.uninstall()


def _forward(
    self: object,
    value: Tensor,
    value_spatial_shapes: Tensor,
    value_spatial_shapes_list: list[tuple[int, int]],
    level_start_index: Tensor | None,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    im2col_step: int,
) -> Tensor:
    # transformers' own code reads only the list, so it promises nothing about these tensors.
    shapes = value_spatial_shapes.to(value.device).long()
    if level_start_index is None:
        level_start_index = starts_in_order(shapes)
    starts = level_start_index.to(value.device).long()
    return ms_deform_attn(value, shapes, starts, sampling_locations, attention_weights)


def _attend(
    original: Callable[..., Tensor], value: Tensor, sizes: Any, locations: Tensor, weights: Tensor
) -> Tensor:
    shapes = torch.as_tensor(sizes, dtype=torch.int64, device=value.device)
    return ms_deform_attn(value, shapes, starts_in_order(shapes), locations, weights)


def _attend_v2(
    original: Callable[..., Tensor],
    value: Tensor,
    sizes: Any,
    locations: Tensor,
    weights: Tensor,
    points: Sequence[int],
    method: str,
) -> Tensor:
    """Handles the form in which all levels' points share an axis, in any number per level."""
    if method != "default" or locations.dim() != 5:  # "discrete" takes the nearest pixel
        return original(value, sizes, locations, weights, points, method)
    most = max(points)
    if min(points) < most:
        # Shorter levels are padded with a point outside the map, which reads no memory.
        firsts = accumulate([0, *points])
        places = [
            first + i if i < n else sum(points)
            for first, n in zip(firsts, points)
            for i in range(most)
        ]
        locations = torch.nn.functional.pad(locations, (0, 0, 0, 1), value=-2)[:, :, :, places]
        weights = torch.nn.functional.pad(weights, (0, 1))[..., places]
    by_level = (each.unflatten(3, (len(points), most)) for each in (locations, weights))
    return _attend(original, value, sizes, *by_level)


# A model that is already built may hold a reference to transformers' function. So that function
# object stays, and its code is replaced with that of one of the two below. The code then finds
# `_cvops_attend` among the globals of transformers' module.
_cvops_attend: Any = None


def _code(
    value: Any, value_spatial_shapes: Any, sampling_locations: Any, attention_weights: Any
) -> Any:
    return _cvops_attend(value, value_spatial_shapes, sampling_locations, attention_weights)


def _code_v2(
    value: Any,
    value_spatial_shapes: Any,
    sampling_locations: Any,
    attention_weights: Any,
    num_points_list: Any,
    method: Any,
) -> Any:
    return _cvops_attend(
        value, value_spatial_shapes, sampling_locations, attention_weights, num_points_list, method
    )


_FUNCTIONS: dict[str, tuple[Callable[..., Any], Callable[..., Tensor]]] = {
    "multi_scale_deformable_attention": (_code, _attend),
    "multi_scale_deformable_attention_v2": (_code_v2, _attend_v2),
}


def _check_arguments(name: str, theirs: Callable[..., Any], ours: Callable[..., Any]) -> None:
    if list(inspect.signature(theirs).parameters) != list(inspect.signature(ours).parameters):
        raise Declined(f"cvops does not know the arguments of {name}")


def _patch(module: ModuleType) -> None:
    if cls := vars(module).get(_CLASS):
        _check_arguments(_CLASS, cls.forward, _forward)
        adapter.replace(cls, "forward", _forward)
    for name, (code, attend) in _FUNCTIONS.items():
        theirs = vars(module).get(name)
        if isinstance(theirs, FunctionType) and theirs.__globals__ is vars(module):
            _check_arguments(name, theirs, code)
            original = FunctionType(theirs.__code__, theirs.__globals__)
            adapter.replace(module, "_cvops_attend", partial(attend, original), in_importers=False)
            adapter.replace(theirs, "__code__", code.__code__)
