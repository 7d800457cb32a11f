"""What the kernels that search among points share.

Searches compare keys. A key is an int64 with the bits of a squared distance in its high half, which
sort as the distances do, and a number that breaks ties in its low half.
"""

from __future__ import annotations

from typing import Any

import triton
import triton.language as tl

INFINITY_BITS = tl.constexpr(0x7F800000)


@triton.jit
def span(offsets: tl.tensor, cloud: tl.tensor, length: tl.tensor) -> Any:
    """Returns a cloud's first row and its number of rows, which is `length` without `offsets`."""
    if offsets is None:
        return cloud.to(tl.int64) * length, length
    else:
        start = tl.load(offsets + cloud)
        return start, (tl.load(offsets + cloud + 1) - start).to(length.dtype)


@triton.jit
def squared_distances(
    a: tl.tensor, b: tl.tensor, COLUMNS: tl.constexpr, b_step: tl.tensor = 1
) -> Any:
    """`a` and `b` point to first columns, and broadcast. The launch must not fuse multiply-adds.

    Columns are summed in order, so that every backend rounds alike.
    """
    difference = tl.load(a) - tl.load(b)
    total = difference * difference
    if COLUMNS <= 4:
        for column in tl.static_range(1, COLUMNS):
            difference = tl.load(a + column) - tl.load(b + column * b_step)
            total += difference * difference
    else:
        for column in range(1, COLUMNS):
            difference = tl.load(a + column) - tl.load(b + column * b_step)
            total += difference * difference
    return total


@triton.jit
def bits_of(distance: tl.tensor) -> tl.tensor:
    """Returns an int32 that sorts as the squared distance does, with NaN above infinity."""
    return distance.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def key_of(bits: tl.tensor, tie_breaker: tl.tensor) -> tl.tensor:
    return bits.to(tl.int64) << 32 | tie_breaker.to(tl.uint32).to(tl.int64)
