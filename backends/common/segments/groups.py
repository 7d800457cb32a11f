"""Launchers of the ops that reduce groups of rows, or take their softmax."""

from __future__ import annotations

from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor, are_deterministic_algorithms_enabled

from cvops.backends.common.core.memory import new_output
from cvops.backends.common.core.native import as_aligned, as_indices, launch_packed, register
from cvops.registry.checks import FLOAT_DTYPES, INTEGER_DTYPES

_MAX_ROWS, _MAX_AXES = 2**30, 8
# This is the lowest finite value that the kernels can meet in each dtype, first for a maximum and
# then for a minimum. They find a minimum by negating floats, and by inverting the bits of integers.
_LOWEST = {x: (torch.finfo(x).min, torch.finfo(x).min) for x in FLOAT_DTYPES} | {
    x: (float(torch.iinfo(x).min), float(~torch.iinfo(x).max)) for x in INTEGER_DTYPES
}


def _refuse(input: Tensor, index: Any, offsets: Any, num_groups: int, dim: int, *_: Any) -> Any:
    shape = input.shape
    if len(shape) > _MAX_AXES or shape[dim] > _MAX_ROWS:
        return "it takes at most 2^30 rows and 8 axes"
    return None


def _operand(tensor: Tensor, dim: int) -> Tensor:
    """Returns the tensor dense, and in a dtype for which the kernels are compiled."""
    dtype = tensor.dtype
    if not dtype.is_floating_point:
        return tensor.long().contiguous()
    if tensor.is_cpu:
        return tensor.contiguous()
    if dtype.itemsize == 2 and prod(tensor.shape[dim + 1 :]) % 4:
        tensor = tensor.float()
    return as_aligned(tensor)


def _in_dtype(result: Tensor, dtype: torch.dtype) -> Tensor:
    return result if result.dtype is dtype else result.to(dtype)


def _grouping(index: Tensor | None, offsets: Any) -> tuple[Tensor | None, Tensor | None]:
    return (None, as_indices(offsets)) if index is None else (as_indices(index), None)


def _options(
    dtype: torch.dtype, num_groups: int, dim: int, reduce: str, skips_nan: bool
) -> dict[str, Any]:
    return {
        "num_groups": num_groups,
        "dim": dim,
        "reduce": reduce,
        "skips_nan": skips_nan,
        "lowest": _LOWEST[dtype][reduce == "min"],
    }


def _reduce(
    input: Tensor,
    index: Tensor | None,
    offsets: Tensor | None,
    num_groups: int,
    dim: int,
    reduce: str,
    skips_nan: bool,
    finds_winners: bool = False,
) -> Tensor:
    """With `finds_winners`, it returns the row of each minimum or maximum instead of its value."""
    shape, dtype = list(input.shape), input.dtype
    dim %= len(shape)
    shape[dim] = num_groups
    rows, options = _operand(input, dim), _options(dtype, num_groups, dim, reduce, skips_nan)
    options["deterministic"] = are_deterministic_algorithms_enabled()
    operands = rows, *_grouping(index, offsets)
    if finds_winners:
        winners = new_output(input.new_empty(0, dtype=torch.int64), shape)
        launch_packed("reduce_groups", (*operands, None, winners), options)
        return winners
    output = new_output(rows, shape)
    launch_packed("reduce_groups", (*operands, output, None), options)
    return _in_dtype(output, dtype)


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
    shape = input.shape
    dim %= len(shape)
    grad, options = _operand(grad, dim), _options(input.dtype, num_groups, dim, reduce, skips_nan)
    rows = _operand(input, dim) if reduce in ("min", "max") else None
    output = new_output(grad, shape)
    operands = grad, rows, *_grouping(index, offsets), output
    launch_packed("reduce_groups_backward", operands, options)
    return [output]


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
    operands = rows, grad, *_grouping(index, offsets), output
    launch_packed("group_softmax", operands, {"num_groups": num_groups, "dim": dim})
    return _in_dtype(output, input.dtype)


def _softmax_backward(
    grad: Tensor, input: Tensor, index: Any, offsets: Any, num_groups: int, dim: int, _: Any
) -> list[Tensor]:
    return [_softmax(input, index, offsets, num_groups, dim, grad)]


register("reduce_groups", _reduce, _reduce_backward, _refuse)
register("reduce_integer_groups", _reduce, refuse=_refuse)
register("group_winners", partial(_reduce, finds_winners=True), refuse=_refuse)
register("group_softmax", _softmax, _softmax_backward, _refuse)
