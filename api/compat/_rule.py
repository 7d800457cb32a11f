"""One thing that an adapter does when a module is imported or built."""

from __future__ import annotations

import importlib
import re
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any, Literal, NamedTuple

Kind = Literal["extension", "package", "build", "patch"]
Contents = str | Mapping[str, Any]


class Rule(NamedTuple):
    """The method of `Adapter` that is named by `kind` describes the other fields."""

    kind: Kind
    pattern: str
    contents: Contents = ""
    patch: Callable[[ModuleType], None] | None = None
    during: Callable[[ModuleType], AbstractContextManager[None]] | None = None
    if_importer_uses: Collection[str] = ()
    import_only: Collection[str] = ()
    part_of: str | None = None
    in_place_of: Collection[str] = ()
    importable: bool = False
    keeps_fallbacks: bool = False
    needed_by: Collection[str] = ()

    def matches(self, name: str) -> bool:
        return matches(self.pattern, name)

    def keyword(self) -> str:
        """Returns some text that every matching name contains."""
        return max(self.pattern.removeprefix("*.").split("*"), key=len)

    def load(self) -> Mapping[str, Any]:
        """Imports the contents, which usually imports torch."""
        if not isinstance(self.contents, str):
            return self.contents
        path, _, attribute = self.contents.partition(":")
        module = importlib.import_module(path)
        if attribute:
            return getattr(module, attribute)
        return {name: getattr(module, name) for name in module.__all__}


def matches(pattern: str, name: str) -> bool:
    """`*` stands for any characters, and a leading `*.` for any package or none."""
    if "*" not in pattern:
        return name == pattern
    pieces = pattern.removeprefix("*.").split("*")
    if not all(piece in name for piece in pieces):  # This spares compiling the expression.
        return False
    package = r"(.*\.)?" if pattern.startswith("*.") else ""
    return re.fullmatch(package + ".*".join(map(re.escape, pieces)), name) is not None


def check_not_strings(function: str, **lists: Collection[str] | None) -> None:
    """A string is a collection of strings too, so it would be read letter by letter."""
    for name, value in lists.items():
        if isinstance(value, str):
            raise TypeError(f"{function}: {name} is {value!r}; expected a list of strings")
