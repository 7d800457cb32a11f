"""Declines the calls of torchvision's ops that lie outside what cvops' ops take."""

from __future__ import annotations

from math import inf
from typing import Any

from torch import Tensor

from cvops.compat import Declined
from cvops.ops.roi._roi import MAX_MAP_SIDE, MAX_OUTPUT_SIDE, MAX_SAMPLING_RATIO
from cvops.registry.checks import FLOAT_DTYPES


def is_float_matrix(value: Any, columns: int) -> bool:
    return (
        isinstance(value, Tensor)
        and value.dim() == 2
        and value.shape[1] == columns
        and value.dtype in FLOAT_DTYPES
    )


def check_not_arrays(*sizes: Any) -> None:
    for size in sizes:
        if getattr(size, "ndim", 0):
            raise Declined("a size is given as an array")


def check_pooling(
    input: Tensor, boxes: Any, output_size: Any, spatial_scale: Any, sampling_ratio: Any = 0
) -> None:
    shape = input.shape
    if len(shape) != 4 or input.dtype not in FLOAT_DTYPES:
        raise Declined("its input is not a batch of floating-point maps")
    if isinstance(boxes, (list, tuple)):
        are_boxes = len(boxes) > 0 and all(is_float_matrix(each, 4) for each in boxes)
    else:
        are_boxes = is_float_matrix(boxes, 5)
    if not are_boxes:
        raise Declined("its boxes are not floating-point rows of coordinates")
    check_not_arrays(output_size)
    sides = output_size if isinstance(output_size, (list, tuple)) else (output_size, output_size)
    if not (
        len(sides) == 2
        and 1 <= sides[0] <= MAX_OUTPUT_SIDE
        and 1 <= sides[1] <= MAX_OUTPUT_SIDE
        and shape[2] <= MAX_MAP_SIDE
        and shape[3] <= MAX_MAP_SIDE
        and sampling_ratio <= MAX_SAMPLING_RATIO
        and -inf < spatial_scale < inf
    ):
        raise Declined("a size or the scale is beyond cvops' limits")
