"""More precision than float32's: float64 where the device has it, and double words elsewhere."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from cvops.backends.python.core._double_word import DoubleWord
from cvops.registry import onnx

# A wide tensor is a float64 tensor, or a `DoubleWord` that acts as one.
Wide = Any
# Without float64, a sum takes this many exact passes over its terms' leading bits.
_EXACT_PASSES = 3


def has_float64(device: torch.device) -> bool:
    # An NPU would warn, and quietly make a float32 tensor.
    if device.type in ("mps", "npu", "musa"):
        return False
    try:
        torch.ones(1, dtype=torch.float64, device=device)
    except (TypeError, RuntimeError):
        return False
    return True


def wide(tensor: Tensor) -> Wide:
    if tensor.dtype == torch.float64 or has_float64(tensor.device):
        return tensor.double()
    return DoubleWord(high := tensor.float(), torch.zeros_like(high))


def difference(first: Wide, second: Wide) -> Wide:
    """Subtracts two products so that equal ones give 0, which is what tells collinear points.

    float64 rounds equal products alike, but the last bits of double words depend on the factors.
    """
    result = first - second
    if isinstance(result, Tensor):
        return result
    is_noise = result.high.abs() <= first.high.abs() * 2**-46
    return torch.where(is_noise, result - result.detach(), result)


def cos_and_sin(angle: Wide) -> tuple[Wide, Wide]:
    return angle.cos_and_sin() if isinstance(angle, DoubleWord) else (angle.cos(), angle.sin())


def rounded_cos_and_sin(angle: Tensor) -> list[Tensor]:
    """Computes both wide and rounds them, since float32's last bit differs between libraries."""
    # ONNX runtimes have no float64 Cos and Sin.
    both = cos_and_sin(angle.float() if onnx.is_exporting() else wide(angle))
    return [each.to(angle.dtype) for each in both]


def sum_groups(
    values: Tensor, groups: Tensor, count: int, divisors: Tensor | None = None
) -> Tensor:
    """Adds each element to the row that `groups` gives it, divides if asked, and rounds once.

    The result has `count` rows, and elements of the group `count` are dropped. The sums are wide
    because torch adds the terms one by one, so that float32 would lose digits in a large group.
    """

    def summed(terms: Tensor) -> Tensor:
        return terms.new_zeros(count + 1, *terms.shape[1:]).scatter_add(0, groups, terms)

    if values.dtype == torch.float64 or has_float64(values.device):
        sums = summed(values.double())[:-1]
        return (sums if divisors is None else sums / divisors.double()).to(values.dtype)

    # Adding and subtracting a number beyond a group's sum rounds its terms to one grid, on which
    # they add up exactly in any order. The next pass takes what that leaves of them.
    exact, rest = [], values.detach()
    for _ in range(_EXACT_PASSES):
        bounds = (summed(rest.abs()).log2().ceil() + 2).exp2().gather(0, groups)
        leading = (rest + bounds) - bounds
        exact.append(summed(leading)[:-1])
        rest = rest - leading
    total, plain = sum(exact, wide(summed(rest)[:-1])), summed(values)[:-1]
    if divisors is not None:
        total, plain = total / divisors, plain / divisors
    # The plain sum supplies the derivatives, and the sums that are not finite.
    return torch.where(total.float().isfinite(), total.float() + (plain - plain.detach()), plain)
