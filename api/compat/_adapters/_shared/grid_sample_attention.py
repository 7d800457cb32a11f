"""Translates calls of the deformable attention that projects write with `grid_sample`."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from cvops import ms_deform_attn
from cvops.compat import Declined
from cvops.ops.attention._multi_scale import starts_in_order
from cvops.registry.onnx import as_vector, is_exporting

# Each level's (H, W), as a tensor or as a list of pairs.
Sizes = Tensor | Sequence[Sequence[Any]]


def attend(
    value: Tensor,
    value_spatial_shapes: Sizes,
    sampling_locations: Tensor,
    attention_weights: Tensor,
) -> Tensor:
    """Takes `ms_deform_attn`'s layouts, where the axes of levels and points may also be merged."""
    shapes, starts = level_table(value_spatial_shapes, value.shape[1], value.device)
    locations = sampling_locations
    if locations.dim() == 5:
        locations = locations.unflatten(3, (len(shapes), locations.shape[3] // len(shapes)))
    weights = attention_weights.reshape(locations.shape[:-1])
    output = ms_deform_attn(value, shapes, starts, locations, weights)
    # Autocast makes the original's result float32, and some callers add it to a float32 residual.
    dtype = torch.promote_types(value.dtype, weights.dtype)
    if torch.is_autocast_enabled(value.device.type):
        dtype = torch.promote_types(dtype, torch.float32)
    return output.to(dtype)


def attend_v2(
    value: Tensor | Sequence[Tensor],
    value_spatial_shapes: Sizes,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    num_points_list: Sequence[int],
    method: str = "default",
    value_shape: str = "default",
) -> Tensor:
    """Takes RT-DETRv2's form, in which all levels' points share an axis, in any number per level.

    D-FINE passes `value` as a list of levels (N, M, D, H * W). DEIM passes either form, and names
    it in `value_shape`, which adds nothing to the type of `value`.
    """
    if method != "default":
        raise Declined(f"its method is {method!r}, and cvops samples bilinearly")
    locations, weights, points = sampling_locations, attention_weights, num_points_list
    if locations.dim() != 5 or locations.shape[3] != sum(points):
        raise Declined("its locations do not match its numbers of points")
    if not isinstance(value, Tensor):
        value = _joined(value)
    elif value.dim() != 4:
        raise Declined("its levels are stacked")
    if min(points) < (most := max(points)):
        # Shorter levels are padded with a point outside the map, which reads no memory.
        places = [
            first + index if index < count else sum(points)
            for first, count in zip(accumulate([0, *points]), points)
            for index in range(most)
        ]
        order = _constant(places, value.device)
        locations = F.pad(locations, (0, 0, 0, 1), value=-2).index_select(3, order)
        weights = F.pad(weights.flatten(3), (0, 1)).index_select(3, order)
    return attend(value, value_spatial_shapes, locations, weights)


def level_table(sizes: Sizes, pixels: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Returns the levels' shapes and first pixels, as tensors on the device."""
    if isinstance(sizes, Tensor):
        shapes = sizes.to(device, torch.int64)
        return shapes, starts_in_order(shapes)
    *starts, end = accumulate([0, *(height * width for height, width in sizes)])
    # The original has its own message for this. An exporter may not know the sizes.
    if not is_exporting() and end != pixels:
        raise Declined("its levels do not add up to its value")
    sides = [side for size in sizes for side in size]
    return _constant(sides, device).view(-1, 2), _constant(starts, device)


def _joined(levels: Sequence[Tensor]) -> Tensor:
    """Returns levels (N, M, D, H * W) as one tensor (N, S, M, D)."""
    parts = [level.permute(0, 3, 1, 2) for level in levels]
    first, pixels = parts[0], [part.shape[1] for part in parts]
    # A copy costs more than the attention of a decoder, so levels that were split from one tensor
    # are viewed as that again. Such a view would pass gradients only to the first level.
    needs_gradient = torch.is_grad_enabled() and any(part.requires_grad for part in parts)
    is_recorded = torch.compiler.is_compiling() or is_exporting()
    if needs_gradient or is_recorded or not _are_adjacent(parts):
        return torch.cat(parts, 1)
    return first.as_strided((len(first), sum(pixels), *first.shape[2:]), first.stride())


def _are_adjacent(parts: Sequence[Tensor]) -> bool:
    def layout(part: Tensor) -> tuple[Any, ...]:
        return part.untyped_storage().data_ptr(), part.stride(), len(part), part.shape[2:]

    return all(
        layout(before) == layout(after)
        and after.storage_offset() == before.storage_offset() + before.shape[1] * before.stride(1)
        and unpack_dual(before).tangent is None
        and unpack_dual(after).tangent is None
        for before, after in pairwise(parts)
    )


def _constant(values: Sequence[Any], device: torch.device) -> Tensor:
    """Returns integers on the device. They are kept, since a copy to a GPU waits for its queue."""
    if is_exporting():
        return as_vector(values, torch.int64).to(device)
    if torch.compiler.is_compiling():
        return torch.tensor(values, device=device)
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        # A CUDA graph cannot copy from the host, and could outlive a tensor in the cache.
        return torch.cat([torch.full((1,), int(each), device=device) for each in values])
    return _kept(tuple(map(int, values)), device)


@lru_cache(maxsize=256)
def _kept(values: tuple[int, ...], device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # A later call may save it for a backward pass.
        return torch.tensor(values, device=device)
