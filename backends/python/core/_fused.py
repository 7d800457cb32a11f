"""Steps that have a quicker or leaner form for eager calls and their first derivatives.

torch's fused operators lack higher derivatives, and autograd saves every intermediate result. So
such a step has two forms. Its definition is plain PyTorch, and serves tracers, transforms and
higher derivatives. Its own forward and backward functions serve the rest, and save only arguments.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cvops.registry.gradients import pull_back
from cvops.registry.tensors import Outline, can_read
from cvops.registry.torch_internals import (
    autocast_off,
    inline_only_feature,
    is_plain,
    is_transforming,
)


def is_eager(*tensors: Tensor) -> bool:
    """Returns whether only ordinary autograd follows the operations on these tensors."""
    return all(map(can_read, tensors)) and not (is_transforming() or inline_only_feature())


@dataclass(frozen=True)
class Fused:
    """A function that returns one tensor.

    Args:
        definition: computes it with operators that torch can differentiate and trace.
        forward: computes the same without autograd, from tensors that are not empty.
        backward: `backward(grad, needs, *args)` returns gradients for the leading arguments, with
            None where `needs` is false.
        is_linear: whether it is linear in its first argument, whose values are then saved only if
            another argument needs a gradient.
    """

    definition: Callable[..., Tensor]
    forward: Callable[..., Tensor]
    backward: Callable[..., Sequence[Tensor | None]]
    is_linear: bool = False

    def __call__(self, *args: Any) -> Tensor:
        tensors = [x for x in args if isinstance(x, Tensor)]
        if not (is_eager(*tensors) and all(x.numel() for x in tensors)):
            return self.definition(*args)
        if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
            return _Node.apply(self, *args)
        return self.forward(*args)


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, step: Fused, *args: Any) -> Tensor:
        kept = list(args)
        if step.is_linear and not any(ctx.needs_input_grad[2:]):
            kept[0] = Outline(args[0])
        ctx.save_for_backward(*(x if isinstance(x, Tensor) else None for x in kept))
        ctx.step, ctx.options = step, [None if isinstance(x, Tensor) else x for x in kept]
        return step.forward(*args)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        args = [option if x is None else x for x, option in zip(ctx.saved_tensors, ctx.options)]
        if isinstance(args[0], Outline):
            args[0] = args[0].zeros()
        needs = ctx.needs_input_grad[1:]
        with autocast_off():
            if is_plain(grad) and is_eager(grad) and not torch.is_grad_enabled():
                gradients = dict(enumerate(ctx.step.backward(grad, needs, *args)))
            else:
                wanted = [i for i, need in enumerate(needs) if need]
                gradients = pull_back(ctx.step.definition, args, wanted, [grad])
        return None, *map(gradients.get, range(len(args)))
