"""Conversions between NCHW and NHWC, several times as fast as torch's own copies."""

from __future__ import annotations

import math

from torch import Tensor

from cvops.backends.common.core.memory import new_output
from cvops.backends.common.core.native import as_portable, launch


def _transposed(source: Tensor, rows: int, columns: int, shape: tuple[int, ...]) -> Tensor:
    """Returns a new tensor of `shape` with each (rows, columns) matrix of `source` transposed."""
    target, count = new_output(source, shape), len(source)
    if target.numel():
        launch("transposed", source.view(count, rows, columns), target.view(count, columns, rows))
    return target


def channels_last(maps: Tensor) -> Tensor:
    """Converts (N, C, H, W) to a contiguous (N, H, W, C), in the dtype that `as_portable` gives.

    The result is a view if `maps` already has that layout and dtype.
    """
    view = maps.permute(0, 2, 3, 1)
    if view.is_contiguous():
        return as_portable(view)
    return _transposed(as_portable(maps), maps.shape[1], math.prod(maps.shape[2:]), view.shape)


def channels_first(rows: Tensor) -> Tensor:
    """Converts (N, H, W, C) to a new, contiguous (N, C, H, W).

    The input must be contiguous and have a dtype that `as_portable` gives.
    """
    images, height, width, channels = rows.shape
    return _transposed(rows, height * width, channels, (images, channels, height, width))


def as_gradient_of(maps: Tensor, rows: Tensor) -> Tensor:
    """Converts the (N, H, W, C) gradient `rows` to (N, C, H, W), in the layout of `maps`.

    If `maps` is channels-last, the result is a view and costs no copy.
    """
    return rows.permute(0, 3, 1, 2) if maps.stride(1) == 1 else channels_first(rows)
