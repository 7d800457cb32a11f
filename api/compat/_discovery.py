"""Finds the adapters: cvops' own by listing their folders, and others' by entry points."""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Iterator
from functools import cache

from cvops.compat._adapter import Adapter

ENTRY_POINT_GROUP = "cvops.adapters"


@cache
def adapters() -> dict[str, Adapter]:
    """Returns every adapter by its name, in the order in which `install` installs them.

    Other packages' adapters follow cvops' own, and optional ones come last, so that they can build
    on the rest. It imports neither torch nor any project.

    Raises:
        TypeError: if an entry point is not an `Adapter`.
        ValueError: if two adapters have one name.

    Example:
        >>> [name for name, adapter in adapters().items() if adapter.rules_for("DCNv3")]
        ['dcn']
    """
    found: dict[str, Adapter] = {}
    for adapter in sorted([*_built_in(), *_plugged_in()], key=lambda each: each.optional):
        if found.setdefault(adapter.name, adapter) is not adapter:
            raise ValueError(f"two of cvops' adapters are named {adapter.name!r}")
    return found


def _built_in() -> Iterator[Adapter]:
    root = os.path.join(os.path.dirname(__file__), "_adapters")
    for family in _public_modules(root):
        for name in _public_modules(os.path.join(root, family)):
            yield importlib.import_module(f"cvops.compat._adapters.{family}.{name}").adapter


def _public_modules(folder: str) -> list[str]:
    return sorted(
        name.removesuffix(".py")
        for name in os.listdir(folder)
        if name[0].isalpha()
        and (name.endswith(".py") or os.path.exists(os.path.join(folder, name, "__init__.py")))
    )


def _plugged_in() -> Iterator[Adapter]:
    # importlib.metadata takes several times as long as the rest of Python's start, in every process
    # under `cvops run`. So it is imported only if some package has such an entry point.
    if not any(ENTRY_POINT_GROUP.encode() in text for text in _entry_point_files()):
        return
    from importlib.metadata import entry_points

    for entry in entry_points(group=ENTRY_POINT_GROUP):
        if not isinstance(adapter := entry.load(), Adapter):
            raise TypeError(
                f"the entry point {entry.value} is {adapter!r}; expected a cvops.compat.Adapter"
            )
        yield adapter


def _entry_point_files() -> Iterator[bytes]:
    for folder in (each or "." for each in sys.path):
        is_readable = os.path.isdir(folder) and os.access(folder, os.R_OK)
        for name in os.listdir(folder) if is_readable else ():
            path = f"{folder}/{name}/entry_points.txt"
            if name.endswith("-info") and os.access(path, os.R_OK):
                with open(path, "rb") as file:
                    yield file.read()
