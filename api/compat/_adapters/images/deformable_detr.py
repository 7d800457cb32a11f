"""Deformable DETR's reading of torchvision's version, which its many forks have inherited.

`util/misc.py` reads only the first three characters, so it takes 0.29 for 0.2, and imports names
that are long gone. No torchvision that it reads rightly runs on a torch that cvops supports.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from cvops.compat import Adapter

adapter = Adapter("deformable-detr", "A version of torchvision that Deformable DETR can read.")

_MISREADING = b"float(torchvision.__version__[:3])"


class _Version(str):
    """The true version, whose first three characters are those of the last that fits in three."""

    def __getitem__(self, index: Any) -> str:
        return "0.9" if index == slice(3) else super().__getitem__(index)


class _Torchvision(ModuleType):
    """torchvision as that one module sees it."""

    def __getattr__(self, name: str) -> Any:
        value = getattr(sys.modules["torchvision"], name)
        return _Version(value) if name == "__version__" else value


def _misreads(module: ModuleType) -> bool:
    path = vars(module).get("__file__") or ""
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        return _MISREADING in file.read()


@adapter.during("*.util.misc")
@contextmanager
def _while_it_is_imported(module: ModuleType) -> Iterator[None]:
    if not _misreads(module):
        yield
        return
    import torchvision

    version = torchvision.__version__
    torchvision.__version__ = _Version(version)
    try:
        yield
    finally:
        torchvision.__version__ = version


@adapter.patch("*.util.misc")
def _afterwards(module: ModuleType) -> None:
    """The module's `interpolate` reads the version again at each call."""
    if "torchvision" in vars(module) and _misreads(module):
        adapter.replace(module, "torchvision", _Torchvision("torchvision"))
