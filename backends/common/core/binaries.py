"""Importing a native module; binding.cpp is its other side."""

from __future__ import annotations

import importlib
from types import ModuleType

# The kInterfaceVersion of kernel.h that these launchers are written for.
_INTERFACE_VERSION = 4


def load_module(name: str, toolchain: str) -> ModuleType:
    """Imports a native module, or raises an `ImportError` that gives the cause and the cure."""
    cure = f"Install {toolchain}, then reinstall cvops with `pip install --no-cache-dir`."
    try:
        module = importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise ImportError(f"cvops was installed without it. {cure}") from error
    except ImportError as error:
        raise ImportError(f"{error}. {cure}") from error
    if module.interface_version != _INTERFACE_VERSION:
        raise ImportError(f"{module.__file__} is from another version of cvops. {cure}")
    return module
