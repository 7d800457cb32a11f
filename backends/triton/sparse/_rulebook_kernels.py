"""Rulebooks, by a hash set of keys. A site's key is its linear index in the dense grid.

The set has 2^bits slots, which start as -1. Along a key's probes, every slot before its own holds a
larger key. So insertion needs only an atomic maximum, and a search ends at the first smaller key.

The kernels that search take an entry for each row of `indices` and each tap. The entry's site is in
a grid of `batch` scenes with up to four sides.
"""

from __future__ import annotations

from typing import Any

import triton
import triton.language as tl

from cvops.backends.triton.core.language import kernel

# The probes of a key are this far apart. It is odd, so they reach every slot.
_PROBE = tl.constexpr(9)
_MULTIPLIER = tl.constexpr(0x2545F4914F6CDD1D)


@triton.jit
def _first_slot(key: tl.tensor, bits: tl.tensor) -> tl.tensor:
    """Keeps runs of eight keys adjacent, since a row's taps look up adjacent cells."""
    mixed = (key >> 3) * _MULTIPLIER
    return ((mixed ^ mixed >> 32) * _MULTIPLIER >> 64 - bits) + (key & 7)


@triton.jit
def _find(slots: tl.tensor, bits: tl.tensor, key: tl.tensor) -> tl.tensor:
    """Returns the slot of each key, or -1. A negative key is never found."""
    slot, last = _first_slot(key, bits), (1 << bits.to(tl.int64)) - 1
    found = tl.load(slots + (slot & last), key >= 0, -2)
    while tl.max((found > key).to(tl.int32)) > 0:
        slot = tl.where(found > key, slot + _PROBE, slot)
        found = tl.load(slots + (slot & last), found > key, found)
    return tl.where(found == key, slot & last, -1)


@triton.jit
def _add(slots: tl.tensor, bits: tl.tensor, key: tl.tensor) -> None:
    """Of two keys that meet in a slot, the smaller moves on."""
    slot, last = _first_slot(key, bits), (1 << bits.to(tl.int64)) - 1
    while tl.max((key >= 0).to(tl.int32)) > 0:
        found = tl.atomic_max(slots + (slot & last), key, key >= 0, sem="relaxed")
        key = tl.where((key < 0) | (found == key), -1, tl.minimum(found, key))
        slot += _PROBE


@kernel
def search(
    indices: tl.tensor,
    slots: tl.tensor,
    table: tl.tensor,
    owners: tl.tensor,
    rows: tl.int32,
    bits: tl.int32,
    batch: tl.int32,
    side0: tl.int32,
    side1: tl.int32,
    side2: tl.int32,
    side3: tl.int32,
    STEP: tl.constexpr,
    TAPS: tl.constexpr,
    KERNEL: tl.constexpr,
    STRIDE: tl.constexpr,
    PADDING: tl.constexpr,
    DILATION: tl.constexpr,
    IS_TRANSPOSED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Does one STEP for the site that each tap leads to from each row.

    "add" puts the sites into the set. "claim" then stores the lowest row of each after the set, as
    a maximum of 2^31 - row. "look up" writes those rows to `table`. With `owners`, that is a
    submanifold rulebook.
    """
    entry = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    row, tap = entry // TAPS, (entry % TAPS).to(tl.int32)
    exists, site, sides = (
        row < rows,
        indices + row * (len(KERNEL) + 1),
        (side0, side1, side2, side3),
    )
    key = tl.load(site, exists, -1).to(tl.int64)
    is_valid, is_centre, later_taps = (key >= 0) & (key < batch), exists, TAPS
    for axis in tl.static_range(len(KERNEL)):
        x, later_taps = tl.load(site + 1 + axis, exists, 0).to(tl.int64), later_taps // KERNEL[axis]
        shift = tap // later_taps % KERNEL[axis] * DILATION[axis] - PADDING[axis]
        if owners is not None:
            is_valid, is_centre = is_valid & (x >= 0) & (x < sides[axis]), is_centre & (shift == 0)
        if IS_TRANSPOSED:
            y = x * STRIDE[axis] + shift
        else:
            y = (x - shift) // STRIDE[axis]
            is_valid &= y * STRIDE[axis] + shift == x
        key, is_valid = key * sides[axis] + y, is_valid & (y >= 0) & (y < sides[axis])
    key = tl.where(is_valid, key, -1)

    if STEP == "add":
        _add(slots, bits, key)
    else:
        slot = _find(slots, bits, key)
        claim = slots + (1 << bits.to(tl.int64)) + slot
        if STEP == "claim":
            tl.atomic_max(claim, 2**31 - row, slot >= 0, sem="relaxed")
        else:
            source = tl.where(slot >= 0, 2**31 - tl.load(claim, slot >= 0, 0), -1)
            if owners is not None:
                tl.store(owners + row, tl.where(is_valid, source, row), is_centre)
                source = tl.where(is_centre, tl.where(is_valid, row, -2), source)
            tl.store(table + entry, source, exists)


@kernel
def unravel(
    keys: tl.tensor,
    indices: tl.tensor,
    rows: tl.int32,
    side0: tl.int32,
    side1: tl.int32,
    side2: tl.int32,
    side3: tl.int32,
    AXES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, sides = (
        tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK),
        (side0, side1, side2, side3),
    )
    key = tl.load(keys + row, row < rows, 0)
    for axis in tl.static_range(AXES - 1, -1, -1):
        tl.store(indices + row * (AXES + 1) + 1 + axis, key % sides[axis], row < rows)
        key //= sides[axis]
    tl.store(indices + row * (AXES + 1), key, row < rows)


@kernel
def reverse(
    table: tl.tensor,
    result: tl.tensor,
    owners: tl.tensor,
    rows: tl.int32,
    sources: tl.int32,
    TAPS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """With `owners`, it leaves out what the other rows of a site read, except for themselves."""
    entry = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    row = entry // TAPS
    source = tl.load(table + entry, row < rows, -1).to(tl.int64)
    is_pair = (source >= 0) & (source < sources)
    if owners is not None:
        is_pair &= (source == row) | (tl.load(owners + row, is_pair, 0) == row)
    tl.store(result + source * TAPS + entry % TAPS, row, is_pair)


@triton.jit
def _rarity(tap: tl.tensor) -> Any:
    """Orders the taps by their distance from the centre of a 3x3x3 kernel, and then by number."""
    steps = (tap % 3 != 1).to(tl.int32) + (tap // 3 % 3 != 1) + (tap // 9 % 3 != 1)
    return 32 * steps + tap


@kernel
def order_keys(
    table: tl.tensor, keys: tl.tensor, rows: tl.int32, TAPS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """Reads each row's mask of taps as a Gray code, with the rarest taps in its highest bits."""
    row, tap = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, 32)
    is_before = (_rarity(tap[:, None]) < _rarity(tap[None, :])) & (tap[:, None] < TAPS)
    bit = tl.sum(is_before.to(tl.int32), 0).to(tl.uint32)
    has_tap = tl.zeros((BLOCK, 32), tl.int1)
    for first in range(0, TAPS, 32):
        exists = (row[:, None] < rows) & (first + tap[None, :] < TAPS)
        has_tap |= tl.load(table + row[:, None] * TAPS + first + tap[None, :], exists, -1) >= 0
    key = tl.sum(has_tap.to(tl.uint32) << bit[None, :], 1)
    for power in tl.static_range(5):
        key ^= key >> 2**power
    # Flipping the top bit makes the keys sort as signed numbers.
    tl.store(keys + row, (key ^ 2**31).to(tl.int32, bitcast=True), row < rows)
