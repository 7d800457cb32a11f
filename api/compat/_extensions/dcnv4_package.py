"""The Python package `DCNv4`, which its build step would have installed."""

from __future__ import annotations

import inspect
from typing import Any

from torch import Tensor

from cvops.compat._adapters.images.dcn.dcnv4 import flash_deform_attn_forward
from cvops.ops.attention.dcnv4 import DCNv4 as _DCNv4
from cvops.ops.attention.dcnv4 import dcnv4
from cvops.ops.attention.multi_scale_deform_attn import MultiScaleDeformableAttention

__all__ = ["DCNv4", "DCNv4Function", "FlashDeformAttn", "FlashDeformAttnFunction"]


class DCNv4(_DCNv4):
    """The original ignores every keyword that it does not know, and configurations pass some."""

    def __init__(self, *args: Any, **keywords: Any) -> None:
        known = inspect.signature(_DCNv4).parameters
        super().__init__(*args, **{name: x for name, x in keywords.items() if name in known})


class DCNv4Function:
    @staticmethod
    def apply(
        input: Tensor,
        offset_mask: Tensor,
        kernel_h: int,
        kernel_w: int,
        stride_h: int,
        stride_w: int,
        pad_h: int,
        pad_w: int,
        dilation_h: int,
        dilation_w: int,
        group: int,
        group_channels: int,
        offset_scale: float,
        im2col_step: int,
        remove_center: int,
    ) -> Tensor:
        kernel_size, stride = (kernel_h, kernel_w), (stride_h, stride_w)
        window = kernel_size, stride, (pad_h, pad_w), (dilation_h, dilation_w)
        return dcnv4(input, offset_mask, *window, group, float(offset_scale), bool(remove_center))


class FlashDeformAttnFunction:
    apply = staticmethod(flash_deform_attn_forward)


class FlashDeformAttn(MultiScaleDeformableAttention):
    """Deformable DETR's layer, which has mmcv's parameters but no residual."""

    def __init__(
        self, d_model: int = 256, n_levels: int = 4, n_heads: int = 8, n_points: int = 4
    ) -> None:
        super().__init__(d_model, n_heads, n_levels, n_points, dropout=0, batch_first=True)
        self.d_model, self.n_levels, self.n_heads, self.n_points = (
            d_model,
            n_levels,
            n_heads,
            n_points,
        )

    def _reset_parameters(self) -> None:
        self.init_weights()

    def forward(  # type: ignore[override]
        self,
        query: Tensor,
        reference_points: Tensor,
        input_flatten: Tensor,
        input_spatial_shapes: Tensor,
        input_level_start_index: Tensor,
        input_padding_mask: Tensor | None = None,
    ) -> Tensor:
        return super().forward(
            query,
            value=input_flatten,
            identity=query.new_zeros(()),
            key_padding_mask=input_padding_mask,
            reference_points=reference_points,
            spatial_shapes=input_spatial_shapes,
            level_start_index=input_level_start_index,
        )
