"""Builds the native modules from every source under backends/cpu and backends/cuda.

They include no torch header, so building needs no torch. See docs/install.md for the options.
"""

from __future__ import annotations

import hashlib
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

BACKENDS = Path("backends")
OBJECTS = Path("build/objects")
PACKAGE_FOLDERS = {
    "cvops": "api",
    **{f"cvops.{name}": name for name in ("backends", "ops", "registry", "tools")},
}

BUILD_CUDA = os.environ.get("CVOPS_BUILD_CUDA") or "auto"
# PyPI has no nvcc older than 13.0, which asks least of the driver.
TOOLKIT_FROM_PYPI = "cuda-toolkit[nvcc,nvvm,crt,cudart,cccl]==13.0.*"

CXX = shlex.split(os.environ.get("CXX") or "c++")
SHARED_FLAGS = ["-std=c++17", f"-I{BACKENDS}"]
HOST_FLAGS = ["-fPIC", "-fvisibility=hidden", "-Wall"]
# Kernels fuse multiply-adds by hand, so that every backend rounds a coordinate alike.
# Without traps to preserve, the compiler can vectorise loops that select by a comparison.
CPU_FLAGS = ["-ffp-contract=off", "-fno-trapping-math", "-fno-math-errno"]
AVX2_FLAGS = ["-O3", "-DCVOPS_WITHOUT_FLOAT64", "-mavx2", "-mfma", "-mf16c"]
X86_VARIANTS = {
    # This one is left float64, and processors from before 2013.
    "baseline": ["-O1"],
    "avx2": AVX2_FLAGS,
    "avx512": [*AVX2_FLAGS, "-mavx512f", "-mavx512vl", "-mavx512bw", "-mavx512dq"],
}

OLDEST_GPU = 75
# Jetson Orin runs no binary of its generation but its own.
LONE_GPUS = [87]
# As torch reads them. The newest of each also gets PTX.
GPU_NAMES = {
    **dict.fromkeys(["kepler", "kepler+tesla", "maxwell", "maxwell+tegra", "pascal"], "6.0"),
    **dict.fromkeys(["volta", "volta+tegra"], "7.0"),
    "turing": "7.5+ptx",
    "ampere": "8.0 8.6+ptx",
    "ampere+tegra": "8.7",
    "ada": "8.9+ptx",
    "hopper": "9.0+ptx",
    "blackwell": "10.0 12.0+ptx",
    "blackwell+tegra": "11.0",
}

# ---- Compiling


class Unit(NamedTuple):
    """A source file, and the command that compiles it."""

    source: Path
    command: tuple[str, ...]

    def compile(self) -> str:
        """Returns the object file, which is named by all that went into it and so can be reused."""
        nvcc_flags = [os.environ.get(f"NVCC_{x}_FLAGS", "") for x in ("PREPEND", "APPEND")]
        # nvcc hands the host's code to the C++ compiler, so a CUDA object depends on both.
        is_cuda = self.source.suffix == ".cu"
        compilers = version_of(*CXX), version_of(self.command[0]) if is_cuda else None
        digest = hashlib.sha256(repr([self, compilers, nvcc_flags * is_cuda]).encode())
        for path in sorted(with_headers(self.source)):
            digest.update(path.read_bytes())
        target = OBJECTS / f"{self.source.stem}-{digest.hexdigest()[:16]}.o"
        if not target.exists():
            unfinished = target.with_suffix(".part")
            run([*self.command, "-c", str(self.source), "-o", str(unfinished)])
            unfinished.replace(target)
        return str(target)

    def rough_cost(self) -> tuple[bool, int]:
        return self.source.suffix == ".cu", len(with_headers(self.source))


class NativeModule(Extension):
    """A backend's sources and the binding, which all modules share."""

    def __init__(
        self, backend: str, name: str, compiler: list[str], linker: list[str], *module_flags: str
    ) -> None:
        flags = {"module": [f"-DCVOPS_MODULE_INIT=PyInit_{name}", *module_flags]}
        own = sorted(p for p in (BACKENDS / backend).rglob("*") if p.suffix in (".cpp", ".cu"))
        binder = *host_compiler("-O2"), f"-I{sysconfig.get_path('include')}"
        self.units = [
            *(Unit(path, (*compiler, *flags.get(path.stem, ()))) for path in own),
            *(Unit(path, binder) for path in sorted((BACKENDS / "common").rglob("*.cpp"))),
        ]
        self.linker = linker
        super().__init__(f"cvops.backends.{backend}.{name}", [str(x.source) for x in self.units])


class BuildInParallel(build_ext):
    def run(self) -> None:
        if BUILD_CUDA in ("1", "pypi") and find_nvcc() is None:
            sys.exit(f"CVOPS_BUILD_CUDA is {BUILD_CUDA}, but nvcc is missing; see docs/install.md")
        super().run()

    def build_extensions(self) -> None:
        OBJECTS.mkdir(parents=True, exist_ok=True)
        units = list(dict.fromkeys(unit for module in self.extensions for unit in module.units))
        units.sort(key=Unit.rough_cost, reverse=True)  # so that no long one runs last, alone
        with ThreadPoolExecutor(int(os.environ.get("MAX_JOBS", os.cpu_count() or 1))) as pool:
            objects = dict(zip(units, pool.map(Unit.compile, units)))
        for module in self.extensions:
            target = Path(self.get_ext_fullpath(module.name))
            target.parent.mkdir(parents=True, exist_ok=True)
            run([*module.linker, "-shared", *(objects[x] for x in module.units), "-o", str(target)])


def run(command: list[str]) -> None:
    print(shlex.join(command), flush=True)
    subprocess.run(command, check=True)


@cache
def version_of(*compiler: str) -> bytes:
    return subprocess.check_output([*compiler, "--version"])


def with_headers(source: Path) -> set[Path]:
    included = re.findall(r'^#include "(.+)"', source.read_text(encoding="utf-8"), re.MULTILINE)
    return {source}.union(*(with_headers(BACKENDS / name) for name in included))


def host_compiler(*flags: str) -> list[str]:
    return [*CXX, *SHARED_FLAGS, *HOST_FLAGS, *flags, *shlex.split(os.environ.get("CXXFLAGS", ""))]


# ---- The CPU


def openmp_flags() -> list[str]:
    if os.environ.get("CVOPS_BUILD_OPENMP") == "0":
        return []
    probe = [*CXX, "-fopenmp", "-x", "c++", "-", "-o", os.devnull]
    program = b"#include <omp.h>\nint main() { return omp_get_thread_num(); }"
    found = subprocess.run(probe, input=program, capture_output=True).returncode == 0
    return ["-fopenmp"] if found else []


def cpu_modules() -> list[NativeModule]:
    """One module an instruction set: the linker can then never mix their inline functions."""
    target = subprocess.check_output([*CXX, "-dumpmachine"], text=True)
    variants = X86_VARIANTS if target.startswith("x86_64") else {"baseline": ["-O3"]}
    openmp = openmp_flags()
    linker = [*CXX, *openmp, *(["-undefined", "dynamic_lookup"] * (sys.platform == "darwin"))]
    return [
        NativeModule("cpu", f"_{isa}", host_compiler(*CPU_FLAGS, *openmp, *flags), linker)
        for isa, flags in variants.items()
    ]


# ---- CUDA


def gpus_in_sight() -> list[str]:
    if shutil.which("nvidia-smi") is None:
        return []
    query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    listed = subprocess.run(query, capture_output=True, text=True).stdout
    return re.findall(r"^\d+\.\d$", listed, re.MULTILINE)


def gpu_targets(wanted: str, known: list[int]) -> list[str]:
    """Binaries (sm_90) and PTX (compute_90) for TORCH_CUDA_ARCH_LIST, of those that nvcc knows."""
    every = [n for n in known if n == OLDEST_GPU or n % 10 == 0 or n in LONE_GPUS]
    entries = []
    for word in re.findall(r"[^;,\s]+", wanted.lower()) or ["native"]:
        if word in ("native", "auto"):
            entries += gpus_in_sight()
        elif word in ("all", "common"):
            entries += [f"{n / 10:.1f}" for n in every]
        else:
            entries += GPU_NAMES.get(word, word).split()
    binaries, portable = set(), set()
    for entry in entries:
        if not (match := re.fullmatch(r"(\d+)\.(\d)[af]?(\+ptx)?", entry)):
            sys.exit(
                f"TORCH_CUDA_ARCH_LIST has {entry!r}; expected '8.0;9.0', Ampere, native or all"
            )
        if (number := int(match[1] + match[2])) >= OLDEST_GPU:
            binaries |= {number} & set(known)
            if match[3] or number not in known:
                portable.add(max(n for n in known if n <= number))
    if not (binaries or portable) and wanted.strip().lower() not in ("", "native", "auto"):
        sys.exit(f"TORCH_CUDA_ARCH_LIST is {wanted!r}; expected 7.5 or later, as in '8.0;9.0'")
    portable.add(max(binaries | portable, default=OLDEST_GPU))
    return [*(f"sm_{n}" for n in sorted(binaries)), *(f"compute_{n}" for n in sorted(portable))]


def find_nvcc() -> str | None:
    if BUILD_CUDA == "pypi":  # absent in the first pass, which only asks what the build requires
        packages = metadata.distributions(name="nvidia-cuda-nvcc")
        return next((str(each.locate_file("nvidia/cu13/bin/nvcc")) for each in packages), None)
    home = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    return shutil.which("nvcc", path=f"{home}/bin") or shutil.which("nvcc")


def program_in(command: list[str]) -> str:
    """The compiler itself, without a launcher such as ccache before it, or flags after."""
    return [word for word in command if shutil.which(word)][-1]


def cuda_modules() -> list[NativeModule]:
    if BUILD_CUDA == "0" or (nvcc := find_nvcc()) is None:
        return []
    listed = subprocess.check_output([nvcc, "--list-gpu-arch"], text=True)
    known = [n for n in map(int, re.findall(r"compute_(\d+)", listed)) if n >= OLDEST_GPU]
    targets = gpu_targets(os.environ.get("TORCH_CUDA_ARCH_LIST", ""), known)
    driver = [nvcc, "-ccbin", program_in(CXX)]
    codes = ("sm_90a" if x == "sm_90" else x for x in targets)  # the same GPUs, and all they can do
    driver += [f"-gencode=arch=compute_{x.partition('_')[2]},code={x}" for x in codes]
    # The level is the host code's, which only plans and launches.
    compiler = [*driver, *SHARED_FLAGS, "-O1", "--threads=0", "-Xfatbin=-compress-all"]
    compiler += ["--extended-lambda", f"-Xcompiler={','.join(HOST_FLAGS)}"]
    # A private, static cudart: this toolkit need not be the one that torch was built with.
    linker = [*driver, "-cudart=static", "-Xlinker=--exclude-libs=ALL"]
    linker.append(f"-L{Path(nvcc).parents[1] / 'lib'}")  # where PyPI's toolkit keeps it
    described = f'-DCVOPS_ARCHITECTURES="{" ".join(targets)}"'
    return [NativeModule("cuda", "_kernels", compiler, linker, described)]


# ---- The distribution


def native_modules() -> list[NativeModule]:
    if BUILD_CUDA not in ("auto", "0", "1", "pypi"):
        sys.exit(f"CVOPS_BUILD_CUDA is {BUILD_CUDA!r}; expected 0, 1 or pypi")
    if sys.platform == "win32" or shutil.which(CXX[0]) is None:
        if BUILD_CUDA in ("1", "pypi"):
            sys.exit(f"CVOPS_BUILD_CUDA is {BUILD_CUDA}, but nvcc needs GCC or Clang, on Linux")
        print("cvops: found neither GCC nor Clang; installing the Python backend alone")
        return []
    return [*cuda_modules(), *cpu_modules()]


def packages() -> list[str]:
    """Every folder with Python in it."""
    return sorted(
        {
            ".".join([name, *path.parent.relative_to(folder).parts])
            for name, folder in PACKAGE_FOLDERS.items()
            for path in Path(folder).rglob("*.py")
        }
    )


if __name__ == "__main__":
    setup(
        packages=packages(),
        package_dir=PACKAGE_FOLDERS,
        ext_modules=native_modules(),
        cmdclass={"build_ext": BuildInParallel},
        setup_requires=[TOOLKIT_FROM_PYPI] if BUILD_CUDA == "pypi" else [],
    )
