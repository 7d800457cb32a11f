"""Compiling and linking with ninja, which runs jobs in parallel and skips what has not changed."""

from __future__ import annotations

import hashlib
import os
import shlex
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import ninja

BUILD = Path("build/native")
RULES = """\
rule compile
  command = $compiler -MD -MF $out.d -c $in -o $out
  depfile = $out.d
  deps = gcc
  description = compiling $out
rule link
  command = $linker -shared $in -o $out $libraries
  description = linking $out
"""


@dataclass(frozen=True)
class Unit:
    """An object file, its source, and the command that compiles it."""

    name: str
    source: Path
    compiler: list[str]


@dataclass(frozen=True)
class Binary:
    """A shared library. `path` is where it is installed, within the package `cvops.backends`."""

    path: str
    units: list[Unit]
    linker: list[str]
    libraries: tuple[str, ...] = ()


def build(binaries: list[Binary], compilers: list[list[str]]) -> Path:
    """Returns a folder that has each binary under its `path`."""
    folder = BUILD / _digest_of(compilers)
    lines = [f"builddir = {folder.as_posix()}", RULES]
    # The libraries share the C interface's objects, and ninja takes one rule for each.
    for unit in {unit.name: unit for binary in binaries for unit in binary.units}.values():
        lines += [f"build $builddir/{unit.name}: compile {unit.source.as_posix()}"]
        lines += [f"  compiler = {_quoted(unit.compiler)}"]
    for binary in binaries:
        inputs = " ".join(f"$builddir/{unit.name}" for unit in binary.units)
        lines += [f"build $builddir/{binary.path}: link {inputs}"]
        lines += [f"  linker = {_quoted(binary.linker)}"]
        lines += [f"  libraries = {_quoted(binary.libraries)}"]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "build.ninja").write_text("\n".join([*lines, ""]), encoding="utf-8")
    jobs = os.environ.get("MAX_JOBS") or str(os.cpu_count() or 1)
    program = Path(ninja.BIN_DIR, "ninja")
    if subprocess.run([program, "-f", folder / "build.ninja", "-j", jobs]).returncode:
        sys.exit("cvops: compiling failed; the compiler's messages are above")
    return folder


def _quoted(words: Sequence[str]) -> str:
    """ninja hands a command to the shell, except on Windows, where the program splits it."""
    join = subprocess.list2cmdline if sys.platform == "win32" else shlex.join
    return join(words).replace("$", "$$")


def _digest_of(compilers: list[list[str]]) -> str:
    """ninja sees a changed file or command, but not a new compiler behind the same command."""
    versions = [subprocess.check_output([*compiler, "--version"]) for compiler in compilers]
    nvcc_flags = [os.environ.get(f"NVCC_{x}_FLAGS") for x in ("PREPEND", "APPEND")]
    return hashlib.sha256(repr([versions, nvcc_flags]).encode()).hexdigest()[:8]
