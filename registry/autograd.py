"""The autograd nodes of an op that runs on a backend's kernels.

    _Forward    its backward pass is the backend's kernel; while that is itself recorded, it is a
    _Backward   whose backward pass is the backend's `double_backward`, or else the Python backend's

One opaque operator with `register_autograd` would give wrong forward-mode and second derivatives.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from cvops.registry.backend import backend_named
from cvops.registry.declaration import Declaration, as_tuple
from cvops.registry.gradients import BackwardCall, as_gradients, filled, pull_back, python_gradients
from cvops.registry.opaque import Opaque, library
from cvops.registry.selection import AUTO
from cvops.registry.tensors import Outline
from cvops.registry.torch_internals import (
    apply_plainly,
    are_plain,
    autocast_off,
    hidden_from_compiler,
    inline_only_feature,
    is_autocast_on,
    is_observed,
    is_plain,
    is_transforming,
)

Tensors = tuple[Tensor, ...]
Gradients = Sequence[Tensor | None]


def is_recorded(args: Sequence[Any]) -> bool:
    """Whether autograd would record a call with these arguments."""
    return torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in args)


class Derivatives:
    """Calls one op's kernels so that autograd and torch.func can follow."""

    def __init__(self, op: Declaration, opaque: Opaque) -> None:
        self.op, self.opaque = op, opaque

        def named(node: type) -> Any:
            """Names the node after the op. torch appends "Backward" to show it as a `grad_fn`."""
            return type(f"cvops_{op.name}_", (node,), {})

        self._record = apply_plainly(named(_Forward))
        self.record_plain = apply_plainly(named(_PlainForward))
        self._record_for_transforms = named(_TransformedForward).apply

    def register_with_torch_library(self) -> None:
        """Gives the opaque operators the derivatives of `_Forward` and `_Backward`.

        This is the only public way to have an operator that is differentiable, and that can also be
        called below autograd. Its nodes take just the operator's arguments.
        """

        def save_forward(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
            _remember(ctx, self, inputs[-1], inputs[:-1], output, first=0)

        def first_derivatives(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
            return *_Forward.backward(ctx, *grads)[2:], None

        def save_backward(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
            _Backward.setup_context(ctx, (self, *inputs), output)

        @hidden_from_compiler
        def second_derivatives(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
            return _second_derivatives(ctx, cotangents, ctx.needs_input_grad)

        for operator, derivatives, save in (
            (self.opaque.forward_operator, first_derivatives, save_forward),
            (self.opaque.backward_operator, second_derivatives, save_backward),
        ):
            torch.library.register_autograd(operator, derivatives, setup_context=save, lib=library)

    def forward(
        self, args: Sequence[Any], backend: str, records: bool, is_transformed: bool
    ) -> Any:
        if is_transformed:
            return self._record_for_transforms(self, backend, *args)
        return self._record(self, backend, *args) if records else self.opaque.forward(args, backend)

    def backward(self, call: BackwardCall) -> Tensors:
        """Runs the backward pass so that it can itself be differentiated."""
        if inline_only_feature():
            with autocast_off():
                return filled(python_gradients(self.op, call), call)
        if is_transforming() or is_recorded(call.flat()):
            return _Backward.apply(self, *call.flat())
        return self.opaque.backward(call)

    def run_backward_kernel(
        self, backend: str, grads: Tensors, values: list[Any], needs: list[bool]
    ) -> Gradients:
        op = self.op
        if is_autocast_on():
            with autocast_off():
                return self.run_backward_kernel(backend, grads, values, needs)
        kernel: Any = backend_named(backend).kernels[op.name]
        op.validate_values(values[: len(op.names)])
        return as_gradients(op, kernel.backward(*grads, *values, needs), values, needs)

    def double_backward(self, call: BackwardCall, cotangents: Tensors, wanted: list[int]) -> Any:
        """Differentiates the backward pass. Returns gradients by their position in `call.flat()`.

        A saved result gets none, since it is a function of the arguments and not an input.
        """
        op, flat, count = self.op, call.flat(), len(call.grads)
        places = [*range(count), *(count + i for i in op.differentiable)]
        wanted = [i for i in wanted if i in places]
        # The double-backward kernel is a plain function, so it can run only if nothing will trace
        # or differentiate it.
        tensors = [x for x in (*cotangents, *flat) if isinstance(x, Tensor)]
        is_last = not (is_recorded(tensors) or inline_only_feature() or call.backend == AUTO)
        kernel = is_last and backend_named(call.backend).kernels[op.name].double_backward
        if kernel and all(map(is_plain, tensors)):
            given = [x if need else None for x, need in zip(cotangents, call.needs)]
            if (found := kernel(given, *flat[:-2], [i in wanted for i in places])) is not None:
                return {i: gradient for i, gradient in zip(places, found) if i in wanted}

        def first_derivatives(*flat: Any) -> Tensors:
            changed = BackwardCall.parse(op, flat)
            return filled(python_gradients(op, changed), changed)

        return pull_back(first_derivatives, flat, wanted, cotangents)


def _save(ctx: Any, values: list[Any], candidates: Sequence[int]) -> list[Tensor]:
    """Keeps a call's values until the backward pass, and returns the tensors among them.

    Those are taken out of `values`, since they must be in autograd's keeping alone.
    """
    places, tensors = [], []
    for i in candidates:
        if isinstance(values[i], Tensor):
            places.append(i)
            tensors.append(values[i])
            values[i] = None
    ctx.save_for_backward(*tensors)
    ctx.saved_values = values, places
    return tensors


def _restore(ctx: Any, tensors: Tensors) -> list[Any]:
    """The values that `_save` was given, from the context's `saved_tensors`."""
    rest, places = ctx.saved_values
    values = rest.copy()
    for i, tensor in zip(places, tensors):
        values[i] = tensor
    return values


class _Forward(torch.autograd.Function):
    """The op's autograd node. Its inputs are a `Derivatives`, a backend's name and the op's own."""

    @staticmethod
    def forward(ctx: Any, derivatives: Derivatives, backend: str, *args: Any) -> Any:
        result = derivatives.opaque.forward(args, backend)
        tensors = _remember(ctx, derivatives, backend, args, result)
        if type(result) is Tensor:  # symbolic sizes must not be compared
            ctx.forms = _forms((result, *tensors))
        return result

    @staticmethod
    @hidden_from_compiler
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        derivatives, backend, needs = ctx.call
        op, tensors = derivatives.op, ctx.saved_tensors
        values, given, count = _restore(ctx, tensors), (*grads, *tensors), len(op.names)
        is_last = not (torch.is_grad_enabled() or inline_only_feature())
        observed = is_observed()  # which is true under every transform
        is_transformed = observed and is_transforming()
        reaches_kernel = is_last and not is_transformed and are_plain(given, range(len(given)))
        for i in op.tensors:
            if type(values[i]) is Outline:
                values[i] = values[i].unset() if reaches_kernel else values[i].zeros()
        # As in the forward pass, the kernel is called directly unless a mode, tracer or profiler
        # must see the operator.
        if reaches_kernel and not observed and _forms(given) == ctx.forms:
            gradients: Gradients = derivatives.run_backward_kernel(backend, grads, values, needs)
        else:
            floats = [x if x.is_floating_point() else None for x in grads]
            call = BackwardCall(floats, values[:count], values[count:], needs, backend)
            gradients = derivatives.backward(call)
        results: list[Tensor | None] = [None] * (2 + count)
        for i, gradient, need in zip(op.differentiable, gradients, needs):
            if need:
                results[2 + i] = gradient
        return tuple(results)


def _remember(
    ctx: Any,
    derivatives: Derivatives,
    backend: str,
    args: tuple[Any, ...],
    result: Any,
    first: int = 2,
) -> list[Tensor]:
    """Returns the tensors that it saves. The op's arguments start at the node's input `first`."""
    op, wanted = derivatives.op, ctx.needs_input_grad
    needs = [wanted[first + i] for i in op.differentiable]
    ctx.call, ctx.forms = (derivatives, backend, needs), None
    return _save(ctx, op.for_backward(needs, result, args), op.saveable)


def _forms(tensors: Tensors) -> list[tuple[object, ...]]:
    """Returns all that an op's checks look at.

    A saved-tensor hook or an assignment to `data` can change these between the passes. The backward
    pass then checks its arguments again.
    """
    return [(x.shape, x.dtype, x.device) for x in tensors]


class _PlainForward(_Forward):
    """`_Forward` for tensors that are known to be plain, and so go straight to the kernel."""

    @staticmethod
    def forward(ctx: Any, derivatives: Derivatives, backend: str, *args: Any) -> Any:
        op = derivatives.op
        op.validate_values(args)
        result = backend_named(backend).kernels[op.name].forward(*args)
        tensors = _remember(ctx, derivatives, backend, args, result)
        ctx.forms = _forms((*as_tuple(result), *tensors))
        return result


class _TransformedForward(_Forward):
    """`_Forward` in the form that torch.func needs. It is slower, so only transforms use it."""

    @staticmethod
    def forward(derivatives: Derivatives, backend: str, *args: Any) -> Any:  # type: ignore[override]
        return derivatives.opaque.forward(args, backend)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        _remember(ctx, inputs[0], inputs[1], inputs[2:], output)

    @staticmethod
    def vmap(info: Any, in_dims: Any, derivatives: Derivatives, backend: str, *args: Any) -> Any:
        def of_one(*item: Any) -> Tensors:
            return as_tuple(
                derivatives.forward(item, backend, is_recorded(item), is_transforming())
            )

        results = _map_over(of_one, info, in_dims[2:], args)
        return results if len(results) > 1 else results[0], 0


class _Backward(torch.autograd.Function):
    """The autograd node of a backward pass. It takes a `Derivatives` and a flat `BackwardCall`."""

    @staticmethod
    def forward(derivatives: Derivatives, *flat: Any) -> Tensors:
        return derivatives.opaque.backward(BackwardCall.parse(derivatives.op, flat))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        _save(ctx, list(inputs), range(len(inputs)))

    @staticmethod
    @hidden_from_compiler
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_second_derivatives(ctx, cotangents, ctx.needs_input_grad[1:])

    @staticmethod
    def vmap(info: Any, in_dims: Any, derivatives: Derivatives, *flat: Any) -> tuple[Tensors, int]:
        def of_one(*item: Any) -> Tensors:
            return derivatives.backward(BackwardCall.parse(derivatives.op, item))

        return _map_over(of_one, info, in_dims[1:], flat), 0


def _second_derivatives(
    ctx: Any, cotangents: Tensors, needs: Sequence[bool]
) -> tuple[Tensor | None, ...]:
    """A gradient for each item of the flat `BackwardCall` that the context has saved."""
    derivatives, *flat = _restore(ctx, ctx.saved_tensors)
    wanted = [i for i, need in enumerate(needs) if need]
    call = BackwardCall.parse(derivatives.op, flat)
    with autocast_off():
        gradients = derivatives.double_backward(call, cotangents, wanted)
    return tuple(map(gradients.get, range(len(flat))))


def _map_over(
    function: Callable[..., Tensors], info: Any, in_dims: Sequence[Any], args: Sequence[Any]
) -> Tensors:
    """The vmap rule that fits every op: one call for each item."""

    def item(arg: Any, dim: Any, index: int) -> Any:
        if not isinstance(dim, int):
            return arg
        # An empty batch has no item to select, so an item of zeros gives the results' shapes.
        return arg.select(dim, index) if info.batch_size else arg.sum(dim, dtype=arg.dtype)

    results = [
        function(*(item(arg, dim, index) for arg, dim in zip(args, in_dims)))
        for index in range(max(info.batch_size, 1))
    ]
    return tuple(torch.stack(column)[: info.batch_size] for column in zip(*results))
