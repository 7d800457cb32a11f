"""Declaring an op, and the one path that every call of it takes.

An op becomes up to three torch operators:

    cvops::NAME            public and composite. It is `Operator.run`, below
    cvops::_NAME_forward   the backend's kernel, as tracers and modes see it (opaque.py)
    cvops::_NAME_backward  its gradient, if it has any (autograd.py)

A call that torch's dispatcher would only hand on goes to `run` without it. docs/backends.md has a
table of the routes.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from cvops.registry import onnx
from cvops.registry.autograd import Derivatives
from cvops.registry.backend import PYTHON
from cvops.registry.declaration import Declaration, declarations
from cvops.registry.gradients import BackwardCall, with_native_layouts
from cvops.registry.opaque import Opaque, define, library
from cvops.registry.selection import AUTO, choose, state
from cvops.registry.tensors import autocast_dtype
from cvops.registry.torch_internals import (
    ON_PUBLIC_ROUTE,
    are_plain,
    autocast_keys,
    autocast_off,
    can_compile_again,
    can_read,
    dispatch_modes,
    has_values,
    hidden_from_compiler,
    inline_only_feature,
    is_autocast_on,
    is_making_graph,
    is_observed,
    is_transforming,
    transform_keys,
    untraced,
    unviewed,
)

# In this file, a backend's "kernel" is the Python function that it registered for an op. The
# "public operator" is cvops::NAME. The "public route" is unrelated: it is the fallback that uses
# only torch's public interfaces (torch_internals/).
_AUTOCAST_KEYS = autocast_keys()
_operators: dict[str, Operator] = {}


def operators() -> Mapping[str, Operator]:
    """Every declared op by name."""
    return MappingProxyType(_operators)


class Operator:
    """Declares an op. Call the result with all of the op's arguments, by position.

    A declaration that the registry cannot honour raises `ValueError`, and declares nothing.

    The functions below get all of the op's arguments by position. One whose parameters are all
    keyword-only gets just the arguments that it names, as in `lambda *, input, output_size: ...`.

    Args:
        name: its name in `torch.ops.cvops`.
        arguments: in torch's schema language, without defaults. The first is a tensor. A size that
            callers may take from a shape should be a `SymInt`.
        differentiable: the arguments that have gradients. With none, the Python kernel is never
            traced, so it may read values.
        check: `check(*args)` raises `ValueError` for bad shapes, dtypes and options.
        output: `output(*args)` returns an uninitialised tensor like each result.
        check_values: `check_values(*args)` raises `ValueError` for bad values, such as an index.
            It runs for CPU tensors, and with `CVOPS_CHECK=1` for all.
        autocast: the arguments that autocast lowers to its dtype. The others keep theirs, and
            autocast is off inside every kernel.
        feature_maps: the differentiable arguments whose gradient is channels-last when they are.
            All other gradients are contiguous.
        returns: one or more tensors, in the schema language. Those of floats have the gradients.
        saves: the tensors whose values the backward pass reads; by default all arguments. Either
            names of arguments and results, or `saves(needs, result, *args)`, which returns
            arguments that have the same gradients, with an `Outline` for each that is not read.
            Import that class from `cvops.registry.tensors`.
        multiply_adds: `multiply_adds(*args)` counts those of the forward pass, from shapes alone.
        sized_by_values: whether `output` uses `unknown_size()`. Such an op has no gradients.
    """

    def __init__(
        self,
        name: str,
        arguments: str,
        *,
        differentiable: Sequence[str],
        check: Callable[..., object],
        output: Callable[..., Any],
        check_values: Callable[..., object] | None = None,
        autocast: Sequence[str] = (),
        feature_maps: Sequence[str] = (),
        returns: str = "Tensor",
        saves: Sequence[str] | Callable[..., Sequence[Any]] | None = None,
        multiply_adds: Callable[..., int] | None = None,
        sized_by_values: bool = False,
    ) -> None:
        if name in _operators:
            raise ValueError(f"{name} cannot be declared: another op has that name")
        self._op = op = Declaration(
            *(name, arguments, returns, differentiable, feature_maps, autocast),
            *(check, check_values, output, saves, multiply_adds, sized_by_values),
        )
        self.name, self.argument_names, self.differentiable = name, op.names, op.differentiable
        self.multiply_adds, self.sized_by_values = op.multiply_adds, sized_by_values

        self._public = define(f"{name}({arguments}, str? backend=None) -> {returns}")
        library.impl(self._public, self._from_dispatcher, "CompositeImplicitAutograd")
        # torch.func transforms come first in the dispatcher, ahead of autocast too.
        front = partial(self._without_autocast, self._from_dispatcher)
        for key in transform_keys():
            library.impl(self._public, front, key)
        for key in _AUTOCAST_KEYS:
            library.impl(self._public, partial(self._without_autocast, self._public), key)

        self._opaque = Opaque(op, self._public)
        if differentiable:
            self._derivatives = Derivatives(op, self._opaque)
        self._register_autograd()
        declarations[name], _operators[name] = op, self

    def _register_autograd(self) -> None:
        """For graphs and users that call the opaque operators directly."""
        opaque = self._opaque
        if not ON_PUBLIC_ROUTE:
            library.impl(opaque.forward_operator, self._from_forward_operator, "Autograd")
            if self.differentiable:
                library.impl(opaque.backward_operator, self._from_backward_operator, "Autograd")
        elif self.differentiable:
            self._derivatives.register_with_torch_library()
        else:
            library.impl(opaque.forward_operator, torch.library.fallthrough_kernel, "Autograd")

    def check_values(self, *args: Any) -> None:
        """Raises the op's error for bad values on any device, for a kernel that synchronises."""
        self._op.validate_values(args, everywhere=True)

    # ---- The call

    def __call__(self, *args: Any) -> Any:
        wanted = state.backend  # read here, in Python, so that torch.compile guards on it
        if not is_dynamo_compiling() and self._can_skip_dispatcher(args):
            return self.run(wanted, args, ON_PUBLIC_ROUTE)
        if onnx.is_exporting():  # TorchScript's tracer would record the public operator whole
            return self._export(args)
        return self._public(*args) if wanted == AUTO else self._public(*args, wanted)

    @hidden_from_compiler
    def _can_skip_dispatcher(self, args: tuple[Any, ...]) -> bool:
        """True if the dispatcher has no argument to convert, and no mode or tracer to tell."""
        if is_observed():
            self._opaque.flop_formulas.offer()
            # The public route has no kernel ahead of torch.func, so it goes around the dispatcher.
            return ON_PUBLIC_ROUTE and is_transforming() and self._op.has_exact_types(args)
        if not self._op.has_exact_types(args):
            return False
        # On some other devices, only the dispatcher knows that autocast is on.
        return args[0].is_cpu or args[0].is_cuda

    @hidden_from_compiler
    def run(
        self,
        wanted: str,
        args: tuple[Any, ...],
        may_be_transformed: bool = True,
        checked: tuple[torch.device, bool] | None = None,
    ) -> Any:
        """The registry's own way in, for a call that needs nothing more of torch's dispatcher.

        A direct call has already ruled out torch.func, and so spares torch the question. `checked`
        is what the checks would return, from a `Shortcut` that knows the tensors to be plain.
        """
        op = self._op
        if is_autocast_on():
            lowered = self.lowered(args) if op.lowered else args
            with autocast_off():
                return self.run(wanted, lowered, may_be_transformed)

        device, requires_grad = checked or op.validate(args)
        # This names a feature of torch, such as forward mode, that needs the Python backend.
        feature = inline_only_feature()
        if not op.differentiable and (feature or requires_grad):
            args = tuple(x.detach() if isinstance(x, Tensor) else x for x in args)
            feature, requires_grad = None, False
        # This says whether autograd records the call.
        records = requires_grad and torch.is_grad_enabled()
        backend = choose((op.name, args, device, records, feature), wanted)

        name = backend.name
        if name == PYTHON and (op.differentiable or self._can_read(args)):
            if records and not feature and has_values(args[0]) and not is_making_graph():
                args = tuple(with_native_layouts(op, args))
            return self._run_inline(backend.kernels[op.name].forward, args)
        # Plain tensors with no gradient to record and no transform go straight to the kernel.
        is_transformed = may_be_transformed and is_transforming()
        if not (records or is_transformed) and (checked or are_plain(args, op.tensors)):
            op.validate_values(args)
            return backend.kernels[op.name].forward(*args)
        if checked:
            return self._derivatives.record_plain(self._derivatives, name, *args)
        if dispatch_modes() and wanted == AUTO and is_making_graph() and not can_compile_again():
            name = AUTO  # the graph may be stored, and run on another machine
        if op.differentiable:
            return self._derivatives.forward(args, name, records, is_transformed)
        return self._opaque.forward(args, name)

    def _run_inline(self, kernel: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        """torch sees through the Python backend, and derives its gradients."""
        if not self.differentiable:
            args = tuple(x.resolve_neg() if isinstance(x, Tensor) else x for x in args)
        if not self.differentiable or has_values(args[0]):
            self._op.validate_values(args)
        result = kernel(*args)
        if not has_values(args[0]):
            return result
        return tuple(map(unviewed, result)) if isinstance(result, tuple) else unviewed(result)

    def _can_read(self, args: tuple[Any, ...]) -> bool:
        return all(args[i] is None or can_read(args[i]) for i in self._op.tensors)

    def lowered(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """Returns the arguments as autocast would hand them on."""
        if (dtype := autocast_dtype(args[0])) is None:
            return args
        lowered = list(args)
        for i in self._op.lowered:
            x = args[i]
            if x is not None and x.dtype is not dtype and x.is_floating_point() and x.itemsize < 8:
                lowered[i] = x.to(dtype)
        return tuple(lowered)

    # ---- The ways in from torch's dispatcher

    @hidden_from_compiler
    def _without_autocast(self, proceed: Callable[..., Any], *args: Any) -> Any:
        lowered = self.lowered(args) if self._op.lowered else args
        with autocast_off():
            return proceed(*lowered)

    @hidden_from_compiler
    def _from_dispatcher(self, *args: Any) -> Any:
        # The dispatcher leaves out the last argument, `backend`, if it has its default.
        count = len(self.argument_names)
        args, wanted = args[:count], args[count] if len(args) > count else state.backend
        return self._export(args) if onnx.is_exporting() else self.run(wanted, args)

    @hidden_from_compiler
    def _from_forward_operator(self, *flat: Any) -> Any:
        return self.run(state.backend if flat[-1] == AUTO else flat[-1], flat[:-1])

    @hidden_from_compiler
    def _from_backward_operator(self, *flat: Any) -> Any:
        gradients = self._derivatives.backward(BackwardCall.parse(self._op, flat))
        return gradients if len(gradients) > 1 else gradients[0]

    def _export(self, args: tuple[Any, ...]) -> Any:
        with untraced(), torch.no_grad():
            self._op.validate(args)
            # The dispatcher turns the sizes that the tracer has made tensors back into integers.
            result = self._public(*args, AUTO) if can_read(args[0]) else None
        return onnx.export(self.name, bool(self.differentiable), args, result)
