"""Comparing a backend with the Python one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cvops.registry import operators, use_backend
from cvops.testing.record import OpRecord
from cvops.testing.spy import KernelCall, record_kernels

# Adding in another order changes a sum by a few ulps of its terms. Sums of 16-bit data are kept in
# float32, so two such results are at most one rounding apart.
_TOLERANCES = {
    torch.float64: (1e-13, 1e-13),
    torch.float32: (2e-6, 5e-6),
    torch.float16: (2**-10, 5e-6),
    torch.bfloat16: (2**-7, 5e-6),
}


def tolerance(dtype: torch.dtype) -> tuple[float, float]:
    """The error allowed in an element: relative to itself, plus relative to the largest element."""
    return _TOLERANCES[dtype]


def assert_matches(
    actual: Tensor, expected: Tensor, name: str = "result", slack: float = 0, scale: float = 0
) -> None:
    """Checks shape, dtype and values, within `tolerance` plus the slack. NaN matches nothing.

    `scale`, the size of the terms that were summed, stands for the largest element if it is more.
    """
    actual, expected = actual.detach().cpu(), expected.detach().cpu()
    if not expected.is_floating_point():
        return torch.testing.assert_close(
            actual, expected, msg=lambda details: f"{name}: {details}"
        )
    of_itself, of_largest = tolerance(expected.dtype)
    largest = expected.nan_to_num(0, 0, 0).abs().max().item() if expected.numel() else 0
    limits = torch.finfo(expected.dtype)
    one_subnormal_step = limits.smallest_normal * limits.eps
    torch.testing.assert_close(
        actual,
        expected,
        rtol=of_itself,
        atol=(of_largest + slack) * max(largest, scale) + one_subnormal_step,
        msg=lambda details: f"{name}: {details}",
    )


def results_of(record: OpRecord, args: Sequence[Any], gradients: bool = True) -> dict[str, Tensor]:
    """Returns the op's result, and each argument's gradient for a fixed random output gradient."""
    if not (gradients and record.differentiable):
        result = record.function(*args)
        if isinstance(result, Tensor):
            return {"result": result}
        return {f"result {i}": each for i, each in enumerate(result)}
    graded = record.differentiable_in(args)
    args = [x.detach().requires_grad_() if i in graded else x for i, x in enumerate(args)]
    result = record.function(*args)
    upstream = torch.randn(result.shape, generator=torch.Generator().manual_seed(1))
    inputs = [args[i] for i in graded]
    grads = torch.autograd.grad(result, inputs, upstream.to(result.dtype).to(result.device))
    names = [operators()[record.op].argument_names[i] for i in graded]
    return {"result": result, **dict(zip(names, grads))}


def check_parity(
    record: OpRecord, args: Sequence[Any], backend: str, gradients: bool = True
) -> None:
    """Raises `AssertionError` unless a backend runs, and agrees with the Python one on the CPU."""
    _check_against(_reference(record, args, gradients), record, args, backend, gradients)


def _reference(record: OpRecord, args: Sequence[Any], gradients: bool = True) -> dict[str, Tensor]:
    with use_backend("python"):
        on_cpu = [arg.cpu() if isinstance(arg, Tensor) else arg for arg in args]
        return results_of(record, on_cpu, gradients)


def _check_against(
    expected: dict[str, Tensor],
    record: OpRecord,
    args: Sequence[Any],
    backend: str,
    gradients: bool = True,
) -> None:
    with use_backend(backend), record_kernels() as calls:
        actual = results_of(record, args, gradients)
    has_backward = gradients and record.differentiable and backend != "python"
    phases = ["forward", "backward"] if has_backward else ["forward"]
    if calls != [KernelCall(record.op, backend, phase) for phase in phases]:
        raise AssertionError(f"expected the {backend} backend's kernels to run, not {calls}")
    for name, tensor in actual.items():
        subject = name if name.startswith("result") else f"gradient of {name}"
        assert_matches(tensor, expected[name], subject, record.slack(args))
