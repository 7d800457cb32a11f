"""C++ with SIMD on torch's OpenMP threads, built once for each instruction set."""

from __future__ import annotations

import os
import platform
import sysconfig
from functools import cache
from pathlib import Path

import torch

from cvops.backends.bindings import LIBRARY_SUFFIX, REINSTALL, Library, load_library
from cvops.backends.bindings.openmp import borrow_threads
from cvops.registry import Backend


def _how_to_build() -> str:
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        package = f"python{sysconfig.get_python_version()}-dev"
        return f"Install Python's headers (the package {package} or -devel), then {REINSTALL}."
    return (
        f"To build it, {REINSTALL}. The build fetches a compiler if there is none; with "
        "--no-build-isolation, first run `pip install ziglang`."
    )


@cache
def library_for(isa: str) -> Library:
    path = Path(__file__).with_name(f"libcvops_{isa}{LIBRARY_SUFFIX}")
    if not path.exists():
        raise ImportError(f"cvops was installed without it. {_how_to_build()}")
    loaded = load_library(path)
    borrow_threads()
    return loaded


def instruction_sets() -> list[str]:
    """The variants that this processor can run, best last."""
    return library_for("baseline").constants["instruction_sets"].split()


@cache
def library() -> Library:
    """The one in use. float64 always runs on the baseline."""
    available = instruction_sets()
    isa = os.environ.get("CVOPS_CPU_ISA", "").lower() or available[-1]
    if isa not in available:
        raise ValueError(f"CVOPS_CPU_ISA is {isa!r}; unset it, or choose from {available}.")
    return library_for(isa)


@cache
def library_for_brief_calls() -> Library:
    """AVX-512 lowers some processors' clock for far longer than such a call takes."""
    is_open = library().constants["isa"] == "avx512" and not os.environ.get("CVOPS_CPU_ISA")
    return library_for("avx2") if is_open else library()


def _describe() -> dict[str, str]:
    facts = library().constants
    is_arm = platform.machine().lower() in ("aarch64", "arm64")
    others = "NEON" if is_arm else f"of {', '.join(instruction_sets())}"
    return {
        "instruction set": f"{facts['isa']} ({others})",
        "threads": str(torch.get_num_threads()) if borrow_threads() else "1 (torch has no OpenMP)",
        "compiler": facts["compiler"],
    }


backend = Backend("cpu", ("cpu",), priority=10, load=lambda device: library(), describe=_describe)
