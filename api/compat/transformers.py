"""Runs the deformable attention of Hugging Face transformers' models on cvops."""

from __future__ import annotations

import inspect
import re
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch import Tensor

from cvops import ms_deform_attn
from cvops.compat._import_hook import ImportHook
from cvops.ops.multi_scale_deform_attn import starts_in_order

__all__ = ["install", "uninstall"]

_CLASS = "MultiScaleDeformableAttention"
_originals: dict[type, Callable[..., Tensor]] = {}


def install() -> list[str]:
    """Routes each model's `MultiScaleDeformableAttention` class through cvops.

    It covers models that are built already and those imported later, and imports nothing itself.
    Calling it again is harmless. Returns the full names of the classes patched so far.
    """
    _hook.install()
    return sorted(f"{cls.__module__}.{cls.__name__}" for cls in _originals)


def uninstall() -> None:
    """Gives every model transformers' own code back."""
    _hook.uninstall()
    while _originals:
        cls: Any
        cls, cls.forward = _originals.popitem()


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


def _patch(module: ModuleType) -> None:
    cls = vars(module).get(_CLASS)
    if cls is None or cls in _originals:
        return
    if list(inspect.signature(cls.forward).parameters) != list(
        inspect.signature(_forward).parameters
    ):
        warnings.warn(
            f"cvops does not know the arguments of {module.__name__}.{_CLASS}, and leaves it alone",
            stacklevel=2,
        )
        return
    _originals[cls], cls.forward = cls.forward, _forward


_hook = ImportHook(re.compile(r"transformers\.models\.\w+\.modeling_\w+").fullmatch, _patch)
