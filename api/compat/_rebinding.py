"""Replaces an attribute, also in the modules that have imported it, and puts it back."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from cvops.compat._events import Declined

ABSENT: Any = object()


def stored(owner: Any, name: str) -> Any:
    """Returns what the owner itself holds under the name, so not what a class inherits."""
    if isinstance(owner, dict):
        return owner.get(name, ABSENT)
    if isinstance(owner, (ModuleType, type)):
        return vars(owner).get(name, ABSENT)
    return getattr(owner, name, ABSENT)


def rebind(owner: Any, name: str, new: Any, in_importers: bool) -> Callable[[], None]:
    """Sets the attribute, and returns a function that undoes that."""
    old = stored(owner, name)
    in_importers = in_importers and isinstance(owner, ModuleType) and callable(old)
    places = [(owner, name)]
    if in_importers and not is_being_imported(owner):
        places += _holders(old)
    for place in places:
        _store(*place, new)

    def undo() -> None:
        later = list(_later_importers(owner, name, new)) if in_importers and callable(new) else []
        for place in places + later:
            if stored(*place) is new:  # Otherwise someone has replaced it again.
                _store(*place, old)

    return undo


def require_own(module: ModuleType, name: str) -> None:
    """Declines if the name now holds a function that the module's own source did not make."""
    import inspect

    value: Any = module
    for part in name.split("."):
        value = getattr(value, "__dict__", {}).get(part)
    function = inspect.unwrap(value)
    if inspect.isfunction(function) and function.__globals__ is not vars(module):
        raise Declined(f"the program has replaced {name}")


def is_being_imported(module: ModuleType) -> bool:
    return getattr(module.__spec__, "_initializing", False)


def _store(owner: Any, name: str, value: Any) -> None:
    if isinstance(owner, (dict, ModuleType)):
        names = owner if isinstance(owner, dict) else vars(owner)
        if value is ABSENT:
            del names[name]
        else:
            names[name] = value
    elif value is ABSENT:
        delattr(owner, name)
    else:
        setattr(owner, name, value)


def _holders(value: Any) -> Iterator[tuple[ModuleType, str]]:
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            # Asking a lazy module for its `__dict__` in the usual way would load it.
            names = object.__getattribute__(module, "__dict__")
            if id(value) in map(id, list(names.values())):
                yield from ((module, name) for name, x in list(names.items()) if x is value)


def _later_importers(owner: ModuleType, name: str, new: Any) -> Iterator[tuple[ModuleType, str]]:
    """Yields the places that took the replacement from the owner.

    A replacement such as `cvops.nms` also has a home of its own. A module that may have imported it
    from there keeps it.
    """
    home = sys.modules.get(getattr(new, "__module__", None) or "")
    if home in (None, owner) or stored(home, getattr(new, "__name__", "")) is not new:
        yield from _holders(new)
        return
    package = new.__module__.partition(".")[0]
    for module, alias in _holders(new):
        if alias == name and not _may_import(module, package):
            yield module, alias


def _may_import(module: ModuleType, package: str) -> bool:
    path = vars(module).get("__file__")
    if module.__name__.partition(".")[0] == package or not (path and os.path.isfile(path)):
        return True
    with open(path, "rb") as file:
        return package.encode() in file.read()
