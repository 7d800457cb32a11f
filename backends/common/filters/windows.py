"""The launchers of CARAFE and of correlation, whose passes are those of windows.h."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cvops.backends.common.core.memory import new_output
from cvops.backends.common.core.native import as_dense, launch, register, working_dtype


class _Windows(NamedTuple):
    dtype: torch.dtype
    size: int
    scale: int
    dilation: Sequence[int]

    @staticmethod
    def over(
        maps: Tensor, other: Tensor, size: int, scale: int = 1, dilation: Sequence[int] = (1, 1)
    ) -> _Windows:
        """Float32 masks beside 16-bit features are not rounded."""
        is_kept = maps.is_cuda and other.dtype is maps.dtype
        return _Windows(maps.dtype if is_kept else working_dtype(maps), size, scale, dilation)

    def _run(self, work: str, shape: Sequence[int], *given: Any) -> Tensor:
        """`given` is the fine maps, the weights and the coarse maps, with None for the result."""
        first, (dtype, size, scale, dilation) = next(x for x in given if x is not None), self
        operands = [x if x is None else as_dense(x, dtype) for x in given]
        repeats = self.scale if first.is_cpu else 1  # of each coarse pixel, along a row
        if work == "spread":
            shape = *shape[:3], shape[3] * repeats
        elif repeats > 1:
            operands[2] = (
                operands[2][..., None].expand(-1, -1, -1, -1, repeats).flatten(3).contiguous()
            )
        result = new_output(first.new_empty(0, dtype=dtype), shape)
        if result.numel():
            launch(
                "windows",
                *(result if x is None else x for x in operands),
                work=work,
                size=size,
                scale=scale,
                dilation=dilation,
            )
        if work == "spread" and repeats > 1:
            return sum((result[..., i::repeats] for i in range(1, repeats)), result[..., ::repeats])
        return result

    def mix(self, weights: Tensor, coarse: Tensor) -> Tensor:
        return self._run("mix", (*coarse.shape[:2], *weights.shape[2:]), None, weights, coarse)

    def match(self, fine: Tensor, coarse: Tensor, groups: int = 1) -> Tensor:
        return self._run(
            "match", (len(fine), groups * self.size**2, *fine.shape[2:]), fine, None, coarse
        )

    def spread(self, fine: Tensor, weights: Tensor) -> Tensor:
        return self._run(
            "spread",
            (*fine.shape[:2], *(x // self.scale for x in fine.shape[2:])),
            fine,
            weights,
            None,
        )


def _carafe(features: Tensor, masks: Tensor, size: int, _: int, scale: int) -> Tensor:
    return _Windows.over(features, masks, size, scale).mix(masks, features).to(features.dtype)


def _carafe_backward(
    grad: Tensor,
    features: Tensor,
    masks: Tensor,
    size: int,
    groups: int,
    scale: int,
    needs: list[bool],
) -> list[Tensor | None]:
    windows = _Windows.over(features, masks, size, scale)
    grad = as_dense(grad, windows.dtype)
    return [
        windows.spread(grad, masks) if needs[0] else None,
        windows.match(grad, features, groups) if needs[1] else None,
    ]


def _correlation(first: Tensor, second: Tensor, reach: int, dilation: Sequence[int]) -> Tensor:
    return (
        _Windows.over(first, second, 2 * reach + 1, 1, dilation)
        .match(first, second)
        .to(first.dtype)
    )


def _correlation_backward(
    grad: Tensor,
    first: Tensor,
    second: Tensor,
    reach: int,
    dilation: Sequence[int],
    needs: list[bool],
) -> list[Tensor | None]:
    windows, grad = _Windows.over(first, second, 2 * reach + 1, 1, dilation), grad.contiguous()
    return [
        windows.mix(grad, second) if needs[0] else None,
        windows.spread(first, grad) if needs[1] else None,
    ]


def _refuse(_: Tensor, fine: Tensor, *__: Any) -> str | None:
    return (
        "it takes maps of fewer than 2^30 pixels"
        if fine.shape[2] * fine.shape[3] >= 2**30
        else None
    )


register("carafe", _carafe, _carafe_backward, _refuse)
register("correlation", _correlation, _correlation_backward, _refuse)
