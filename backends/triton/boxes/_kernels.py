"""Greedy non-maximum suppression, a chunk of candidates at a time.

`order` lists the boxes by descending score, and the kept ones are moved to its front. `marks` has
a flag for each position in it, which says that a box of an earlier chunk suppresses that one. Its
last element counts the kept boxes. A chunk starts at position `first`, and has 64 WORDS boxes.
Bit j of `masks[w, i]` says that its box 64 w + j would suppress its box i.
"""

from __future__ import annotations

import triton.language as tl

from cvops.backends.triton.boxes._overlaps import may_overlap, rotated_iou, upright_iou
from cvops.backends.triton.core.bits import keep_bits_below, lowest_bit, pack_bits
from cvops.backends.triton.core.language import kernel


@kernel
def compare(
    boxes: tl.tensor,
    turns: tl.tensor,
    classes: tl.tensor,
    order: tl.tensor,
    marks: tl.tensor,
    masks: tl.tensor,
    first: tl.int32,
    count: tl.int32,
    most_kept: tl.int32,
    threshold: tl.float32,
    offset: tl.float32,
    WORDS: tl.constexpr,
) -> None:
    """Compares 64 boxes of the chunk with 64 earlier ones, and with a share of the kept ones."""
    tile, column, kept = tl.program_id(0), tl.program_id(1), tl.load(marks + count)
    if kept >= most_kept:
        return
    lane, step = tl.arange(0, 64), 64 * tl.num_programs(1)
    position = tl.minimum(first + 64 * tile + lane, count - 1)
    later = tl.load(order + position)
    # A negative `start` stands for the earlier boxes of the chunk itself.
    for start in range(64 * column - tl.where(column <= tile, step, 0), kept, step):
        base = tl.where(start < 0, first + 64 * column, start)
        end = tl.where(start < 0, position, kept)
        earlier = tl.load(order + tl.minimum(base + lane, count - 1))
        hits = may_overlap(boxes, turns, earlier[:, None], later[None, :], offset) | (threshold < 0)
        if classes is not None:
            hits &= tl.load(classes + earlier)[:, None] == tl.load(classes + later)[None, :]
        suspects = keep_bits_below(pack_bits(hits, lane[:, None].to(tl.int64)), end - base)
        # Few pairs pass the quick test, so each box goes through just those for their IoU.
        word = tl.zeros_like(suspects)
        while tl.max((suspects != 0).to(tl.int32)) > 0:
            bit, other = suspects & -suspects, tl.load(order + base + lowest_bit(suspects))
            if turns is None:
                iou = upright_iou(boxes, other, later, offset)
            else:
                iou, error = rotated_iou(boxes, turns, other, later, tl.float32)
                # Most GPUs are slow in float64, so it decides only what float32 leaves in doubt.
                is_settled = (bit == 0) | (tl.abs(iou - threshold) > error)
                if tl.min(is_settled.to(tl.int32)) == 0:
                    iou = rotated_iou(boxes, turns, other, later, tl.float64)[0]
            word, suspects = tl.where(iou > threshold, word | bit, word), suspects ^ bit
        if start < 0:
            tl.store(masks + (column * WORDS + tile) * 64 + lane, word)
        else:
            tl.store(marks + position, 1, word != 0)


@kernel
def resolve(
    order: tl.tensor,
    marks: tl.tensor,
    masks: tl.tensor,
    first: tl.int32,
    count: tl.int32,
    most_kept: tl.int32,
    WORDS: tl.constexpr,
) -> None:
    """Decides the chunk's boxes in order, 64 at a time. A single program runs it."""
    kept, lane, column = tl.load(marks + count), tl.arange(0, 64), tl.arange(0, WORDS)
    if kept >= most_kept:
        return
    kept_words = tl.zeros((WORDS,), tl.int64)
    for tile in range(tl.minimum(tl.cdiv(count - first, 64), WORDS)):
        position = first + 64 * tile + lane
        is_free = tl.load(marks + position, position < count, 1) == 0
        own = tl.load(masks + (tile * WORDS + tile) * 64 + lane)
        earlier = masks + (column[:, None] * WORDS + tile) * 64 + lane[None, :]
        hits = tl.load(earlier, column[:, None] < tile, 0) & kept_words[:, None]
        is_free &= tl.max((hits != 0).to(tl.int32), 0) == 0
        # A box is kept if no earlier kept box suppresses it. Each step toward that fixed point
        # decides at least one more box.
        word, previous = pack_bits(is_free, lane.to(tl.int64)), tl.zeros((), tl.int64)
        while word != previous:
            word, previous = pack_bits(is_free & (own & word == 0), lane.to(tl.int64)), word
        kept_words = tl.where(column == tile, word, kept_words)
    is_kept = tl.ravel(kept_words[:, None] >> lane[None, :] & 1).to(tl.int32)
    boxes = tl.load(order + first + tl.arange(0, 64 * WORDS), is_kept != 0)
    tl.debug_barrier()  # The stores may overwrite what other threads load.
    tl.store(order + kept + tl.cumsum(is_kept, 0) - 1, boxes, is_kept != 0)
    tl.store(marks + count, kept + tl.sum(is_kept))
