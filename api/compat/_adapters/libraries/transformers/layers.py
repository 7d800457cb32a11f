"""The `forward` methods of transformers' deformable attention, on cvops' ops.

Each layer's function first takes the layer's module, and the function that the layer called when it
was patched. The fused op skips that call, so a layer is declined if someone has stepped in there.
"""

from __future__ import annotations

from types import ModuleType
from typing import Any

from torch import Tensor

from cvops.compat import Declined
from cvops.compat._adapters._shared.grid_sample_attention import Sizes, attend, level_table
from cvops.ops.attention.multi_scale_deform_attn import _attend
from cvops.registry.torch_internals import may_have_hooks


def core(
    self: Any,
    value: Tensor,
    value_spatial_shapes: Any,
    value_spatial_shapes_list: Sizes,
    level_start_index: Any,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    im2col_step: int,
) -> Tensor:
    # transformers' own code reads only the list, so it promises nothing about the tensors.
    return attend(value, value_spatial_shapes_list, sampling_locations, attention_weights)


def deformable_detr(
    module: ModuleType,
    inner: Any,
    /,
    self: Any,
    hidden_states: Tensor,
    attention_mask: Tensor | None = None,
    encoder_hidden_states: Any = None,
    encoder_attention_mask: Any = None,
    position_embeddings: Tensor | None = None,
    reference_points: Any = None,
    spatial_shapes: Any = None,
    spatial_shapes_list: Any = None,
    level_start_index: Any = None,
    output_attentions: bool = False,
    **kwargs: Any,
) -> tuple[Tensor, Tensor]:
    attn = self.attn
    if type(attn).forward is not inner or "forward" in vars(attn) or may_have_hooks(attn):
        raise Declined("its `attn` has hooks or has been replaced, so it cannot use the fused op")
    query = hidden_states if position_embeddings is None else hidden_states + position_embeddings
    is_padding = None if attention_mask is None else ~attention_mask
    return _fused(
        self, query, encoder_hidden_states, is_padding, reference_points, spatial_shapes_list
    )


def mask2former(
    module: ModuleType,
    inner: Any,
    /,
    self: Any,
    hidden_states: Tensor,
    attention_mask: Tensor | None = None,
    encoder_hidden_states: Any = None,
    encoder_attention_mask: Any = None,
    position_embeddings: Tensor | None = None,
    reference_points: Any = None,
    spatial_shapes_list: Any = None,
    level_start_index: Any = None,
    output_attentions: bool = False,
) -> tuple[Tensor, Tensor]:
    if module.multi_scale_deformable_attention is not inner:
        raise Declined("its attention function has been replaced, so it cannot use the fused op")
    query = hidden_states
    if position_embeddings is not None:
        query = self.with_pos_embed(query, position_embeddings)
    return _fused(
        self, query, encoder_hidden_states, attention_mask, reference_points, spatial_shapes_list
    )


def oneformer(
    module: ModuleType,
    inner: Any,
    /,
    self: Any,
    hidden_states: Tensor,
    attention_mask: Tensor | None = None,
    encoder_hidden_states: Any = None,
    encoder_attention_mask: Any = None,
    position_embeddings: Tensor | None = None,
    reference_points: Any = None,
    spatial_shapes: Any = None,
    level_start_index: Any = None,
    output_attentions: bool = False,
    spatial_shapes_list: Any = None,
) -> tuple[Tensor, Tensor]:
    """Before version 5.18, this layer has its levels' sizes only as a tensor."""
    return mask2former(
        module,
        inner,
        self,
        hidden_states,
        attention_mask,
        encoder_hidden_states,
        position_embeddings=position_embeddings,
        reference_points=reference_points,
        spatial_shapes_list=spatial_shapes if spatial_shapes_list is None else spatial_shapes_list,
    )


def _fused(
    layer: Any,
    query: Tensor,
    memory: Tensor,
    is_padding: Tensor | None,
    references: Tensor,
    sizes: Sizes,
) -> tuple[Tensor, Tensor]:
    shapes, starts = level_table(sizes, memory.shape[1], memory.device)
    value = layer.value_proj(memory)
    if is_padding is not None:
        value = value.masked_fill(is_padding[..., None], 0)
    points = layer.n_heads, layer.n_levels, layer.n_points
    offsets = layer.sampling_offsets(query).unflatten(2, (*points, 2))
    logits = layer.attention_weights(query).unflatten(2, points)
    value = value.unflatten(2, (layer.n_heads, layer.d_model // layer.n_heads))
    output = _attend(value, shapes, starts, offsets, logits, references)
    # The layer also returns its weights, and cannot tell whether a hook will record them.
    return layer.output_proj(output), logits.flatten(3).softmax(-1).view(logits.shape)
