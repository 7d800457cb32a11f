"""Builds the kernel libraries from every source under backends/, and Python's host of them.

They include no torch header, so building needs no torch. See docs/install.md for the options.
"""

from __future__ import annotations

import hashlib
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import sysconfig
from importlib import metadata
from pathlib import Path

import ninja
import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

BACKENDS = Path("backends")
BUILD = Path("build/native")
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
    # The baseline build serves float64, and CPUs without AVX2.
    "baseline": ["-O1"],
    "avx2": AVX2_FLAGS,
    "avx512": [*AVX2_FLAGS, "-mavx512f", "-mavx512vl", "-mavx512bw", "-mavx512dq"],
}
EXPORTS = (
    ["-Xlinker", "-exported_symbol", "-Xlinker", "_cvops_library"]
    if sys.platform == "darwin"
    else ["-Xlinker", f"--version-script={BACKENDS}/common/core/exports.map"]
)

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

NINJA_RULES = """\
rule compile
  command = $compiler -MD -MF $out.d -c $in -o $out
  depfile = $out.d
  deps = gcc
  description = compiling $out
rule link
  command = $linker -shared $in -o $out
  description = linking $out
"""

# An object file's name, its source, and the command that compiles it.
Unit = tuple[str, Path, list[str]]


class Binary(Extension):
    """A shared library that ninja builds, and that setuptools installs as it would an extension."""

    def __init__(self, name: str, units: list[Unit], linker: list[str]) -> None:
        self.units, self.linker = units, linker
        super().__init__(f"cvops.backends.{name}", [str(source) for _, source, _ in units])


class BuildWithNinja(build_ext):
    def run(self) -> None:
        if BUILD_CUDA in ("1", "pypi") and find_nvcc() is None:
            sys.exit(f"CVOPS_BUILD_CUDA is {BUILD_CUDA}, but nvcc is missing; see docs/install.md")
        super().run()

    def get_ext_filename(self, fullname: str) -> str:
        """A kernel library serves every Python, so its name has no Python's tag."""
        if fullname.rpartition(".")[2].startswith("libcvops_"):
            return os.path.join(*fullname.split(".")) + ".so"
        return super().get_ext_filename(fullname)

    def build_extensions(self) -> None:
        targets = {Path(self.get_ext_fullpath(each.name)): each for each in self.extensions}
        folder = build_with_ninja({path.name: binary for path, binary in targets.items()})
        for path in targets:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.unlink(missing_ok=True)  # Overwriting would crash a process that has loaded it.
            shutil.copy(folder / path.name, path)


def build_with_ninja(binaries: dict[str, Binary]) -> Path:
    """Builds each under its file name, compiling only what changed, and returns their folder."""
    folder = BUILD / toolchain_digest()
    lines, objects = [f"builddir = {folder}", NINJA_RULES], set()
    for file, binary in binaries.items():
        for name, source, compiler in binary.units:
            if name not in objects:  # The libraries share the C interface's objects.
                objects.add(name)
                lines += [f"build $builddir/{name}: compile {source}"]
                lines += [f"  compiler = {escaped(compiler)}"]
        inputs = " ".join(f"$builddir/{name}" for name, _, _ in binary.units)
        lines += [f"build $builddir/{file}: link {inputs}", f"  linker = {escaped(binary.linker)}"]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "build.ninja").write_text("\n".join([*lines, ""]), encoding="utf-8")
    jobs = os.environ.get("MAX_JOBS") or str(os.cpu_count() or 1)
    program = Path(ninja.BIN_DIR, "ninja")
    if subprocess.run([program, "-f", folder / "build.ninja", "-j", jobs]).returncode:
        sys.exit("cvops: compiling failed; the compiler's messages are above")
    return folder


def escaped(command: list[str]) -> str:
    return shlex.join(command).replace("$", "$$")


def toolchain_digest() -> str:
    """ninja sees a changed file or command, but not a new compiler behind the same command."""
    nvcc = find_nvcc()
    compilers = [CXX, [nvcc]] if nvcc else [CXX]
    versions = [subprocess.check_output([*compiler, "--version"]) for compiler in compilers]
    nvcc_flags = [os.environ.get(f"NVCC_{x}_FLAGS") for x in ("PREPEND", "APPEND")]
    return hashlib.sha256(repr([versions, nvcc_flags]).encode()).hexdigest()[:8]


def host_compiler(*flags: str) -> list[str]:
    return [*CXX, *SHARED_FLAGS, *HOST_FLAGS, *flags, *shlex.split(os.environ.get("CXXFLAGS", ""))]


def units_in(folder: str, variant: str, compiler: list[str], *library_flags: str) -> list[Unit]:
    """Only library.cpp or library.cu gets the last flags, so that a change compiles only it."""
    sources = sorted(x for x in (BACKENDS / folder).rglob("*") if x.suffix in (".cpp", ".cu"))
    return [
        (
            f"{variant}/{source.parent.name}/{source.stem}.o",
            source,
            [*compiler, *library_flags] if source.stem == "library" else compiler,
        )
        for source in sources
    ]


def version_flag() -> str:
    interface_version = runpy.run_path(str(BACKENDS / "bindings/interface.py"))["interface_version"]
    return f'-DCVOPS_INTERFACE_VERSION="{interface_version(BACKENDS)}"'


def kernel_library(backend: str, variant: str, kernels: list[Unit], linker: list[str]) -> Binary:
    c_interface = units_in("common", "common", host_compiler("-O2"), version_flag())
    return Binary(f"{backend}.libcvops_{variant}", [*kernels, *c_interface], [*linker, *EXPORTS])


def python_host() -> Binary:
    """The only binary that is compiled again for each Python."""
    includes = f"-I{sysconfig.get_path('include')}", f"-I{pybind11.get_include()}"
    compiler = host_compiler("-O2", "-DNDEBUG", *includes, version_flag())
    linker = [*CXX, *(["-undefined", "dynamic_lookup"] * (sys.platform == "darwin"))]
    return Binary("bindings._host", units_in("bindings", "python", compiler), linker)


# ---- The CPU


def cpu_libraries() -> list[Binary]:
    """One library an instruction set: the linker can then never mix their inline functions."""
    target = subprocess.check_output([*CXX, "-dumpmachine"], text=True)
    variants = X86_VARIANTS if target.startswith("x86_64") else {"baseline": ["-O3"]}
    return [
        kernel_library("cpu", isa, units_in("cpu", isa, host_compiler(*CPU_FLAGS, *flags)), CXX)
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


def cuda_libraries() -> list[Binary]:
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
    linker = [*driver, "-cudart=static"]
    linker.append(f"-L{Path(nvcc).parents[1] / 'lib'}")  # where PyPI's toolkit keeps it
    described = f'-DCVOPS_ARCHITECTURES="{" ".join(targets)}"'
    return [kernel_library("cuda", "cuda", units_in("cuda", "cuda", compiler, described), linker)]


# ---- The distribution


def binaries() -> list[Binary]:
    if BUILD_CUDA not in ("auto", "0", "1", "pypi"):
        sys.exit(f"CVOPS_BUILD_CUDA is {BUILD_CUDA!r}; expected 0, 1 or pypi")
    if sys.platform == "win32" or shutil.which(CXX[0]) is None:
        if BUILD_CUDA in ("1", "pypi"):
            sys.exit(f"CVOPS_BUILD_CUDA is {BUILD_CUDA}, but nvcc needs GCC or Clang, on Linux")
        print("cvops: found neither GCC nor Clang; installing the Python backend alone")
        return []
    return [*cuda_libraries(), *cpu_libraries(), python_host()]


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
        ext_modules=binaries(),
        cmdclass={"build_ext": BuildWithNinja},
        setup_requires=[TOOLKIT_FROM_PYPI] if BUILD_CUDA == "pypi" else [],
    )
