"""Tells apart extensions that have the same name and arguments, and different conventions."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import TypeVar

from cvops.compat import Declined

Convention = TypeVar("Convention")


def convention(package: str, source: str, by_statement: Mapping[str, Convention]) -> Convention:
    """Returns the convention whose statement, without spaces, is in the project's CUDA source.

    `source` is a file in the `src` folder of `mmdet3d.ops.PACKAGE`. A wrong guess would give wrong
    results in silence, so this declines unless exactly one of the statements is there.
    """
    folder = sys.modules[f"mmdet3d.ops.{package}"].__path__[0]
    text = _without_spaces(folder, source)
    found = [each for statement, each in by_statement.items() if statement in text]
    if len(found) != 1:
        raise Declined(f"{package}/src/{source} is absent, or has a convention that cvops lacks")
    return found[0]


@cache
def _without_spaces(folder: str, source: str) -> str:
    path = Path(folder, "src", source)
    return "".join(path.read_text("utf-8", "replace").split()) if path.is_file() else ""
