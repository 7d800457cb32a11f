"""`DCNv3`, of InternImage."""

from __future__ import annotations

from collections.abc import Sequence
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from torch import Tensor

from cvops.compat._extensions._gradients import gradients
from cvops.compat._stand_in import is_stand_in
from cvops.ops.attention.dcnv3 import dcnv3

__all__ = ["dcnv3_backward", "dcnv3_forward"]


def window(sizes: Sequence[Any], remove_center: int = 0) -> tuple[Any, ...]:
    """The op's options, from four (height, width) pairs, the groups, their channels and a scale."""
    *sides, groups, _channels, scale = sizes
    return *zip(sides[0::2], sides[1::2]), groups, float(scale), bool(remove_center)


def dcnv3_forward(x: Tensor, offset: Tensor, mask: Tensor, *rest: Any) -> Tensor:
    """After the sizes come the step and, from version 1.1, `remove_center`."""
    return dcnv3(x, offset, mask, *window(rest[:11], *rest[12:]))


def dcnv3_backward(x: Tensor, offset: Tensor, mask: Tensor, *rest: Any) -> list[Tensor]:
    return gradients("dcnv3", rest[11], x, offset, mask, *window(rest[:11], *rest[13:]))


def complete(module: ModuleType) -> None:
    """InternImage asks pkg_resources for the extension's version."""
    if is_stand_in(module) and find_spec("pkg_resources"):
        import pkg_resources

        pkg_resources.working_set.add(pkg_resources.Distribution("", None, "DCNv3", "1.1"))
