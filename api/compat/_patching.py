"""Putting cvops' functions in the place of another module's."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Mapping
from functools import wraps
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from cvops.compat._stand_in import is_served
from cvops.ops.roi._roi import ImageIndexError
from cvops.registry import backends
from cvops.registry.backend import PYTHON
from cvops.registry.selection import state
from cvops.registry.torch_internals import (
    constant_when_compiled,
    dispatch_modes,
    dynamo_may_be_exporting,
    is_jit_tracing,
    is_plain,
)


def rebind(module: ModuleType, replacements: Mapping[str, Any]) -> None:
    """Replaces names in the module, and in every module that has imported them from it."""
    by_identity = {
        id(vars(module)[name]): (vars(module)[name], new) for name, new in replacements.items()
    }
    is_fresh = getattr(module.__spec__, "_initializing", False)
    for holder in [module] if is_fresh else [module, *sys.modules.values()]:
        names = vars(holder) if isinstance(holder, ModuleType) else {}
        for name in [name for name, value in names.items() if id(value) in by_identity]:
            names[name] = by_identity[id(names[name])][1]


def holds_an_extension(module: ModuleType) -> bool:
    """Whether the module has imported an extension that cvops serves.

    That tells a project's wrapper apart from any other module that happens to have its name.
    """
    return any(map(is_served, vars(module).values()))


def has_arguments(function: Any, names: str) -> bool:
    return (
        inspect.isfunction(function)
        and list(inspect.signature(function).parameters) == names.split()
    )


def instead_of(
    original: Callable[..., Any], ours: Callable[..., Any], lenient: bool = False
) -> Any:
    """Returns a function that calls `ours`, except while a program is being recorded.

    Scripting, tracing and exporting get `original`, since their results must run without cvops.
    With `lenient`, the original also gets the calls that ours refuses, and those for which cvops
    has no native kernel.
    """

    @wraps(original)
    def choosing(*args: Any, **kwargs: Any) -> Any:
        if not _is_for_cvops(_first_input(args, kwargs), lenient):
            return original(*args, **kwargs)
        try:
            return ours(*args, **kwargs)
        except (AttributeError, IndexError, TypeError, ValueError) as error:
            # A bad image index is raised anyway, since the original would read outside the batch.
            if not lenient or isinstance(error, ImageIndexError):
                raise
        return original(*args, **kwargs)

    vars(choosing)["__prepare_scriptable__"] = lambda: original
    return choosing


def replace_forward(kind: Any, arguments: str, ours: Callable[..., Any]) -> None:
    """Applies a lenient `instead_of` to a class's `forward`, if that has the expected arguments."""
    if not has_arguments(original := kind.forward, arguments):
        return
    choosing = instead_of(original, ours, lenient=True)

    def forward(*args: Any, **kwargs: Any) -> Any:
        return choosing(*args, **kwargs)

    # TorchScript reads the original's source, and looks its names up in this function's globals.
    names = inspect.unwrap(original).__globals__
    kind.forward = wraps(original)(
        FunctionType(forward.__code__, names, closure=forward.__closure__)
    )


def _first_input(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Returns a call's first input, skipping `self`. For a list, it returns the first item."""
    if args and isinstance(args[0], nn.Module):
        args = args[1:]
    first = args[0] if args else next((x for x in kwargs.values() if isinstance(x, Tensor)), None)
    return first[0] if isinstance(first, (list, tuple)) and first else first


def _is_for_cvops(input: Any, needs_native: bool) -> bool:
    if type(input) not in (Tensor, nn.Parameter) or input.is_quantized:
        return False
    if torch.compiler.is_dynamo_compiling():
        if dynamo_may_be_exporting():
            return False
    elif is_jit_tracing() or dispatch_modes() or not is_plain(input):
        return False
    return not needs_native or state.backend == PYTHON or _has_native_backend(input.device)


@constant_when_compiled
def _has_native_backend(device: torch.device) -> bool:
    return any(
        device in each.working_on or (each.serves_device(device) and not each.load_error(device))
        for each in backends().values()
        if each.name != PYTHON
    )
