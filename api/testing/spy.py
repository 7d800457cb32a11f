"""Proof of which kernels ran."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from cvops.registry import backends


class KernelCall(NamedTuple):
    op: str
    backend: str
    phase: str  # "forward", "backward" or "double_backward"; the python backend has only the first


@contextmanager
def record_kernels() -> Iterator[list[KernelCall]]:
    """Yields a list that gets each kernel call made in the block, by any thread."""
    calls: list[KernelCall] = []

    def spy(function: Any, call: KernelCall) -> Any:
        def recorded(*args: Any) -> Any:
            calls.append(call)
            return function(*args)

        return function and recorded

    originals = [(backend, dict(backend.kernels)) for backend in backends().values()]
    for backend, kernels in originals:
        for op, kernel in kernels.items():
            backend.kernels[op] = replace(
                kernel,
                forward=spy(kernel.forward, KernelCall(op, backend.name, "forward")),
                backward=spy(kernel.backward, KernelCall(op, backend.name, "backward")),
                double_backward=spy(
                    kernel.double_backward, KernelCall(op, backend.name, "double_backward")
                ),
            )
    try:
        yield calls
    finally:
        for backend, kernels in originals:
            backend.kernels.update(kernels)
