"""Farthest point sampling, in rounds that each make many picks and give the sequential result.

Each point has a key: its distance to the nearest pick, and its rank among ties. In a round, `pick`
takes the points whose keys are above some bound as candidates, and samples among those alone. Keys
only fall, so that is exact while the best candidate stays above the bound. `update` then lowers
the keys of all points by the new picks, in parallel.

A cloud's `state` starts as zeros, and holds the picks before its latest round, the picks after it,
and that round's bound.
"""

from __future__ import annotations

from typing import Any

import triton
import triton.language as tl

from cvops.backends.triton.core.language import kernel
from cvops.backends.triton.points._distances import (
    INFINITY_BITS,
    bits_of,
    key_of,
    span,
    squared_distances,
)

# No key of distance 0 is above the first of these, and no key at all is above the second.
_LOWEST_BOUND, _HIGHEST_BOUND = tl.constexpr(2**31 - 1), tl.constexpr(0x7F800001 << 32)
# Taking this from a key halves its squared distance.
_HALVING = tl.constexpr(2**55)
_LANES = tl.constexpr(2048)


@triton.jit
def _reverse_ten_bits(number: tl.tensor) -> tl.tensor:
    number = (number & 0x1F) << 5 | number >> 5 & 0x1F
    number = (number & 0x63) << 3 | number & 0x84 | number >> 3 & 0x63
    return (number & 0x129) << 1 | number & 0x84 | number >> 1 & 0x129


@triton.jit
def _tie_breaker(index: tl.tensor, BY_INDEX: tl.constexpr) -> tl.tensor:
    """Among ties, mmcv orders by the index's reversed low bits, and then by the index."""
    return (index if BY_INDEX else _reverse_ten_bits(index) << 21 | index >> 10) ^ 0x7FFFFFFF


@triton.jit
def _index_of(key: tl.tensor, BY_INDEX: tl.constexpr) -> tl.tensor:
    rank = key.to(tl.int32) ^ 0x7FFFFFFF
    return (rank if BY_INDEX else (rank & 0x1FFFFF) << 10 | _reverse_ten_bits(rank >> 21)).to(
        tl.int64
    )


@triton.jit
def _update(
    cloud: tl.tuple,
    old: tl.tensor,
    new: tl.tensor,
    first: tl.tensor,
    step: tl.tensor,
    COLUMNS: tl.constexpr,
    BY_INDEX: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Lowers keys by the picks from `old` to `new`, in the blocks from `first` by `step`."""
    points, keys, count, picks, first_row = cloud
    for start in range(first.to(tl.int64) * BLOCK, count, step * BLOCK):
        index = tl.minimum(start + tl.arange(0, BLOCK), count - 1)
        own = points + index * COLUMNS
        if old == 0:  # A point that is not finite is never picked.
            bits = tl.where(squared_distances(own, own, COLUMNS) == 0, INFINITY_BITS, 0)
        else:
            bits = (tl.load(keys + index) >> 32).to(tl.int32)
        for batch in range(old, new, 16):
            picked = tl.load(picks + tl.minimum(batch + tl.arange(0, 16), new - 1))
            picked = points + tl.maximum(picked.to(tl.int64) - first_row, 0) * COLUMNS
            distances = squared_distances(picked[:, None], own[None, :], COLUMNS)
            bits = tl.minimum(bits, tl.min(bits_of(distances), 0))
        key = key_of(bits, _tie_breaker(index.to(tl.int32), BY_INDEX))
        tl.store(keys + index, key, start + tl.arange(0, BLOCK) < count)


@triton.jit
def _choose_candidates(
    keys: tl.tensor, count: tl.tensor, bound: tl.tensor, chosen: tl.tensor, CANDIDATES: tl.constexpr
) -> Any:
    """Lowers the bound until about CANDIDATES keys are above it, and copies those to `chosen`."""
    lane = tl.arange(0, _LANES)
    counts, found = tl.zeros((_LANES,), tl.int32), 0
    too_low, step = tl.full((), -1, tl.int64), tl.full((), _HALVING, tl.int64)
    while (found < CANDIDATES // 2) & (bound > _LOWEST_BOUND):
        trial = tl.maximum(bound - step, _LOWEST_BOUND)
        trial = tl.where(trial > too_low, trial, too_low + (bound - too_low) // 2)
        above = tl.zeros_like(counts)
        for start in tl.range(0, count.to(tl.int64), _LANES, loop_unroll_factor=2):
            above += (tl.load(keys + start + lane, start + lane < count, 0) > trial).to(tl.int32)
        total = tl.sum(above)
        if total > CANDIDATES:
            too_low = trial
        else:
            bound, counts, found, step = trial, above, total, tl.minimum(2 * step, 64 * _HALVING)
    place = tl.cumsum(counts, 0) - counts
    for start in range(0, count.to(tl.int64), _LANES):
        key = tl.load(keys + start + lane, start + lane < count, 0)
        tl.store(chosen + place, key, key > bound)
        place += (key > bound).to(tl.int32)
    return bound, found


@kernel
def update(
    points: tl.tensor,
    keys: tl.tensor,
    picks: tl.tensor,
    state: tl.tensor,
    offsets: tl.tensor,
    pick_offsets: tl.tensor,
    count: tl.int32,
    wanted: tl.int32,
    COLUMNS: tl.constexpr,
    BY_INDEX: tl.constexpr,
) -> None:
    """The grid has an axis of clouds, and one of programs that share a cloud."""
    start, count = span(offsets, tl.program_id(0), count)
    first_pick, wanted = span(pick_offsets, tl.program_id(0), wanted)
    first_row = 0 if offsets is None else start
    cloud = points + start * COLUMNS, keys + start, count, picks + first_pick, first_row
    state += 3 * tl.program_id(0).to(tl.int64)
    old, new = tl.load(state), tl.maximum(tl.load(state + 1), 1)
    if (old < new) & (new < wanted):
        _update(cloud, old, new, tl.program_id(1), tl.num_programs(1), COLUMNS, BY_INDEX, 256)


@kernel
def pick(
    points: tl.tensor,
    keys: tl.tensor,
    picks: tl.tensor,
    state: tl.tensor,
    offsets: tl.tensor,
    pick_offsets: tl.tensor,
    count: tl.int32,
    wanted: tl.int32,
    chosen: tl.tensor,
    columns: tl.tensor,
    is_last: tl.int32,
    COLUMNS: tl.constexpr,
    BY_INDEX: tl.constexpr,
    CANDIDATES: tl.constexpr,
) -> None:
    """Runs a round on each cloud. The last launch runs all that remain, with their updates.

    `chosen` and `columns` are as large as `keys` and `points`, and take the candidates' own.
    """
    start, count = span(offsets, tl.program_id(0), count)
    first_pick, wanted = span(pick_offsets, tl.program_id(0), wanted)
    if (count == 0) | (wanted == 0):
        return
    points, keys, picks = points + start * COLUMNS, keys + start, picks + first_pick
    chosen, columns = chosen + start, columns + start * COLUMNS
    first_row, state = 0 if offsets is None else start, state + 3 * tl.program_id(0).to(tl.int64)
    new, bound = tl.load(state + 1), tl.load(state + 2)
    new, bound = tl.maximum(new, 1), tl.where(new == 0, _HIGHEST_BOUND, bound)
    old, lane = new, tl.arange(0, CANDIDATES)
    tl.store(picks, first_row)
    goes_on = (new < wanted) & (bound > _LOWEST_BOUND)
    while goes_on:
        bound, found = _choose_candidates(keys, count, bound, chosen, CANDIDATES)
        tl.debug_barrier()
        candidates = tl.load(chosen + lane, lane < found, _LOWEST_BOUND)
        own = points + _index_of(candidates, BY_INDEX) * COLUMNS
        for column in range(COLUMNS):
            tl.store(columns + column * found + lane, tl.load(own + column), lane < found)
        tl.debug_barrier()
        own, old, best = columns + tl.where(lane < found, lane, 0), new, tl.max(candidates)
        bits, tie_breakers = (candidates >> 32).to(tl.int32), candidates.to(tl.int32)
        while (new < wanted) & (best > bound):
            index = _index_of(best, BY_INDEX)
            tl.store(picks + new, first_row + index)
            distances = squared_distances(points + index * COLUMNS, own, COLUMNS, found)
            bits = tl.minimum(bits, bits_of(distances))
            new, best = new + 1, tl.max(key_of(bits, tie_breakers))
        goes_on = (new < wanted) & (bound > _LOWEST_BOUND) & (is_last != 0)
        if goes_on:
            tl.debug_barrier()
            cloud = points, keys, count, picks, first_row
            _update(cloud, old, new, tl.zeros_like(old), 1, COLUMNS, BY_INDEX, 1024)
            tl.debug_barrier()
    tl.debug_barrier()  # Every thread must have read the state.
    tl.store(state, old)
    tl.store(state + 1, new)
    tl.store(state + 2, bound)
