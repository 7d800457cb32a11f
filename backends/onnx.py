"""How ops are exported to ONNX, where tracing the Python backend would not do."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cvops.backends import python
from cvops.backends.native import working_dtype
from cvops.backends.python import _boxes, _roi, bias_act
from cvops.backends.python.upfirdn2d import filtered, spread
from cvops.registry.onnx import NoOnnxForm, lowerings, node, untraced

# A box here is more than a pixel off the map, and so pools to zeros.
_OFF_THE_MAP = -8.0


def _roi_align(input: Tensor, rois: Tensor, size: Sequence[int], *options: Any) -> Tensor:
    scale, ratio, mode, aligned = options
    if mode == "max":  # RoiAlign's is the largest weighted corner, not the largest sample
        return _with_a_fixed_grid("roi_align", 4, input, rois, size, *options)
    dtype = working_dtype(input)
    corners = rois[:, 1:].to(dtype) * scale
    usable = (corners.abs() <= _roi.MAX_COORDINATE).all(1, keepdim=True)
    if aligned and ratio <= 0:
        usable = usable & (corners[:, 2:] > corners[:, :2]).all(1, keepdim=True)
    return node(
        "RoiAlign",
        16,
        [input.to(dtype), torch.where(usable, corners, _OFF_THE_MAP), rois[:, 0].long()],
        [rois.shape[0], input.shape[1], *size],
        dtype,
        coordinate_transformation_mode="half_pixel" if aligned else "output_half_pixel",
        output_height=size[0],
        output_width=size[1],
        sampling_ratio=max(ratio, 0),
    ).to(input.dtype)


def _with_a_fixed_grid(op: str, ratio_at: int, *args: Any) -> Tensor:
    """A graph cannot size the grid by the boxes, and the largest would not fit in memory."""
    if args[ratio_at] <= 0:
        raise NoOnnxForm("it needs a positive sampling_ratio")
    return python.backend.kernels[op].forward(*args)


def _deform_conv(input: Tensor, offset: Tensor, mask: Tensor | None, *rest: Any) -> Tensor:
    weight, bias, stride, padding, dilation, groups, deform_groups = rest
    if len(stride) != 2:  # runtimes have DeformConv in two dimensions only
        return python.backend.kernels["deform_conv"].forward(input, offset, mask, *rest)
    if mask is not None and bias is None:
        bias = weight.new_zeros(weight.shape[0])
    tensors = input, weight, offset, bias, mask
    return node(
        "DeformConv",
        19,
        [each.to(input.dtype) for each in tensors if each is not None],
        [input.shape[0], weight.shape[0], *offset.shape[2:]],
        input.dtype,
        strides=list(stride),
        pads=[*padding, *padding],
        dilations=list(dilation),
        group=groups,
        offset_group=deform_groups,
    )


def _upfirdn2d(input: Tensor, filter: Tensor, *options: Any) -> Tensor:
    up, down, padding, flip, gain = options
    maps, taps = spread(input, up, padding), filter.to(working_dtype(input))
    return filtered(_correlate, maps, taps, down, flip, gain)


def _correlate(maps: Tensor, taps: Tensor, *strides: int) -> Tensor:
    """Not `conv2d`, which TorchScript's exporter refuses for a weight of computed shape."""
    with untraced():
        channels = int(maps.shape[1])
    sides = [(n - k) // s + 1 for n, k, s in zip(maps.shape[2:], taps.shape, strides)]
    inputs = maps, taps.to(maps.dtype)[None, None].repeat(channels, 1, 1, 1)
    shape = maps.shape[0], channels, *sides
    return node("Conv", 11, inputs, shape, maps.dtype, group=channels, strides=list(strides))


def _bias_act(input: Tensor, bias: Tensor | None, dim: int, act: str, *numbers: Any) -> Tensor:
    (alpha, gain, clamp), u = numbers, bias_act.biased(input, bias, dim)
    single_operators: dict[str, Callable[[Tensor], Tensor]] = {
        "relu": F.relu,
        "lrelu": partial(F.leaky_relu, negative_slope=alpha),
        "elu": F.elu,
        "selu": F.selu,
        "softplus": F.softplus,
    }
    activate = single_operators.get(act, lambda u: bias_act.ACTIVATIONS[act](u, alpha))
    result = activate(u) * gain
    return (result if clamp is None else result.clamp(-clamp, clamp)).to(input.dtype)


def _nms(boxes: Tensor, scores: Tensor, classes: Tensor | None, *options: Any) -> Tensor:
    """The operator gets ranks for scores, so ties and NaN fall as they do here."""
    threshold, max_num, offset, score_threshold = options
    if threshold < 0:
        raise NoOnnxForm("it needs an iou_threshold of at least 0")
    scores = scores.to(working_dtype(scores))
    scores, order = torch.where(scores.isnan(), -math.inf, scores).topk(scores.shape[0])
    ranks = (order.shape[0] - torch.arange(order.shape[0], device=order.device)).float()
    if score_threshold > 0:
        ranks = torch.where(scores > score_threshold, ranks, 0)
    by_class = ranks[None]
    if classes is not None:
        classes = classes.long().index_select(0, order)
        labels = node("Unique", 11, [classes], [None], torch.int64)
        by_class = torch.where(labels[:, None] == classes[None], by_class, 0)

    corners = _boxes.upright(boxes, boxes.dtype).index_select(0, order).float()
    starts = corners[:, :2]
    # The operator would turn an inverted box around.
    corners = torch.cat([starts, torch.maximum(starts, corners[:, 2:] + offset)], 1)
    most = order.new_tensor([max_num if max_num > 0 else 2**31 - 1])
    limits = most, ranks.new_tensor([min(threshold, 1)]), ranks.new_tensor([0.5])
    inputs = corners[None], by_class[None], *limits
    places = node("NonMaxSuppression", 11, inputs, [None, 3], torch.int64)[:, 2]

    stays = torch.zeros_like(order).scatter(0, places, torch.ones_like(places))
    if max_num > 0:
        stays = stays * (stays.cumsum(0) <= max_num)
    return order.index_select(0, stays.nonzero()[:, 0])


def _bbox_overlaps(first: Tensor, second: Tensor, mode: str, aligned: bool, offset: int) -> Tensor:
    dtype = torch.promote_types(first.dtype, second.dtype)
    a, b = _boxes.upright(first, dtype), _boxes.upright(second, dtype)
    terms = _boxes.intersect_upright(a if aligned else a[:, None], b, offset)
    return _boxes.ratio(*terms, mode == "iou", offset).to(first.dtype)


def _refuse(reason: str) -> Callable[..., Tensor]:
    def refuse(*_: Any) -> Tensor:
        raise NoOnnxForm(reason)

    return refuse


lowerings.update(
    roi_align=_roi_align,
    roi_align_rotated=partial(_with_a_fixed_grid, "roi_align_rotated", 4),
    deform_roi_pool=partial(_with_a_fixed_grid, "deform_roi_pool", 5),
    roi_pool=_refuse("MaxRoiPool rounds boxes in another way; use roi_align"),
    deform_conv=_deform_conv,
    upfirdn2d=_upfirdn2d,
    bias_act=_bias_act,
    nms=_nms,
    bbox_overlaps=_bbox_overlaps,
)
