"""A lower bound on a workload's time: that of copying its bytes, or of its matrix product."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cvops.tools.workloads import Workload


def tensor_bytes(workload: Workload, args: list[Any]) -> int:
    """Returns the total size of the arguments and the results."""
    with torch.no_grad():
        results = workload.function(*args)
    results = [results] if isinstance(results, Tensor) else results
    return sum(x.nbytes for x in (*args, *results) if isinstance(x, Tensor))


def floor_calls(workload: Workload, args: list[Any]) -> dict[str, Callable[[], object]]:
    """Returns the calls that bound the forward pass and, if there are gradients, the step."""
    if workload.product:
        return _matrix_products(args[0], *workload.product(*args))
    forward, backward = tensor_bytes(workload, args), 0
    if inputs := [x for x in args if isinstance(x, Tensor) and x.requires_grad]:
        result = workload.function(*args)
        gradients = torch.autograd.grad(result, inputs, torch.rand_like(result) + 1)
        # An element whose gradient is zero does not affect the result, so it need not be read.
        # The backward pass is not charged for reading the inputs again.
        forward -= sum(int((x == 0).sum()) * x.itemsize for x in gradients if result.dim())
        backward = sum(x.nbytes for x in (result, *gradients))
    sizes = {"forward": forward, "step": forward + backward} if inputs else {"forward": forward}
    return {phase: _copy(size, args[0].device) for phase, size in sizes.items()}


def _copy(bytes_moved: int, device: torch.device) -> Callable[[], object]:
    source, target = (torch.rand(bytes_moved // 8, device=device) for _ in range(2))
    return lambda: target.copy_(source)


def _matrix_products(like: Tensor, *sizes: int) -> dict[str, Callable[[], object]]:
    groups, positions, depth, outputs = sizes
    columns = torch.randn(groups, positions, depth, dtype=like.dtype, device=like.device)
    weights = torch.randn(groups, outputs, depth, dtype=like.dtype, device=like.device)
    result = columns @ weights.mT
    return {
        "forward": lambda: columns @ weights.mT,
        "step": lambda: (columns @ weights.mT, result @ weights, result.mT @ columns),
    }
