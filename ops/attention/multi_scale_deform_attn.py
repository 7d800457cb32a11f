"""Multi-scale deformable attention (Zhu et al., "Deformable DETR", 2021)."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from cvops.ops.attention._multi_scale import check, check_levels, fused, operator, starts_in_order
from cvops.ops.core._arguments import check_keywords, split_axis

__all__ = [
    "MultiScaleDeformableAttention",
    "MultiScaleDeformableAttnFunction",
    "fused_ms_deform_attn",
    "ms_deform_attn",
    "multi_scale_deformable_attn_pytorch",
]


def ms_deform_attn(
    value: Tensor,
    value_spatial_shapes: Tensor,
    value_level_start_index: Tensor,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    im2col_step: int = 64,
) -> Tensor:
    """Computes multi-scale deformable attention over the L levels of a feature pyramid.

    Each of Q queries takes, for each of M heads, a weighted sum of P bilinear samples from every
    level.

    Args:
        value: (N, S, M, D): M heads of D channels, at the S pixels of all levels. Each level's
            pixels are in row-major order.
        value_spatial_shapes: (L, 2) int64, each level's (H, W).
        value_level_start_index: (L,) int64, the index in S of each level's first pixel.
        sampling_locations: (N, Q, M, L, P, 2) as (x, y), where 0 and 1 are a map's outer edges. A
            map counts as zero beyond them. A location that is not finite adds nothing.
        attention_weights: (N, Q, M, L, P). No softmax is applied.
        im2col_step: ignored. It is accepted because mmcv's callers pass it.

    Returns:
        (N, Q, M * D) in the dtype of `value`. Coordinates and sums are at least float32.

    Example:
        >>> import torch
        >>> value = torch.tensor([1.0, 3.0]).view(1, 2, 1, 1)  # one level, of 1 x 2 pixels
        >>> shapes, starts = torch.tensor([[1, 2]]), torch.tensor([0])
        >>> centre = torch.full((1, 1, 1, 1, 1, 2), 0.5)
        >>> ms_deform_attn(value, shapes, starts, centre, torch.ones(1, 1, 1, 1, 1))
        tensor([[[2.]]])
    """
    return operator(
        value, value_spatial_shapes, value_level_start_index, sampling_locations, attention_weights
    )


def fused_ms_deform_attn(
    value: Tensor,
    value_spatial_shapes: Tensor,
    value_level_start_index: Tensor,
    sampling_offsets: Tensor,
    attention_logits: Tensor,
    reference_points: Tensor,
) -> Tensor:
    """Computes `ms_deform_attn` directly from reference points, offsets and logits.

    These are what an attention layer predicts, so the caller need not build tensors of sampling
    locations and attention weights.

    Args:
        value: (N, S, M, D): M heads of D channels, at the S pixels of all levels. Each level's
            pixels are in row-major order.
        value_spatial_shapes: (L, 2) int64, each level's (H, W).
        value_level_start_index: (L,) int64, the index in S of each level's first pixel.
        sampling_offsets: (N, Q, M, L, P, 2) as (x, y). With reference points, an offset is in
            pixels of its level. With reference boxes, it is measured from the box's centre, in
            units of the box's width or height divided by 2P.
        attention_logits: (N, Q, M, L, P). The weights are their softmax over L and P together.
        reference_points: points (N, Q, L, 2) as (x, y), or boxes (N, Q, L, 4) as (cx, cy, w, h). 0
            and 1 are a map's outer edges.

    Returns:
        (N, Q, M * D) in the dtype of `value`.

    Example:
        >>> import torch
        >>> value = torch.tensor([1.0, 3.0]).view(1, 2, 1, 1)  # one level, of 1 x 2 pixels
        >>> levels = torch.tensor([[1, 2]]), torch.tensor([0])
        >>> right, centre = torch.tensor([0.5, 0]), torch.full((1, 1, 1, 2), 0.5)
        >>> offsets, logits = right.view(1, 1, 1, 1, 1, 2), torch.zeros(1, 1, 1, 1, 1)
        >>> fused_ms_deform_attn(value, *levels, offsets, logits, centre)
        tensor([[[3.]]])
    """
    levels = value_spatial_shapes, value_level_start_index
    return fused(value, *levels, sampling_offsets, attention_logits, reference_points)


class MultiScaleDeformableAttnFunction:
    """mmcv's class form of `ms_deform_attn`.

    `apply` is that function, and takes the same arguments. This class is not a
    `torch.autograd.Function` or a module, and is never instantiated.

    Shape:
        - Input: `value` (N, S, M, D), `value_spatial_shapes` (L, 2), `value_level_start_index`
            (L,), `sampling_locations` (N, Q, M, L, P, 2) and `attention_weights` (N, Q, M, L, P).
        - Output: (N, Q, M * D).

    State dict:
        None.

    Example:
        >>> import torch
        >>> value = torch.tensor([1.0, 3.0]).view(1, 2, 1, 1)  # one level, of 1 x 2 pixels
        >>> levels = torch.tensor([[1, 2]]), torch.tensor([0])
        >>> centre, weight = torch.full((1, 1, 1, 1, 1, 2), 0.5), torch.ones(1, 1, 1, 1, 1)
        >>> MultiScaleDeformableAttnFunction.apply(value, *levels, centre, weight, 64)
        tensor([[[2.]]])
    """

    apply = staticmethod(ms_deform_attn)


def multi_scale_deformable_attn_pytorch(
    value: Tensor,
    value_spatial_shapes: Tensor | Sequence[Sequence[int]],
    sampling_locations: Tensor,
    attention_weights: Tensor,
) -> Tensor:
    """Computes `ms_deform_attn` with `grid_sample`, as an independent reference.

    It is slow, and it copies the shapes to the host.

    Args:
        value: (N, S, M, D), with the levels stored one after another.
        value_spatial_shapes: each level's (H, W), as a tensor (L, 2) or a list of pairs.
        sampling_locations: (N, Q, M, L, P, 2) as (x, y), where 0 and 1 are a map's outer edges.
        attention_weights: (N, Q, M, L, P).

    Returns:
        (N, Q, M * D) in the dtype of `value`.

    Example:
        >>> import torch
        >>> value, centre = torch.tensor([1.0, 3.0]).view(1, 2, 1, 1), torch.full((2,), 0.5)
        >>> weight = torch.ones(1, 1, 1, 1, 1)
        >>> multi_scale_deformable_attn_pytorch(value, [(1, 2)], weight[..., None] * centre, weight)
        tensor([[[2.]]])
    """
    shapes = torch.as_tensor(value_spatial_shapes, device="cpu")
    starts = starts_in_order(shapes)
    check(value, shapes, starts, sampling_locations, attention_weights)
    check_levels(value, shapes, starts)
    batch, queries, heads, _, points, _ = sampling_locations.shape
    channels = value.shape[3]
    dtype = torch.promote_types(value.dtype, torch.float32)
    total = value.new_zeros(batch * heads, channels, queries, dtype=dtype)
    for level, (start, (height, width)) in enumerate(zip(starts.tolist(), shapes.tolist())):
        if height * width == 0:
            continue
        image = value[:, start : start + height * width].to(dtype).permute(0, 2, 3, 1)
        image = image.reshape(batch * heads, channels, height, width)
        location = sampling_locations[:, :, :, level].to(dtype).transpose(1, 2).flatten(0, 1)
        weight = attention_weights[:, :, :, level].to(dtype).transpose(1, 2).flatten(0, 1)
        size = location.new_tensor([width, height])
        position = location * size - 0.5
        inside = ((position > -1) & (position < size)).all(-1)
        # `grid_sample` would give a gradient at pixel -1, and NaN for a NaN location, so such
        # points are moved far off the map.
        grid = torch.where(inside[..., None], 2 * location - 1, -5)
        samples = F.grid_sample(image, grid, align_corners=False)
        terms = samples * torch.where(inside, weight, 0)[:, None]
        for point in range(points):
            total = total + terms[..., point]
    total = total.view(batch, heads * channels, queries)
    return total.transpose(1, 2).contiguous().to(value.dtype)


class MultiScaleDeformableAttention(nn.Module):
    """Deformable DETR's attention layer, with mmcv's arguments and state-dict keys.

    For each head and level, a query predicts `num_points` offsets from its reference point, and a
    weight for each. The layer samples the projected values there, projects the weighted sum,
    applies dropout, and adds the residual. `forward` describes the arguments of a call.

    Args:
        embed_dims: E, the channels of the queries, the values and the result.
        num_heads: M, the attention heads. It must divide E and the projected value's channels.
        num_levels: L, the levels of the feature pyramid.
        num_points: P, the samples for each query, head and level.
        im2col_step: ignored.
        dropout: the probability of dropout, before the residual is added.
        batch_first: whether the batch axis comes before the sequence axis.
        norm_cfg: must be None, since the layer has no norm.
        init_cfg: must be None. `init_weights` initialises the layer as the paper does.
        value_proj_ratio: the projected value has `int(E * value_proj_ratio)` channels.

    Shape:
        - `query`: (Q, N, E), or (N, Q, E) with `batch_first`.
        - `value`: (S, N, E), or (N, S, E) with `batch_first`. S counts the pixels of all levels.
        - `reference_points`: (N, Q, L, 2) or (N, Q, L, 4).
        - `spatial_shapes`: (L, 2).
        - Output: the shape of `query`.

    State dict:
        `weight` and `bias` of four linear layers: `sampling_offsets`, `attention_weights`,
        `value_proj` and `output_proj`.

    Example:
        >>> import torch
        >>> layer = MultiScaleDeformableAttention(32, num_heads=4, num_levels=2, batch_first=True)
        >>> layer(
        ...     torch.randn(1, 7, 32),
        ...     value=torch.randn(1, 30, 32),
        ...     reference_points=torch.rand(1, 7, 2, 2),
        ...     spatial_shapes=torch.tensor([[6, 4], [3, 2]]),
        ...     level_start_index=torch.tensor([0, 24]),
        ... ).shape
        torch.Size([1, 7, 32])
    """

    def __init__(
        self,
        embed_dims: int = 256,
        num_heads: int = 8,
        num_levels: int = 4,
        num_points: int = 4,
        im2col_step: int = 64,
        dropout: float = 0.1,
        batch_first: bool = False,
        norm_cfg: dict[str, Any] | None = None,
        init_cfg: dict[str, Any] | None = None,
        value_proj_ratio: float = 1.0,
    ) -> None:
        super().__init__()
        for name, config in ("norm_cfg", norm_cfg), ("init_cfg", init_cfg):
            if config is not None:
                raise ValueError(
                    f"MultiScaleDeformableAttention: {name} is {config}; expected None"
                )
        value_dims = int(embed_dims * value_proj_ratio)
        for name, dims in ("embed_dims", embed_dims), ("embed_dims * value_proj_ratio", value_dims):
            if num_heads < 1 or dims < 1 or dims % num_heads:
                raise ValueError(
                    f"MultiScaleDeformableAttention: {name} is {dims}; "
                    f"expected a positive multiple of num_heads={num_heads}"
                )
        if (embed_dims // num_heads).bit_count() != 1:
            warnings.warn(
                f"MultiScaleDeformableAttention: heads of {embed_dims // num_heads} channels "
                "leave vector lanes idle; a power of 2 is faster for each channel",
                stacklevel=2,
            )
        self.embed_dims, self.num_heads = embed_dims, num_heads
        self.num_levels, self.num_points = num_levels, num_points
        self.im2col_step, self.batch_first = im2col_step, batch_first
        self.norm_cfg, self.init_cfg = norm_cfg, init_cfg
        self.dropout = nn.Dropout(dropout)
        self.sampling_offsets = nn.Linear(embed_dims, num_heads * num_levels * num_points * 2)
        self.attention_weights = nn.Linear(embed_dims, num_heads * num_levels * num_points)
        self.value_proj = nn.Linear(embed_dims, value_dims)
        self.output_proj = nn.Linear(value_dims, embed_dims)
        self.init_weights()

    @torch.no_grad()
    def init_weights(self) -> None:
        """Starts each head's points 1, 2, ... pixels along its own direction, equally weighted."""
        angles = torch.arange(self.num_heads, dtype=torch.float32) * (2 * math.pi / self.num_heads)
        directions = torch.stack([angles.cos(), angles.sin()], -1)
        directions /= directions.abs().amax(-1, keepdim=True)
        distances = torch.arange(1, self.num_points + 1, dtype=torch.float32)
        offsets = directions[:, None, None, :] * distances[:, None]
        self.sampling_offsets.weight.zero_()
        self.sampling_offsets.bias.copy_(offsets.expand(-1, self.num_levels, -1, -1).flatten())
        self.attention_weights.weight.zero_()
        self.attention_weights.bias.zero_()
        for projection in self.value_proj, self.output_proj:
            nn.init.xavier_uniform_(projection.weight)
            projection.bias.zero_()

    def forward(
        self,
        query: Tensor,
        key: Tensor | None = None,
        value: Tensor | None = None,
        identity: Tensor | None = None,
        query_pos: Tensor | None = None,
        key_padding_mask: Tensor | None = None,
        reference_points: Tensor | None = None,
        spatial_shapes: Tensor | None = None,
        level_start_index: Tensor | None = None,
        **kwargs: Any,
    ) -> Tensor:
        """Attends to `value`, and adds the residual.

        Args:
            query: (Q, N, E), or (N, Q, E) with `batch_first`.
            key: ignored, since deformable attention has no keys.
            value: (S, N, E), or (N, S, E) with `batch_first`. It defaults to `query`.
            identity: the residual, in the shape of `query`, to which it defaults.
            query_pos: a positional encoding that is added to `query`, in its shape.
            key_padding_mask: (N, S) bool, true where `value` is padding.
            reference_points: points (N, Q, L, 2) as (x, y), or boxes (N, Q, L, 4) as (cx, cy, w,
                h), where 0 and 1 are a map's outer edges. N, Q or L may be 1, and is then
                broadcast. It is required.
            spatial_shapes: (L, 2) int64, each level's (H, W). It is required.
            level_start_index: (L,) int64, the index in S of each level's first pixel. By default
                the levels are stored one after another.
            **kwargs: `residual` is a deprecated name for `identity`. `key_pos` and the few other
                keywords that mmdetection gives every attention layer are ignored. Any other keyword
                must be None.

        Returns:
            `identity` plus the attended values, in the shape of `query`.
        """
        query, value, identity = _operands(query, value, identity, query_pos, kwargs)
        if not self.batch_first:
            query, value = query.transpose(0, 1), value.transpose(0, 1)
        heads, levels, points = self.num_heads, self.num_levels, self.num_points
        projected = _without_padding(self.value_proj(value), key_padding_mask)
        attended = _attend(
            split_axis(projected, 2, (heads, projected.shape[2] // heads)),
            spatial_shapes,
            _starts(level_start_index, spatial_shapes),
            split_axis(self.sampling_offsets(query), 2, (heads, levels, points, 2)),
            split_axis(self.attention_weights(query), 2, (heads, levels, points)),
            reference_points,
        )
        output = self.output_proj(attended)
        return self.dropout(output if self.batch_first else output.transpose(0, 1)) + identity


# The layer accepts the deprecated `residual`, and ignores the rest of these, which mmdetection
# passes to every attention layer.
_OTHER_KEYWORDS = (
    *("residual", "key_pos", "query_key_padding_mask", "valid_ratios", "reg_branches"),
    *("cls_branches", "self_attn_mask"),
)

# The helpers below branch on their arguments, so torch.fx must record each as a single call.
fx.wrap("split_axis")


@fx.wrap
def _operands(
    query: Tensor,
    value: Tensor | None,
    identity: Tensor | None,
    position: Tensor | None,
    keywords: dict[str, Any],
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns (query + position, value, identity), with the defaults filled in."""
    check_keywords("MultiScaleDeformableAttention", keywords, _OTHER_KEYWORDS)
    if "residual" in keywords:
        if identity is not None:
            raise ValueError("MultiScaleDeformableAttention: got both identity and residual")
        warnings.warn("residual is deprecated; pass identity", DeprecationWarning, stacklevel=3)
        identity = keywords["residual"]
    with_position = query if position is None else query + position
    return with_position, query if value is None else value, query if identity is None else identity


@fx.wrap
def _without_padding(value: Tensor, is_padding: Tensor | None) -> Tensor:
    return value if is_padding is None else value.masked_fill(is_padding[..., None], 0)


@fx.wrap
def _widened(offsets: Tensor) -> Tensor:
    """Casts to at least float32. In 16 bits, a location could be half a pixel off on a wide map."""
    return offsets.to(torch.promote_types(offsets.dtype, torch.float32))


@fx.wrap
def _starts(given: Tensor | None, shapes: Any) -> Tensor:
    return starts_in_order(shapes) if given is None else given


@fx.wrap
def _attend(
    value: Tensor, shapes: Any, starts: Tensor, offsets: Tensor, logits: Tensor, references: Any
) -> Tensor:
    """Runs the fused op, unless the reference points need a gradient.

    A decoder may learn its reference points. It has few queries, and there it is faster to compute
    the locations in PyTorch and let autograd differentiate them.
    """
    references = _expanded(references, offsets, shapes)
    if not (references.requires_grad and torch.is_grad_enabled()):
        return fused(value, shapes, starts, offsets, logits, references)
    locations = _locations(references, _widened(offsets), shapes)
    weights = logits.flatten(3).softmax(-1, dtype=locations.dtype).view(logits.shape)
    return operator(value, shapes, starts, locations, weights)


def _expanded(references: Tensor | None, offsets: Tensor, shapes: Tensor | None) -> Tensor:
    """Checks the reference points, and broadcasts them to (N, Q, L, 2 or 4)."""
    if references is None or shapes is None:
        raise ValueError(
            "MultiScaleDeformableAttention: reference_points and spatial_shapes are required"
        )
    batch, queries, _, levels, _, _ = offsets.shape
    if shapes.shape != (levels, 2):
        raise ValueError(
            f"MultiScaleDeformableAttention: spatial_shapes has shape {tuple(shapes.shape)}; "
            f"expected (num_levels={levels}, 2)"
        )
    allowed = (batch, 1), (queries, 1), (levels, 1), (2, 4)
    if references.dim() != 4 or any(
        size != this and size != that for size, (this, that) in zip(references.shape, allowed)
    ):
        raise ValueError(
            f"MultiScaleDeformableAttention: reference_points has shape "
            f"{tuple(references.shape)}; expected (N={batch}, Q={queries}, L={levels}, 2 or 4)"
        )
    return references.expand(batch, queries, levels, -1)


@fx.wrap
def _locations(references: Tensor, offsets: Tensor, shapes: Tensor) -> Tensor:
    references, points = references[:, :, None, :, None, :], offsets.shape[4]
    if references.shape[-1] == 2:
        return references + offsets / shapes.flip(-1)[:, None, :]
    return references[..., :2] + offsets / points * references[..., 2:] * 0.5
