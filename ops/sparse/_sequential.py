"""The implementation of `SparseSequential`, for cvops', mmcv's and spconv's classes alike."""

from __future__ import annotations

import copy
from collections import OrderedDict
from typing import TYPE_CHECKING, Any, TypeVar, overload

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cvops.ops.sparse._epilogue import (
    Epilogue,
    is_fixed_norm,
    may_bypass,
    may_fuse,
    negative_slope_of,
)
from cvops.ops.sparse._layers import Convolution
from cvops.ops.sparse.sparse_structure import Sparse, successor
from cvops.registry.tensors import widened
from cvops.registry.torch_internals import assume, children_of, is_known, may_have_forward_hooks

Container = TypeVar("Container", bound=nn.Module)


def takes_sparse_tensors(module: nn.Module) -> bool:
    """Whether it is a `SparseModule` of cvops, mmcv or spconv."""
    return getattr(module, "_takes_sparse_tensors", False)


def is_convolution(module: nn.Module) -> bool:
    return takes_sparse_tensors(module) and hasattr(module, "conv1x1")


def takes_epilogue(layer: nn.Module, input: Any) -> bool:
    """Whether the layer's `_forward_with` may stand in for a call of it on this input."""
    kind = type(layer)
    return (
        hasattr(kind, "_forward_with")
        and kind.forward.__module__.startswith("cvops.")
        and may_bypass(layer)
        and isinstance(getattr(input, "features", None), Tensor)
    )


def _epilogue_from(modules: list[Any]) -> Epilogue | None:
    """Takes a batch norm and an activation off the end of the list, as far as they can be fused."""
    norm = modules.pop() if modules and is_fixed_norm(modules[-1]) else None
    if modules and negative_slope_of(modules[-1]) is not None:
        return Epilogue(norm, None, modules.pop())
    return None if norm is None else Epilogue(norm)


def _can_fold(layer: Any, norm: Any) -> bool:
    """Whether these are a convolution and a batch norm with no hook or override to lose."""
    if not (is_convolution(layer) and isinstance(norm, nn.BatchNorm1d)):
        return False
    parameters = dict(layer.named_parameters(recurse=False))
    return (
        norm.running_var is not None
        and type(norm).forward is nn.BatchNorm1d.forward
        and type(layer).forward.__module__.startswith("cvops.")
        and all(getattr(layer, name) is parameters.get(name) for name in ("weight", "bias"))
        and not (may_have_forward_hooks(layer) or may_have_forward_hooks(norm))
    )


@torch.no_grad()
def _fold(layer: Convolution, norm: Any) -> None:
    scale = (widened(norm.running_var) + norm.eps).rsqrt() * (norm.weight if norm.affine else 1)
    shift = (0 if layer.bias is None else layer.bias) - widened(norm.running_mean)
    layer.weight.data = layer.weight.contiguous()
    layer._matrices(layer.weight).mul_(scale)
    layer.bias = nn.Parameter((shift * scale + (norm.bias if norm.affine else 0)).to(layer.weight))


def apply_to_rows(module: nn.Module, features: Tensor) -> Tensor:
    """Calls a plain module on the features, also in a graph that does not know their row count.

    torch's batch norm branches on whether it has fewer than two rows. So in a graph we assume two
    rows where it needs batch statistics, and otherwise add two rows and remove them again.
    """
    is_norm = isinstance(module, (nn.BatchNorm1d, nn.SyncBatchNorm))
    if not (is_norm and torch.compiler.is_compiling()):
        return module(features)
    rows = features.shape[0]
    if is_known(rows < 2):
        return module(features)
    if module.training or module.running_var is None:
        assume(rows >= 2)
        return module(features)
    return module(F.pad(features, (0, 0, 0, 2))).narrow(0, 0, rows)


class Sequential(nn.Module):
    def _set_up(self, modules: tuple[Any, ...], named: dict[str, nn.Module]) -> None:
        is_dict = len(modules) == 1 and isinstance(modules[0], OrderedDict)
        for name, module in modules[0].items() if is_dict else enumerate(modules):
            self.add_module(str(name), module)
        for name, module in named.items():
            if name in children_of(self):
                raise ValueError(f"{type(self).__name__}: it has two modules named {name!r}")
            self.add_module(name, module)

    def __len__(self) -> int:
        return len(children_of(self))

    def __getitem__(self, idx: int) -> Any:
        return list(children_of(self).values())[idx]

    def add(self, module: nn.Module, name: str | None = None) -> None:
        """Appends a module under `name`, which defaults to its position."""
        if name is None and str(len(self)) in children_of(self):
            raise KeyError(f"{type(self).__name__}: it already has a module named '{len(self)}'")
        self.add_module(str(len(self)) if name is None else name, module)

    def forward(self, input: Any) -> Any:
        remaining, fuses = list(children_of(self).values())[::-1], may_fuse()
        while remaining:
            module = remaining.pop()
            if fuses and takes_epilogue(module, input):
                input = module._forward_with(input, _epilogue_from(remaining))
            elif takes_sparse_tensors(module) or not hasattr(input, "indice_dict"):
                input = module(input)
            else:  # even with no rows, since other ranks may be waiting in a SyncBatchNorm
                input = successor(input, apply_to_rows(module, input.features))
        return input

    if TYPE_CHECKING:
        # The result is sparse unless a module such as ToDense returns something else, which a type
        # checker cannot know. With this union it checks the usual case and allows for the other.
        @overload
        def __call__(self, input: Sparse) -> Sparse | Any: ...
        @overload
        def __call__(self, input: Tensor) -> Any: ...
        def __call__(self, input: Any) -> Any: ...

    def fused(self: Container) -> Container:
        """Returns a copy for evaluation, with each `BatchNorm1d` folded into the layer before it.

        Only a sparse convolution takes in a batch norm. The two stay apart if either has hooks or
        its own `forward`, or if the weight is computed, as by a parametrization.
        """
        kept: list[Any] = []
        for module in map(copy.deepcopy, children_of(self).values()):
            if kept and _can_fold(kept[-1], module):
                _fold(kept[-1], module)
            else:
                kept.append(module.eval() if isinstance(module, nn.BatchNorm1d) else module)
        # The memo keeps the children from being copied again.
        fused = copy.deepcopy(self, {id(child): child for child in self.children()})
        for name in list(children_of(fused)):
            delattr(fused, name)
        for i, module in enumerate(kept):
            fused.add_module(str(i), module)
        return fused
