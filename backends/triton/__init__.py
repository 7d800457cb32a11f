"""The hot ops in Triton, for GPUs that the CUDA backend does not reach.

Triton itself is imported only when a call is about to run on this backend.
"""

from __future__ import annotations

import os
import sys
from importlib import import_module

import torch

from cvops.registry import Backend

# With this variable, Triton runs kernels in NumPy instead of compiling them, even on CPU tensors.
IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
_OLDEST_TRITON = (3, 6)


def _how_to_install() -> str:
    if sys.platform == "win32":
        return "Run `pip install triton-windows`, in the release that matches your torch."
    return "It comes with torch 2.10 or later, if pip installs torch with its dependencies."


def _triton_version() -> str:
    try:
        return import_module("triton").__version__
    except ImportError as error:
        raise ImportError(f"Triton cannot be imported ({error}). {_how_to_install()}") from None


def _load(device: torch.device) -> None:
    version = _triton_version()
    if tuple(map(int, version.split(".")[:2])) < _OLDEST_TRITON:
        needed = "{}.{}".format(*_OLDEST_TRITON)
        raise ImportError(f"it needs Triton {needed} or later, not {version}. {_how_to_install()}")
    if IS_INTERPRETED:
        return
    module = getattr(torch, device.type)
    if not module.is_available():
        raise RuntimeError(f"torch sees no {device.type} device.")
    try:
        with module.device(device):
            import_module("cvops.backends.triton.core.language").probe[(1,)]()
    except Exception as error:
        raise RuntimeError(
            f"Triton {version} cannot run a trial kernel on {device} ({error}). It needs a GPU "
            "that it supports, a C compiler and Python's headers."
        ) from None


def _describe() -> dict[str, str]:
    mode = ", interpreting (TRITON_INTERPRET=1)" if IS_INTERPRETED else ""
    return {"Triton": _triton_version() + mode}


# torch calls AMD's GPUs "cuda" too.
_DEVICE_TYPES = ("cuda", "xpu", "cpu") if IS_INTERPRETED else ("cuda", "xpu")
backend = Backend("triton", _DEVICE_TYPES, priority=5, load=_load, describe=_describe)
