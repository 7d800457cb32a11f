"""The sampling that the RoI ops share.

The headers in backends/common/roi round each coordinate in the same steps as this file does, so
that all backends choose the same samples.

Tensors over samples have the axes (box, bin row, bin column, sample row, sample column). An axis
has length 1 where the values do not depend on it. Nothing here uses `split` or `unbind`, whose
results torch's lazy device cannot differentiate.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from cvops.registry.tensors import can_read

# A box that reaches further than this, in pixels of the map, is ignored.
MAX_COORDINATE = 2**22
# Where a long bin is trimmed to the map, this many extra samples at each end allow for rounding.
_MARGIN = 6
# At most about this many elements are gathered at once, which bounds a forward pass's memory.
_CHUNK = 2**25
# If boxes times samples per bin is at most this, grouping the boxes by size does not pay.
_FEW_SAMPLES = 2**11


class Planes:
    """Feature maps (planes, C, H, W) as a table of pixels, whose last row is zeros."""

    def __init__(self, maps: Tensor) -> None:
        self.count, self.channels, self.height, self.width = maps.shape
        self.dtype = torch.promote_types(maps.dtype, torch.float32)
        self._zero_row = self.count * self.height * self.width
        rows = maps.permute(0, 2, 3, 1).reshape(self._zero_row, self.channels).to(self.dtype)
        self._table = torch.cat([rows, rows.new_zeros(1, self.channels)])

    def read(self, plane: Tensor, row: Tensor, column: Tensor, keep: Tensor) -> Tensor:
        """Gathers pixels, with channels last. Where `keep` is false it reads zeros, never NaN."""
        index = ((plane * self.height + row) * self.width + column).clamp(min=0)
        # The upper bound uses `where`, because on CUDA `clamp` rejects a size that is being traced.
        index = torch.where(keep & (index < self._zero_row), index, self._zero_row)
        # The gradient of `embedding` sums in a fixed order on any device, unlike that of indexing.
        # On CUDA it writes out of bounds if there are no channels, so that case uses indexing.
        return F.embedding(index, self._table) if self.channels else self._table[index]

    def covers(self, y: Tensor, x: Tensor, border: float = 1) -> Tensor:
        """Returns whether each point is within `border` of the outermost pixels."""
        bottom, right = self.height - 1 + border, self.width - 1 + border
        return (y >= -border) & (y <= bottom) & (x >= -border) & (x <= right)

    def interpolate(self, plane: Tensor, y: Tensor, x: Tensor, keep: Tensor) -> Tensor:
        """Clamps the points into the map, and samples it bilinearly there."""
        rows, columns = _neighbours(y, keep, self.height), _neighbours(x, keep, self.width)
        corners = [(row, column, a * b) for row, a in rows for column, b in columns]
        row, column, weight = map(torch.stack, zip(*corners))
        terms = self.read(plane, row, column, keep) * weight[..., None]
        return terms[0] + terms[1] + terms[2] + terms[3]


def _neighbours(position: Tensor, keep: Tensor, size: int) -> list[tuple[Tensor, Tensor]]:
    """Returns the two pixels around each position along one axis, with their bilinear weights.

    At an integer position i, the derivative is that of the interval from i to i + 1.
    """
    position = torch.where(keep & (position >= 0), position, 0)
    position = torch.where(position < size - 1, position, size - 1)
    low = position.detach().floor()
    fraction, pixel = position - low, low.long()
    return [(pixel, 1 - fraction), (torch.where(pixel < size - 1, pixel + 1, pixel), fraction)]


def columns_of(rois: Tensor, dtype: torch.dtype) -> Sequence[Tensor]:
    """Splits the boxes into detached columns of shape (K, 1, 1, 1, 1)."""
    rois = rois.detach().to(dtype)
    return [rois[:, i, None, None, None, None] for i in range(rois.shape[1])]


def image_of(index: Tensor, images: int) -> Tensor:
    """Truncates each box's image index, and returns -1 for one that is out of range."""
    return torch.where((index > -1) & (index < images), index, -1).long()


def usable(image: Tensor, *coordinates: Tensor) -> Tensor:
    """Returns whether each box has a valid image and coordinates within `MAX_COORDINATE`."""
    return (image >= 0) & (torch.stack(coordinates).abs() <= MAX_COORDINATE).all(0)


def round_away_from_zero(x: Tensor) -> Tensor:
    whole = x.abs().floor()  # TorchScript's ONNX exporter has no `trunc`
    return x.sign() * (whole + (2 * (x.abs() - whole)).floor())


def divide(dividend: Tensor, divisor: int) -> Tensor:
    """Divides with correct rounding. With a scalar divisor, CUDA multiplies by the reciprocal."""
    return dividend / torch.full_like(dividend, divisor)


def count_along(axis: int, count: int, like: Tensor) -> Tensor:
    """Returns `arange(count)` along one of the five sample axes."""
    numbers = torch.arange(count, dtype=like.dtype, device=like.device)
    return numbers.view([count if i == axis else 1 for i in range(5)])


def longest(lengths: Tensor, bound: int) -> int:
    """Returns the largest length, clamped to 1..`bound`, or `bound` if values cannot be read."""
    if not can_read(lengths):
        return bound
    return max(1, min(bound, int(lengths.max()))) if lengths.numel() else 1


class Axis(NamedTuple):
    """The samples of every bin along y or x."""

    positions: Tensor
    # This is false for the padding of a box that has fewer samples than others.
    exists: Tensor
    # This counts the samples of a whole bin, including any that `positions` leaves out.
    samples: Tensor


def lay_samples(
    axis: int,
    start: Tensor,
    extent: Tensor,
    bins: int,
    sampling_ratio: int,
    live: Tensor,
    map_start: Tensor | float,
    map_length: int,
    shift: Tensor | None = None,
) -> Axis:
    """Places the samples of every bin along y (axis 1) or x (axis 2).

    `live` marks the valid boxes. With adaptive sampling, a bin that is longer than the map keeps
    only the samples near the map, since the others are zero.
    """
    bin_size = divide(torch.where(live, extent, 0), bins)
    origin = torch.where(live, start, 0) + count_along(axis, bins, start) * bin_size
    if shift is not None:
        origin = origin + shift
    if sampling_ratio > 0:
        samples = torch.full_like(bin_size, sampling_ratio)
        step, index = bin_size / samples, count_along(axis + 2, sampling_ratio, start)
    else:
        samples = bin_size.ceil().clamp(min=0)
        step = bin_size / samples.clamp(min=1)
        count = longest(samples, map_length + 2 * _MARGIN)
        first = ((map_start - origin.detach()) / step).nan_to_num(0).floor() - _MARGIN
        first = torch.minimum(first, samples - count).clamp(min=0)
        index = first + count_along(axis + 2, count, start)
    return Axis(origin + (index + 0.5) * step, live & (index < samples), samples)


def largest(candidates: Tensor, exists: Tensor) -> Tensor:
    """Returns each bin's first maximum. NaN beats every number, and an empty bin gives 0."""
    values, (rows, columns), samples = candidates.detach(), candidates.shape[3:5], (3, 4)
    exists = exists[..., None]
    is_nan = exists & values.isnan()
    best = torch.where(exists & ~is_nan, values, -math.inf).amax(samples, keepdim=True)
    has_nan = is_nan.to(values.dtype).amax(samples, keepdim=True) > 0
    sample_index = torch.arange(rows * columns, device=values.device).view(rows, columns, 1)
    tied = torch.where(
        is_nan | (exists & (values == best) & ~has_nan), sample_index, rows * columns
    )
    return torch.where(sample_index == tied.amin(samples, keepdim=True), candidates, 0).sum(samples)


def in_chunks(pool: Callable[..., Tensor], planes: Planes, *tensors: Tensor) -> Tensor:
    """Computes `pool(*tensors)` a few boxes at a time, to bound its memory."""
    if not can_read(tensors[0]):
        return pool(*tensors)
    samples = math.prod(torch.broadcast_shapes(*(each.shape[1:] for each in tensors)))
    boxes = max(1, _CHUNK // max(1, 4 * samples * planes.channels))
    firsts = range(0, max(1, len(tensors[0])), boxes)
    return torch.cat([pool(*(each[i : i + boxes] for each in tensors)) for i in firsts])


def by_size(
    pool: Callable[..., Tensor], planes: Planes, in_y: Tensor, in_x: Tensor, *rest: Tensor
) -> Tensor:
    """Runs `in_chunks` on buckets of similar boxes, so that small boxes need little padding.

    `in_y` and `in_x` mark the samples that exist, which come first along their axis.
    """
    tensors = in_y, in_x, *rest
    boxes, longest_y, longest_x = in_y.shape[0], in_y.shape[3], in_x.shape[4]
    if not can_read(in_y) or boxes * longest_y * longest_x <= _FEW_SAMPLES:
        return in_chunks(pool, planes, *tensors)
    # A box's bucket is given by its sample counts along y and x, rounded up to powers of 2.
    rows, columns = (
        x.any(1).any(1).sum((1, 2)).clamp(min=1).log2().ceil().long() for x in (in_y, in_x)
    )
    buckets, order, results = (rows * 64 + columns).cpu(), [], []
    for bucket in map(int, buckets.unique()):
        order.append(members := (buckets == bucket).nonzero()[:, 0].to(in_y.device))
        group = (x[:, :, :, : 2 ** (bucket // 64), : 2 ** (bucket % 64)] for x in tensors)
        results.append(in_chunks(pool, planes, *(x.index_select(0, members) for x in group)))
    return torch.cat(results).index_select(0, torch.cat(order).argsort())


def as_result(pooled: Tensor, image: Tensor, dtype: torch.dtype) -> Tensor:
    """Turns (K, ph, pw, C) into (K, C, ph, pw), with NaN for a box whose image is out of range."""
    pooled = torch.where(image[..., 0] >= 0, pooled, math.nan)
    return pooled.permute(0, 3, 1, 2).to(dtype).clone(memory_format=torch.contiguous_format)
