"""Loading a kernel library into Python's host, the pybind11 module of python.cpp."""

from __future__ import annotations

import ctypes
import importlib
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from cvops.backends.bindings.interface import interface_version

LIBRARY_SUFFIX = ".dll" if sys.platform == "win32" else ".so"
# Without these options, pip would keep what is installed, or reuse a wheel that it built before.
REINSTALL = (
    "reinstall cvops from source, with pip's options --force-reinstall --no-deps --no-cache-dir"
)


@dataclass(frozen=True)
class Library:
    """A loaded kernel library.

    Attributes:
        path: its file.
        constants: the values of its `CVOPS_CONSTANT` lines, by name.
        launch: `launch(kernel, threads, device, stream, tensors, options)` runs a kernel, and
            returns its results. A call that does not fit the declaration raises `ValueError`.
    """

    path: Path
    constants: dict[str, Any]
    launch: Callable[[str, int, int, int, tuple[Any, ...], dict[str, Any]], tuple[int, ...]]


def host() -> ModuleType:
    return importlib.import_module(f"{__name__}._host")


def address_of(function: Any) -> int:
    """The address of a function that ctypes has found."""
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def load_library(path: Path) -> Library:
    """Loads a library that was built, or raises an `ImportError` that gives the cause and cure."""
    try:
        library = host().Library(address_of(ctypes.CDLL(str(path)).cvops_library))
    except (ImportError, OSError) as error:
        cause = str(error) if str(path) in str(error) else f"{path}: {error}"
        raise ImportError(f"{cause}. To build it for this system, {REINSTALL}.") from error
    if library.interface_version() != _expected_version():
        raise ImportError(f"{path} is from another version of cvops. To rebuild it, {REINSTALL}.")
    return Library(path, library.constants(), library.launch)


@cache
def _expected_version() -> str:
    """In an editable install, the launchers follow the sources, which may be newer than a build."""
    folder = Path(__file__).resolve().parent
    is_checkout = (folder / "python.cpp").exists()
    return interface_version(folder.parent) if is_checkout else host().interface_version
