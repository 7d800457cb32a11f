"""The launchers of every RoI op. The kernels take them all in one form, which boxes.h reads."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from cvops.backends.common.core.memory import new_output
from cvops.backends.common.core.native import as_dense, launch, register, working_dtype
from cvops.registry.tensors import in_nearest_format, memory_format_of

# An op's arguments after the input, as (rois, offset, the options of roi::Settings).
Boxes = tuple[Tensor, Tensor | None, dict[str, Any]]


def _align(
    rois: Tensor, size: Sequence[int], scale: float, ratio: int, mode: str, aligned: bool
) -> Boxes:
    options = {
        "kind": mode,
        "size": size,
        "scale": scale,
        "sampling_ratio": ratio,
        "aligned": aligned,
    }
    return rois, None, options


def _rotated(
    rois: Tensor, size: Sequence[int], scale: float, ratio: int, aligned: bool, clockwise: bool
) -> Boxes:
    options = _align(rois, size, scale, ratio, "rotated", aligned)[2]
    return rois, None, options | {"clockwise": clockwise}


def _pool(rois: Tensor, size: Sequence[int], scale: float) -> Boxes:
    return rois, None, {"kind": "pool", "size": size, "scale": scale}


def _deformable(
    rois: Tensor, offset: Tensor | None, size: Sequence[int], scale: float, ratio: int, gamma: float
) -> Boxes:
    return rois, offset, _align(rois, size, scale, ratio, "avg", True)[2] | {"offset_gain": gamma}


def _position_sensitive(
    rois: Tensor, offset: Tensor | None, scale: float, side: int, *rest: Any
) -> Boxes:
    _output_dim, groups, _parts, samples, gain = rest
    options = _align(rois, (side, side), scale, samples, "position_sensitive", True)[2]
    return rois, offset, options | {"offset_gain": gain, "group_size": groups}


def _operands(input: Tensor, rois: Tensor, offset: Tensor | None) -> tuple[Tensor, Tensor, Any]:
    if input.is_cuda and not input.is_contiguous():
        (_, _, height, width), (_, _, row_stride, column_stride) = input.shape, input.stride()
        if height * row_stride + width * column_stride >= 2**32:  # a pixel is found in 32 bits
            input = input.contiguous()
    dtype = working_dtype(input)
    return input, as_dense(rois, dtype), None if offset is None else as_dense(offset, dtype)


def _forward(describe: Callable[..., Boxes], input: Tensor, *args: Any) -> Tensor:
    rois, offset, options = describe(*args)
    channels = input.shape[1] // options.get("group_size", 1) ** 2
    output = new_output(input, (rois.shape[0], channels, *options["size"]))
    launch("roi_forward", *_operands(input, rois, offset), output, **options)
    return output


def _backward(
    describe: Callable[..., Boxes], grad: Tensor, input: Tensor, *args: Any
) -> list[Tensor | None]:
    (rois, offset, options), needs = describe(*args[:-1]), args[-1]
    grad_input = new_output(input, input.shape, memory_format_of(input)) if needs[0] else None
    input, rois, offset = _operands(input, rois, offset)
    grad_offset = offset.new_empty(offset.shape) if len(needs) > 1 and needs[1] else None
    grad = grad.contiguous() if _classes(offset) > 1 else in_nearest_format(grad)
    launch("roi_backward", input, rois, offset, grad, grad_input, grad_offset, **options)
    return [grad_input, grad_offset][: len(needs)]


def _classes(offset: Tensor | None) -> int:
    """Each has boxes and planes of its own."""
    return 1 if offset is None else offset.shape[1] // 2


def _refuse(describe: Callable[..., Boxes], input: Tensor, *args: Any) -> str | None:
    """Elements are counted in 64 bits; bins, pixels and channels in 32."""
    rois, offset, options = describe(*args)
    (images, channels, height, width), (rows, columns) = input.shape, options["size"]
    classes = _classes(offset)
    if rois.shape[0] * classes * rows * columns >= 2**30 or channels >= 2**18:
        return "it takes fewer than 2^30 bins and 2^18 channels"
    planes = images * classes * options.get("group_size", 1) ** 2
    if height * width >= 2**30 or planes * (height + 1) >= 2**30:
        return "it takes fewer than 2^30 pixels an image, and as many rows in all"
    return None


_OPS: dict[str, Callable[..., Boxes]] = {
    "roi_align": _align,
    "roi_align_rotated": _rotated,
    "roi_pool": _pool,
    "deform_roi_pool": _deformable,
    "deform_psroi_pool": _position_sensitive,
}
for _op, _describe in _OPS.items():
    register(_op, *(partial(each, _describe) for each in (_forward, _backward, _refuse)))
