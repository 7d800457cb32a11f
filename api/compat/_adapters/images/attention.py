"""The deformable attention of Deformable DETR, Mask2Former and Grounding DINO."""

from __future__ import annotations

from types import ModuleType

from cvops.compat import Adapter

adapter = Adapter(
    "attention", "The extensions `MultiScaleDeformableAttention` and `groundingdino._C`."
)
adapter.extension(
    "MultiScaleDeformableAttention",
    "groundingdino._C",
    contents="cvops.compat._adapters._shared.attention",
)

_KNOWN = {"d830e90861f0"}


@adapter.patch("groundingdino.*.ms_deform_attn")
def _plain_attention(module: ModuleType) -> None:
    """Off CUDA, Grounding DINO calls this function instead of its extension."""
    name = "multi_scale_deformable_attn_pytorch"
    adapter.require_known(module, [name], _KNOWN)
    from cvops.compat._adapters._shared.attention import attend_in_order

    adapter.divert(module, name, attend_in_order)
