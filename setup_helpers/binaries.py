"""What is built, and with which flags: the kernel libraries, and their hosts."""

from __future__ import annotations

import hashlib
import os
import runpy
import shlex
import sysconfig
from functools import cache
from pathlib import Path

import pybind11

from setup_helpers.compiling import Binary, Unit
from setup_helpers.cuda import Toolkit
from setup_helpers.cxx import Compiler, words_in
from setup_helpers.gpus import gpu_targets

BACKENDS = Path("backends")

SHARED_FLAGS = ["-std=c++17", f"-I{BACKENDS}"]
UNIX_FLAGS = ["-fPIC", "-fvisibility=hidden", "-Wall"]
WINDOWS_FLAGS = ["-D_USE_MATH_DEFINES", "-Wall"]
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
# A library exports one symbol, so that none of its C++ functions stands in for another library's.
EXPORTS = {
    "linux": [f"-Wl,--version-script={BACKENDS}/common/core/exports.map"],
    "darwin": [f"-Wl,-exported_symbols_list,{BACKENDS}/common/core/exports.list"],
    "win32": [],  # A DLL exports only what its source marks.
}


def _compiling(cxx: Compiler, *flags: str) -> list[str]:
    system_flags = WINDOWS_FLAGS if cxx.system == "win32" else UNIX_FLAGS
    # PyPI's Clang writes debugging information unless it is told not to.
    return [*cxx.command, *SHARED_FLAGS, *system_flags, "-g0", *flags, *words_in("CXXFLAGS")]


def _linking(cxx: Compiler, *flags: str) -> list[str]:
    # PyPI's Clang builds its C++ library when it first links, at the level that it is given here.
    return [*cxx.command, "-O2", "-g0", *flags, *words_in("LDFLAGS")]


def _units(folder: str, variant: str, compiler: list[str], *library_flags: str) -> list[Unit]:
    """Only library.cpp or library.cu gets the last flags, so that a change compiles only it."""
    sources = sorted(x for x in (BACKENDS / folder).rglob("*") if x.suffix in (".cpp", ".cu"))
    return [
        Unit(
            f"objects/{variant}/{source.parent.name}/{source.stem}.o",
            source,
            [*compiler, *library_flags] if source.stem == "library" else compiler,
        )
        for source in sources
    ]


@cache
def _version_flag() -> str:
    interface_version = runpy.run_path(str(BACKENDS / "bindings/interface.py"))["interface_version"]
    return f'-DCVOPS_INTERFACE_VERSION="{interface_version(BACKENDS)}"'


def _c_interface(cxx: Compiler) -> list[Unit]:
    """The boundary and the plans. Libraries that have the same compiler share these objects."""
    variant = "common_" + hashlib.sha256(repr(cxx.command).encode()).hexdigest()[:8]
    return _units("common", variant, _compiling(cxx, "-O2"), _version_flag())


def _library_name(stem: str, cxx: Compiler) -> tuple[str, list[str]]:
    """Returns the name of a library's file, and the linker's flags for it."""
    name = f"libcvops_{stem}{'.dll' if cxx.system == 'win32' else '.so'}"
    # On macOS, a program that links the library would otherwise seek it in the build folder.
    return name, [f"-Wl,-install_name,@rpath/{name}"] if cxx.system == "darwin" else []


def cpu_libraries(cxx: Compiler) -> list[Binary]:
    """One library an instruction set: the linker can then never mix their inline functions."""
    # On Arm, GCC's first scheduling pass hoists loads until the accumulators spill.
    arm_flags = ["-O3"] if "__clang__" in cxx.macros else ["-O3", "-fno-schedule-insns"]
    variants = X86_VARIANTS if cxx.is_for_x86 else {"baseline": arm_flags}
    libraries = []
    for isa, flags in variants.items():
        name, own_name = _library_name(isa, cxx)
        kernels = _units("cpu", isa, _compiling(cxx, *CPU_FLAGS, *flags))
        linker = _linking(cxx, *EXPORTS[cxx.system], *own_name)
        libraries.append(Binary(f"cpu/{name}", kernels + _c_interface(cxx), linker))
    return libraries


def _for_the_host_compiler(flags: list[str]) -> list[str]:
    """nvcc splits such flags at commas, and hands them to a shell."""
    return ["-Xcompiler=" + shlex.quote(flag).replace(",", "\\,") for flag in flags]


def cuda_library(toolkit: Toolkit) -> Binary:
    wanted = os.environ.get("TORCH_CUDA_ARCH_LIST", "")
    targets = gpu_targets(wanted, toolkit.known_gpus(), with_jetsons=not toolkit.host.is_for_x86)
    codes = ("sm_90a" if x == "sm_90" else x for x in targets)  # the same GPUs, and all they can do
    flags = [f"-gencode=arch=compute_{x.partition('_')[2]},code={x}" for x in codes]
    return _cuda_library(toolkit, "cuda", flags, targets)


def imitating_cuda_library(toolkit: Toolkit, instructions: int, gpu: int) -> Binary:
    """For .ci/as-gpu: the code of one compute capability, as a binary for a later GPU."""
    flags = [f"-gencode=arch=compute_{instructions},code=sm_{gpu}"]
    name = f"imitating_{instructions}"
    return _cuda_library(toolkit, name, flags, [f"sm_{gpu}", name])


def _cuda_library(toolkit: Toolkit, folder: str, flags: list[str], targets: list[str]) -> Binary:
    driver = [*toolkit.command, *flags]
    # The level is the host code's, which only plans and launches.
    compiler = [*driver, *SHARED_FLAGS, "-O1", "--threads=0", "-Xfatbin=-compress-all"]
    compiler += ["--extended-lambda", *_for_the_host_compiler(UNIX_FLAGS)]
    # A private, static cudart: this toolkit need not be the one that torch was built with.
    linker = [*driver, "-cudart=static"]
    linker.append(f"-L{Path(toolkit.nvcc).parents[1] / 'lib'}")  # where PyPI's toolkit keeps it
    linker += _for_the_host_compiler([*EXPORTS["linux"], *words_in("LDFLAGS")])
    kernels = _units("cuda", folder, compiler, f'-DCVOPS_ARCHITECTURES="{" ".join(targets)}"')
    units = kernels + _c_interface(toolkit.host)
    return Binary(f"{folder}/libcvops_cuda.so", units, linker)


def _host_units(cxx: Compiler, folder: str, stems: list[str], *flags: str) -> list[Unit]:
    compiler = _compiling(cxx, *flags, _version_flag())
    units = [
        Unit(f"objects/{folder}/{x}.o", BACKENDS / f"bindings/{x}.cpp", compiler) for x in stems
    ]
    if cxx.system == "darwin":
        units += [unit for unit in _c_interface(cxx) if unit.source.stem == "private_new"]
    return units


def runtime_hosts(cxx: Compiler) -> list[Binary]:
    """The hosts for runtimes that have no Python. They link nothing of those runtimes."""
    hosts = []
    for runtime in "torch", "onnxruntime":
        name, own_name = _library_name(runtime, cxx)
        units = _host_units(cxx, "hosts", [runtime, "libraries"], "-O1")
        libraries = ("-ldl",) if cxx.system == "linux" else ()
        hosts.append(Binary(f"bindings/{name}", units, _linking(cxx, *own_name), libraries))
    return hosts


def python_headers() -> Path:
    return Path(os.environ.get("CVOPS_PYTHON_HEADERS") or sysconfig.get_path("include"))


def python_host(cxx: Compiler) -> Binary:
    """The only binary that is compiled again for each Python.

    To build for another Python than the running one, set `CVOPS_PYTHON_HEADERS` to its folder of
    headers and `SETUPTOOLS_EXT_SUFFIX` to its suffix for extension modules, as .ci/wheels does.
    """
    headers = python_headers()
    suffix = os.environ.get("SETUPTOOLS_EXT_SUFFIX") or sysconfig.get_config_var("EXT_SUFFIX")
    flags = ["-O2", "-DNDEBUG", f"-I{headers}", f"-I{pybind11.get_include()}"]
    link_flags, libraries = [], []
    if cxx.system == "darwin":
        # The loader merges exception types of the same name, but torch has another C++ library.
        flags += ["-Dpybind11=cvops_pybind11"]
        link_flags = ["-undefined", "dynamic_lookup"]
    elif cxx.system == "win32":
        abi = suffix.removeprefix(".cp").partition("-")[0]  # such as 312, or 314t without the GIL
        # Python's headers for Windows leave these to the compiler's command line.
        flags += ["-DMS_WIN64=", *(["-DPy_GIL_DISABLED=1"] if abi.endswith("t") else [])]
        libraries = [str(headers.parent / f"libs/python{abi}.lib")]
    units = _host_units(cxx, f"host{suffix}", ["python"], *flags)
    return Binary(f"bindings/_host{suffix}", units, _linking(cxx, *link_flags), tuple(libraries))
