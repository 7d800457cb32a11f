"""Modules that take the place of compiled extensions and absent packages."""

from __future__ import annotations

import importlib
import os
import sys
import warnings
from collections.abc import Callable, Collection
from functools import cache, partial, update_wrapper, wraps
from importlib.machinery import ModuleSpec
from operator import getitem
from types import FunctionType, ModuleType
from typing import TYPE_CHECKING, Any, NoReturn

from cvops.compat._events import Declined, missing_kernel, notify
from cvops.compat._rule import Rule, matches

if TYPE_CHECKING:
    from cvops.compat._adapter import Adapter

_SERVER, _IS_STAND_IN = "__cvops_adapter__", "__cvops_stand_in__"


def is_stand_in(module: object) -> bool:
    """Whether the module is one that an adapter supplied, and not a real extension or package.

    Example:
        >>> is_stand_in(os)
        False
    """
    return type(module) is ModuleType and _IS_STAND_IN in vars(module)


def server_of(module: object) -> str | None:
    """Returns the name of the adapter whose functions a stand-in or a compiled extension holds."""
    return vars(module).get(_SERVER) if type(module) is ModuleType else None


class StandInLoader:
    """Loads the compiled extension if there is one that works, and otherwise a stand-in."""

    def __init__(self, adapter: Adapter, rule: Rule, compiled: ModuleSpec | None) -> None:
        self._adapter, self._rule, self._compiled = adapter, rule, compiled

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return self._load_compiled("create_module", self._compiled)

    def exec_module(self, module: ModuleType) -> None:
        self._load_compiled("exec_module", module)
        if self._compiled:
            overlay(self._adapter, self._rule, module)
        else:
            _fill(self._adapter, self._rule, module, None)
            self._adapter.on_uninstall(partial(_forget, module))

    def _load_compiled(self, step: str, argument: Any) -> Any:
        if self._compiled is None:
            return None
        try:
            return getattr(self._compiled.loader, step)(argument)
        except ImportError as error:  # It was built for another torch, or another CUDA.
            name, self._compiled = self._compiled.name, None
            warnings.warn(f"cvops stands in for {name}, which fails to load: {error}", stacklevel=2)
            return None


def overlay(adapter: Adapter, rule: Rule, module: ModuleType) -> None:
    """Puts cvops' functions into a compiled extension, under only the names that it already has."""
    if server_of(module):
        return
    shared = {name: ours for name, ours in rule.load().items() if name in vars(module)}
    for name, ours in shared.items():
        subject = f"{module.__name__}.{name}"
        adapter.replace(module, name, _or_else(adapter, subject, ours, vars(module)[name]))
    if shared:
        adapter.replace(module, _SERVER, adapter.name)
        notify("applied", adapter.name, module.__name__)


def answer_builds(adapter: Adapter, builder: ModuleType) -> None:
    """Makes `torch.utils.cpp_extension.load` return stand-ins for the adapter's builds."""
    original = builder.load

    @wraps(original)
    def load(name: str, sources: Any, *args: Any, **kwargs: Any) -> Any:
        build = partial(original, name, sources, *args, **kwargs)
        # A library that registers torch.ops has no module to stand in for.
        is_wanted = adapter.is_installed and kwargs.get("is_python_module", True)
        for rule in adapter.rules_for(name, "build") if is_wanted else ():
            if _may_define(sources, rule.load()):
                module = ModuleType(name)
                _fill(adapter, rule, module, cache(build))
                if rule.importable:
                    adapter.replace(sys.modules, name, module)
                return module
        return build()

    adapter.replace(builder, "load", load)


def _may_define(sources: Any, functions: Collection[str]) -> bool:
    """Tells the extension from another of the same name, whose sources lack all its functions."""
    for path in [sources] if isinstance(sources, str) else sources:
        if not os.path.isfile(path):
            return True
        with open(path, "rb") as file:
            text = file.read()
        if any(name.encode() in text for name in functions):
            return True
    return not sources


def _fill(
    adapter: Adapter, rule: Rule, module: ModuleType, build: Callable[[], ModuleType] | None
) -> None:
    def look_up(name: str) -> Any:
        subject = f"{module.__name__}.{name}"
        if rule.kind == "package" and any(x.pattern == subject for x in adapter.rules):
            return importlib.import_module(subject)
        if rule.kind == "package" or name.startswith("_"):
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
        if build:
            return getattr(build(), name)
        if any(matches(pattern, name) for pattern in rule.import_only):
            return partial(_refuse, adapter.name, subject, "")
        raise missing_kernel(subject)

    def call_built(name: str, /, *args: Any, **kwargs: Any) -> Any:
        return look_up(name)(*args, **kwargs)

    for name, ours in rule.load().items():
        if rule.kind != "package":
            original = partial(call_built, name) if build else None
            ours = _or_else(adapter, f"{module.__name__}.{name}", ours, original)
        vars(module)[name] = ours
    vars(module).update({_SERVER: adapter.name, _IS_STAND_IN: True, "__getattr__": look_up})
    notify("applied", adapter.name, module.__name__)


def _or_else(adapter: Adapter, subject: str, ours: Any, original: Any) -> Any:
    return _Served(adapter, subject, ours, original) if isinstance(ours, FunctionType) else ours


class _Served:
    """Calls `ours`, and sends the calls that it declines to the extension's own function.

    Like a compiled function, it does not become a method when a class holds it.
    """

    def __init__(self, adapter: Adapter, subject: str, ours: Any, original: Any) -> None:
        update_wrapper(self, ours)
        self._adapter, self._subject = adapter.name, subject
        self._ours, self._original = ours, original
        self._counts = _argument_counts(ours)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            # A fork may have kept the function's name, and changed its arguments.
            if self._original is not None and len(args) + len(kwargs) not in self._counts:
                raise Declined(f"it is given {len(args) + len(kwargs)} arguments")
            return self._ours(*args, **kwargs)
        except Declined as declined:
            reason = declined.reason
        if self._original is None:
            _refuse(self._adapter, self._subject, reason)
        notify("declined", self._adapter, self._subject, reason)
        return self._original(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle stores only `ours`, since neither a build nor a binary can be stored."""
        return getitem, ([self._ours], 0)

    def __deepcopy__(self, memo: object) -> _Served:
        return self


def _argument_counts(function: FunctionType) -> range:
    import inspect

    parameters = inspect.signature(function).parameters.values()
    named = [x for x in parameters if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)]
    most = len(named) if len(named) == len(parameters) else sys.maxsize - 1
    return range(sum(x.default is x.empty for x in named), most + 1)


def _refuse(adapter: str, subject: str, reason: str, /, *_: Any, **__: Any) -> NoReturn:
    notify("lacking", adapter, subject, reason)
    raise missing_kernel(subject, reason)


def _forget(module: ModuleType) -> None:
    parent, _, name = module.__name__.rpartition(".")
    if sys.modules.get(module.__name__) is module:
        del sys.modules[module.__name__]
    if parent in sys.modules and vars(sys.modules[parent]).get(name) is module:
        del vars(sys.modules[parent])[name]
