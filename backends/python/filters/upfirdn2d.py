from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import product
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from cvops.backends.python import backend
from cvops.backends.python.core._fused import Fused
from cvops.backends.python.core._layout import like
from cvops.backends.python.core._wide import has_float64
from cvops.registry.tensors import reshaped

# Upsampling takes a convolution for each place within a cell, unless a cell has more than this.
_MOST_PHASES = 16


def spread(input: Tensor, up: Sequence[int], padding: Sequence[int]) -> Tensor:
    """Upsamples by inserting zeros after each pixel, and then pads or crops."""
    cells = F.pad(input[:, :, :, None, :, None], (0, up[0] - 1))
    # Rows are concatenated, because older torch cannot pad a tensor that has an empty axis.
    if up[1] > 1:
        cells = torch.cat([cells, *[torch.zeros_like(cells)] * (up[1] - 1)], 3)
    # Both axes are reshaped at once. With a single computed size, onnxruntime would replace it by
    # -1, which is ambiguous for an empty batch.
    images, channels, height, up_y, width, up_x = cells.shape
    padded = F.pad(
        cells.reshape(images, channels, height * up_y, width * up_x),
        [max(margin, 0) for margin in padding],
    )
    left, right, top, bottom = (max(-margin, 0) for margin in padding)
    return padded[:, :, top : padded.shape[2] - bottom, left : padded.shape[3] - right]


def summing_dtype(input: Tensor, filter_is_trained: bool) -> torch.dtype:
    """Chooses the dtype of the sums.

    A trained tap's gradient sums over every pixel, so it takes float64 on the CPU, where that is
    cheap.
    """
    if filter_is_trained and input.is_cpu and has_float64(input.device):
        return torch.float64
    return torch.promote_types(input.dtype, torch.float32)


def filtered(
    correlate: Callable[..., Tensor],
    maps: Tensor,
    filter: Tensor,
    down: Sequence[int],
    flip_filter: bool,
    gain: float,
) -> Tensor:
    """Filters and downsamples with `correlate(maps, 2-D taps, row stride, column stride)`.

    A 1-D filter is separable, and takes one call for each axis.
    """
    taps = filter if flip_filter else filter.flip(list(range(filter.dim())))
    if taps.dim() == 2:
        return correlate(maps, taps * gain, down[1], down[0])
    return correlate(correlate(maps, taps[None], 1, down[0]), taps[:, None] * gain, down[1], 1)


def _correlate(maps: Tensor, taps: Tensor, *stride: int, padding: Sequence[int] = (0, 0)) -> Tensor:
    channels = maps.shape[1]
    weight = taps.repeat(channels, 1, 1, 1)
    return F.conv2d(maps.contiguous(), weight, None, stride, tuple(padding), groups=channels)


def _definition(
    maps: Tensor,
    filter: Tensor,
    up: Sequence[int],
    down: Sequence[int],
    padding: Sequence[int],
    flip_filter: bool,
    gain: float,
) -> Tensor:
    # An extra channel makes this a depthwise convolution even for C = 1, and CUDA never runs those
    # in TF32.
    maps = F.pad(spread(maps, up, padding), (0, 0, 0, 0, 0, 1))
    maps = filtered(_correlate, maps, filter, down, flip_filter, gain)
    return maps[:, :-1].clone(memory_format=torch.contiguous_format)


class _Axis(NamedTuple):
    """How one axis is resampled, given the padding before it and the length of the result."""

    up: int
    down: int
    before: int
    length: int

    def phase(self, place: int) -> tuple[slice, _Axis]:
        """Returns the taps that meet pixels, and not zeros, at one place in each upsampled cell."""
        cells, first_tap = divmod(self.before - place, self.up)
        length = (self.length - place + self.up - 1) // self.up
        return slice(first_tap, None, self.up), _Axis(1, 1, cells, length)

    def margin(self, size: int, taps: int) -> tuple[int, slice]:
        """Returns a padding for both ends, and which of the convolution's results are wanted."""
        after = (self.length - 1) * self.down + taps - size - self.before
        skipped = -(-max(after - self.before, -self.before, 0) // self.down)
        return self.before + skipped * self.down, slice(skipped, skipped + self.length)


def _resample(maps: Tensor, taps: Tensor, y: _Axis, x: _Axis) -> Tensor:
    """Correlates with 2-D taps, without making the upsampled and padded maps."""
    if y.up == x.up == 1:
        padding, wanted = zip(*map(_Axis.margin, (y, x), maps.shape[2:], taps.shape))
        return _correlate(maps, taps, y.down, x.down, padding=padding)[(..., *wanted)]
    result = maps.new_empty(*maps.shape[:2], y.length, x.length)
    for row, column in product(range(min(y.up, y.length)), range(min(x.up, x.length))):
        (rows, in_y), (columns, in_x) = y.phase(row), x.phase(column)
        used = taps[rows, columns]
        phase = _resample(maps, used, in_y, in_x) if used.numel() else 0
        result[:, :, row :: y.up, column :: x.up] = phase
    return result


def _axes(maps: Tensor, filter: Tensor, *geometry: Sequence[int]) -> tuple[_Axis, _Axis]:
    up, down, padding = geometry

    def axis(i: int) -> _Axis:
        before, after = padding[2 * i : 2 * i + 2]
        taps = filter.shape[-1 if i == 0 else 0]
        length = (maps.shape[3 - i] * up[i] + before + after - taps) // down[i] + 1
        return _Axis(up[i], down[i], before, length)

    return axis(1), axis(0)


def _forward(
    maps: Tensor,
    filter: Tensor,
    up: Sequence[int],
    down: Sequence[int],
    padding: Sequence[int],
    flip_filter: bool,
    gain: float,
) -> Tensor:
    phases = up[0] * up[1]
    has_phases = phases == 1 or (phases <= _MOST_PHASES and down[0] == down[1] == 1)
    if not has_phases or maps.shape[1] == 1:
        return _definition(maps, filter, up, down, padding, flip_filter, gain)
    taps = filter if flip_filter else filter.flip(list(range(filter.dim())))
    (y, x), maps = _axes(maps, filter, up, down, padding), maps.contiguous()
    if taps.dim() == 1:
        maps = _resample(maps, taps[None], _Axis(1, 1, 0, maps.shape[2]), x)
        taps, x = taps[:, None], _Axis(1, 1, 0, x.length)
    result = _resample(maps.contiguous(), taps * gain, y, x).contiguous()
    return reshaped(result, result.shape)


def _backward(
    grad: Tensor,
    needs: Sequence[bool],
    maps: Tensor,
    filter: Tensor,
    up: Sequence[int],
    down: Sequence[int],
    padding: Sequence[int],
    flip_filter: bool,
    gain: float,
) -> list[Tensor]:
    """The adjoint is the same op, with the filter flipped and the two factors exchanged."""
    margins = []
    for i, axis in enumerate(reversed(_axes(maps, filter, up, down, padding))):
        after = (maps.shape[3 - i] - 1) * axis.up + 1 - axis.length * axis.down + axis.before
        margins += [filter.shape[-1 if i == 0 else 0] - 1 - axis.before, after]
    return [_forward(grad, filter, down, up, margins, not flip_filter, gain)]


_with_fixed_filter = Fused(_definition, _forward, _backward, is_linear=True)


def forward(
    input: Tensor,
    filter: Tensor,
    up: Sequence[int],
    down: Sequence[int],
    padding: Sequence[int],
    flip_filter: bool,
    gain: float,
) -> Tensor:
    dtype = summing_dtype(input, filter.requires_grad)
    # The adjoint would upsample by `down`, which only pays for the usual small factors.
    is_usual = not filter.requires_grad and down[0] * down[1] <= _MOST_PHASES
    resample = _with_fixed_filter if is_usual else _definition
    geometry = up, down, padding, flip_filter, gain
    return like(input, resample(input.to(dtype), filter.to(dtype), *geometry))


backend.register("upfirdn2d", forward)
