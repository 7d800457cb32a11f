"""Builds the native modules from every source in backends/cpu and backends/cuda.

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
from importlib import metadata
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

BACKENDS = Path("backends")
OBJECTS = Path("build/objects")
OLDEST_GPU = 75

BUILD_CUDA = os.environ.get("CVOPS_BUILD_CUDA") or "auto"
# PyPI has no nvcc older than 13.0, which asks least of the driver.
TOOLKIT_FROM_PYPI = "cuda-toolkit[nvcc,nvvm,crt,cudart,cccl]==13.0.*"

CXX = shlex.split(os.environ.get("CXX", "c++"))
SHARED_FLAGS = ["-std=c++17", "-O3", f"-I{BACKENDS}"]
HOST_FLAGS = ["-fPIC", "-fvisibility=hidden", "-Wall"]
# Kernels fuse multiply-adds by hand, so that every backend rounds a coordinate alike.
# Without traps to preserve, the compiler can vectorise loops that select by a comparison.
CPU_FLAGS = ["-ffp-contract=off", "-fno-trapping-math", "-fno-math-errno"]
AVX2_FLAGS = ["-mavx2", "-mfma", "-mf16c"]
X86_FLAGS = {
    "avx2": AVX2_FLAGS,
    "avx512": [*AVX2_FLAGS, "-mavx512f", "-mavx512vl", "-mavx512bw", "-mavx512dq"],
}


class NativeModule(Extension):
    """An extension with its own commands: a compiler for each file suffix, and a linker."""

    def __init__(
        self, backend: str, name: str, compilers: dict[str, list[str]], linker: list[str]
    ) -> None:
        sources = sorted(str(p) for p in (BACKENDS / backend).iterdir() if p.suffix in compilers)
        super().__init__(f"cvops.backends.{backend}.{name}", sources)
        self.compilers, self.linker = compilers, linker

    def compile(self, source: str) -> str:
        """Returns the object file, which is named by all that went into it and so can be reused."""
        command = [*self.compilers[Path(source).suffix], "-c", source]
        python_flags, python_versions = [], []
        if Path(source).name == "module.cpp":
            command += [f"-DCVOPS_MODULE={self.name.rpartition('.')[2]}", "-O1"]
            python_flags = [f"-I{pybind11.get_include()}", f"-I{sysconfig.get_path('include')}"]
            python_versions = [sys.version, pybind11.__version__]
        ingredients = [command, python_versions]
        if source.endswith(".cu"):  # nvcc takes these from the environment
            ingredients.append(
                [os.environ.get(f"NVCC_{x}_FLAGS", "") for x in ("PREPEND", "APPEND")]
            )
        digest = hashlib.sha256(repr(ingredients).encode())
        for path in sorted(with_headers(Path(source))):
            digest.update(path.read_bytes())
        target = OBJECTS / f"{Path(source).stem}-{digest.hexdigest()[:16]}.o"
        if not target.exists():
            unfinished = target.with_suffix(".part")
            run([*command, *python_flags, "-o", str(unfinished)])
            unfinished.replace(target)
        return str(target)


class BuildInParallel(build_ext):
    def run(self) -> None:
        if BUILD_CUDA in ("1", "pypi") and find_nvcc() is None:
            sys.exit(f"CVOPS_BUILD_CUDA is {BUILD_CUDA}, but nvcc is missing; see docs/install.md")
        super().run()

    def build_extensions(self) -> None:
        OBJECTS.mkdir(parents=True, exist_ok=True)
        with ThreadPoolExecutor(int(os.environ.get("MAX_JOBS", os.cpu_count() or 1))) as pool:
            objects = [pool.map(module.compile, module.sources) for module in self.extensions]
            for module, files in zip(self.extensions, objects):
                target = Path(self.get_ext_fullpath(module.name))
                target.parent.mkdir(parents=True, exist_ok=True)
                run([*module.linker, "-shared", *files, "-o", str(target)])


def run(command: list[str]) -> None:
    print(shlex.join(command), flush=True)
    subprocess.run(command, check=True)


def with_headers(source: Path) -> set[Path]:
    included = re.findall(r'^#include "(.+)"', source.read_text(encoding="utf-8"), re.MULTILINE)
    return {source}.union(*(with_headers(BACKENDS / name) for name in included))


def host_compiler() -> list[str]:
    return [*CXX, *SHARED_FLAGS, *HOST_FLAGS, *shlex.split(os.environ.get("CXXFLAGS", ""))]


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
    variants = {"baseline": [], **(X86_FLAGS if target.startswith("x86_64") else {})}
    openmp = openmp_flags()
    linker = [*CXX, *openmp, *(["-undefined", "dynamic_lookup"] * (sys.platform == "darwin"))]
    return [
        NativeModule(
            "cpu", f"_{isa}", {".cpp": [*host_compiler(), *CPU_FLAGS, *openmp, *flags]}, linker
        )
        for isa, flags in variants.items()
    ]


def gpu_architectures(nvcc: str) -> list[int]:
    """TORCH_CUDA_ARCH_LIST, or else the oldest GPU of each generation, whose code runs on all."""
    if wanted := os.environ.get("TORCH_CUDA_ARCH_LIST"):
        entries = re.split(r"[;,\s]+", wanted.strip("; "))
        matches = [re.fullmatch(r"(\d+)\.(\d)[af]?(\+PTX)?", entry) for entry in entries]
        numbers = {int(match[1] + match[2]) for match in matches if match}
        if not all(matches) or max(numbers) < OLDEST_GPU:
            sys.exit(f"TORCH_CUDA_ARCH_LIST is {wanted!r}; expected 7.5 or later, as in '8.0;9.0'")
        return sorted(number for number in numbers if number >= OLDEST_GPU)
    listed = subprocess.check_output([nvcc, "--list-gpu-arch"], text=True)
    known = {int(number) for number in re.findall(r"compute_(\d+)", listed)}
    return [OLDEST_GPU, *sorted(n for n in known if n > OLDEST_GPU and n % 10 == 0)]


def find_nvcc() -> str | None:
    if BUILD_CUDA == "pypi":  # absent in the first pass, which only asks what the build requires
        packages = metadata.distributions(name="nvidia-cuda-nvcc")
        return next((str(each.locate_file("nvidia/cu13/bin/nvcc")) for each in packages), None)
    home = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    return shutil.which("nvcc", path=f"{home}/bin") or shutil.which("nvcc")


def cuda_modules() -> list[NativeModule]:
    if BUILD_CUDA == "0" or (nvcc := find_nvcc()) is None:
        return []
    architectures = gpu_architectures(nvcc)
    targets = [f"-gencode=arch=compute_{n},code=sm_{n}" for n in architectures]
    targets.append("-gencode=arch=compute_{0},code=compute_{0}".format(architectures[-1]))
    driver = [nvcc, "-ccbin", CXX[-1], *targets]
    device_compiler = [*driver, *SHARED_FLAGS, "--threads=0", "-Xfatbin=-compress-all"]
    compilers = {
        ".cu": [*device_compiler, f"-Xcompiler={','.join(HOST_FLAGS)}"],
        ".cpp": host_compiler(),
    }
    # A private, static cudart: this toolkit need not be the one that torch was built with.
    linker = [*driver, "-cudart=static", "-Xlinker=--exclude-libs=ALL"]
    linker.append(f"-L{Path(nvcc).parents[1] / 'lib'}")  # where PyPI's toolkit keeps it
    return [NativeModule("cuda", "_kernels", compilers, linker)]


def native_modules() -> list[NativeModule]:
    if BUILD_CUDA not in ("auto", "0", "1", "pypi"):
        sys.exit(f"CVOPS_BUILD_CUDA is {BUILD_CUDA!r}; expected 0, 1 or pypi")
    if sys.platform == "win32" or shutil.which(CXX[0]) is None:
        if BUILD_CUDA in ("1", "pypi"):
            sys.exit(f"CVOPS_BUILD_CUDA is {BUILD_CUDA}, but nvcc needs GCC or Clang, on Linux")
        print("cvops: found neither GCC nor Clang; installing the Python backend alone")
        return []
    return [*cuda_modules(), *cpu_modules()]


setup(
    ext_modules=native_modules(),
    cmdclass={"build_ext": BuildInParallel},
    setup_requires=[TOOLKIT_FROM_PYPI] if BUILD_CUDA == "pypi" else [],
)
