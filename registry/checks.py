"""Argument checks that ops share. They read no values, so they also run on fake tensors."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

FLOAT_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
INTEGER_DTYPES = (torch.int32, torch.int64, torch.int16, torch.int8, torch.uint8)


class AssertedValueError(ValueError, AssertionError):
    """Raised where mmcv has an `assert`, so that a program may catch either kind of error."""


def asserted(check: Callable[..., object]) -> Callable[..., None]:
    """Makes a check raise `AssertedValueError`."""

    def checking(*args: Any) -> None:
        try:
            check(*args)
        except ValueError as error:
            raise AssertedValueError(*error.args) from None

    return checking


def check_axes(name: str, values: Sequence[int], count: int, lowest: int, highest: int) -> None:
    # Python's min and max would tie a compiled graph to the order of the values.
    for value in values:
        if not lowest <= value <= highest:
            break
    else:
        if len(values) == count:
            return
    raise ValueError(
        f"{name} is {tuple(values)}; expected {count} values from {lowest} to {highest}"
    )


def check_range(name: str, value: int, lowest: int, highest: int) -> None:
    # Comparing a symbolic size would restrict an exported program. It is checked when that runs.
    if not isinstance(value, torch.SymInt) and not lowest <= value <= highest:
        raise ValueError(f"{name} is {value}; expected {lowest} to {highest}")


def check_divides(name: str, groups: int, whose: str, channels: int) -> None:
    if groups < 1 or channels % groups:
        raise ValueError(f"{name} is {groups}; expected a positive divisor of {whose}={channels}")


def check_finite(name: str, value: float) -> None:
    if not -math.inf < value < math.inf:  # `isfinite` cannot take a compiler's symbol
        raise ValueError(f"{name} is {value}; expected a finite number")


def check_tensor(
    name: str, tensor: Tensor, dtypes: tuple[torch.dtype, ...], axes: str, *sizes: Any
) -> torch.Size:
    """Returns the tensor's shape, after checking its dtype and each size that is not None.

    `axes` names the axes for the message, as in "N, C, H, W".
    """
    if tensor.dtype not in dtypes:
        expected = " or ".join(map(str, dtypes))
        raise ValueError(f"{name} has dtype {tensor.dtype}; expected {expected}")
    shape = tensor.shape
    if len(shape) == len(sizes):
        axis = 0
        for wanted in sizes:
            if wanted is not None and shape[axis] != wanted:
                break
            axis += 1  # noqa: SIM113 (`enumerate` takes as long as the rest)
        else:
            return shape
    described = [
        label if size is None or label.isdigit() else f"{label}={size}"
        for label, size in zip(axes.split(", "), sizes)
    ]
    raise ValueError(f"{name} has shape {tuple(shape)}; expected ({', '.join(described)})")
