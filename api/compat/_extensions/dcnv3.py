"""`DCNv3`, of InternImage."""

from __future__ import annotations

from importlib.util import find_spec
from types import ModuleType

from torch import Tensor

from cvops.compat._extensions._gradients import gradients
from cvops.compat._stand_in import is_stand_in
from cvops.ops.attention.dcnv3 import dcnv3

__all__ = ["dcnv3_backward", "dcnv3_forward"]


def dcnv3_forward(
    input: Tensor,
    offset: Tensor,
    mask: Tensor,
    kernel_h: int,
    kernel_w: int,
    stride_h: int,
    stride_w: int,
    pad_h: int,
    pad_w: int,
    dilation_h: int,
    dilation_w: int,
    group: int,
    group_channels: int,
    offset_scale: float,
    im2col_step: int,
    remove_center: int = 0,
) -> Tensor:
    """Callers of versions before 1.1 pass no `remove_center`."""
    window = (kernel_h, kernel_w), (stride_h, stride_w), (pad_h, pad_w), (dilation_h, dilation_w)
    options = *window, group, float(offset_scale), bool(remove_center)
    return dcnv3(input, offset, mask, *options)


def dcnv3_backward(
    input: Tensor,
    offset: Tensor,
    mask: Tensor,
    kernel_h: int,
    kernel_w: int,
    stride_h: int,
    stride_w: int,
    pad_h: int,
    pad_w: int,
    dilation_h: int,
    dilation_w: int,
    group: int,
    group_channels: int,
    offset_scale: float,
    grad_output: Tensor,
    im2col_step: int,
    remove_center: int = 0,
) -> list[Tensor]:
    window = (kernel_h, kernel_w), (stride_h, stride_w), (pad_h, pad_w), (dilation_h, dilation_w)
    options = *window, group, float(offset_scale), bool(remove_center)
    return gradients("dcnv3", grad_output, input, offset, mask, *options)


def complete(module: ModuleType) -> None:
    """Registers a version for the extension, since InternImage asks pkg_resources for it."""
    if is_stand_in(module) and find_spec("pkg_resources"):
        import pkg_resources

        pkg_resources.working_set.add(pkg_resources.Distribution("", None, "DCNv3", "1.1"))
