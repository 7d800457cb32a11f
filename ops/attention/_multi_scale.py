"""The declarations of deformable attention, plain and fused."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from cvops.registry import Operator
from cvops.registry.checks import FLOAT_DTYPES, check_tensor
from cvops.registry.tensors import Outline

_INDEX = (torch.int64,)


def check(
    value: Tensor,
    shapes: Tensor,
    starts: Tensor,
    locations: Tensor,
    weights: Tensor,
    names: tuple[str, str] = ("sampling_locations", "attention_weights"),
) -> None:
    n, _, m, _ = check_tensor("value", value, FLOAT_DTYPES, "N, S, M, D", None, None, None, None)
    levels, _ = check_tensor("value_spatial_shapes", shapes, _INDEX, "L, 2", None, 2)
    check_tensor("value_level_start_index", starts, _INDEX, "L", levels)
    axes, sizes = "N, Q, M, L, P, 2", (n, None, m, levels, None, 2)
    _, q, _, _, p, _ = check_tensor(names[0], locations, FLOAT_DTYPES, axes, *sizes)
    check_tensor(names[1], weights, FLOAT_DTYPES, "N, Q, M, L, P", n, q, m, levels, p)


def check_levels(value: Tensor, shapes: Tensor, starts: Tensor, *_: Tensor) -> None:
    """Checks that the levels cover the S pixels of `value` exactly once, in any order."""
    sides, firsts, pixels = shapes.tolist(), starts.tolist(), value.shape[1]
    end = 0
    for (height, width), start in zip(sides, firsts):
        if start != end or height < 0 or width < 0:
            break
        end += height * width
    else:
        # The levels are stored in order, which is the usual case.
        if end == pixels:
            return
    areas = [height * width for height, width in sides]
    if sum(areas) != pixels or (sides and min(map(min, sides)) < 0):
        raise ValueError(
            f"value_spatial_shapes is {sides}; expected non-negative (H, W) pairs "
            f"whose areas add up to value's S={pixels}"
        )
    end = 0
    for start, area in sorted(zip(firsts, areas)):
        if area and start != end:
            raise ValueError(
                f"value_level_start_index is {firsts}; expected levels that neither overlap nor "
                f"leave gaps, as with {[sum(areas[:i]) for i in range(len(areas))]}"
            )
        end += area


def starts_in_order(shapes: Tensor) -> Tensor:
    """Returns the index of each level's first pixel, for levels stored one after another."""
    areas = shapes.prod(-1)
    return areas.cumsum(0) - areas


def _output(value: Tensor, points: Tensor) -> Tensor:
    batch, _pixels, heads, channels = value.shape
    return value.new_empty(batch, points.shape[1], heads * channels)


def saved(needs: list[bool], _: Tensor, value: Tensor, *rest: Tensor) -> tuple[Any, ...]:
    return value if any(needs[1:]) else Outline(value), *rest


def _multiply_adds(value: Tensor, weights: Tensor) -> int:
    """Counts five for each point and channel: four bilinear corners and the attention weight."""
    return 5 * weights.numel() * value.shape[3]


operator = Operator(
    "ms_deform_attn",
    "Tensor value, Tensor value_spatial_shapes, Tensor value_level_start_index, "
    "Tensor sampling_locations, Tensor attention_weights",
    differentiable=("value", "sampling_locations", "attention_weights"),
    check=check,
    check_values=check_levels,
    output=lambda *, value, sampling_locations: _output(value, sampling_locations),
    saves=saved,
    multiply_adds=lambda *, value, attention_weights: _multiply_adds(value, attention_weights),
)


def _check_fused(
    value: Tensor,
    shapes: Tensor,
    starts: Tensor,
    offsets: Tensor,
    logits: Tensor,
    references: Tensor,
) -> None:
    check(value, shapes, starts, offsets, logits, ("sampling_offsets", "attention_logits"))
    batch, queries, _, levels, _ = logits.shape
    sizes = batch, queries, levels, 4 if references.dim() == 4 and references.shape[3] == 4 else 2
    check_tensor("reference_points", references, FLOAT_DTYPES, "N, Q, L, 2", *sizes)


fused = Operator(
    "fused_ms_deform_attn",
    "Tensor value, Tensor value_spatial_shapes, Tensor value_level_start_index, "
    "Tensor sampling_offsets, Tensor attention_logits, Tensor reference_points",
    differentiable=("value", "sampling_offsets", "attention_logits", "reference_points"),
    check=_check_fused,
    check_values=check_levels,
    output=lambda *, value, sampling_offsets: _output(value, sampling_offsets),
    saves=saved,
    multiply_adds=lambda *, value, attention_logits: _multiply_adds(value, attention_logits),
)
