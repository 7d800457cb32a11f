"""The RoI ops in the one form that the native kernels take; common/roi_boxes.h reads it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cvops.backends.memory import new_output
from cvops.backends.native import Launch, as_dense, working_dtype
from cvops.registry import Backend


class Kind(IntEnum):
    AVERAGE = 0
    MAXIMUM = 1
    ROTATED = 2
    POOL = 3
    POSITION_SENSITIVE = 4


class Options(NamedTuple):
    kind: Kind
    rows: int
    columns: int
    scale: float
    sampling_ratio: int = 0
    aligned: bool = False
    clockwise: bool = False
    offset_gain: float = 0
    group_size: int = 1


class Boxes(NamedTuple):
    rois: Tensor
    offset: Tensor | None
    options: Options

    @property
    def classes(self) -> int:
        return 1 if self.offset is None else self.offset.shape[1] // 2

    @property
    def planes_an_image(self) -> int:
        return self.classes * self.options.group_size**2

    @property
    def result_shape(self) -> tuple[int, int, int]:
        """As the kernels see it, less the channels: each box counts once a class."""
        return self.rois.shape[0] * self.classes, self.options.rows, self.options.columns

    def for_kernels(self, input: Tensor, launch: Launch) -> tuple[Tensor, Tensor | None, list[Any]]:
        """Rotated boxes get their cosines and sines in place of offsets."""
        dtype = working_dtype(input)
        rois = as_dense(self.rois, dtype)
        offset = None if self.offset is None else as_dense(self.offset, dtype)
        if self.options.kind == Kind.ROTATED:
            offset = rois.new_empty(rois.shape[0], 2)
            launch("roi_turns", rois, offset)
        return rois, offset, list(self.options)


def _align(
    rois: Tensor, size: Sequence[int], scale: float, ratio: int, mode: str, aligned: bool
) -> Boxes:
    kind = Kind.AVERAGE if mode == "avg" else Kind.MAXIMUM
    return Boxes(rois, None, Options(kind, size[0], size[1], scale, max(ratio, 0), aligned))


def _rotated(
    rois: Tensor, size: Sequence[int], scale: float, ratio: int, aligned: bool, clockwise: bool
) -> Boxes:
    options = Options(Kind.ROTATED, size[0], size[1], scale, max(ratio, 0), aligned, clockwise)
    return Boxes(rois, None, options)


def _pool(rois: Tensor, size: Sequence[int], scale: float) -> Boxes:
    return Boxes(rois, None, Options(Kind.POOL, size[0], size[1], scale))


def _deformable(
    rois: Tensor, offset: Tensor | None, size: Sequence[int], scale: float, ratio: int, gamma: float
) -> Boxes:
    options = Options(Kind.AVERAGE, size[0], size[1], scale, max(ratio, 0), True, offset_gain=gamma)
    return Boxes(rois, offset, options)


def _position_sensitive(
    rois: Tensor, offset: Tensor | None, scale: float, side: int, *rest: Any
) -> Boxes:
    _output_dim, groups, _parts, samples, gain = rest
    options = Options(
        Kind.POSITION_SENSITIVE, side, side, scale, samples, True, False, gain, groups
    )
    return Boxes(rois, offset, options)


_OPS: dict[str, Callable[..., Boxes]] = {
    "roi_align": _align,
    "roi_align_rotated": _rotated,
    "roi_pool": _pool,
    "deform_roi_pool": _deformable,
    "deform_psroi_pool": _position_sensitive,
}

# pool(input, boxes, output) fills the output.
Pool = Callable[[Tensor, Boxes, Tensor], None]
# gradients(grad, input, boxes, of the input?, of the offsets?) returns those two or None. The
# second is (any number, boxes, rows, columns, 2): terms of each bin's derivative by its x and y.
Gradients = Callable[[Tensor, Tensor, Boxes, bool, bool], tuple[Tensor | None, Tensor | None]]


def register(backend: Backend, pool: Pool, gradients: Gradients) -> None:
    for op, boxes_of in _OPS.items():
        forward, backward = (
            partial(_forward, pool, boxes_of),
            partial(_backward, gradients, boxes_of),
        )
        backend.register(op, forward, backward, partial(_refuse, boxes_of))


def _forward(pool: Pool, boxes_of: Callable[..., Boxes], input: Tensor, *args: Any) -> Tensor:
    boxes = boxes_of(*args)
    options = boxes.options
    channels = input.shape[1] // options.group_size**2
    output = new_output(input, (boxes.rois.shape[0], channels, options.rows, options.columns))
    pool(input, boxes, output)
    return output


def _backward(
    gradients: Gradients, boxes_of: Callable[..., Boxes], grad: Tensor, input: Tensor, *args: Any
) -> list[Tensor | None]:
    boxes, needs = boxes_of(*args[:-1]), args[-1]
    count, rows, columns = boxes.result_shape
    grad = grad.reshape(count, grad.shape[1] // boxes.classes, rows, columns)
    grad_input, terms = gradients(grad, input, boxes, needs[0], any(needs[1:]))
    if terms is None or boxes.offset is None:
        return [grad_input, None][: len(needs)]
    by_part = terms.sum(0).permute(0, 3, 1, 2)
    for axis in 2, 3:
        by_part = _sum_into_parts(by_part, axis, boxes.offset.shape[axis])
    return [grad_input, by_part.reshape(boxes.offset.shape)]


def _sum_into_parts(by_bin: Tensor, axis: int, parts: int) -> Tensor:
    """Adds up the bins that share an offset, in a fixed order."""
    bins = by_bin.shape[axis]
    if bins == parts:
        return by_bin
    part_of_bin = torch.arange(bins, device=by_bin.device) * parts // bins
    belongs = part_of_bin == torch.arange(parts, device=by_bin.device)[:, None]
    return torch.where(belongs, by_bin.movedim(axis, -1)[..., None, :], 0).sum(-1).movedim(-1, axis)


def _refuse(boxes_of: Callable[..., Boxes], input: Tensor, *args: Any) -> str | None:
    """Elements are counted in 64 bits; bins, pixels and channels in 32."""
    boxes = boxes_of(*args)
    images, channels, height, width = input.shape
    count, rows, columns = boxes.result_shape
    if count * rows * columns >= 2**30 or channels >= 2**18:
        return "it takes fewer than 2^30 bins and 2^18 channels"
    if height * width >= 2**30 or images * boxes.planes_an_image * (height + 1) >= 2**30:
        return "it takes fewer than 2^30 pixels an image, and as many rows in all"
    return None
