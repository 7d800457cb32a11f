"""Symbolic tracing by torch.fx, in which a sparse tensor is one `Proxy`.

Its methods become nodes by themselves. The layers and functions cannot be traced into, since what
they do depends on the stored rulebooks, so each records itself as one node.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import fx, nn
from torch.fx import Proxy
from torch.fx.proxy import TraceError

from cvops.ops.sparse.sparse_structure import successor
from cvops.registry.torch_internals import may_have_hooks


def is_traced(value: Any) -> bool:
    """Whether it is a proxy, or a list that holds one, as the table modules take."""
    return isinstance(value, Proxy) or (
        isinstance(value, (list, tuple)) and any(isinstance(each, Proxy) for each in value)
    )


def _tracer_of(*values: Any) -> Any:
    proxies: list[Any] = []
    fx.node.map_aggregate(values, lambda each: isinstance(each, Proxy) and proxies.append(each))
    return proxies[0].tracer


def record_call(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return _tracer_of(args, kwargs).create_proxy("call_function", function, args, kwargs)


def record_layer(layer: nn.Module, forward: Callable[..., Any], *inputs: Any) -> Any:
    """Records a call of `forward`, the method of the layer that the tracer has just entered."""
    tracer = _tracer_of(inputs)
    if layer is tracer.root:
        raise TraceError(f"put the {type(layer).__name__} into a SparseSequential to trace it")
    if type(layer).forward is forward and not may_have_hooks(layer):
        return tracer.create_proxy("call_module", tracer.path_of_module(layer), inputs, {})
    # The hooks and a subclass's `forward` are being traced. Calling the module would repeat them.
    return record_call(forward, layer, *inputs)


class Recorded(type):
    """The metaclass of a tensor whose construction from proxies becomes a node.

    `fx.ProxyableClassMeta` does the same, but in recent releases of torch it logs a warning.
    """

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if isinstance(args[0] if args else kwargs.get("features"), Proxy):
            return record_call(cls, *args, **kwargs)
        return super().__call__(*args, **kwargs)

    @property
    def __signature__(cls: Any) -> inspect.Signature:
        """`inspect` and `help` would otherwise show the arguments of `__call__`."""
        return inspect.signature(partial(cls.__init__, None))


# A proxy does not say whether it stands for a sparse tensor, so these two decide when they run.


@fx.wrap
def _features_of(value: Any) -> Any:
    return value.features if hasattr(value, "indice_dict") else value


@fx.wrap
def _with_features(value: Any, features: Any) -> Any:
    return successor(value, features) if hasattr(value, "indice_dict") else features


def apply_to_features(module: nn.Module, input: Any) -> Any:
    """Traces what `SparseSequential` does with a module that takes no sparse tensors."""
    return _with_features(input, module(_features_of(input)))
