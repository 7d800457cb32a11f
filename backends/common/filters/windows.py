"""The launchers of CARAFE and correlation. windows.h defines their passes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from cvops.backends.common.core.memory import new_output
from cvops.backends.common.core.native import as_dense, launch, register, working_dtype


class _TrilinearSum(NamedTuple):
    """The factors of the sum. A factor that no wanted derivative reads needs only its shape."""

    fine: Tensor
    weights: Tensor
    coarse: Tensor
    size: int
    scale: int = 1
    dilation: Sequence[int] = (1, 1)

    def derivatives(self, wanted: Sequence[bool]) -> list[Any]:
        """Returns the derivative by each factor for which `wanted` is true, and None for the rest.

        Float32 masks beside 16-bit features are not rounded: all three are converted to float32.
        """
        factors = self.fine, self.weights, self.coarse
        is_read = [any(wanted[:i]) or any(wanted[i + 1 :]) for i in range(3)]
        dtype = self.coarse.dtype
        if self.coarse.is_cpu or self.weights.dtype is not dtype:
            dtype = working_dtype(self.coarse)
        like = self.coarse if self.coarse.dtype is dtype else self.coarse.new_empty(0, dtype=dtype)
        given = [as_dense(x, dtype) if read else None for x, read in zip(factors, is_read)]
        results = [new_output(like, x.shape) if want else None for x, want in zip(factors, wanted)]
        options = {"size": self.size, "scale": self.scale, "dilation": self.dilation}
        if like.is_cpu:
            return _on_the_cpu(given, results, options)
        launch("window_sums", like, *given, *results, **options)
        return results


def _on_the_cpu(given: list[Any], results: list[Any], options: dict[str, Any]) -> list[Any]:
    """Runs the CPU kernel once for each wanted result.

    That kernel needs coarse rows as wide as the fine ones. So each coarse pixel is repeated `scale`
    times along x, and the copies' gradients are added up afterwards.
    """
    scale, spread = options["scale"], results[2]
    if scale > 1 and given[2] is not None:
        given[2] = given[2][..., None].expand(-1, -1, -1, -1, scale).flatten(3).contiguous()
    if scale > 1 and spread is not None:
        results[2] = new_output(spread, (*spread.shape[:3], spread.shape[3] * scale))
    for i, work in enumerate(("mix", "match", "spread")):
        if results[i] is not None and results[i].numel():
            launch("windows", *given[:i], results[i], *given[i + 1 :], work=work, **options)
    if scale > 1 and spread is not None:
        results[2] = sum(
            (results[2][..., i::scale] for i in range(1, scale)), results[2][..., ::scale]
        )
    return results


def _placeholder(like: Tensor, *shape: int) -> Tensor:
    """Returns a tensor that has this shape but only one element of memory."""
    return like.new_empty(()).expand(shape)


def _carafe(features: Tensor, masks: Tensor, size: int, _: int, scale: int) -> Tensor:
    fine = _placeholder(features, *features.shape[:2], *masks.shape[2:])
    mixed = _TrilinearSum(fine, masks, features, size, scale).derivatives((True, False, False))[0]
    return mixed.to(features.dtype)


def _carafe_backward(
    grad: Tensor, features: Tensor, masks: Tensor, size: int, _: int, scale: int, needs: list[bool]
) -> list[Tensor | None]:
    return _TrilinearSum(grad, masks, features, size, scale).derivatives((False, *needs[::-1]))[
        :0:-1
    ]


def _correlation(first: Tensor, second: Tensor, radius: int, dilation: Sequence[int]) -> Tensor:
    size = 2 * radius + 1
    weights = _placeholder(first, len(first), size * size, *first.shape[2:])
    matched = _TrilinearSum(first, weights, second, size, 1, dilation).derivatives(
        (False, True, False)
    )[1]
    return matched.to(first.dtype)


def _correlation_backward(
    grad: Tensor,
    first: Tensor,
    second: Tensor,
    radius: int,
    dilation: Sequence[int],
    needs: list[bool],
) -> list[Tensor | None]:
    whole = _TrilinearSum(first, grad, second, 2 * radius + 1, 1, dilation)
    return whole.derivatives((needs[0], False, needs[1]))[::2]


def _refuse(_: Tensor, fine: Tensor, *__: Any) -> str | None:
    return (
        "it takes maps of fewer than 2^30 pixels"
        if fine.shape[2] * fine.shape[3] >= 2**30
        else None
    )


register("carafe", _carafe, _carafe_backward, _refuse)
register("correlation", _correlation, _correlation_backward, _refuse)
