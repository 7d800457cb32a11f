"""The function that `Adapter.divert` puts in the place of another library's."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import wraps
from types import FunctionType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from cvops.compat._events import Declined, notify
from cvops.registry import backends
from cvops.registry.backend import PYTHON
from cvops.registry.onnx import is_exporting_nodes
from cvops.registry.selection import state
from cvops.registry.torch_internals import (
    constant_when_compiled,
    dispatch_modes,
    dynamo_may_be_exporting,
    is_jit_tracing,
    is_plain,
)

if TYPE_CHECKING:
    from cvops.compat._adapter import Adapter

_IS_RECORDED = "the program is being traced or exported"


def diverted(
    adapter: Adapter,
    subject: str,
    owner: Any,
    name: str,
    ours: Callable[..., Any],
    needs_native: bool | str,
    exports_nodes: bool,
) -> Any:
    original = getattr(owner, name)

    @wraps(original)
    def choosing(*args: Any, **kwargs: Any) -> Any:
        # A model may hold on to this function after the adapter has been uninstalled.
        if not adapter.is_installed:
            return original(*args, **kwargs)
        is_wanted = exports_nodes and is_exporting_nodes()
        reason = None if is_wanted else _objection(_first_input(args, kwargs), needs_native)
        if reason is None:
            try:
                return ours(*args, **kwargs)
            except Declined as declined:
                reason = declined.reason
        if not torch.compiler.is_dynamo_compiling():
            notify("declined", adapter.name, subject, reason)
        return original(*args, **kwargs)

    if not isinstance(owner, type):
        vars(choosing)["__prepare_scriptable__"] = lambda: original
        # pickle looks a function up by these two, and the original may be some Function's `apply`.
        choosing.__module__, choosing.__qualname__ = owner.__name__, name
        return choosing

    def method(*args: Any, **kwargs: Any) -> Any:
        return choosing(*args, **kwargs)

    # TorchScript reads the original's source, and looks its names up in this function's globals.
    names = inspect.unwrap(original).__globals__
    result = wraps(original)(FunctionType(method.__code__, names, closure=method.__closure__))
    is_static = isinstance(inspect.getattr_static(owner, name), staticmethod)
    return staticmethod(result) if is_static else result


def _first_input(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Returns a call's first input, skipping `self`. For a list, it returns the first item."""
    if args and isinstance(args[0], nn.Module):
        args = args[1:]
    first = args[0] if args else _first_tensors(kwargs)
    return first[0] if isinstance(first, (list, tuple)) and first else first


def _first_tensors(kwargs: dict[str, Any]) -> Any:
    for value in kwargs.values():
        if isinstance(value[0] if isinstance(value, (list, tuple)) and value else value, Tensor):
            return value
    return None


def _objection(input: Any, needs_native: bool | str) -> str | None:
    """Returns why the original must take a call with this first input, if it must."""
    if type(input) not in (Tensor, nn.Parameter) or input.is_quantized:
        return "its input is not an ordinary tensor"
    if torch.compiler.is_dynamo_compiling():
        if dynamo_may_be_exporting():
            return _IS_RECORDED
    elif is_jit_tracing() or dispatch_modes() or not is_plain(input):
        return _IS_RECORDED
    if needs_native and state.backend != PYTHON and not _has_kernels(input.device, needs_native):
        return f"cvops has no native kernel for {input.device.type}"
    return None


@constant_when_compiled
def _has_kernels(device: torch.device, op: bool | str) -> bool:
    """The Triton backend has few ops, so it counts only for an op that is named."""
    return any(
        device in each.working_on or (each.serves_device(device) and not each.load_error(device))
        for each in backends().values()
        if each.name != PYTHON and (each.name != "triton" or op in each.kernels)
    )
