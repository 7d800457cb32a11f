"""The arguments and results of a backward pass, and how the Python backend works one out."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cvops.registry.backend import PYTHON, backend_named
from cvops.registry.declaration import Declaration, as_tuple
from cvops.registry.tensors import in_format, memory_format_of
from cvops.registry.torch_internals import is_transforming


class BackwardCall(NamedTuple):
    grads: Sequence[Any]  # one for each result, which is None for a result of integers
    args: Sequence[Any]
    saved_results: Sequence[Tensor]
    needs: list[bool]
    backend: str

    @classmethod
    def parse(cls, op: Declaration, flat: Sequence[Any]) -> BackwardCall:
        start = len(op.result_names)
        end = start + len(op.names)
        return cls(flat[:start], flat[start:end], flat[end:-2], flat[-2], flat[-1])

    def flat(self) -> tuple[Any, ...]:
        """Returns the backward operator's arguments. A backward kernel takes all but the last."""
        return *self.grads, *self.args, *self.saved_results, self.needs, self.backend


def as_gradients(
    op: Declaration, gradients: Sequence[Any], args: Sequence[Any], needs: Sequence[bool]
) -> list[Tensor | None]:
    """Converts what a backward kernel returned to each input's dtype and dense layout."""
    if type(gradients) is Tensor:  # Indexing it would take its rows for the gradients.
        raise TypeError(f"{op.name}: a backward kernel returned a tensor; expected a list of them")
    results: list[Tensor | None] = [None] * len(needs)
    for place, i in enumerate(op.differentiable):
        if needs[place]:
            gradient, input = gradients[place], args[i]
            if gradient.dtype != input.dtype:
                gradient = gradient.to(input.dtype)
            layout = memory_format_of(input) if i in op.feature_maps else torch.contiguous_format
            results[place] = in_format(gradient, layout)
    return results


def with_native_layouts(op: Declaration, args: Sequence[Any]) -> list[Any]:
    """Aliases of the arguments, whose gradients autograd lays out as `as_gradients` would."""
    aliases = list(args)
    for i in op.differentiable:
        if args[i] is not None and args[i].requires_grad:
            layout = memory_format_of(args[i]) if i in op.feature_maps else torch.contiguous_format
            aliases[i] = args[i].view_as(args[i])
            aliases[i].register_hook(partial(_laid_out, layout))
    return aliases


def _laid_out(layout: torch.memory_format, gradient: Tensor | None) -> Tensor | None:
    if gradient is None or layout is torch.contiguous_format:
        return gradient if gradient is None else gradient.contiguous()
    # Under vmap, `contiguous` refuses the channels-last memory format.
    return gradient.movedim(1, -1).contiguous().movedim(-1, 1)


def filled(gradients: Sequence[Tensor | None], call: BackwardCall) -> tuple[Tensor, ...]:
    """Replaces each None by an empty tensor, since an operator cannot return None."""
    like = next(each for each in call.grads if each is not None)
    return tuple(like.new_empty(0) if each is None else each for each in gradients)


def python_gradients(
    op: Declaration, call: BackwardCall, by_transform: bool = False
) -> list[Tensor | None]:
    """What a backward kernel would return, in differentiable PyTorch."""
    forward = backend_named(PYTHON).kernels[op.name].forward
    wanted = [i for i, need in zip(op.differentiable, call.needs) if need]
    gradients = pull_back(forward, call.args, wanted, call.grads, by_transform)
    return [gradients.get(i) for i in op.differentiable]


def pull_back(
    function: Callable[..., Any],
    args: Sequence[Any],
    wanted: list[int],
    grads: Sequence[Any],
    by_transform: bool = False,
) -> dict[int, Tensor]:
    """The vector-Jacobian product for the arguments at the wanted positions, differentiably.

    Only a transform works below autograd, but it refuses saved-tensor hooks, as of save_on_cpu.
    """

    def of_wanted(*inputs: Tensor) -> tuple[Tensor, ...]:
        replaced = dict(zip(wanted, inputs))
        results = as_tuple(function(*(replaced.get(i, arg) for i, arg in enumerate(args))))
        return tuple(result for result, grad in zip(results, grads) if grad is not None)

    inputs, given = [args[i] for i in wanted], tuple(x for x in grads if x is not None)
    if not wanted:
        return {}
    if by_transform or is_transforming():
        # A view sheds the wrapper of a transform that has ended; torch 2.11 fails on two of those.
        views = (x.view_as(x) for x in inputs)
        return dict(zip(wanted, torch.func.vjp(of_wanted, *views)[1](given)))
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Each input gets a view of its own, so that the derivative is a partial one even if one
        # input was computed from another.
        inputs = [x.view_as(x) if x.requires_grad else x.detach().requires_grad_() for x in inputs]
        live = [(y, g) for y, g in zip(of_wanted(*inputs), given) if y.requires_grad]
    if not live:
        return {i: torch.zeros_like(x) for i, x in zip(wanted, inputs)}
    gradients = torch.autograd.grad(
        [y for y, _ in live],
        inputs,
        [g for _, g in live],
        create_graph=create_graph,
        materialize_grads=True,
    )
    return dict(zip(wanted, gradients))
