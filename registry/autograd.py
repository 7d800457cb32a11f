"""Derivatives of an op's opaque operators: from its kernels if it has them, else from Python."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active
from torch.autograd import forward_ad

from cvops.registry.tensors import any_requires_grad

Tensors = tuple[Tensor, ...]


def inline_only_feature() -> str | None:
    """Names a feature in use that cannot see through an opaque operator, if there is one."""
    maybe_tracing = torch._C._len_torch_dispatch_stack() > 0
    if forward_ad._current_level >= 0 or (maybe_tracing and _in_dual_level()):
        return "forward-mode derivatives"
    if _are_functorch_transforms_active():
        transforms = [each.key() for each in torch._C._functorch.get_interpreter_stack()]
        if torch._C._functorch.TransformType.Functionalize in transforms:
            return "torch.func.functionalize"
    return None


def _in_dual_level() -> bool:
    """A traced graph enters the level without telling forward_ad. Levels cannot nest."""
    try:
        level = torch._C._enter_dual_level()
    except RuntimeError:
        return True
    torch._C._exit_dual_level(level=level)
    return False


class Derivatives:
    """Calls the opaque operators of one op so that autograd and torch.func can follow."""

    def __init__(
        self,
        forward: Callable[..., Tensor],
        backward: Callable[..., Tensor | Tensors],
        direct_backward: Callable[..., Sequence[Tensor | None] | None],
        double_backward: Callable[..., Sequence[Tensor | None] | None],
        differentiable: Sequence[int],
        python: Callable[..., Tensor],
    ) -> None:
        self.opaque_forward, self.opaque_backward = forward, backward
        self.direct_backward, self.double_backward = direct_backward, double_backward
        self.differentiable, self.python = differentiable, python

    def is_recorded(self, args: Sequence[Any]) -> bool:
        """Whether autograd would record a call with these arguments."""
        return torch.is_grad_enabled() and any_requires_grad(*args)

    def forward(self, *args: Any) -> Tensor:
        """Takes the op's arguments and the backend's name."""
        if _are_functorch_transforms_active():
            return _Forward.apply(self, *args)
        if self.is_recorded(args):
            return _apply_forward_plainly(self, *args)
        return _Forward.forward(self, *args)

    def backward(self, grad: Tensor, *args: Any) -> Tensors:
        """Takes the result's gradient, the op's arguments, `needs` and the backend's name."""
        if inline_only_feature():
            return self.python_backward(grad, *args)
        if _are_functorch_transforms_active() or self.is_recorded((grad, *args)):
            return _Backward.apply(self, grad, *args)
        return _Backward.forward(self, grad, *args)

    def backward_operator(self, *args: Any) -> Tensor | Tensors:
        """`backward`, with a lone result unwrapped as the dispatcher wants it."""
        gradients = self.backward(*args)
        return gradients if len(gradients) > 1 else gradients[0]

    def python_backward(self, grad: Tensor, *args: Any) -> Tensors:
        """What the opaque backward operator returns, in differentiable PyTorch."""
        args, needs = args[:-2], args[-2]
        wanted = [i for i, need in zip(self.differentiable, needs) if need]
        gradients = _pull_back(lambda *inputs: (self.python(*inputs),), args, wanted, (grad,))
        return tuple(gradients.get(i, args[0].new_empty(0)) for i in self.differentiable)


class _OpaqueCall(torch.autograd.Function):
    """Takes a `Derivatives` and then an opaque operator's arguments, all of which it saves."""

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.tensors_at = [i for i, x in enumerate(inputs) if isinstance(x, Tensor)]
        ctx.save_for_backward(*[inputs[i] for i in ctx.tensors_at])
        ctx.constants = constants = list(inputs)
        for i in ctx.tensors_at:
            constants[i] = None


class _Forward(_OpaqueCall):
    @staticmethod
    def forward(derivatives: Derivatives, *args: Any) -> Tensor:
        return derivatives.opaque_forward(*args)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _input_gradients(ctx, grad, ctx.saved_tensors, False)

    @staticmethod
    def vmap(info: Any, in_dims: Any, derivatives: Derivatives, *args: Any) -> tuple[Tensor, int]:
        return _map_over(lambda *item: (derivatives.forward(*item),), info, in_dims[1:], args)[0], 0


class _Backward(_OpaqueCall):
    @staticmethod
    def forward(derivatives: Derivatives, *args: Any) -> Tensors:
        gradients = derivatives.opaque_backward(*args)
        return gradients if isinstance(gradients, tuple) else (gradients,)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        derivatives, *args = _saved_inputs(ctx, ctx.saved_tensors)
        candidates = [0, *(1 + i for i in derivatives.differentiable)]
        needs = [ctx.needs_input_grad[1 + i] for i in candidates]
        wanted = [i for i, need in zip(candidates, needs) if need]
        if (native := derivatives.double_backward(grads, needs, *args)) is not None:
            gradients = {i: gradient for i, gradient in zip(candidates, native) if i in wanted}
        else:
            gradients = {**_pull_back(derivatives.python_backward, args, wanted, grads)}
        return None, *map(gradients.get, range(len(args)))

    @staticmethod
    def vmap(info: Any, in_dims: Any, derivatives: Derivatives, *args: Any) -> tuple[Tensors, int]:
        return _map_over(derivatives.backward, info, in_dims[1:], args), 0


class _PlainForward(torch.autograd.Function):
    """`_Forward` outside torch.func. With `setup_context`, torch inspects a signature each call."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        _Forward.setup_context(ctx, inputs, None)
        output = _Forward.forward(*inputs)
        # Symbolic sizes must not be compared.
        ctx.forms = _forms(output, *ctx.to_save) if type(output) is Tensor else None
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        return _input_gradients(
            ctx, grad, saved, type(grad) is Tensor and _forms(grad, *saved) == ctx.forms
        )


# Function.apply adds only what torch.func needs.
_apply_forward_plainly = super(torch.autograd.Function, _PlainForward).apply


def _forms(*tensors: Tensor) -> list[tuple[object, ...]]:
    """All that an op's checks look at. A hook or an assignment to `data` can change it unseen."""
    return [(x.shape, x.dtype, x.device, x.layout) for x in tensors]


def _saved_inputs(ctx: Any, saved: Tensors) -> list[Any]:
    inputs = ctx.constants.copy()
    for i, tensor in zip(ctx.tensors_at, saved):
        inputs[i] = tensor
    return inputs


def _input_gradients(
    ctx: Any, grad: Tensor, saved: Tensors, is_checked: bool
) -> tuple[Tensor | None, ...]:
    derivatives, *args, backend = _saved_inputs(ctx, saved)
    wanted = ctx.needs_input_grad
    needs = [wanted[1 + i] for i in derivatives.differentiable]
    gradients = None
    if is_checked and not (torch.is_grad_enabled() or inline_only_feature()):
        gradients = derivatives.direct_backward(grad, args, needs, backend)
    if gradients is None:
        gradients = derivatives.backward(grad, *args, needs, backend)
    results = [None] * len(wanted)
    for i, gradient, need in zip(derivatives.differentiable, gradients, needs):
        if need:
            results[1 + i] = gradient
    return tuple(results)


def _pull_back(
    function: Callable[..., Tensors], args: Sequence[Any], wanted: list[int], grads: Tensors
) -> dict[int, Tensor]:
    """The vector-Jacobian product for the arguments at the wanted positions, differentiably."""

    def of_wanted(*inputs: Tensor) -> Tensors:
        replaced = dict(zip(wanted, inputs))
        return function(*(replaced.get(i, arg) for i, arg in enumerate(args)))

    inputs = [args[i] for i in wanted]
    if _are_functorch_transforms_active():
        return dict(zip(wanted, torch.func.vjp(of_wanted, *inputs)[1](grads)))
    # Not torch.func.vjp here: it refuses to run under saved-tensor hooks, as of save_on_cpu.
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # A view each, so that the derivative is partial even if one input was made from another.
        inputs = [x.view_as(x) if x.requires_grad else x.detach().requires_grad_() for x in inputs]
        live = [(y, g) for y, g in zip(of_wanted(*inputs), grads) if y.requires_grad]
    gradients = torch.autograd.grad(
        [y for y, _ in live],
        inputs,
        [g for _, g in live],
        create_graph=create_graph,
        materialize_grads=True,
    )
    return dict(zip(wanted, gradients))


def _map_over(
    function: Callable[..., Tensors], info: Any, in_dims: Sequence[Any], args: Sequence[Any]
) -> Tensors:
    """The vmap rule that fits every op: one call for each item."""

    def item(arg: Any, dim: Any, index: int) -> Any:
        if not isinstance(dim, int):
            return arg
        # With no items, a made-up one of zeros gives the results' shapes.
        return arg.select(dim, index) if info.batch_size else arg.sum(dim)

    results = [
        function(*(item(arg, dim, index) for arg, dim in zip(args, in_dims)))
        for index in range(max(info.batch_size, 1))
    ]
    return tuple(torch.stack(column)[: info.batch_size] for column in zip(*results))
