"""Run an unmodified program, and the processes that it starts, on cvops' kernels."""

from __future__ import annotations

import argparse
import os
import shutil
import sys
import tempfile
from pathlib import Path

from cvops.compat import adapters
from cvops.tools import UsageError, _startup
from cvops.tools.wrapper import settings

if sys.platform == "win32":
    from cvops.tools.wrapper.windows import launch
else:
    from cvops.tools.wrapper.posix import launch

HOOKS = [name for name, adapter in adapters().items() if not adapter.optional]
OPTIONAL = [name for name, adapter in adapters().items() if adapter.optional]
ADDABLE = [name for name, adapter in adapters().items() if adapter.can_be_added]
REPLACEABLE = [name for name, adapter in adapters().items() if adapter.replaceable]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "cvops run [--device TYPE] [--quiet] [--without HOOK] [--replace HOOK] [--add HOOK] "
        "(COMMAND | SCRIPT | -m MODULE) [ARGUMENT ...]"
    )
    parser.add_argument(
        "--device",
        metavar="TYPE",
        help="run a program that hard-codes CUDA on another device, such as cpu, mps or xpu",
    )
    parser.add_argument("--quiet", "-q", action="store_true", help="print no closing report")
    parser.add_argument(
        "--without",
        action="append",
        default=[],
        choices=HOOKS,
        metavar="HOOK",
        help=f"turn off a hook (may be repeated): {', '.join(HOOKS)}",
    )
    parser.add_argument(
        "--replace",
        action="append",
        default=[],
        choices=REPLACEABLE,
        help="use cvops in place of this package even if it is installed",
    )
    parser.add_argument(
        "--add",
        action="append",
        default=[],
        choices=ADDABLE,
        help="turn on an optional hook, or supply a package even to code that has a fallback. "
        + " ".join(f"{x}: {adapters()[x].summary}" for x in OPTIONAL).replace("%", "%%"),
    )
    parser.add_argument(
        "-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as `python -m` does"
    )
    parser.add_argument(
        "script", nargs=argparse.REMAINDER, help="a command or a Python file, and its arguments"
    )


def run(options: argparse.Namespace) -> int:
    program = _command_line(options)
    environment = dict(os.environ)
    _prepend(environment, "PYTHONPATH", os.path.dirname(_startup.__file__))
    # A run within a run keeps the outer one's options.
    chosen = {x: [*settings.read_list(x), *getattr(options, x)] for x in settings.LISTS}
    for option in "replace", "add":
        if both := sorted({*chosen["without"]} & {*chosen[option]}):
            raise UsageError(f"run: --{option} {both[0]} needs the hook that --without turns off")
    environment |= {settings.LISTS[option]: ",".join(names) for option, names in chosen.items()}
    if options.device is not None:
        environment[settings.DEVICE] = _checked_device(options.device)
    log = None
    # If this process is itself the program of an outer run, that run's report is enough.
    if not options.quiet and not settings.is_the_program():
        log = _make_log()
        _prepend(environment, settings.LOG, log)
    try:
        return launch(program, environment, log)
    except OSError as error:
        if log:
            shutil.rmtree(log)
        print(f"cvops: run: cannot start {program[0]}: {error.strerror}", file=sys.stderr)
        return 126


def _checked_device(device: str) -> str:
    from cvops.compat.device import check

    try:
        check(device)
    except ValueError as error:
        raise UsageError(f"run: {error}") from error
    return device


def _prepend(environment: dict[str, str], variable: str, folder: str) -> None:
    others = environment[variable].split(os.pathsep) if environment.get(variable) else []
    environment[variable] = os.pathsep.join([folder, *(x for x in others if x != folder)])


def _make_log() -> str:
    try:
        return tempfile.mkdtemp(prefix="cvops-run-")
    except OSError as error:
        raise UsageError(
            f"run: the report needs a temporary folder ({error}); set TMPDIR, or use --quiet"
        ) from error


def _command_line(options: argparse.Namespace) -> list[str]:
    if options.module:  # argparse ends a module's arguments at "--".
        return [sys.executable, "-m", *options.module, *options.script]
    words = options.script[1:] if options.script[:1] == ["--"] else options.script
    if not words:
        raise UsageError("run needs a script, a command, or -m and a module")
    if _is_python_script(Path(words[0])) or words[0] == "-":
        return [sys.executable, *options.script]
    if not shutil.which(words[0]):
        raise UsageError(f"run: {words[0]} is neither a Python file nor a command")
    return words


def _is_python_script(path: Path) -> bool:
    if not path.is_file():  # A pipe, as from the shell's <(...), must not be read here.
        return (path / "__main__.py").is_file() if path.is_dir() else path.exists()
    if path.suffix in (".py", ".pyc", ".pyz", ".zip"):
        return True
    with path.open("rb") as file:
        line = file.readline(256)
    return b"python" in line if line.startswith(b"#!") else not os.access(path, os.X_OK)
