"""Moving the channels of maps to the end and back, several times as fast as torch copies them."""

from __future__ import annotations

import math

from torch import Tensor

from cvops.backends.common.core.memory import new_output
from cvops.backends.common.core.native import as_portable, launch


def _transposed(source: Tensor, rows: int, columns: int, shape: tuple[int, ...]) -> Tensor:
    target, count = new_output(source, shape), len(source)
    if target.numel():
        launch("transposed", source.view(count, rows, columns), target.view(count, columns, rows))
    return target


def channels_last(maps: Tensor) -> Tensor:
    """From (N, C, H, W) to a dense (N, H, W, C), in `as_portable`'s dtype. It may be a view."""
    view = maps.permute(0, 2, 3, 1)
    if view.is_contiguous():
        return as_portable(view)
    return _transposed(as_portable(maps), maps.shape[1], math.prod(maps.shape[2:]), view.shape)


def channels_first(rows: Tensor) -> Tensor:
    """The reverse, of a dense tensor in such a dtype. It is always new."""
    images, height, width, channels = rows.shape
    return _transposed(rows, height * width, channels, (images, channels, height, width))


def as_gradient_of(maps: Tensor, rows: Tensor) -> Tensor:
    """The same, but no copy if those maps have their channels last."""
    return rows.permute(0, 3, 1, 2) if maps.stride(1) == 1 else channels_first(rows)
