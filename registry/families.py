"""Finding what the family folders hold, so that no list of their files is kept."""

from __future__ import annotations

import importlib
from pathlib import Path
from types import ModuleType


def import_families(package: str) -> list[ModuleType]:
    """Imports `package.FAMILY.NAME` for each file, but for `core` and names that start with _."""
    folders = importlib.import_module(package).__path__
    files = sorted(path for folder in folders for path in Path(folder).glob("[a-z]*/[a-z]*.py"))
    names = (f"{package}.{x.parent.name}.{x.stem}" for x in files if x.parent.name != "core")
    return [importlib.import_module(name) for name in names]
