"""Choosing the CUDA toolkit: the machine's if it is usable, or else PyPI's if there is a GPU."""

from __future__ import annotations

import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from setup_helpers import cxx, gpus
from setup_helpers.cxx import Compiler, Unusable

# Before 12.2, bfloat16 has no cached loads on Turing. 12.0 also crashes on these sources.
OLDEST_TOOLKIT = (12, 2)
# PyPI has no nvcc before CUDA 13, whose kernels need this release of the driver.
DRIVER_FOR_CUDA_13 = 580


class Mismatched(Unusable):
    """A toolkit that is new enough refuses the host compiler, or the system's headers."""


@dataclass(frozen=True)
class Toolkit:
    nvcc: str
    host: Compiler

    @property
    def command(self) -> list[str]:
        return [self.nvcc, "-ccbin", self.host.program]

    def known_gpus(self) -> list[int]:
        listed = subprocess.check_output([self.nvcc, "--list-gpu-arch"], text=True)
        return [int(number) for number in re.findall(r"compute_(\d+)", listed)]


def _choice() -> str:
    choice = os.environ.get("CVOPS_BUILD_CUDA") or "auto"
    if choice not in ("auto", "0", "1", "pypi"):
        sys.exit(f"CVOPS_BUILD_CUDA is {choice!r}; expected 0, 1 or pypi")
    return choice


def _host_compiler() -> Compiler:
    """nvcc needs the GNU C++ library, so PyPI's Clang, which brings LLVM's, cannot be its host."""
    if named := cxx.words_in("CUDAHOSTCXX"):
        try:
            return cxx.examine(named)
        except Unusable as problem:
            sys.exit(f"cvops: CUDAHOSTCXX is set, but {problem}. Unset it, or name GCC or Clang.")
    compiler = cxx.installed_compiler() if sys.platform == "linux" else None
    if compiler is None or compiler.system != "linux":
        raise Unusable("nvcc needs Linux, and the system's GCC or Clang")
    return compiler


def examine(nvcc: str, host: Compiler) -> Toolkit:
    """Returns the toolkit if it is new enough and accepts the host compiler, or raises."""
    banner = subprocess.run([nvcc, "--version"], capture_output=True, text=True).stdout
    release = re.search(r"release (\d+)\.(\d+)", banner)
    if release is None or tuple(map(int, release.groups())) < OLDEST_TOOLKIT:
        raise Unusable("{} is not of CUDA {}.{} or later".format(nvcc, *OLDEST_TOOLKIT))
    toolkit = Toolkit(nvcc, host)
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "trial.cu")
        source.write_text("#include <cmath>\n", encoding="utf-8")
        trial = [*toolkit.command, "-std=c++17", "-c", str(source), "-o", f"{source}.o"]
        outcome = subprocess.run(trial, capture_output=True, text=True, errors="replace")
    if outcome.returncode:
        raise Mismatched(
            f"{nvcc} does not work with {host.program}. Set CUDAHOSTCXX to a compiler that this "
            "toolkit supports, or CVOPS_BUILD_CUDA to pypi to fetch a recent toolkit, or to 0 to "
            f"do without CUDA. nvcc's message was:\n{outcome.stderr}"
        )
    return toolkit


def _installed_nvccs() -> list[str]:
    home = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    found = shutil.which("nvcc", path=f"{home}/bin"), shutil.which("nvcc")
    return [nvcc for nvcc in dict.fromkeys(found) if nvcc]


def _fetched_nvccs() -> list[str]:
    packages = metadata.distributions(name="nvidia-cuda-nvcc")
    found = (shutil.which(str(each.locate_file("nvidia/cu13/bin/nvcc"))) for each in packages)
    return [nvcc for nvcc in found if nvcc]


def _first_usable(nvccs: list[str], host: Compiler) -> Toolkit:
    if not nvccs:
        raise Unusable("nvcc was not found")
    for nvcc in nvccs[:-1]:
        with suppress(Unusable):
            return examine(nvcc, host)
    return examine(nvccs[-1], host)


def requirements() -> list[str]:
    """PyPI's toolkit, if it was asked for, or if a GPU that can run its kernels has no other."""
    if _choice() == "0":
        return []
    try:
        host = _host_compiler()
    except Unusable:
        return []
    if _choice() != "pypi":
        if not gpus.gpus_in_sight() or gpus.driver_release() < DRIVER_FOR_CUDA_13:
            return []
        with suppress(Unusable):
            _first_usable(_installed_nvccs(), host)
            return []
    # 13.0 asks least of the driver, but its headers clash with those of glibc 2.42.
    glibc = tuple(map(int, re.findall(r"\d+", platform.libc_ver()[1])))
    return [f"cuda-toolkit[nvcc,nvvm,crt,cudart,cccl]=={13.2 if glibc >= (2, 42) else 13.0}.*"]


def find_toolkit() -> Toolkit | None:
    """Returns None, and says why, if the CUDA backend is to be left out."""
    if _choice() == "0":
        return None
    nvccs = [*([] if _choice() == "pypi" else _installed_nvccs()), *_fetched_nvccs()]
    try:
        return _first_usable(nvccs, _host_compiler())
    except Mismatched as problem:
        sys.exit(f"cvops: {problem}")
    except Unusable as problem:
        if _choice() != "auto":
            sys.exit(f"CVOPS_BUILD_CUDA is {_choice()}, but {problem}")
        print(f"cvops: leaving out the CUDA backend, since {problem}")
        return None
