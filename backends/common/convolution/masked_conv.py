"""The launchers of the masked convolution, which runs on the sparse one's kernels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cvops.backends.common.core.layout import channels_first, channels_last
from cvops.backends.common.core.memory import new_output
from cvops.backends.common.core.native import launch, register, working_dtype
from cvops.backends.common.sparse.moving import as_rows, convolution_backward, multiply

# Of the pixels, that a mask keeps. The host cannot know, and it only chooses a kernel.
_USUAL_SHARE = 1 / 4


def _as_sparse(
    features: Tensor,
    mask: Tensor,
    weight: Tensor,
    bias: Any,
    padding: Sequence[int],
    listed: Tensor | None = None,
) -> tuple[Any, ...]:
    """The wanted pixels, and the sparse convolution's arguments."""
    is_mixed = weight.dtype is not features.dtype or (
        bias is not None and bias.dtype is not features.dtype
    )
    rows = channels_last(features.to(working_dtype(features)) if is_mixed else features).flatten(
        0, 2
    )
    wanted = (mask if mask.dtype is torch.bool else mask > 0).contiguous()
    matrices = weight.to(rows.dtype).flatten(2).permute(2, 1, 0)
    table = rows.new_empty(wanted.numel(), len(matrices), dtype=torch.int32)
    launch(
        "masked_table",
        wanted,
        table,
        listed,
        sides=tuple(features.shape[2:]),
        across=weight.shape[3],
        padding=padding,
    )
    return wanted, rows, matrices, bias if bias is None else bias.to(rows.dtype), table, None, False


def _forward(
    features: Tensor, mask: Tensor, weight: Tensor, bias: Any, padding: Sequence[int]
) -> Tensor:
    listed = mask.new_empty(mask.numel() + 1, dtype=torch.int32) if mask.is_cuda else None
    wanted, rows, matrices, bias, table, *_ = _as_sparse(
        features, mask, weight, bias, padding, listed
    )
    rows = multiply(as_rows(rows), matrices, bias, table, listed, busy_share=_USUAL_SHARE)
    maps = new_output(rows, (len(features), len(weight), *mask.shape[1:]))
    launch("masked_maps", rows, wanted, maps)
    return maps.to(features.dtype)


def _backward(
    grad: Tensor, features: Tensor, mask: Tensor, weight: Tensor, *rest: Any
) -> list[Tensor | None]:
    wanted, *args = _as_sparse(features, mask, weight, *rest[:-1])
    upstream = torch.where(wanted[..., None], channels_last(grad.to(args[0].dtype)), 0).flatten(
        0, 2
    )
    rows, matrices, bias = convolution_backward(upstream, *args, rest[-1])  # type: ignore[call-arg]
    images, channels, *sides = features.shape
    return [
        rows if rows is None else channels_first(rows.view(images, *sides, channels)),
        matrices if matrices is None else matrices.permute(2, 1, 0).reshape(weight.shape),
        bias,
    ]


def _refuse(features: Tensor, mask: Tensor, weight: Tensor, *options: Any) -> str | None:
    taps, (images, _, height, width) = weight.shape[2] * weight.shape[3], features.shape
    if taps > 2**16 or mask.numel() * taps >= 2**31 or images * height * width >= 2**31:
        return "it takes up to 2^16 taps, and fewer than 2^31 pixels times taps"
    return None


register("masked_conv2d", _forward, _backward, _refuse)
