"""The launchers of the RoI ops that share the roi_forward and roi_backward kernels.

Each op has a function that translates its arguments into the `Options` of boxes.h.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor, float32, float64

from cvops.backends.common.core.memory import new_output
from cvops.backends.common.core.native import as_dense, launch_packed, register
from cvops.registry.tensors import in_nearest_format, memory_format_of

# A call whose input and output have fewer elements than this takes only a few microseconds.
_BRIEF = 2**13

# An op's arguments after the input, in the kernels' form: (rois, offset, options).
Boxes = tuple[Tensor, Tensor | None, dict[str, Any]]


# Neutral values for the options that only some of the ops have.
NO_EXTRAS = {
    "sampling_ratio": 0,
    "aligned": False,
    "clockwise": False,
    "rounded": False,
    "is_level": False,
    "offset_gain": 0,
    "regions": 1,
}


def _align(
    rois: Tensor, size: Sequence[int], scale: float, ratio: int, mode: str, aligned: bool
) -> Boxes:
    options = dict(
        NO_EXTRAS, kind=mode, size=size, scale=scale, sampling_ratio=ratio, aligned=aligned
    )
    return rois, None, options


def _rotated(
    rois: Tensor, size: Sequence[int], scale: float, ratio: int, aligned: bool, clockwise: bool
) -> Boxes:
    _, _, options = _align(rois, size, scale, ratio, "rotated", aligned)
    return rois, None, options | {"clockwise": clockwise}


def _pool(rois: Tensor, size: Sequence[int], scale: float) -> Boxes:
    return rois, None, dict(NO_EXTRAS, kind="pool", size=size, scale=scale)


def _rounded_pool(rois: Tensor, size: Sequence[int], scale: float) -> Boxes:
    return rois, None, dict(NO_EXTRAS, kind="pool", size=size, scale=scale, rounded=True)


def _deformable(
    rois: Tensor, offset: Tensor | None, size: Sequence[int], scale: float, ratio: int, gamma: float
) -> Boxes:
    _, _, options = _align(rois, size, scale, ratio, "avg", aligned=True)
    return rois, offset, options | {"offset_gain": gamma}


def _position_sensitive(
    rois: Tensor,
    offset: Tensor | None,
    scale: float,
    pooled_size: int,
    _output_dim: int,
    group_size: int,
    _part_size: int,
    sample_per_part: int,
    trans_std: float,
) -> Boxes:
    size = pooled_size, pooled_size
    _, _, options = _align(rois, size, scale, sample_per_part, "position_sensitive", aligned=True)
    return rois, offset, options | {"offset_gain": trans_std, "regions": group_size**2}


def _ps_align(rois: Tensor, size: Sequence[int], scale: float, ratio: int) -> Boxes:
    _, _, options = _align(rois, size, scale, ratio, "ps_align", aligned=True)
    return rois, None, options | {"regions": size[0] * size[1]}


def _ps_pool(rois: Tensor, size: Sequence[int], scale: float, skip_last: bool) -> Boxes:
    kind = "ps_pool_skip_last" if skip_last else "ps_pool"
    return rois, None, dict(NO_EXTRAS, kind=kind, size=size, scale=scale, regions=size[0] * size[1])


def addressable(input: Tensor) -> Tensor:
    """Copies a map whose strides overflow the 32-bit pixel offsets of the CUDA kernels."""
    if not input.is_contiguous() and input.is_cuda:
        (_, _, height, width), (_, _, row_stride, column_stride) = input.shape, input.stride()
        if height * row_stride + width * column_stride >= 2**32:
            return input.contiguous()
    return input


def _operands(input: Tensor, rois: Tensor, offset: Tensor | None) -> tuple[Tensor, Tensor, Any]:
    input = addressable(input)
    dtype = float64 if input.dtype is float64 else float32
    rois = (rois if rois.dtype is dtype else rois.to(dtype)).contiguous()
    return input, rois, None if offset is None else as_dense(offset, dtype)


def _forward(describe: Callable[..., Boxes], input: Tensor, *args: Any) -> Tensor:
    rois, offset, options = describe(*args)
    channels, (rows, columns) = input.shape[1] // options["regions"], options["size"]
    output = new_output(input, (rois.shape[0], channels, rows, columns))
    input, rois, offset = _operands(input, rois, offset)
    is_brief = input.is_cpu and input.numel() + output.numel() < _BRIEF
    launch_packed("roi_forward", (input, rois, offset, output), options, is_brief)
    return output


def _backward(
    describe: Callable[..., Boxes], grad: Tensor, input: Tensor, *rest: Any
) -> list[Tensor | None]:
    *args, needs = rest
    rois, offset, options = describe(*args)
    grad_input = new_output(input, input.shape, memory_format_of(input)) if needs[0] else None
    input, rois, offset = _operands(input, rois, offset)
    grad_offset = offset.new_empty(size=offset.shape) if len(needs) > 1 and needs[1] else None
    grad = grad.contiguous() if _classes(offset) > 1 else in_nearest_format(grad)
    tensors = input, rois, offset, grad, grad_input, grad_offset
    is_brief = input.is_cpu and input.numel() + grad.numel() < _BRIEF
    launch_packed("roi_backward", tensors, options, is_brief)
    return [grad_input, grad_offset][: len(needs)]


def _classes(offset: Tensor | None) -> int:
    """Counts the classes that have their own offsets, and so their own bins and planes."""
    return 1 if offset is None else offset.shape[1] // 2


def _refuse(input: Tensor, rois: Tensor, size: Sequence[int], *_: Any) -> str | None:
    return beyond_32_bits(input.shape, rois.shape[0] * size[0] * size[1], 1)


def _refuse_by_planes(describe: Callable[..., Boxes], input: Tensor, *args: Any) -> str | None:
    rois, offset, options = describe(*args)
    classes, (rows, columns) = _classes(offset), options["size"]
    planes_per_image = classes * options["regions"]
    return beyond_32_bits(input.shape, rois.shape[0] * classes * rows * columns, planes_per_image)


def beyond_32_bits(shape: Sequence[int], bins: int, planes_per_image: int) -> str | None:
    """Says why a call is too large, if it is: bins, pixels and channels have 32-bit indices."""
    images, channels, height, width = shape
    if bins >= 2**30 or channels >= 2**18:
        return "it takes fewer than 2^30 bins and 2^18 channels"
    if height * width >= 2**30 or images * planes_per_image * (height + 1) >= 2**30:
        return "it takes fewer than 2^30 pixels an image, and as many rows in all"
    return None


def _register(op: str, describe: Callable[..., Boxes], refuse: Callable[..., str | None]) -> None:
    register(op, partial(_forward, describe), partial(_backward, describe), refuse)


_register("roi_align", _align, _refuse)
_register("roi_align_rotated", _rotated, _refuse)
_register("roi_pool", _pool, _refuse)
_register("roi_pool_rounded", _rounded_pool, _refuse)
for _op, _describe in (
    ("deform_roi_pool", _deformable),
    ("deform_psroi_pool", _position_sensitive),
    ("ps_roi_align", _ps_align),
    ("ps_roi_pool", _ps_pool),
):
    _register(_op, _describe, partial(_refuse_by_planes, _describe))
