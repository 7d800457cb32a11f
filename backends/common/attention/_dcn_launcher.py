"""The launchers of DCNv3 and DCNv4 that both native backends share.

The two ops run the same kernels. DCNv4 passes no `mask`, because its `offset` tensor holds each
group's offsets followed by its masks.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from cvops.backends.common.core.memory import new_output
from cvops.backends.common.core.native import as_geometry, launch
from cvops.registry import Backend

Gradients = list[Tensor | None]


def _options(
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    offset_scale: float,
    remove_center: bool,
) -> dict[str, Any]:
    """Returns `TapOptions` of taps.h, from the arguments that follow either op's tensors."""
    return {
        "kernel_size": kernel_size,
        "stride": stride,
        "padding": padding,
        "dilation": dilation,
        "groups": groups,
        "offset_scale": offset_scale,
        "remove_center": remove_center,
    }


def geometry(input: Tensor, offset: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Returns the offsets and masks, contiguous and in one dtype that the kernels accept."""
    if mask is None:
        return as_geometry(input, offset)[0], None
    offset, mask = as_geometry(input, offset, mask)
    return offset, mask


def taps_per_pixel(options: dict[str, Any]) -> int:
    """Returns the number of sampling points of one output pixel, over all groups."""
    rows, columns = options["kernel_size"]
    return options["groups"] * (rows * columns - options["remove_center"])


def _forward(input: Tensor, offset: Tensor, mask: Tensor | None, *window: Any) -> Tensor:
    offset, mask = geometry(input, offset, mask)
    output = new_output(input, (*offset.shape[:3], input.shape[3]))
    launch("dcn_forward", input.contiguous(), offset, mask, output, **_options(*window))
    return output


def backward(
    grad: Tensor,
    input: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    options: dict[str, Any],
    needs: Sequence[bool],
) -> Gradients:
    offset, mask = geometry(input, offset, mask)
    if any(needs[1:]):  # Only the offsets' and masks' gradients read the input's values.
        input = input.contiguous()
    gradients: Gradients = [None, None, None]
    for i, (tensor, need) in enumerate(zip((input, offset, mask), needs)):
        if need and tensor is not None:
            gradients[i] = new_output(tensor, tensor.shape)
    launch("dcn_backward", input, offset, mask, grad.contiguous(), *gradients, **options)
    # DCNv4's last axis may end in padding, whose gradient the kernels do not write.
    unused = offset.shape[3] - 3 * taps_per_pixel(options)
    if unused > 0 and gradients[1] is not None:
        gradients[1][..., -unused:].zero_()
    return gradients[: len(needs)]


def register(
    backend: Backend,
    backward: Callable[..., Sequence[Tensor | None]],
    refuse: Callable[[Tensor, Tensor, int], str | None],
) -> None:
    """Registers both ops with a backend.

    `backward` has the signature of this module's `backward`. `refuse` takes the input, the offsets
    and the number of groups, and returns why the backend cannot run them, or None.
    """

    def with_options(
        grad: Tensor, input: Tensor, offset: Tensor, mask: Tensor | None, *rest: Any
    ) -> Sequence[Tensor | None]:
        *window, needs = rest
        return backward(grad, input, offset, mask, _options(*window), needs)

    backend.register(
        "dcnv3",
        _forward,
        with_options,
        lambda *, input, offset, groups: refuse(input, offset, groups),
    )
    backend.register(
        "dcnv4",
        lambda input, offset_mask, *window: _forward(input, offset_mask, None, *window),
        lambda grad, input, offset_mask, *rest: with_options(grad, input, offset_mask, None, *rest),
        lambda *, input, offset_mask, groups: refuse(input, offset_mask, groups),
    )
