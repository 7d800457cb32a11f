"""The strongest feature along each border of a box (Qiu et al., "BorderDet", 2020)."""

from __future__ import annotations

from torch import Tensor, nn

from cvops.ops.core._arguments import describe, function_form
from cvops.ops.roi import _roi
from cvops.registry import Operator
from cvops.registry.checks import FLOAT_DTYPES, asserted, check_range, check_tensor

__all__ = ["BorderAlign", "BorderAlignFunction", "border_align"]


@asserted
def _check(input: Tensor, boxes: Tensor, pool_size: int) -> None:
    shape = check_tensor("input", input, FLOAT_DTYPES, "N, 4*C, H, W", None, None, None, None)
    if shape[1] % 4 or shape[2] > _roi.MAX_MAP_SIDE or shape[3] > _roi.MAX_MAP_SIDE:
        raise ValueError(
            f"input has shape {tuple(shape)}; expected (N, 4*C, H, W), "
            f"with sides up to {_roi.MAX_MAP_SIDE}"
        )
    check_tensor("boxes", boxes, FLOAT_DTYPES, "N, K, 4", shape[0], None, 4)
    check_range("pool_size", pool_size, 1, _roi.MAX_OUTPUT_SIDE)


_operator = Operator(
    "border_align",
    "Tensor input, Tensor boxes, int pool_size",
    differentiable=("input",),
    feature_maps=("input",),
    check=_check,
    output=lambda input, boxes, _: input.new_empty(
        input.shape[0], input.shape[1] // 4, boxes.shape[1], 4
    ),
)


def border_align(input: Tensor, boxes: Tensor, pool_size: int) -> Tensor:
    """The largest of `pool_size + 1` samples along the top, left, bottom and right of each box.

    Args:
        input: (N, 4 * C, H, W), with C channels for each border in that order.
        boxes: (N, K, 4) as (x1, y1, x2, y2), in the map's pixels.
        pool_size: the steps from corner to corner. The first sample wins a tie; NaN beats all.

    Returns:
        (N, C, K, 4) in input's dtype.

    Example:
        >>> import torch
        >>> input = torch.tensor([[1.0, 2], [3, 4]]).repeat(1, 4, 1, 1)
        >>> border_align(input, torch.tensor([[[0.0, 0, 1, 1]]]), 2)
        tensor([[[[2., 3., 4., 4.]]]])
    """
    return _operator(input, boxes, pool_size)


BorderAlignFunction = function_form(border_align)


class BorderAlign(nn.Module):
    """`border_align` as a layer."""

    def __init__(self, pool_size: int) -> None:
        super().__init__()
        self.pool_size = pool_size

    def forward(self, input: Tensor, boxes: Tensor) -> Tensor:
        return border_align(input, boxes, self.pool_size)

    def extra_repr(self) -> str:
        return describe(self, "pool_size")
