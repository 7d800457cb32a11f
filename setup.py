"""Builds the kernel libraries from every source under backends/, and their hosts.

They include no torch header, so building needs no torch. See docs/install.md for the options.
"""

from __future__ import annotations

import shutil
import sys
import sysconfig
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.build_ext import build_ext

from setup_helpers import binaries, compiling, cuda, cxx

PACKAGE_FOLDERS = {
    "cvops": "api",
    **{f"cvops.{name}": name for name in ("backends", "ops", "registry", "tools")},
}


def build_binaries() -> dict[str, Path]:
    """Returns each built file, by its path within the package `cvops.backends`."""
    compiler, toolkit = cxx.installed_compiler(), cuda.find_toolkit()
    if (headers := binaries.python_headers()).joinpath("Python.h").exists():
        compiler = compiler or cxx.fetched_compiler()
    elif compiler:
        package = f"python{sysconfig.get_python_version()}-dev"
        sys.exit(f"cvops: {headers} lacks Python.h. Install the system's {package} (or -devel).")
    if compiler is None:
        print("cvops: found no C++ compiler or no Python.h; installing the Python backend alone")
        return {}
    wanted = [*binaries.cpu_libraries(compiler), binaries.python_host(compiler)]
    wanted += binaries.runtime_hosts(compiler)
    compilers = [compiler.command]
    if toolkit:
        wanted.insert(0, binaries.cuda_library(toolkit))
        compilers += [[toolkit.nvcc], toolkit.host.command]
    folder = compiling.build(wanted, compilers)
    return {binary.path: folder / binary.path for binary in wanted}


class BuildBinaries(build_ext):
    """Puts the binaries in the wheel, and for an editable install also beside their sources."""

    built: tuple[str, ...] = ()

    def run(self) -> None:
        files = build_binaries()
        self.built = tuple(files)
        folder = binaries.BACKENDS if self.inplace else Path(self.build_lib, "cvops/backends")
        # An earlier build may have left a library that this one omits. Also, overwriting a library
        # would crash a process that has loaded it.
        for earlier in folder.glob("*/libcvops_*"):
            earlier.unlink()
        for path, file in files.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).unlink(missing_ok=True)
            shutil.copy(file, folder / path)

    def get_outputs(self) -> list[str]:
        return [str(Path(self.build_lib, "cvops/backends", path)) for path in self.built]

    def get_output_mapping(self) -> dict[str, str]:
        sources = [str(binaries.BACKENDS / path) for path in self.built]
        return dict(zip(self.get_outputs(), sources)) if self.inplace else {}


class BinaryDistribution(Distribution):
    def has_ext_modules(self) -> bool:
        """Has setuptools run `BuildBinaries`, and tag the wheel with its Python and platform."""
        return True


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
        cmdclass={"build_ext": BuildBinaries},
        distclass=BinaryDistribution,
    )
