"""Launchers of the ops that reduce groups of rows, or take their softmax."""

from __future__ import annotations

from functools import cache
from math import prod
from typing import Any

import torch
from torch import Tensor

from cvops.backends.common.core.memory import new_output
from cvops.backends.common.core.native import as_aligned, as_indices, launch, register
from cvops.backends.common.points.rows import scatter_reduce
from cvops.registry.tensors import reshaped, widened

_MAX_ROWS, _MAX_AXES = 2**30, 8


def _refuse(input: Tensor, index: Any, offsets: Any, num_groups: int, dim: int, *_: Any) -> Any:
    if input.dim() > _MAX_AXES or input.shape[dim] > _MAX_ROWS:
        return "it takes at most 2^30 rows and 8 axes"
    return None


def _operand(tensor: Tensor, dim: int) -> Tensor:
    """Returns the tensor dense, and in a dtype for which the kernels are compiled."""
    if not tensor.is_floating_point():
        return tensor.long().contiguous()
    if tensor.is_cpu:
        return tensor.contiguous()
    if tensor.itemsize == 2 and prod(tensor.shape[dim + 1 :]) % 4:
        tensor = tensor.float()
    return as_aligned(tensor)


def _in_dtype(result: Tensor, dtype: torch.dtype) -> Tensor:
    return result if result.dtype is dtype else result.to(dtype)


def _grouping(index: Tensor | None, offsets: Any) -> tuple[Tensor | None, Tensor | None]:
    return (None, as_indices(offsets)) if index is None else (as_indices(index), None)


@cache
def _lowest(dtype: torch.dtype, reduce: str) -> float:
    """The kernels find a minimum by negating floats, and by inverting the bits of integers."""
    if dtype.is_floating_point:
        return torch.finfo(dtype).min
    return float(~torch.iinfo(dtype).max if reduce == "min" else torch.iinfo(dtype).min)


def _options(
    input: Tensor, num_groups: int, dim: int, reduce: str, skips_nan: bool
) -> dict[str, Any]:
    return {
        "num_groups": num_groups,
        "dim": dim,
        "reduce": reduce,
        "skips_nan": skips_nan,
        "lowest": _lowest(input.dtype, reduce),
    }


def _reduced_shape(input: Tensor, num_groups: int, dim: int) -> list[int]:
    shape = list(input.shape)
    shape[dim] = num_groups
    return shape


def _as_matrix(tensor: Tensor) -> Tensor:
    return tensor if tensor.dim() == 2 else tensor.reshape(len(tensor), prod(tensor.shape[1:]))


def _needs_no_sort(input: Tensor, dim: int, reduce: str) -> bool:
    """A sum's terms can be added in any order. On CUDA a mean is sorted, which also counts them."""
    is_additive = reduce == "sum" or (reduce == "mean" and input.is_cpu)
    return is_additive and dim == 0 and input.is_floating_point()


def _group_sizes(index: Tensor, num_groups: int) -> Tensor:
    return (as_indices(index) + 1).bincount(minlength=num_groups + 1)[1:]


def _sum_rows(input: Tensor, index: Tensor, num_groups: int, reduce: str) -> Tensor:
    is_mean = reduce == "mean"
    sizes = _group_sizes(index, num_groups) if is_mean else None
    sums = scatter_reduce(_as_matrix(input), index, num_groups, sizes, reduce, is_wide=is_mean)
    if sums.is_cuda:
        launch("mark_bad_index", sums, as_indices(index))
    sums = _in_dtype(sums, input.dtype)
    return sums if input.dim() == 2 else reshaped(sums, _reduced_shape(input, num_groups, 0))


def _reduce(
    input: Tensor,
    index: Tensor | None,
    offsets: Tensor | None,
    num_groups: int,
    dim: int,
    reduce: str,
    skips_nan: bool,
) -> Tensor:
    dim %= input.dim()
    if index is not None and _needs_no_sort(input, dim, reduce):
        return _sum_rows(input, index, num_groups, reduce)
    rows, options = _operand(input, dim), _options(input, num_groups, dim, reduce, skips_nan)
    output = new_output(rows, _reduced_shape(input, num_groups, dim))
    launch("reduce_groups", rows, *_grouping(index, offsets), output, None, **options)
    return _in_dtype(output, input.dtype)


def _reduce_backward(
    grad: Tensor,
    input: Tensor,
    index: Tensor | None,
    offsets: Tensor | None,
    num_groups: int,
    dim: int,
    reduce: str,
    skips_nan: bool,
    _: Any,
) -> list[Tensor]:
    dim %= input.dim()
    if index is not None and _needs_no_sort(input, dim, reduce):
        output, shares = new_output(grad, input.shape), _as_matrix(grad)
        if reduce == "mean":
            sizes = _group_sizes(index, num_groups).clamp_(min=1)
            shares = (widened(shares) / sizes[:, None]).to(grad.dtype)
        launch("gather_rows", shares.contiguous(), as_indices(index), _as_matrix(output))
        return [output]
    grad, options = _operand(grad, dim), _options(input, num_groups, dim, reduce, skips_nan)
    rows = _operand(input, dim) if reduce in ("min", "max") else None
    output = new_output(grad, input.shape)
    launch("reduce_groups_backward", grad, rows, *_grouping(index, offsets), output, **options)
    return [output]


def _winners(
    input: Tensor,
    index: Tensor | None,
    offsets: Tensor | None,
    num_groups: int,
    dim: int,
    reduce: str,
    skips_nan: bool,
) -> Tensor:
    dim %= input.dim()
    rows, options = _operand(input, dim), _options(input, num_groups, dim, reduce, skips_nan)
    like = input.new_empty(0, dtype=torch.int64)
    winners = new_output(like, _reduced_shape(input, num_groups, dim))
    launch("reduce_groups", rows, *_grouping(index, offsets), None, winners, **options)
    return winners


def _softmax(
    input: Tensor,
    index: Tensor | None,
    offsets: Tensor | None,
    num_groups: int,
    dim: int,
    grad: Tensor | None = None,
) -> Tensor:
    """Given the softmax's `grad`, it returns the input's gradient instead."""
    dim %= input.dim()
    rows, grad = _operand(input, dim), None if grad is None else _operand(grad, dim)
    output = new_output(rows, input.shape)
    operands = rows, grad, *_grouping(index, offsets)
    launch("group_softmax", *operands, output, num_groups=num_groups, dim=dim)
    return _in_dtype(output, input.dtype)


def _softmax_backward(
    grad: Tensor, input: Tensor, index: Any, offsets: Any, num_groups: int, dim: int, _: Any
) -> list[Tensor]:
    return [_softmax(input, index, offsets, num_groups, dim, grad)]


register("reduce_groups", _reduce, _reduce_backward, _refuse)
register("reduce_integer_groups", _reduce, refuse=_refuse)
register("group_winners", _winners, refuse=_refuse)
register("group_softmax", _softmax, _softmax_backward, _refuse)
