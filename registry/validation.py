"""An op's checks, with those that all ops share, and its name on every message."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

CHECK_VALUES_EVERYWHERE = os.environ.get("CVOPS_CHECK", "0") not in ("", "0")


def _is_large(tensor: Tensor) -> bool:
    return isinstance(count := tensor.numel(), int) and count > 2**24


class Validator:
    def __init__(
        self,
        op: str,
        schema: Sequence[torch._C.Argument],
        differentiable: Sequence[int],
        check: Callable[..., object],
        check_values: Callable[..., object] | None,
        output: Callable[..., Any],
    ) -> None:
        self._op, self._differentiable = op, differentiable
        self._check, self._check_values, self._output = check, check_values, output
        self._names = [argument.name for argument in schema]
        self._tensors = [i for i, argument in enumerate(schema) if "Tensor" in str(argument.type)]
        self._required = [i for i in self._tensors if str(schema[i].type) == "Tensor"]

    def arguments(self, args: tuple[Any, ...]) -> torch.device:
        try:
            for i in self._required:
                if args[i] is None:
                    raise ValueError(f"{self._names[i]} is None; expected a tensor")
            device = args[0].device
            for i in self._tensors:
                tensor = args[i]
                if tensor is None:
                    continue
                if tensor.device != device:
                    raise ValueError(
                        f"{self._names[i]} is on {tensor.device}; "
                        f"expected {device}, the device of {self._names[0]}"
                    )
                if tensor.layout is not torch.strided:
                    raise ValueError(
                        f"{self._names[i]} is {tensor.layout}; expected a dense tensor"
                    )
            self._check(*args)
        except ValueError as error:
            error.args = (f"{self._op}: {error}",)
            raise
        return device

    def values(self, args: Sequence[Any]) -> None:
        if self._check_values and (CHECK_VALUES_EVERYWHERE or args[0].is_cpu):
            try:
                self._check_values(*args)
            except ValueError as error:
                error.args = (f"{self._op}: {error}",)
                raise

    def gradient(self, grad: Tensor, args: tuple[Any, ...], needs: list[bool]) -> None:
        first = args[0]
        # A meta tensor takes longer to make, but no memory, and deterministic mode fills none.
        if torch.are_deterministic_algorithms_enabled() or (grad.is_cuda and _is_large(grad)):
            first = first.new_empty(first.shape, device="meta")
        output = self._output(first, *args[1:])
        got = tuple(grad.shape), grad.dtype, grad.device, grad.layout
        expected = tuple(output.shape), output.dtype, args[0].device, output.layout
        if got != expected:
            raise ValueError(f"{self._op}: grad is {got}; expected {expected}, as the result")
        if len(needs) != len(self._differentiable):
            raise ValueError(
                f"{self._op}: needs has {len(needs)} flags; expected {len(self._differentiable)}"
            )
        for i, need in zip(self._differentiable, needs):
            if need and args[i] is None:
                raise ValueError(
                    f"{self._op}: {self._names[i]} is None; expected a tensor, "
                    "as needs asks for its gradient"
                )
