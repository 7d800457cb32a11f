"""The import hook, which applies the rows of _table.py to modules imported earlier or later."""

from __future__ import annotations

import copy
import re
import sys
import warnings
from collections.abc import Callable, Sequence
from functools import partial, wraps
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from cvops.compat._stand_in import StandInLoader, instead_of_build, overlay, target_of
from cvops.compat._table import ROWS, Row

_BUILDER = "torch.utils.cpp_extension"
_installed: set[str] = set()
# These hooks stand in for their packages even where those are installed.
replacing: set[str] = set()


def install(*hooks: str) -> None:
    """Turns the hooks on. A second call with the same hooks is harmless."""
    new = set(hooks) - _installed
    _installed.update(new)
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
    for name, module in list(sys.modules.items()):
        if isinstance(module, ModuleType) and _WATCHED.fullmatch(name):
            for row in _rows(name, "extension"):
                if row.hook in new:
                    overlay(module, row)
            _patch(module, name, [row for row in _rows(name, "patch") if row.hook in new])


def uninstall(hook: str) -> None:
    """Turns the hook off for modules imported from now on. It undoes no patch."""
    _installed.discard(hook)


def _rows(name: str, *kinds: str) -> list[Row]:
    if name.startswith("cvops."):
        return []
    rows = (row for row in ROWS if row.kind in kinds and row.hook in _installed)
    return [row for row in rows if re.fullmatch(row.name, name)]


class _Finder:
    """A meta path finder that imports nothing, as torch may call it while only half imported."""

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not _WATCHED.fullmatch(name):
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (x.find_spec(name, path, target) for x in later if hasattr(x, "find_spec"))
        found = next(filter(None, specs), None)
        # A bare folder, such as a repository's clone, is found as a namespace package.
        real = found if found and found.loader and found.origin else None
        for row in _rows(name, "extension"):
            return _stand_in_spec(name, row, real)
        is_unwanted = any(row.hook in replacing for row in _rows(name, "package"))
        is_due = {"common name": not found, "package": not real or is_unwanted, "replacement": True}
        for row in _rows(name, *filter(is_due.get, is_due)):
            return _stand_in_spec(name, row, None)
        rows = _rows(name, "patch")
        if real and (rows or name == _BUILDER):
            real.loader = loader = copy.copy(real.loader)
            vars(loader)["exec_module"] = partial(_execute, loader.exec_module, name, rows)  # type: ignore[union-attr]
        return found


def _stand_in_spec(name: str, row: Row, compiled: ModuleSpec | None) -> ModuleSpec:
    loader: Any = StandInLoader(row, compiled)
    spec = copy.copy(compiled) or ModuleSpec(name, None, is_package=row.kind == "package")
    spec.loader = loader
    return spec


def _execute(run: Callable[[ModuleType], None], name: str, rows: list[Row], module: Any) -> None:
    run(module)
    _patch(module, name, rows)


def _patch(module: ModuleType, name: str, rows: list[Row]) -> None:
    if name == _BUILDER and not hasattr(module.load, "__cvops__"):
        vars(module)["load"] = _answering_builds(module.load)
    for row in rows:
        try:
            target_of(row)._patch(module)
        except Exception as error:  # a hook never breaks what worked
            warnings.warn(f"cvops could not hook {name}: {error!r}", stacklevel=2)


def _answering_builds(load: Callable[..., ModuleType]) -> Callable[..., ModuleType]:
    @wraps(load)
    def answering(name: str, *args: Any, **kwargs: Any) -> ModuleType:
        build = partial(load, name, *args, **kwargs)
        # A library that registers torch.ops has no module to stand in for.
        rows = _rows(name, "build") if kwargs.get("is_python_module", True) else []
        return instead_of_build(name, rows[0], build) if rows else build()

    vars(answering)["__cvops__"] = True
    return answering


_WATCHED = re.compile("|".join([_BUILDER, *(row.name for row in ROWS if row.kind != "build")]))
_FINDER = _Finder()
