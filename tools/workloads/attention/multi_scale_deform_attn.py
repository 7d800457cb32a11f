"""Multi-scale deformable attention in Deformable DETR and RT-DETR."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from cvops import fused_ms_deform_attn, ms_deform_attn, multi_scale_deformable_attn_pytorch
from cvops.tools.workloads import Function, Workload


def _arguments(
    batch: int,
    levels: list[tuple[int, int]],
    queries: int | None,
    channels: int = 32,
    points: int = 4,
    uniform: bool = False,
) -> tuple[Tensor, ...]:
    """`queries=None` gives an encoder, in which every pixel is a query and samples near itself."""
    heads = 8
    shapes = torch.tensor(levels)
    areas = shapes.prod(1)
    if queries is None:
        axes = [[(torch.arange(side) + 0.5) / side for side in level] for level in levels]
        centres = torch.cat([torch.cartesian_prod(y, x).flip(1) for y, x in axes])[None]
        spread = 3.0 / shapes.flip(1)[:, None, :]
    else:
        centres, spread = torch.rand(batch, queries, 2), torch.tensor(0.05)
    size = batch, centres.shape[1], heads, len(levels), points
    locations = centres[:, :, None, None, None, :] + torch.randn(*size, 2) * spread
    if uniform:
        locations.uniform_()
    weights = torch.randn(size).flatten(3).softmax(-1).view(size)
    value = torch.randn(batch, int(areas.sum()), heads, channels)
    for tensor in value, locations, weights:
        tensor.requires_grad_()
    return value, shapes, areas.cumsum(0) - areas, locations, weights


def _padded(*sizes: Any) -> tuple[Tensor, ...]:
    """Makes every other query sample the same points, as the queries that pad a batch do."""
    value, shapes, starts, locations, weights = _arguments(*sizes)
    points = locations.detach()
    points[:, ::2] = points[:, points.shape[1] // 6 * 2 + 1, None].clone()
    return value, shapes, starts, locations, weights


def _fused_arguments(*sizes: Any) -> tuple[Tensor, ...]:
    """Returns the fused op's arguments: offsets, logits and references for the same samples."""
    value, shapes, starts, locations, weights = _arguments(*sizes)
    references = locations.detach().mean((2, 4))
    offsets = (locations.detach() - references[:, :, None, :, None]) * shapes.flip(1)[:, None]
    logits = weights.detach().log()
    return value, shapes, starts, offsets.requires_grad_(), logits.requires_grad_(), references


def _unfused(
    value: Tensor,
    shapes: Tensor,
    starts: Tensor,
    offsets: Tensor,
    logits: Tensor,
    references: Tensor,
) -> Tensor:
    locations = references[:, :, None, :, None] + offsets / shapes.flip(1)[:, None]
    weights = logits.flatten(3).softmax(-1, dtype=locations.dtype).view(logits.shape)
    return ms_deform_attn(value, shapes, starts, locations, weights)


def _grid_sample() -> Function:
    return lambda value, shapes, starts, locations, weights: multi_scale_deformable_attn_pytorch(
        value, shapes, locations, weights
    )


def _torch_ms_deform_attn() -> Function:
    from torch_ms_deform_attn import ms_deform_attn

    return lambda *args: ms_deform_attn(*args, 64)


def _mmcv() -> Function:
    from mmcv.ops.multi_scale_deform_attn import MultiScaleDeformableAttnFunction

    return lambda *args: MultiScaleDeformableAttnFunction.apply(*args, 64)


_PEERS = {"grid_sample": _grid_sample, "torch_ms_deform_attn": _torch_ms_deform_attn, "mmcv": _mmcv}
_DETR = [(100, 167), (50, 84), (25, 42), (13, 21)]  # the levels of an 800 x 1333 image
_RT_DETR = [(80, 80), (40, 40), (20, 20)]


def _multiply_adds(
    value: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor
) -> float:
    return 4 * weights.numel() * value.shape[3]


def _workload(*sizes: Any, **fields: Any) -> Workload:
    arguments = partial(_arguments, *sizes)
    return Workload(ms_deform_attn, arguments, _PEERS, work=_multiply_adds, **fields)


def _encoder_neighbour(levels: list[tuple[int, int]] = _DETR, *sizes: Any) -> Workload:
    return _workload(2, levels, None, *sizes, near="attn_encoder")


WORKLOADS = {
    "attn_encoder": _workload(2, _DETR, None),
    "attn_decoder": _workload(2, _DETR, 900, quick=True),
    "attn_rtdetr": _workload(16, _RT_DETR, 300),
    **{f"attn_head_{size}": _encoder_neighbour(_DETR, size) for size in (16, 24, 64)},
    **{
        f"attn_fused_{name}": Workload(
            fused_ms_deform_attn,
            partial(_fused_arguments, 2, _DETR, count),
            {"unfused": lambda: _unfused},
            quick=bool(count),
        )
        for name, count in (("encoder", None), ("decoder", 900))
    },
    "attn_1_level": _encoder_neighbour(_DETR[:1]),
    "attn_5_levels": _encoder_neighbour([*_DETR, (7, 11)]),
    "attn_8_points": _encoder_neighbour(_DETR, 32, 8),
    "attn_uniform": _encoder_neighbour(_DETR, 32, 4, True),
    **{
        f"{name}_padded": Workload(ms_deform_attn, partial(_padded, 2, _DETR, count), {}, near=name)
        for name, count in (("attn_encoder", None), ("attn_decoder", 900))
    },
}
