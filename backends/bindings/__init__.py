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
from typing import Any, NamedTuple

from cvops.backends.bindings.interface import interface_version

LIBRARY_SUFFIX = ".dll" if sys.platform == "win32" else ".so"
# Without these options, pip would keep what is installed, or reuse a wheel that it built before.
REINSTALL = (
    "reinstall cvops from source, with pip's options --force-reinstall --no-deps --no-cache-dir"
)


class PlannedOp(NamedTuple):
    """An op that a library has a plan for.

    Attributes:
        place: its index among the library's ops.
        parameters: the name of each argument and its type, such as "Tensor?" or "int[]".
        outputs: their names.
        is_private: whether it is for cvops' launchers alone.
    """

    place: int
    parameters: list[tuple[str, str]]
    outputs: list[str]
    is_private: bool


@dataclass(frozen=True)
class Library:
    """A loaded kernel library.

    Attributes:
        path: its file.
        constants: the values of its `CVOPS_CONSTANT` lines, by name.
        ops: its ops, by name.
        run: `run(op.place, threads, device, stream, arguments)` runs an op's plan, and returns its
            output or a tuple of them. It returns `NotImplemented` if this library lacks float64
            and the call needs it.
        launch: `launch(kernel, threads, device, stream, tensors, options)` runs a kernel, and
            returns its results. A call that does not fit the declaration raises `ValueError`.
    """

    path: Path
    constants: dict[str, Any]
    ops: dict[str, PlannedOp]
    run: Callable[[int, int, int, int, tuple[Any, ...]], Any]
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
    ops = {name: PlannedOp(place, *facts) for place, (name, *facts) in enumerate(library.ops())}
    return Library(path, library.constants(), ops, library.run, library.launch)


@cache
def _expected_version() -> str:
    """In an editable install, the launchers follow the sources, which may be newer than a build."""
    folder = Path(__file__).resolve().parent
    is_checkout = (folder / "python.cpp").exists()
    return interface_version(folder.parent) if is_checkout else host().interface_version
