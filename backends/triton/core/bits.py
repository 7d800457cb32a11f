"""Sets of up to 32 or 64 items, as the bits of an integer."""

from __future__ import annotations

import triton
import triton.language as tl


@triton.jit
def pack_bits(flags: tl.tensor, bit: tl.tensor) -> tl.tensor:
    """Reduces the first axis of `flags` to a word. `bit` counts along it, in the word's dtype."""
    return tl.sum(tl.where(flags, 1 << bit, 0), 0)


@triton.jit
def keep_bits_below(word: tl.tensor, end: tl.tensor) -> tl.tensor:
    """Clears the bits from position `end` on, which may lie outside the word."""
    mask = (1 << tl.maximum(end, 0).to(word.dtype)) - 1
    return tl.where(end < word.dtype.primitive_bitwidth, word & mask, word)


@triton.jit
def lowest_bit(word: tl.tensor) -> tl.tensor:
    """Returns the position of the lowest set bit, or 0 if there is none."""
    # That bit alone is a power of two, so its position is the exponent of its float.
    exponent = (word & -word).to(tl.float32).to(tl.int32, bitcast=True) >> 23 & 0xFF
    return tl.maximum(exponent - 127, 0)


@triton.jit
def count_bits(word: tl.tensor) -> tl.tensor:
    """Counts the set bits of an int32, by adding neighbouring fields of 1, 2, 4 and 8 bits."""
    word = (word & 0x55555555) + (word >> 1 & 0x55555555)
    word = (word & 0x33333333) + (word >> 2 & 0x33333333)
    return ((word + (word >> 4)) & 0x0F0F0F0F) * 0x01010101 >> 24
