from __future__ import annotations

import torch
from torch import Tensor

from cvops.backends.python import backend
from cvops.backends.python.attention._sampling import weighted_samples
from cvops.registry.tensors import reshaped


def forward(
    value: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor
) -> Tensor:
    batch, pixels, heads, channels = value.shape
    dtype = torch.promote_types(value.dtype, torch.float32)
    valid = _levels_are_valid(shapes, starts, pixels)
    sides = shapes.flip(1)[:, None]
    points = locations.to(dtype) * sides - 0.5
    # An invalid level table puts every point outside, with a weight that makes the result NaN.
    # Raising would have to synchronise.
    sides = torch.where(valid & (sides > 0), sides, -1)
    outside = points.new_full((), torch.nan).masked_fill(valid, 0)
    sums = weighted_samples(value, points, weights, sides, starts, outside)
    return reshaped(sums, (batch, locations.shape[1], heads * channels)).to(value.dtype)


def _levels_are_valid(shapes: Tensor, starts: Tensor, pixels: int) -> Tensor:
    """Returns whether the levels cover each of the `pixels` exactly once, as a 0-D tensor."""
    areas = shapes[:, 0] * shapes[:, 1]
    ends, used = starts + areas, (shapes != 0).all(1)
    within = (shapes <= pixels).all(1) & (starts >= 0) & (starts <= pixels - areas)
    overlaps = used & used[:, None] & (starts < ends[:, None]) & (starts[:, None] < ends)
    # Each non-empty level overlaps itself, so any further overlap is between two levels.
    are_disjoint = overlaps.sum() == used.sum()
    return ((shapes >= 0).all() & (within | ~used).all() & (areas.sum() == pixels)) & are_disjoint


def points(
    dtype: torch.dtype, shapes: Tensor, offsets: Tensor, logits: Tensor, references: Tensor
) -> tuple[Tensor, Tensor]:
    """Computes the fused op's sampling locations and attention weights.

    A point whose offset or reference is not finite is moved off the map, so that it adds nothing
    and puts no NaN into a gradient.
    """
    offsets, references = offsets.to(dtype), references.to(dtype)[:, :, None, :, None]
    is_usable = [(each.abs() < torch.inf).all(-1, keepdim=True) for each in (offsets, references)]
    offsets, references = (torch.where(*each, 0) for each in zip(is_usable, (offsets, references)))
    if references.shape[-1] == 2:
        steps = offsets / shapes.flip(-1)[:, None].clamp(min=1)
    else:
        count = torch.full((), offsets.shape[4], dtype=dtype, device=offsets.device)
        steps = offsets / count * references[..., 2:] * 0.5
    locations = torch.where(is_usable[0] & is_usable[1], references[..., :2] + steps, -2)
    batch, queries, heads, levels, num_points = logits.shape
    rows = logits.to(dtype).reshape(batch * queries * heads, levels * num_points)
    return locations, rows.softmax(-1).view(logits.shape)


def fused_forward(
    value: Tensor,
    shapes: Tensor,
    starts: Tensor,
    offsets: Tensor,
    logits: Tensor,
    references: Tensor,
) -> Tensor:
    dtype = torch.promote_types(value.dtype, torch.float32)
    return forward(value, shapes, starts, *points(dtype, shapes, offsets, logits, references))


backend.register("ms_deform_attn", forward)
backend.register("fused_ms_deform_attn", fused_forward)
