from __future__ import annotations

from typing import Any

from torch import Tensor

from cvops.backends import python
from cvops.registry.onnx import lowerings, node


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


lowerings.update(deform_conv=_deform_conv)
