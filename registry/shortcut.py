"""Calling an op without repeating checks that calls of the same form have passed.

A network of many small layers waits for the host, which spends longer on an op's checks than on
launching its kernels.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter

from cvops.registry.operator import Operator
from cvops.registry.selection import state
from cvops.registry.torch_internals import (
    ON_PUBLIC_ROUTE,
    autocast_off,
    hidden_from_compiler,
    is_autocast_on,
    is_observed,
    is_plain,
)


class Shortcut:
    """Calls an op for code that makes some of the arguments itself, and vouches for those.

    `shortcut(context, *args)` returns what `operator(*args)` does. The op's checks run only on the
    first call of each form. A form is `context` with the shapes, dtypes and devices of the foreign
    tensors, so `context` must hold everything else that decides whether the checks pass.

    Args:
        operator: the op.
        foreign: the tensor arguments that come from a user. The others must be plain tensors.
        by_rows: those of them whose first size is no part of the form. The first argument is one.
    """

    def __init__(self, operator: Operator, foreign: Sequence[str], by_rows: Sequence[str]) -> None:
        self._operator = operator
        self._foreign = [(operator.argument_names.index(x), x in by_rows) for x in foreign]
        self._passed: set[tuple[Hashable, ...]] = set()

    def __call__(self, context: Hashable, *args: Any) -> Any:
        if is_dynamo_compiling() or ON_PUBLIC_ROUTE:
            return self._operator(*args)
        return self._call(context, args)

    @hidden_from_compiler
    def _call(self, context: Hashable, args: tuple[Any, ...]) -> Any:
        operator, first = self._operator, args[0]
        if is_observed() or type(first) is not Tensor or not (first.is_cuda or first.is_cpu):
            return operator(*args)
        if is_autocast_on():
            args = operator.lowered(args)
            with autocast_off():
                return self._call_unobserved(context, args)
        return self._call_unobserved(context, args)

    def _call_unobserved(self, context: Hashable, args: tuple[Any, ...]) -> Any:
        parts, requires_grad = [context], False
        for i, is_by_rows in self._foreign:
            x = args[i]
            if x is None:
                parts.append(None)
            elif (type(x) is Tensor or type(x) is Parameter) and is_plain(x):
                parts += x.device, x.dtype, x.shape[1:] if is_by_rows else x.shape
                requires_grad = requires_grad or x.requires_grad
            else:
                return self._operator(*args)
        if (form := tuple(parts)) in self._passed:
            checked = args[0].device, requires_grad and is_grad_enabled()
            return self._operator.run(state.backend, args, False, checked)
        result = self._operator(*args)
        self._passed.add(form)
        return result
