"""The strongest feature along each border of a box (Qiu et al., "BorderDet", 2020)."""

from __future__ import annotations

from torch import Tensor, nn

from cvops.ops.core._arguments import describe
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
    """Takes the largest bilinear sample along the top, left, bottom and right of each box.

    Of equal samples, the first gets the gradient. NaN beats every number.

    Args:
        input: (N, 4 * C, H, W), with C channels each for the top, left, bottom and right border.
        boxes: (N, K, 4) as (x1, y1, x2, y2), in the map's pixels. They get no gradient.
        pool_size: the number of equal steps from one corner to the next. A border has
            `pool_size + 1` samples, both corners included.

    Returns:
        (N, C, K, 4) in the dtype of `input`, with the borders in the same order.

    Example:
        >>> import torch
        >>> input = torch.tensor([[1.0, 2], [3, 4]]).repeat(1, 4, 1, 1)
        >>> border_align(input, torch.tensor([[[0.0, 0, 1, 1]]]), 2)
        tensor([[[[2., 3., 4., 4.]]]])
    """
    return _operator(input, boxes, pool_size)


class BorderAlignFunction:
    """mmcv's class form of `border_align`.

    `apply` is that function, and takes the same arguments. This class is not a
    `torch.autograd.Function` or a module, and is never instantiated.
    """

    apply = staticmethod(border_align)


class BorderAlign(nn.Module):
    """BorderDet's border align, which max-pools along each of the four borders of a box.

    Each border reads its own quarter of the channels, in the order top, left, bottom, right. This
    is `border_align` as a layer.

    Args:
        pool_size: the number of equal steps from one corner to the next. A border has
            `pool_size + 1` samples, both corners included.

    Shape:
        - Input: `input` (N, 4 * C, H, W), and `boxes` (N, K, 4) as (x1, y1, x2, y2) in the map's
            pixels.
        - Output: (N, C, K, 4).

    State dict:
        None. The layer has no parameters or buffers.

    Example:
        >>> import torch
        >>> input = torch.tensor([[1.0, 2], [3, 4]]).repeat(1, 4, 1, 1)
        >>> BorderAlign(pool_size=2)(input, torch.tensor([[[0.0, 0, 1, 1]]]))
        tensor([[[[2., 3., 4., 4.]]]])
    """

    def __init__(self, pool_size: int) -> None:
        super().__init__()
        self.pool_size = pool_size

    def forward(self, input: Tensor, boxes: Tensor) -> Tensor:
        return border_align(input, boxes, self.pool_size)

    def extra_repr(self) -> str:
        return describe(self, "pool_size")
