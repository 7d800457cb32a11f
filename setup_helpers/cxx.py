"""Choosing the C++ compiler: the one in `CXX`, or else the system's, or else PyPI's Clang."""

from __future__ import annotations

import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from importlib import metadata

OLDEST_GCC = 9
# The ziglang package holds a whole Clang, with the headers and libraries of each system.
CLANG_FROM_PYPI = "ziglang~=0.17.1"
# For each system that torch supports, the target to give that Clang. Without a target it would use
# every instruction of the processor that it runs on.
ZIG_TARGETS = {
    ("linux", "x86_64"): "x86_64-linux-gnu.2.17",
    ("linux", "aarch64"): "aarch64-linux-gnu.2.17",
    ("darwin", "arm64"): "aarch64-macos.11.0",
    ("win32", "AMD64"): "x86_64-windows-gnu",
    ("win32", "ARM64"): "aarch64-windows-gnu",
}


@dataclass(frozen=True)
class Compiler:
    """GCC or Clang. Its predefined macros say which, and what it compiles for."""

    command: list[str]
    macros: dict[str, str]

    @property
    def system(self) -> str:
        """The system that it compiles for, named as in `sys.platform`."""
        if "_WIN32" in self.macros:
            return "win32"
        return "darwin" if "__APPLE__" in self.macros else "linux"

    @property
    def is_for_x86(self) -> bool:
        return "__x86_64__" in self.macros

    @property
    def program(self) -> str:
        """The compiler itself, without a launcher such as ccache before it, or flags after."""
        return [word for word in self.command if shutil.which(word)][-1]


class Unusable(Exception):
    """A compiler cannot build cvops. The message says why."""


def words_in(variable: str) -> list[str]:
    """Splits an environment variable as a shell would, but keeps the backslashes of Windows."""
    text = os.environ.get(variable, "")
    return shlex.split(text.replace("\\", "\\\\") if sys.platform == "win32" else text)


def examine(command: list[str]) -> Compiler:
    """Returns the compiler that this command runs, or raises `Unusable`."""
    if shutil.which(command[0]) is None:
        raise Unusable(f"{command[0]} was not found")
    query = [*command, "-x", "c++", "-E", "-dM", "-"]
    answer = subprocess.run(query, input="", capture_output=True, text=True, errors="replace")
    macros = dict(re.findall(r"^#define (\w+) (.*)$", answer.stdout, re.MULTILINE))
    if "__clang__" not in macros:
        if "__GNUC__" not in macros:
            raise Unusable(f"{command[0]} does not work as GCC or Clang: {answer.stderr.strip()}")
        if "_WIN32" in macros:
            raise Unusable("MinGW's GCC misaligns AVX registers on the stack")
        if int(macros["__GNUC__"]) < OLDEST_GCC:
            raise Unusable(f"{command[0]} is older than GCC {OLDEST_GCC}")
    return Compiler(command, macros)


def installed_compiler() -> Compiler | None:
    """The machine's own compiler, if it has one that can build cvops."""
    if named := words_in("CXX"):
        try:
            return examine(named)
        except Unusable as problem:
            # Visual Studio's conda packages set CXX to cl.exe without the user's asking.
            if sys.platform != "win32":
                sys.exit(f"cvops: CXX is set, but {problem}. Unset it, or name GCC or Clang.")
            print(f"cvops: CXX is not used, since {problem}")
    for name in () if sys.platform == "win32" else ("c++", "g++", "clang++"):
        try:
            return examine([name])
        except Unusable:
            continue
    return None


def requirements() -> list[str]:
    can_fetch = (sys.platform, platform.machine()) in ZIG_TARGETS
    return [CLANG_FROM_PYPI] if can_fetch and installed_compiler() is None else []


def fetched_compiler() -> Compiler | None:
    """PyPI's Clang. It is absent without build isolation, unless the user has installed it."""
    package = next(iter(metadata.distributions(name="ziglang")), None)
    target = ZIG_TARGETS.get((sys.platform, platform.machine()))
    if package is None or target is None:
        return None
    zig = package.locate_file("ziglang/zig.exe" if sys.platform == "win32" else "ziglang/zig")
    try:
        return examine([str(zig), "c++", "-target", target])
    except Unusable as problem:
        sys.exit(f"cvops: {problem}\nInstall a wheel, or set CXX to another Clang.")
