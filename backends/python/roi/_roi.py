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
from torch import Tensor

from cvops.backends.python.core._chunks import chunk_size
from cvops.backends.python.core._rows import index_dtype, weighted_rows
from cvops.registry.tensors import can_read

# A box that reaches further than this, in pixels of the map, is ignored.
MAX_COORDINATE = 2**22
# Where a long bin is trimmed to the map, this many extra samples at each end allow for rounding.
_MARGIN = 6
# A CPU holds about this many numbers at once, which bounds a forward pass's memory.
_CHUNK = 2**23
# An entry of a weighted sum takes about this many numbers, for its index and its weight.
_NUMBERS_PER_ENTRY = 8
# If boxes times samples per bin is at most this, grouping the boxes by size does not pay on a CPU.
_FEW_SAMPLES = 2**11


class Taps(NamedTuple):
    """The pixels along y or x that each bin sums, on that axis's sample axis."""

    exists: Tensor
    pixels: Tensor
    weights: Tensor


class Planes:
    """Feature maps (planes, C, H, W) as a table with a row for each pixel."""

    def __init__(self, maps: Tensor) -> None:
        self.count, self.channels, self.height, self.width = maps.shape
        self.dtype = torch.promote_types(maps.dtype, torch.float32)
        pixels = self.count * self.height * self.width
        self.table = maps.permute(0, 2, 3, 1).reshape(pixels, self.channels).to(self.dtype)

    def index(self, plane: Tensor, row: Tensor, column: Tensor) -> Tensor:
        integers = index_dtype(self.table.shape[0])
        return ((plane * self.height + row) * self.width).to(integers) + column.to(integers)

    def covers(self, y: Tensor, x: Tensor) -> Tensor:
        return is_near(y, self.height) & is_near(x, self.width)

    def _corners(self, plane: Tensor, y: Tensor, x: Tensor, keep: Tensor) -> list[Tensor]:
        """Returns the index, weights and `keep` of each point's corners, in a last axis of four."""
        (rows, a), (columns, b) = _neighbours(y, self.height), _neighbours(x, self.width)
        index = self.index(plane[..., None, None], rows[..., None], columns[..., None, :])
        weights = a[..., None] * b[..., None, :]
        return [index.reshape(*keep.shape, 4), weights.reshape(*keep.shape, 4), keep[..., None]]

    def interpolate(self, plane: Tensor, y: Tensor, x: Tensor, keep: Tensor) -> Tensor:
        """Clamps the points into the map, and samples it bilinearly there, with channels last.

        Where `keep` is false it reads zeros, never NaN.
        """
        corners = self._corners(plane, y, x, keep)
        return weighted_rows(self.table, *(each[..., None, :] for each in corners))

    def sum_samples(self, plane: Tensor, y: Tensor, x: Tensor, keep: Tensor) -> Tensor:
        """Sums what `interpolate` gives over each bin's samples."""
        corners = self._corners(plane, y, x, keep)
        return weighted_rows(self.table, *(_merge_axes(each) for each in corners))

    def sum_taps(self, plane: Tensor, down: Taps, across: Taps) -> Tensor:
        """Sums each bin's pixels, where a pixel's weight is its row's times its column's."""

        def add_up(in_y: Tensor, in_x: Tensor, plane: Tensor, *taps: Tensor) -> Tensor:
            rows, a, columns, b = taps
            entries = self.index(plane, rows, columns), a * b, in_y & in_x
            return weighted_rows(self.table, *(_merge_axes(each[..., None]) for each in entries))

        tensors = down.exists, across.exists, plane, *down[1:], *across[1:]
        return by_size(add_up, _NUMBERS_PER_ENTRY + self.channels // 64, *tensors)

    def numbers_per_sample(self, is_summed: bool) -> int:
        """Estimates the memory of `sum_samples`, or else of `interpolate`."""
        return 4 * _NUMBERS_PER_ENTRY + (self.channels // 64 if is_summed else 2 * self.channels)


def _merge_axes(x: Tensor) -> Tensor:
    """Merges the two sample axes of a tensor that has a sixth axis."""
    return x.reshape(*x.shape[:3], x.shape[3] * x.shape[4], x.shape[5])


def is_near(position: Tensor, size: int, border: float = 1) -> Tensor:
    """Returns whether each position along an axis is within `border` of the outermost pixels."""
    if isinstance(size, int) and size == 0:
        return torch.zeros_like(position, dtype=torch.bool)
    return (position >= -border) & (position <= size - 1 + border)


def _neighbours(position: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Returns the two pixels around each position along one axis, and their bilinear weights.

    They are in a new last axis. At an integer position i, the derivative is that of the interval
    from i to i + 1.
    """
    position = torch.where(position >= 0, position, 0)
    position = torch.where(position < size - 1, position, size - 1)
    low = position.detach().floor()
    fraction, pixel, axis = position - low, low.long(), low.dim()
    pixels = torch.stack([pixel, pixel + (pixel < size - 1)], axis)
    return pixels, torch.stack([1 - fraction, fraction], axis)


def bilinear_taps(axis: int, positions: Tensor, keep: Tensor, size: int) -> Taps:
    """Returns two taps for each sample along y (axis 1) or x (axis 2)."""
    pixels, weights = _neighbours(torch.where(keep, positions, 0), size)
    shape = list(keep.shape)
    shape[axis + 2] = shape[axis + 2] * 2
    return Taps(*(x.reshape(shape) for x in (torch.stack([keep, keep], 5), pixels, weights)))


def merged_taps(axis: int, taps: Taps, size: int) -> Taps:
    """Adds up the taps of each pixel, for samples that are at most a pixel apart.

    Such samples share most of their pixels, so this about halves the taps along each axis.
    """
    first = torch.where(taps.exists, taps.pixels, size).amin(axis + 2, keepdim=True)
    places = torch.where(taps.exists, taps.pixels - first, 0)
    pixels = first + count_along(axis + 2, longest(places + 1, size + 1), first)
    zeros = torch.zeros_like(pixels, dtype=taps.weights.dtype)
    reads = zeros.scatter_add(axis + 2, places, taps.exists.to(zeros.dtype))
    weights = zeros.scatter_add(axis + 2, places, torch.where(taps.exists, taps.weights, 0))
    return Taps(reads > 0, pixels, weights)


def range_taps(axis: int, first: Tensor, end: Tensor, size: int) -> Taps:
    """Returns a tap of weight 1 for each pixel from `first` to before `end`."""
    start, stop = first.long(), end.long()
    pixels = start + count_along(axis + 2, longest(stop - start, size + 1), start)
    return Taps(pixels < stop, pixels, torch.ones_like(pixels, dtype=first.dtype))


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


def average(planes: Planes, plane: Tensor, y: Axis, x: Axis, is_adaptive: bool) -> Tensor:
    """Returns the mean of each bin's bilinear samples, which lie on an upright grid."""

    def taps(axis: int, samples: Axis, size: int) -> Taps:
        keep = samples.exists & is_near(samples.positions, size)
        found = bilinear_taps(axis, samples.positions, keep, size)
        found = merged_taps(axis, found, size) if is_adaptive else found
        return found._replace(weights=found.weights / samples.samples.clamp(min=1))

    return planes.sum_taps(plane, taps(1, y, planes.height), taps(2, x, planes.width))


def _in_chunks(pool: Callable[..., Tensor], numbers_per_sample: int, *tensors: Tensor) -> Tensor:
    """Computes `pool(*tensors)` a few boxes at a time, to bound its memory."""
    samples = math.prod(max(sizes) for sizes in zip(*(each.shape[1:] for each in tensors)))
    boxes = max(1, chunk_size(_CHUNK, tensors[0], 8) // max(1, samples * numbers_per_sample))
    if boxes >= len(tensors[0]):
        return pool(*tensors)
    firsts = range(0, len(tensors[0]), boxes)
    return torch.cat([pool(*(each[i : i + boxes] for each in tensors)) for i in firsts])


def by_size(
    pool: Callable[..., Tensor], numbers_per_sample: int, in_y: Tensor, in_x: Tensor, *rest: Tensor
) -> Tensor:
    """Computes `pool(in_y, in_x, *rest)` on buckets of similar boxes, which need little padding.

    `in_y` and `in_x` mark the samples that exist. `numbers_per_sample` estimates the pool's memory.
    """
    tensors = in_y, in_x, *rest
    if not all(map(can_read, tensors)):
        return pool(*tensors)
    boxes, longest_y, longest_x = in_y.shape[0], in_y.shape[3], in_x.shape[4]
    # On an accelerator, launching a small bucket costs more than padding it.
    least = 1 if in_y.is_cpu else 8
    is_small = boxes * longest_y * longest_x <= chunk_size(_FEW_SAMPLES, in_y, 64)
    if is_small or max(longest_y, longest_x) <= max(least, 4):
        return _in_chunks(pool, numbers_per_sample, *tensors)
    # A box's bucket is given by its last samples along y and x, rounded up to powers of 2.
    lengths = [
        (exists * (count_along(axis, exists.shape[axis], exists.long()) + 1)).amax((1, 2, 3, 4))
        for axis, exists in ((3, in_y), (4, in_x))
    ]
    rows, columns = torch.stack(lengths).cpu().clamp(min=least).float().log2().ceil().long()
    buckets, order = (rows * 64 + columns).sort(stable=True)
    buckets, counts = buckets.unique_consecutive(return_counts=True)
    order, results = order.to(in_y.device), []
    for bucket, count, end in zip(buckets.tolist(), counts.tolist(), counts.cumsum(0).tolist()):
        group = (x[:, :, :, : 2 ** (bucket // 64), : 2 ** (bucket % 64)] for x in tensors)
        members = [x.index_select(0, order[end - count : end]) for x in group]
        results.append(_in_chunks(pool, numbers_per_sample, *members))
    return torch.cat(results).index_select(0, order.argsort())


def as_result(pooled: Tensor, image: Tensor, dtype: torch.dtype) -> Tensor:
    """Turns (K, ph, pw, C) into (K, C, ph, pw), with NaN for a box whose image is out of range."""
    pooled = torch.where(image[..., 0] >= 0, pooled, math.nan)
    return pooled.permute(0, 3, 1, 2).to(dtype).clone(memory_format=torch.contiguous_format)
