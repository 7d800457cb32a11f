"""Rotated copies of a filter (Zhou et al., "Oriented Response Networks", 2017)."""

from __future__ import annotations

from torch import Tensor

from cvops.registry import Operator
from cvops.registry.checks import FLOAT_DTYPES, INTEGER_DTYPES, check_tensor

__all__ = ["ActiveRotatedFilterFunction", "active_rotated_filter"]


def _check(input: Tensor, indices: Tensor) -> None:
    shape = check_tensor("input", input, FLOAT_DTYPES, "P, Q, O, kh, kw", *[None] * 5)
    check_tensor("indices", indices, INTEGER_DTYPES, "O, kh, kw, R", *shape[2:], None)


def _check_permutations(_: Tensor, indices: Tensor) -> None:
    """Checks in plain Python, which for tables of the usual size is faster than torch."""
    for rotation, taps in enumerate(indices.flatten(0, 2).T.tolist()):
        if sorted(taps) != list(range(1, len(taps) + 1)):
            raise ValueError(f"indices[..., {rotation}] is no permutation of 1 to {len(taps)}")


def _output(input: Tensor, indices: Tensor) -> Tensor:
    outputs, inputs, orientations, *kernel = input.shape
    return input.new_empty(outputs * indices.shape[3], inputs * orientations, *kernel)


_operator = Operator(
    "active_rotated_filter",
    "Tensor input, Tensor indices",
    differentiable=("input",),
    check=_check,
    check_values=_check_permutations,
    output=_output,
    saves=("indices",),
)


def active_rotated_filter(input: Tensor, indices: Tensor) -> Tensor:
    """Makes R rotated copies of each filter of a convolution, by permuting its taps.

    Args:
        input: (P, Q, O, kh, kw): P filters, over Q input features of O orientations each.
        indices: (O, kh, kw, R) integers that say where each tap goes in each copy. For each copy
            they are a permutation of 1 to O * kh * kw.

    Returns:
        (P * R, Q * O, kh, kw), a weight for `conv2d`, in the input's dtype.

    Example:
        >>> import torch
        >>> indices = torch.tensor([[[[1, 2], [2, 1]]]])
        >>> active_rotated_filter(torch.tensor([[[[[5.0, 7]]]]]), indices).flatten(1).tolist()
        [[5.0, 7.0], [7.0, 5.0]]
    """
    return _operator(input, indices)


class ActiveRotatedFilterFunction:
    """mmcv's class form of `active_rotated_filter`.

    `apply` is that function, and takes the same arguments. This class is not a
    `torch.autograd.Function` or a module, and is never instantiated.
    """

    apply = staticmethod(active_rotated_filter)
