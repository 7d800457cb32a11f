"""Finds the adapters: cvops' own by listing their folders, and others' by entry points."""

from __future__ import annotations

import importlib
import os
import sys
import warnings
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

from cvops.compat._adapter import Adapter

ENTRY_POINT_GROUP = "cvops.adapters"


@cache
def adapters() -> dict[str, Adapter]:
    """Returns every adapter by its name, in the order in which `install` installs them.

    Other packages' adapters follow cvops' own, and optional ones come last, so that they can build
    on the rest. It imports neither torch nor any project. A package's adapter that fails to load
    is left out, with a warning.

    Example:
        >>> [name for name, adapter in adapters().items() if adapter.rules_for("DCNv3")]
        ['dcn']
    """
    found: dict[str, Adapter] = {}
    for adapter in _built_in():
        _add(found, adapter)
    for entry in _entry_points():
        try:
            _add(found, entry.load())
        except Exception as error:  # Otherwise one broken package would turn off every hook.
            warnings.warn(
                f"cvops: the adapter {entry.name!r} of the package {entry.dist.name} failed to "
                f"load and is left out ({type(error).__name__}: {error}). Reinstall or remove "
                "that package.",
                stacklevel=2,
            )
    return {each.name: each for each in sorted(found.values(), key=lambda each: each.optional)}


def _add(found: dict[str, Adapter], adapter: object) -> None:
    if not isinstance(adapter, Adapter):
        raise TypeError(f"it is {adapter!r}; expected a cvops.compat.Adapter")
    if found.setdefault(adapter.name, adapter) is not adapter:
        raise ValueError(f"another adapter is named {adapter.name!r}")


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


def _entry_points() -> Iterable[Any]:
    # importlib.metadata takes several times as long as the rest of Python's start, in every process
    # under `cvops run`. So it is imported only if some package has such an entry point.
    if not any(ENTRY_POINT_GROUP.encode() in text for text in _entry_point_files()):
        return ()
    from importlib.metadata import entry_points

    return entry_points(group=ENTRY_POINT_GROUP)


def _entry_point_files() -> Iterator[bytes]:
    for folder in (each or "." for each in sys.path):
        is_readable = os.path.isdir(folder) and os.access(folder, os.R_OK)
        for name in os.listdir(folder) if is_readable else ():
            path = f"{folder}/{name}/entry_points.txt"
            if name.endswith("-info") and os.access(path, os.R_OK):
                with open(path, "rb") as file:
                    yield file.read()
