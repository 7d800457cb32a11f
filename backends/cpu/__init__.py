"""C++ with OpenMP and SIMD, built once for each instruction set."""

from __future__ import annotations

import ctypes
import os
from functools import cache, partial
from types import ModuleType

import torch

from cvops.backends.common.core.binaries import load_module
from cvops.registry import Backend

_OMP_PAUSE_SOFT = 1


@cache
def module_for(isa: str) -> ModuleType:
    return load_module(f"{__name__}._{isa}", "GCC or Clang")


def instruction_sets() -> list[str]:
    """The variants that this processor can run, best last."""
    return module_for("baseline").instruction_sets.split()


@cache
def module() -> ModuleType:
    """The one in use. float64 always runs on the baseline."""
    available = instruction_sets()
    isa = os.environ.get("CVOPS_CPU_ISA", "").lower() or available[-1]
    if isa not in available:
        raise ValueError(f"CVOPS_CPU_ISA is {isa!r}; unset it, or choose from {available}.")
    _end_threads_before_each_fork(module_for(isa))
    return module_for(isa)


@cache
def module_for_brief_calls() -> ModuleType:
    """AVX-512 lowers some processors' clock for far longer than such a call takes."""
    is_open = module().isa == "avx512" and not os.environ.get("CVOPS_CPU_ISA")
    return module_for("avx2") if is_open else module()


def _end_threads_before_each_fork(binary: ModuleType) -> None:
    """A child would wait for ever for its parent's OpenMP threads. They restart when needed."""
    if pause := getattr(ctypes.CDLL(binary.__file__), "omp_pause_resource_all", None):
        os.register_at_fork(before=partial(pause, _OMP_PAUSE_SOFT))


def _describe() -> dict[str, str]:
    chosen = module()
    return {
        "instruction set": f"{chosen.isa} (of {', '.join(instruction_sets())})",
        "threads": str(torch.get_num_threads()) if chosen.openmp else "1 (built without OpenMP)",
        "compiler": chosen.compiler,
    }


backend = Backend("cpu", ("cpu",), priority=10, load=lambda device: module(), describe=_describe)
