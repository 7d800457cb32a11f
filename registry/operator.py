"""Turning one declaration into torch operators.

An op becomes three of them:

    cvops::NAME            public and composite: checks, chooses a backend, and either runs the
                           Python backend inline, where torch can see through it, or calls
    cvops::_NAME_forward   opaque; its gradient is
    cvops::_NAME_backward  opaque; its gradient is a kernel too, or else the Python backend's.

The opaque ones take the backend's name, which carries the choice into the backward pass and into
compiled graphs. One opaque operator alone would give wrong forward-mode and second derivatives.
An eager call on plain tensors has the same gradient, but reaches its kernels directly.
An op without gradients has no backward operator, and traces as the forward one on any backend.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor
from torch._C import _dispatch_isTensorSubclassLike as _is_wrapped
from torch.compiler import is_compiling

from cvops.registry import onnx
from cvops.registry.autograd import Derivatives, inline_only_feature
from cvops.registry.backend import PYTHON, BackendError, Kernel, backend_named
from cvops.registry.selection import AUTO, Call, choose, state
from cvops.registry.shortcut import Shortcut, is_observed
from cvops.registry.tensors import any_requires_grad, can_read, memory_format_of
from cvops.registry.validation import Validator

_AUTOCAST_KEYS = [key for key in dir(torch._C.DispatchKey) if key.startswith("Autocast")]
_library = torch.library.Library("cvops", "FRAGMENT")
_operators: dict[str, Operator] = {}


def operators() -> Mapping[str, Operator]:
    """Every declared op by name."""
    return MappingProxyType(_operators)


class Operator:
    """Declares an op. Call the result with all of the op's arguments, by position.

    Args:
        name: its name in `torch.ops.cvops`.
        arguments: in torch's schema language, without defaults. The first is a tensor.
        differentiable: the arguments that have gradients. With none, the Python kernel is never
            traced, so it may read values, and the result's size may depend on them.
        feature_maps: those of them whose gradient is channels-last when they are. All other
            gradients are contiguous.
        check: `check(*args)` raises `ValueError` for bad shapes, dtypes and options.
        output: `output(*args)` returns an uninitialised tensor like the result.
        check_values: `check_values(*args)` raises `ValueError` for bad values, such as an index.
            It runs for CPU tensors, and with `CVOPS_CHECK=1` for all.
        autocast: the arguments that autocast lowers to its dtype. The others keep theirs, and
            autocast is off inside every kernel.
        returns: in the schema language. An op without gradients may return several tensors.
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
    ) -> None:
        self.name, self._output = name, output
        self._public = _define(f"{name}({arguments}, str? backend=None) -> {returns}")
        schema = self._public._schema.arguments[:-1]
        self._shortcut = Shortcut(schema)
        self.argument_names = names = [argument.name for argument in schema]
        self.differentiable = [names.index(each) for each in differentiable]
        self._feature_maps = [names.index(each) for each in feature_maps]
        self._lowered = [names.index(each) for each in autocast]
        self._tensors = [i for i, argument in enumerate(schema) if "Tensor" in str(argument.type)]
        self._validate = Validator(name, schema, self.differentiable, check, check_values, output)

        forward = _define(f"_{name}_forward({arguments}, str backend) -> {returns}")
        self._opaque_forward = forward
        _library.impl(self._public, self._dispatch, "CompositeImplicitAutograd")
        # torch.func transforms come first in the dispatcher, ahead of autocast too.
        front = partial(self._autocast, self._dispatch)
        _library.impl(self._public, front, "FuncTorchDynamicLayerFrontMode")
        for key in _AUTOCAST_KEYS:
            _library.impl(self._public, partial(self._autocast, self._public), key)
        _library.impl(forward, self._forward, "CompositeExplicitAutograd")
        torch.library.register_fake(forward, self._fake_forward, lib=_library)
        if differentiable:
            self._define_backward(arguments)
        else:
            _library.impl(forward, self._run_detached, "Autograd")
        _operators[name] = self

    def _define_backward(self, arguments: str) -> None:
        gradients = ", ".join(["Tensor"] * len(self.differentiable))
        self._opaque_backward = backward = _define(
            f"_{self.name}_backward(Tensor grad, {arguments}, bool[] needs, str backend) "
            f"-> ({gradients})"
        )
        self._derivatives = Derivatives(
            self._run_checked,
            self._run_backward,
            self._run_checked_backward,
            self._run_double_backward,
            self.differentiable,
            self._run_python,
        )
        _library.impl(self._opaque_forward, self._differentiable_forward, "Autograd")
        _library.impl(backward, self._derivatives.backward_operator, "Autograd")
        _library.impl(backward, self._backward, "CompositeExplicitAutograd")
        torch.library.register_fake(backward, self._fake_backward, lib=_library)

    def __call__(self, *args: Any) -> Any:
        # Read here, in Python, so that torch.compile guards on it.
        backend = state.backend
        if not is_compiling() and self._shortcut.applies(args):
            return self._run(args, backend)
        if onnx.is_exporting():  # TorchScript's tracer would record the public operator whole
            return self._export(args)
        return self._public(*args) if backend == AUTO else self._public(*args, backend)

    def _autocast(self, proceed: Callable[..., Tensor], *args: Any) -> Tensor:
        device_type = args[0].device.type
        if not (
            torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)
        ):
            return self._dispatch(*args)
        lowered, dtype = list(args), torch.get_autocast_dtype(device_type)
        for i in self._lowered:
            if args[i] is not None and args[i].dtype != torch.float64:
                lowered[i] = args[i].to(dtype)
        with torch.autocast(device_type, enabled=False):
            return proceed(*lowered)

    def _dispatch(self, *args: Any) -> Tensor:
        # The dispatcher leaves out a last argument that has its default.
        if len(args) > len(self.argument_names):
            args, wanted = args[:-1], args[-1]
        else:
            wanted = state.backend
        return self._export(args) if onnx.is_exporting() else self._run(args, wanted)

    def _export(self, args: tuple[Any, ...]) -> Tensor:
        with onnx.untraced():
            self._validate.arguments(args)
            result = self._run(args, AUTO) if not is_compiling() and can_read(args[0]) else None
        return onnx.export(self.name, bool(self.differentiable), args, result)

    def _run(self, args: tuple[Any, ...], wanted: str) -> Tensor:
        device = self._validate.arguments(args)
        if not self.differentiable:
            return self._run_without_gradients(args, device, wanted)
        records_gradient = self._derivatives.is_recorded(args)
        backend = choose(
            Call(self.name, args, device, records_gradient, inline_only_feature()), wanted
        )
        if backend.name != PYTHON:
            if records_gradient or torch._C._are_functorch_transforms_active():
                return self._derivatives.forward(*args, backend.name)
            return self._run_checked(*args, backend.name)
        if _has_values(args[0]):
            self._validate.values(args)
        return self._run_python(*args)

    def _run_without_gradients(
        self, args: tuple[Any, ...], device: torch.device, wanted: str
    ) -> Any:
        backend = choose(Call(self.name, args, device, False, None), wanted).name
        args = self._detached(args)
        # Below an opaque operator, lazy and XLA tensors have no views.
        if backend == PYTHON and all(args[i] is None or can_read(args[i]) for i in self._tensors):
            self._validate.values(args)
            return self._run_python(
                *(x.resolve_neg() if isinstance(x, Tensor) else x for x in args)
            )
        return self._run_checked(*args, backend)

    def _detached(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        if not (any_requires_grad(*args) or inline_only_feature()):
            return args
        return tuple(arg.detach() if isinstance(arg, Tensor) else arg for arg in args)

    def _run_detached(self, *args: Any) -> Any:
        args = self._detached(args)
        with torch._C._AutoDispatchBelowAutograd():
            return self._opaque_forward(*args)

    def _run_python(self, *args: Any) -> Tensor:
        return backend_named(PYTHON).kernels[self.name].forward(*args)

    def _run_checked(self, *args: Any) -> Tensor:
        """For plain tensors the opaque operator would only check again, and double the cost."""
        if self._are_plain(args):
            args, backend = args[:-1], args[-1]
            self._validate.values(args)
            return backend_named(backend).kernels[self.name].forward(*args)
        with torch._C._AutoDispatchBelowAutograd():
            return self._opaque_forward(*args)

    def _run_backward(self, grad: Tensor, *args: Any) -> Tensor | tuple[Tensor, ...]:
        if _is_plain(grad) and self._are_plain(args) and not is_observed():
            return self._backward(grad, *args)
        with torch._C._AutoDispatchBelowAutograd():
            return self._opaque_backward(grad, *args)

    def _run_checked_backward(
        self, grad: Tensor, args: list[Any], needs: list[bool], backend: str
    ) -> list[Tensor | None] | None:
        """For tensors like those of the forward pass. None if the operator must be called."""
        kernel = backend_named(backend).kernels[self.name].backward
        if kernel is None or not (_is_plain(grad) and self._are_plain(args)) or is_observed():
            return None
        self._validate.values(args)
        return self._as_gradients(kernel(grad, *args, needs), args, needs)

    def _run_double_backward(
        self, cotangents: Sequence[Tensor], needs: list[bool], grad: Tensor, *args: Any
    ) -> Sequence[Tensor | None] | None:
        """None unless a kernel can: it is no operator, so nothing may trace or differentiate it."""
        args, (computed, backend) = args[:-2], args[-2:]
        kernel = backend_named(backend).kernels[self.name].double_backward
        if (
            kernel is None
            or self._derivatives.is_recorded((*cotangents, grad, *args))
            or inline_only_feature()
            or not (self._are_plain(args) and all(map(_is_plain, (grad, *cotangents))))
        ):
            return None
        given = [each if need else None for each, need in zip(cotangents, computed)]
        return kernel(given, grad, *args, needs)

    def _are_plain(self, args: Sequence[Any]) -> bool:
        for i in self._tensors:  # noqa: SIM110 (a generator would double its cost)
            if args[i] is not None and not _is_plain(args[i]):
                return False
        return True

    def _differentiable_forward(self, *args: Any) -> Tensor:
        self._kernel(args[:-1], args[-1], inline_only_feature())
        return self._derivatives.forward(*args)

    def _forward(self, *args: Any) -> Tensor:
        args, backend = args[:-1], args[-1]
        kernel = self._kernel(args, backend)
        self._validate.values(args)
        return kernel.forward(*args)

    def _fake_forward(self, *args: Any) -> Tensor:
        self._validate.arguments(args[:-1])
        return self._output(*args[:-1])

    def _backward(self, grad: Tensor, *args: Any) -> Tensor | tuple[Tensor, ...]:
        args, (needs, backend) = args[:-2], args[-2:]
        kernel = self._kernel(args, backend)
        self._validate.values(args)
        self._validate.gradient(grad, args, needs)
        if kernel.backward is None:
            raise BackendError(f"{self.name}: the {backend} backend has no backward kernel")
        return self._as_results(kernel.backward(grad, *args, needs), args, needs)

    def _fake_backward(self, grad: Tensor, *args: Any) -> Tensor | tuple[Tensor, ...]:
        args, needs = args[:-2], args[-2]
        self._validate.arguments(args)
        self._validate.gradient(grad, args, needs)
        gradients = [
            args[i].new_empty(args[i].shape) if need else None
            for i, need in zip(self.differentiable, needs)
        ]
        return self._as_results(gradients, args, needs)

    def _as_results(
        self, gradients: Sequence[Any], args: tuple[Any, ...], needs: Sequence[bool]
    ) -> Tensor | tuple[Tensor, ...]:
        """An operator cannot return None."""
        dense = self._as_gradients(gradients, args, needs)
        results = tuple(args[0].new_empty(0) if each is None else each for each in dense)
        return results if len(results) > 1 else results[0]

    def _as_gradients(
        self, gradients: Sequence[Any], args: Sequence[Any], needs: Sequence[bool]
    ) -> list[Tensor | None]:
        """Dense, and in their inputs' dtypes."""

        def dense(gradient: Tensor, i: int) -> Tensor:
            if gradient.dtype != args[i].dtype:
                gradient = gradient.to(args[i].dtype)
            if i in self._feature_maps:
                return gradient.contiguous(memory_format=memory_format_of(args[i]))
            return gradient.contiguous()

        return [
            dense(gradient, i) if need else None
            for i, gradient, need in zip(self.differentiable, gradients, needs)
        ]

    def _kernel(self, args: tuple[Any, ...], backend: str, feature: str | None = None) -> Kernel:
        """Checks again, because compiled graphs and users call the opaque operators directly."""
        if backend == AUTO:
            raise ValueError(f"{self.name}: an opaque operator needs a backend's name, not 'auto'")
        call = Call(self.name, args, self._validate.arguments(args), False, feature)
        return choose(call, backend).kernels[self.name]


def _define(schema: str) -> Any:
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    return getattr(torch.ops.cvops, name).default


def _is_plain(tensor: Tensor) -> bool:
    """Whether its memory holds its values, and nothing traces or wraps it."""
    return not (_is_wrapped(tensor) or tensor.is_neg() or tensor._is_zerotensor())


def _has_values(tensor: Tensor) -> bool:
    """False while a graph is traced or a transform runs, when values cannot be read."""
    return not (
        tensor.is_meta
        or torch._C._are_functorch_transforms_active()
        or torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)
    )
