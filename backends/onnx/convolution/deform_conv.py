from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from cvops.backends import python
from cvops.registry.onnx import lowerings, node


def _deform_conv(
    input: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    deform_groups: int,
) -> Tensor:
    # Runtimes implement DeformConv only in 2-D, so 3-D is traced from the Python backend.
    if len(stride) != 2:
        return python.backend.kernels["deform_conv"].forward(
            input, offset, mask, weight, bias, stride, padding, dilation, groups, deform_groups
        )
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
