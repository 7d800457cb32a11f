"""k nearest neighbours and ball query, by brute force. A program takes QUERIES of one cloud.

Few points are of interest to a query. So a query first marks those among 32 or 64 points in a word,
and the costly work is done only for the set bits. The last words of a cloud read beyond its end.
"""

from __future__ import annotations

from typing import Any

import triton
import triton.language as tl

from cvops.backends.triton.core.bits import count_bits, keep_bits_below, lowest_bit, pack_bits
from cvops.backends.triton.core.language import kernel
from cvops.backends.triton.points._distances import (
    INFINITY_BITS,
    bits_of,
    key_of,
    span,
    squared_distances,
)


@triton.jit
def _block(
    offsets: tl.tensor,
    query_offsets: tl.tensor,
    clouds: tl.tensor,
    count: tl.tensor,
    query_count: tl.tensor,
    QUERIES: tl.constexpr,
) -> Any:
    """Returns the first row and the size of the program's cloud, its queries and which exist."""
    program = tl.program_id(0)
    if clouds is None:
        blocks = tl.cdiv(query_count, QUERIES)
        cloud, block = program // blocks, program % blocks
    else:
        cloud = tl.load(clouds + program)
        block = program - cloud - tl.load(query_offsets + cloud) // QUERIES
    start, count = span(offsets, cloud, count)
    first_query, query_count = span(query_offsets, cloud, query_count)
    query = block * QUERIES + tl.arange(0, QUERIES)
    count = tl.where(block * QUERIES < query_count, count, 0)
    return start, count, first_query + tl.minimum(query, query_count - 1), query < query_count


@kernel
def nearest(
    points: tl.tensor,
    queries: tl.tensor,
    offsets: tl.tensor,
    query_offsets: tl.tensor,
    clouds: tl.tensor,
    count: tl.int32,
    query_count: tl.int64,
    indices: tl.tensor,
    squares: tl.tensor,
    k: tl.int32,
    COLUMNS: tl.constexpr,
    QUERIES: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    """Writes the neighbours at a finite distance. Each scan of the cloud finds the next SLOTS."""
    start, count, query, exists = _block(
        offsets, query_offsets, clouds, count, query_count, QUERIES
    )
    points, queries = points + start * COLUMNS, queries + query * COLUMNS
    bit, words = tl.arange(0, 32)[:, None], tl.cdiv(count.to(tl.int64), 64)
    last_written = tl.full((QUERIES,), -1, tl.int64)
    for done in range(0, tl.minimum(k, count), SLOTS):
        # The best keys so far rise along this tuple.
        keys = ()  # type: Any
        for _ in tl.static_range(SLOTS):
            keys += (tl.full((QUERIES,), INFINITY_BITS << 32, tl.int64),)
        # A prime step visits every word in a scattered order. In their own order, the points of
        # a scan could come ever nearer, and each would be inserted.
        step = 2654435761 % words
        place = step
        for _ in range(words):
            first, worst = 64 * place, keys[SLOTS - 1]
            place = tl.where(place + step < words, place + step, place + step - words)
            # An equal distance is better only if its index may be lower.
            limit = (worst >> 32).to(tl.int32) + (first < worst.to(tl.int32))
            limit, word = limit.to(tl.float32, bitcast=True)[None, :], tl.zeros_like(worst)
            # With fewer points than threads, Triton leaves each query in a thread of its own.
            for half in tl.static_range(0, 64, 32):
                rows = points + first * COLUMNS + (half + bit) * COLUMNS
                is_better = squared_distances(rows, queries[None, :], COLUMNS) < limit
                word |= pack_bits(is_better, bit).to(tl.uint32).to(tl.int64) << half
            word = keep_bits_below(word, count - first)
            while tl.max((word != 0).to(tl.int32)) > 0:
                index = first + lowest_bit(word)
                distance = squared_distances(points + index * COLUMNS, queries, COLUMNS)
                key = key_of(bits_of(distance), index)
                key = tl.where((word != 0) & (key > last_written), key, worst)
                inserted = ()  # type: Any
                for slot in tl.static_range(SLOTS):
                    smaller = tl.minimum(key, keys[slot])
                    # The larger of the two moves on. A maximum would compare them again.
                    key ^= keys[slot] ^ smaller
                    inserted += (smaller,)
                keys, word = inserted, word & word - 1
        last_written = keys[SLOTS - 1]
        for slot in tl.static_range(SLOTS):
            bits, entry = (keys[slot] >> 32).to(tl.int32), query * k + done + slot
            is_found = exists & (bits < INFINITY_BITS) & (done + slot < k)
            row = keys[slot].to(tl.int32) + (0 if offsets is None else start)
            tl.store(indices + entry, row, is_found)
            tl.store(squares + entry, bits.to(tl.float32, bitcast=True), is_found)


@kernel
def in_ball(
    points: tl.tensor,
    queries: tl.tensor,
    offsets: tl.tensor,
    query_offsets: tl.tensor,
    clouds: tl.tensor,
    count: tl.int32,
    query_count: tl.int64,
    hits: tl.tensor,
    wanted: tl.int32,
    inner: tl.float32,
    outer: tl.float32,
    COLUMNS: tl.constexpr,
    QUERIES: tl.constexpr,
    WORDS: tl.constexpr,
    HAS_HOLE: tl.constexpr,
    NUMBERS_ALL_ROWS: tl.constexpr,
) -> None:
    """Writes the first points that coincide with each query, or lie between the two radii."""
    start, count, query, exists = _block(
        offsets, query_offsets, clouds, count, query_count, QUERIES
    )
    points, queries = points + start * COLUMNS, queries + query[None, None, :] * COLUMNS
    inner, outer = tl.cast(inner, tl.float32), tl.cast(outer, tl.float32)
    inner, outer = inner * inner, outer * outer
    bit = tl.arange(0, 32)[:, None, None]
    found, scanned = tl.where(exists, 0, wanted), tl.zeros((), tl.int64)
    while (scanned < count) & (tl.min(found) < wanted):
        first = scanned + 32 * tl.arange(0, WORDS)[:, None]
        rows = points + first[None, :, :] * COLUMNS + bit * COLUMNS
        distances = squared_distances(rows, queries, COLUMNS)
        is_hit = distances < outer
        if HAS_HOLE:
            is_hit = (is_hit & (distances >= inner)) | (distances == 0)
        word = keep_bits_below(pack_bits(is_hit, bit), count - first)
        counts = count_bits(word)
        slot = found[None, :] + tl.cumsum(counts, 0) - counts
        for _ in range(tl.max(tl.where(slot < wanted, counts, 0))):
            index = first + lowest_bit(word) + (start if NUMBERS_ALL_ROWS else 0)
            tl.store(hits + query[None, :] * wanted + slot, index, (word != 0) & (slot < wanted))
            word, slot = word & word - 1, slot + 1
        found = tl.minimum(found + tl.sum(counts, 0), wanted)
        scanned += 32 * WORDS
