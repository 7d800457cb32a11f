"""C++ with OpenMP and SIMD, built once for each instruction set."""

from __future__ import annotations

import ctypes
import os
from functools import cache, partial
from types import ModuleType
from typing import Any

import torch

from cvops.backends.native import as_views, load_module
from cvops.registry import Backend

_OMP_PAUSE_SOFT = 1


def _module_for(isa: str) -> ModuleType:
    return load_module(f"{__name__}._{isa}", "GCC or Clang")


def instruction_sets() -> list[str]:
    """The variants that this processor can run, best last."""
    return _module_for("baseline").instruction_sets()


@cache
def _module() -> ModuleType:
    available = instruction_sets()
    isa = os.environ.get("CVOPS_CPU_ISA", "").lower() or available[-1]
    if isa not in available:
        raise ValueError(f"CVOPS_CPU_ISA is {isa!r}; unset it, or choose from {available}.")
    module = _module_for(isa)
    _end_threads_before_each_fork(module)
    return module


def _end_threads_before_each_fork(module: ModuleType) -> None:
    """A child would wait for ever for its parent's OpenMP threads. They restart when needed."""
    if pause := getattr(ctypes.CDLL(module.__file__), "omp_pause_resource_all", None):
        os.register_at_fork(before=partial(pause, _OMP_PAUSE_SOFT))


def launch(kernel: str, *args: Any) -> None:
    """Runs a native kernel on torch's number of threads."""
    getattr(_module(), kernel)(torch.get_num_threads(), 0, 0, as_views(args))


def _describe() -> dict[str, str]:
    module = _module()
    return {
        "instruction set": f"{module.isa} (of {', '.join(instruction_sets())})",
        "threads": str(torch.get_num_threads()) if module.openmp else "1 (built without OpenMP)",
        "compiler": module.compiler,
    }


backend = Backend("cpu", ("cpu",), priority=10, load=lambda device: _module(), describe=_describe)
