"""Sparse convolution as implicit GEMMs, which gather their rows by a rulebook.

Channels are not constexprs, or each layer of a network would be compiled. ALIGN divides them, and
the kernels round them down to it so that the compiler knows, and loads whole vectors.
"""

from __future__ import annotations

import triton.language as tl

from cvops.backends.triton.core.bits import count_bits, lowest_bit, pack_bits
from cvops.backends.triton.core.language import kernel


@kernel
def convolve(
    features: tl.tensor,
    weight: tl.tensor,
    table: tl.tensor,
    order: tl.tensor,
    output: tl.tensor,
    rows: tl.int32,
    sources: tl.int32,
    taps: tl.int32,
    inputs: tl.int32,
    outputs: tl.int32,
    is_ordered: tl.int32,
    is_mirrored: tl.int32,
    owners: tl.tensor,
    site_sums: tl.tensor,
    duplicates_mark: tl.tensor,
    is_stale: tl.tensor,
    bias: tl.tensor,
    mean: tl.tensor,
    variance: tl.tensor,
    norm_weight: tl.tensor,
    norm_bias: tl.tensor,
    eps: tl.float32,
    residual: tl.tensor,
    negative_slope: tl.float32,
    ALIGN: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
) -> None:
    """Computes a tile of the output, and skips the taps that none of its rows has.

    `weight` is (taps, inputs, outputs). The arguments from `bias` on are sparse_conv_fused's.

    `owners` make it the gradient of a submanifold layer. Every row at a neighbouring site read the
    owner, so only an owner gathers from its neighbours, and it gathers their `site_sums`.
    """
    inputs, outputs = inputs // ALIGN * ALIGN, outputs // ALIGN * ALIGN
    tiles = tl.cdiv(outputs, BLOCK_OUTPUTS)
    row = (tl.program_id(0) // tiles).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    column = tl.program_id(0) % tiles * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)[None, :]
    is_row, is_column = row < rows, column < outputs
    row = tl.load(order + row, is_row & (is_ordered != 0), row.to(tl.int32)).to(tl.int64)
    is_row &= (row >= 0) & (row < rows)
    if owners is not None:
        is_owner, centre = tl.load(owners + row, is_row, 0) == row, tl.load(duplicates_mark) - 1
    entries = table + row * taps
    in_matrix = tl.arange(0, BLOCK_INPUTS)[:, None] * outputs + column

    total = tl.zeros((BLOCK_ROWS, BLOCK_OUTPUTS), tl.float32)
    is_bad = tl.zeros((BLOCK_ROWS,), tl.int1)
    for first_tap in range(0, taps, 32):
        remaining, first = 0, 0
        for first_bit in range(0, tl.minimum(taps - first_tap, 32), 8):
            bit = first_bit + tl.arange(0, 8)
            exists = is_row[:, None] & (first_tap + bit[None, :] < taps)
            group = tl.load(entries[:, None] + first_tap + bit[None, :], exists, -1)
            is_bad |= tl.min(group, 1) < -1
            remaining |= pack_bits(tl.max(group, 0) >= 0, bit)
        # One loop covers the taps and the inputs, so that Triton can load ahead across both.
        for _ in range(count_bits(remaining) * tl.cdiv(inputs, BLOCK_INPUTS)):
            tap = first_tap + lowest_bit(remaining)
            channel = first * BLOCK_INPUTS + tl.arange(0, BLOCK_INPUTS)
            source = tl.load(entries + tap, is_row, -1).to(tl.int64)
            is_pair, start = (source >= 0) & (source < sources), features
            if owners is not None:
                reads_sums = (centre >= 0) & (tap != centre)
                is_pair &= is_owner | ~reads_sums
                start = tl.where(reads_sums, site_sums, features)
            is_read = is_pair[:, None] & (channel[None, :] < inputs)
            gathered = tl.load(start + source[:, None] * inputs + channel[None, :], is_read, 0)
            tap = tl.where(is_mirrored != 0, taps - 1 - tap, tap).to(tl.int64)
            matrix = weight + (tap * inputs + first * BLOCK_INPUTS) * outputs + in_matrix
            matrix = tl.load(matrix, (channel[:, None] < inputs) & is_column, 0)
            total = tl.dot(gathered, matrix, total, input_precision=PRECISION)
            is_last = (first + 1) * BLOCK_INPUTS >= inputs
            remaining = tl.where(is_last, remaining & remaining - 1, remaining)
            first = tl.where(is_last, 0, first + 1)

    is_bad &= is_mirrored == 0  # A bad site makes a result NaN, but not a gradient.
    if is_stale is not None:
        is_bad |= tl.load(is_stale)
    total = tl.where(is_bad[:, None], float("nan"), total)
    if bias is not None:
        total += tl.load(bias + column, is_column).to(output.dtype.element_ty).to(tl.float32)
    if mean is not None:
        scale = 1 / tl.sqrt(tl.load(variance + column, is_column, 1).to(tl.float32) + eps)
        if norm_weight is not None:
            scale *= tl.load(norm_weight + column, is_column).to(tl.float32)
        total = (total - tl.load(mean + column, is_column).to(tl.float32)) * scale
        if norm_bias is not None:
            total += tl.load(norm_bias + column, is_column).to(tl.float32)
    place, exists = row[:, None] * outputs + column, is_row[:, None] & is_column
    if residual is not None:
        total += tl.load(residual + place, exists).to(tl.float32)
    # A ReLU is not a slope of 0 where the sum is minus infinity.
    total = tl.where(total < 0, tl.where(negative_slope == 0, 0, total * negative_slope), total)
    tl.store(output + place, total, exists)


@kernel
def list_pairs(
    table: tl.tensor,
    owners: tl.tensor,
    pairs: tl.tensor,
    counts: tl.tensor,
    rows: tl.int32,
    sources: tl.int32,
    taps: tl.int32,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_TAPS: tl.constexpr,
) -> None:
    """Lists each tap's input and output rows in `pairs` (taps, 2, rows), and `counts` them.

    The element after those counts is the `duplicates_mark`. It stays 0 unless some row is not its
    site's owner, and then becomes 1 plus the centre tap, at which a row reads itself.
    """
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    tap = tl.program_id(1) * BLOCK_TAPS + tl.arange(0, BLOCK_TAPS)
    source = tl.load(table + row * taps + tap[None, :], (row < rows) & (tap[None, :] < taps), -1)
    is_pair = ((source >= 0) & (source < sources)).to(tl.int32)
    first = tl.atomic_add(counts + tap, tl.sum(is_pair, 0), tap < taps, sem="relaxed")
    place = (2 * tap.to(tl.int64) * rows + first)[None, :] + tl.cumsum(is_pair, 0) - 1
    tl.store(pairs + place, source, is_pair != 0)
    tl.store(pairs + place + rows, row, is_pair != 0)
    if owners is not None:
        is_duplicate = (row < rows) & (tl.load(owners + row, row < rows) != row)
        mark = tl.max(tl.where(is_duplicate & (source == row), 1 + tap[None, :], 0))
        tl.store(counts + taps, mark, mark > 0)


@kernel
def sum_by_site(
    grad: tl.tensor,
    owners: tl.tensor,
    duplicates_mark: tl.tensor,
    sums: tl.tensor,
    rounded_sums: tl.tensor,
    rows: tl.int32,
    channels: tl.int32,
    phase: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    """Phase 0 clears `sums`, 1 adds each row to its owner's, and 2 rounds them.

    It does nothing unless there are duplicates, which the host could not know without waiting.
    """
    elements = tl.where(tl.load(duplicates_mark) != 0, rows.to(tl.int64) * channels, 0)
    for first in range(tl.program_id(0).to(tl.int64) * BLOCK, elements, tl.num_programs(0) * BLOCK):
        place = first + tl.arange(0, BLOCK)
        exists = place < elements
        if phase == 0:
            tl.store(sums + place, 0.0, exists)
        elif phase == 1:
            owner = tl.load(owners + place // channels, exists, -1).to(tl.int64)
            terms, is_added = (
                tl.load(grad + place, exists).to(tl.float32),
                (owner >= 0) & (owner < rows),
            )
            tl.atomic_add(
                sums + owner * channels + place % channels, terms, is_added, sem="relaxed"
            )
        else:
            tl.store(rounded_sums + place, tl.load(sums + place, exists), exists)


@kernel
def weight_gradient(
    features: tl.tensor,
    grad: tl.tensor,
    pairs: tl.tensor,
    counts: tl.tensor,
    result: tl.tensor,
    rows: tl.int32,
    taps: tl.int32,
    inputs: tl.int32,
    outputs: tl.int32,
    share: tl.int32,
    ALIGN: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
) -> None:
    """Adds to a tile of one tap's matrix the outer products over `share` of its pairs."""
    inputs, outputs = inputs // ALIGN * ALIGN, outputs // ALIGN * ALIGN
    across = tl.cdiv(outputs, BLOCK_OUTPUTS)
    tiles = tl.cdiv(inputs, BLOCK_INPUTS) * across
    tile, rest = tl.program_id(0) % tiles, (tl.program_id(0) // tiles).to(tl.int64)
    tap, start = rest % taps, rest // taps * share
    count = tl.minimum(tl.load(counts + tap) - start, share).to(tl.int32)
    if count <= 0:
        return
    i = tile // across * BLOCK_INPUTS + tl.arange(0, BLOCK_INPUTS)[:, None]
    j = tile % across * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)[None, :]
    pairs += 2 * tap * rows + start
    total = tl.zeros((BLOCK_INPUTS, BLOCK_OUTPUTS), tl.float32)
    for first in range(0, count, BLOCK_PAIRS):
        pair = first + tl.arange(0, BLOCK_PAIRS)
        exists = pair < count
        source = features + tl.load(pairs + pair, exists, 0).to(tl.int64) * inputs
        target = grad + tl.load(pairs + rows + pair, exists, 0).to(tl.int64) * outputs
        left = tl.load(source[None, :] + i, exists[None, :] & (i < inputs), 0)
        right = tl.load(target[:, None] + j, exists[:, None] & (j < outputs), 0)
        total = tl.dot(left, right, total, input_precision=PRECISION)
    result += (tap * inputs + i) * outputs + j
    tl.atomic_add(result, total, (i < inputs) & (j < outputs), sem="relaxed")
