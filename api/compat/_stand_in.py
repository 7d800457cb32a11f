"""Modules that take the place of compiled extensions."""

from __future__ import annotations

import importlib
import warnings
from collections.abc import Callable
from functools import cache, partial
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import ModuleType
from typing import Any, NoReturn

from cvops.compat._table import Row

_MARK = "__cvops__"


def target_of(row: Row) -> ModuleType:
    return importlib.import_module(f"cvops.compat.{row.target}")


def is_served(module: object) -> bool:
    """Whether it is a stand-in, or a compiled extension that cvops has put its functions in."""
    return isinstance(module, ModuleType) and _MARK in vars(module)


def is_stand_in(module: object) -> bool:
    return is_served(module) and vars(module)[_MARK] == "stand-in"


def fill(module: ModuleType, row: Row, missing: Callable[[str], Any] | None = None) -> None:
    """Fills a stand-in module with the functions of the row's target.

    A function that cvops lacks raises only when it is called, because projects look up every name
    that they know of at import.
    """

    def look_up(name: str) -> Any:
        if name.startswith("_") or row.kind in ("package", "replacement"):
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
        return missing(name) if missing else partial(_refuse, module.__name__, name)

    target = target_of(row)
    vars(module).update({name: getattr(target, name) for name in target.__all__})
    vars(module).update({_MARK: "stand-in", "__getattr__": look_up})
    if hasattr(target, "complete"):
        target.complete(module)


def overlay(module: ModuleType, row: Row) -> None:
    """Puts cvops' functions into a compiled extension, under only the names that it already has."""
    if is_served(module):
        return
    target = target_of(row)
    vars(module).update({x: getattr(target, x) for x in target.__all__ if hasattr(module, x)})
    vars(module)[_MARK] = "overlay"
    if hasattr(target, "complete"):
        target.complete(module)


def _refuse(module: str, name: str, /, *_: Any, **__: Any) -> NoReturn:
    raise NotImplementedError(
        f"cvops has no kernel behind {module}.{name}; that needs a compiled "
        f"{module.partition('.')[0]}. See docs/migrating.md for what cvops covers."
    )


def instead_of_build(name: str, row: Row, build: Callable[[], ModuleType]) -> ModuleType:
    """Returns a stand-in that runs the build only if asked for a function that cvops lacks."""
    built = cache(build)

    def missing(function: str) -> Any:
        try:
            return getattr(built(), function)
        except (ImportError, OSError, RuntimeError) as error:
            warnings.warn(
                f"cvops lacks {function}, and {name} fails to build: {error}", stacklevel=3
            )
            return partial(_refuse, name, function)

    module = module_from_spec(ModuleSpec(name, None))
    fill(module, row, missing)
    return module


class StandInLoader:
    """Loads the compiled extension if there is one that works, and otherwise a stand-in."""

    def __init__(self, row: Row, compiled: ModuleSpec | None = None) -> None:
        self._row, self._compiled = row, compiled

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_compiled") and self._compiled.loader, name)  # type: ignore[union-attr]

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return self._try("create_module", self._compiled)

    def exec_module(self, module: ModuleType) -> None:
        self._try("exec_module", module)
        (overlay if self._compiled else fill)(module, self._row)

    def _try(self, step: str, argument: Any) -> Any:
        if self._compiled is None:
            return None
        try:
            return getattr(self._compiled.loader, step)(argument)
        except Exception as error:
            name, self._compiled = self._compiled.name, None
            warnings.warn(f"cvops stands in for {name}, which fails to load: {error}", stacklevel=2)
            return None
