"""An op's two opaque operators, which are how tracers, modes and compilers see its kernels.

Compiled graphs and users call them directly, so they check their arguments again. Their last
argument names the backend, which carries the choice into the backward pass and into compiled
graphs. In an exported program it is "auto", and they choose when they run.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from cvops.registry.backend import PYTHON, Backend, BackendError, backend_named
from cvops.registry.declaration import Declaration, as_tuple
from cvops.registry.flops import FlopFormulas
from cvops.registry.gradients import BackwardCall, as_gradients, filled, python_gradients
from cvops.registry.selection import AUTO, choose, state
from cvops.registry.torch_internals import (
    ON_PUBLIC_ROUTE,
    are_plain,
    autocast_off,
    below_autograd,
    hidden_from_compiler,
    is_in_forward_mode,
)

library = torch.library.Library("cvops", "FRAGMENT")

_ALL_DEVICES: Sequence[str] = ("CompositeExplicitAutograd",)
# bindings/torch.cpp takes the key above. These come before it, and cover the same devices.
_AHEAD_OF_LIBTORCH_HOST = "CompositeExplicitAutogradNonFunctional", "XLA", "Lazy"


def define(schema: str) -> Any:
    name = library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    return getattr(torch.ops.cvops, name).default


class Opaque:
    def __init__(self, op: Declaration, public_operator: Any) -> None:
        self._op = op
        self.forward_operator = self._define_forward()
        self.backward_operator: Any = self._define_backward() if op.differentiable else None
        self.flop_formulas = FlopFormulas(
            op, public_operator, self.forward_operator, self.backward_operator
        )

    def _define_forward(self) -> Any:
        op, name, keys = self._op, f"_{self._op.name}_forward", _ALL_DEVICES
        if hasattr(torch.ops.cvops, name):  # The library for libtorch was loaded first.
            operator, keys = getattr(torch.ops.cvops, name).default, _AHEAD_OF_LIBTORCH_HOST
        else:
            operator = define(f"{name}({op.arguments}, str backend) -> {op.returns}")
        self._implement(operator, self._run_forward, self._fake_forward, keys)
        return operator

    def _define_backward(self) -> Any:
        op = self._op
        count = len(op.result_names)
        grads = ["Tensor grad"] if count == 1 else [f"Tensor? grad{i}" for i in range(count)]
        saved = [f"Tensor {op.result_names[i]}" for i in op.saved_results]
        operator = define(
            f"_{op.name}_backward({', '.join([*grads, op.arguments, *saved])}, bool[] needs, "
            f"str backend) -> ({', '.join(['Tensor'] * len(op.differentiable))})"
        )
        self._implement(operator, self._run_backward, self._fake_backward, _ALL_DEVICES)
        return operator

    def _implement(
        self, operator: Any, real: Callable[..., Any], fake: Callable[..., Any], keys: Sequence[str]
    ) -> None:
        if ON_PUBLIC_ROUTE and self._op.differentiable:
            real, fake = self._refusing_forward_mode(real), self._refusing_forward_mode(fake)
        for key in keys:
            library.impl(operator, real, key)
        torch.library.register_fake(operator, fake, lib=library)

    def _refusing_forward_mode(self, kernel: Callable[..., Any]) -> Callable[..., Any]:
        """`torch.library.register_autograd` would drop the tangents without a word."""

        @hidden_from_compiler
        def checked(*flat: Any) -> Any:
            if is_in_forward_mode():
                raise BackendError(
                    f"{self._op.name}: while cvops is on the public route, a decomposed graph has "
                    "no forward-mode derivatives. Call the op itself."
                )
            return kernel(*flat)

        return checked

    # ---- Calling them

    def forward(self, args: Sequence[Any], backend: str) -> Any:
        """Runs a call that has passed the checks. Plain tensors go straight to the kernel."""
        op = self._op
        if are_plain(args, op.tensors):
            op.validate_values(args)
            return backend_named(backend).kernels[op.name].forward(*args)
        self.flop_formulas.offer()
        with below_autograd():
            return self.forward_operator(*args, backend)

    def backward(self, call: BackwardCall) -> tuple[Tensor, ...]:
        self.flop_formulas.offer()
        with below_autograd():
            return as_tuple(self.backward_operator(*call.flat()))

    # ---- What they do

    def _choose(self, args: Sequence[Any], wanted: str, for_gradients: bool) -> Backend:
        op, is_open = self._op, wanted == AUTO
        call = (op.name, args, op.validate(args)[0], for_gradients and is_open, None)
        backend = choose(call, state.backend if is_open else wanted)
        op.validate_values(args)
        return backend

    @hidden_from_compiler
    def _run_forward(self, *flat: Any) -> Any:
        args = flat[:-1]
        kernel = self._choose(args, flat[-1], False).kernels[self._op.name]
        with autocast_off():
            return kernel.forward(*args)

    @hidden_from_compiler
    def _run_backward(self, *flat: Any) -> Any:
        op, call = self._op, BackwardCall.parse(self._op, flat)
        backend = self._choose(call.args, call.backend, True)
        op.validate_backward(*call[:-1])
        with autocast_off():
            if backward := backend.kernels[op.name].backward:
                return self._as_results(backward(*flat[:-1]), call)
            if backend.name == PYTHON:
                return self._as_results(python_gradients(op, call, by_transform=True), call)
        raise BackendError(f"{op.name}: the {backend.name} backend has no backward kernel")

    def _fake_forward(self, *flat: Any) -> Any:
        self._op.validate(flat[:-1])
        return self._op.output(*flat[:-1])

    def _fake_backward(self, *flat: Any) -> Any:
        op, call = self._op, BackwardCall.parse(self._op, flat)
        op.validate(call.args)
        op.validate_backward(*call[:-1])
        inputs = (call.args[i] for i in op.differentiable)
        gradients = [x.new_empty(x.shape) if need else None for x, need in zip(inputs, call.needs)]
        return self._as_results(gradients, call)

    def _as_results(self, gradients: Sequence[Any], call: BackwardCall) -> Any:
        results = filled(as_gradients(self._op, gradients, call.args, call.needs), call)
        return results if len(results) > 1 else results[0]
