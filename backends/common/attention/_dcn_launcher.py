"""What the native backends' DCNv3 and DCNv4 share. To the kernels, DCNv4 is a call with no mask."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from cvops.backends.common.core.memory import new_output
from cvops.backends.common.core.native import as_geometry, launch
from cvops.registry import Backend

Gradients = list[Tensor | None]

_OPTIONS = "kernel_size", "stride", "padding", "dilation", "groups", "offset_scale", "remove_center"


def operands(
    input: Tensor, offset: Tensor, mask: Tensor | None, *window: Any
) -> tuple[Tensor, Tensor | None, dict[str, Any]]:
    options = dict(zip(_OPTIONS, window))
    if mask is None:
        return as_geometry(input, offset)[0], None, options
    offset, mask = as_geometry(input, offset, mask)
    return offset, mask, options


def taps_a_pixel(options: dict[str, Any]) -> int:
    rows, columns = options["kernel_size"]
    return options["groups"] * (rows * columns - options["remove_center"])


def _forward(input: Tensor, *args: Any) -> Tensor:
    offset, mask, options = operands(input, *args)
    output = new_output(input, (*offset.shape[:3], input.shape[3]))
    launch("dcn_forward", input.contiguous(), offset, mask, output, **options)
    return output


def backward(grad: Tensor, input: Tensor, *args: Any) -> Gradients:
    (offset, mask, options), needs = operands(input, *args[:-1]), args[-1]
    if any(needs[1:]):  # or it is not read
        input = input.contiguous()
    gradients: Gradients = [None, None, None]
    for i, (tensor, need) in enumerate(zip((input, offset, mask), needs)):
        if need and tensor is not None:
            gradients[i] = new_output(tensor, tensor.shape)
    launch("dcn_backward", input, offset, mask, grad.contiguous(), *gradients, **options)
    unused = offset.shape[3] - 3 * taps_a_pixel(options)
    if unused > 0 and gradients[1] is not None:
        gradients[1][..., -unused:].zero_()
    return gradients[: len(needs)]


def register(
    backend: Backend,
    backward: Callable[..., Sequence[Tensor | None]],
    refuse: Callable[[Tensor, Tensor, int], str | None],
) -> None:
    """`refuse` takes the input, the offsets and the number of groups."""

    def refuse_call(input: Tensor, offset: Tensor, *rest: Any) -> str | None:
        return refuse(input, offset, rest[-3])

    backend.register("dcnv3", _forward, backward, refuse_call)
    backend.register(
        "dcnv4",
        lambda input, packed, *rest: _forward(input, packed, None, *rest),
        lambda grad, input, packed, *rest: backward(grad, input, packed, None, *rest),
        refuse_call,
    )
