"""Run an unmodified program, and the processes that it starts, on cvops' kernels."""

from __future__ import annotations

import argparse
import os
import shutil
import sys
import tempfile
from pathlib import Path
from typing import NoReturn

from cvops import _cores
from cvops.compat._table import HOOKS, OPTIONAL, REPLACEABLE
from cvops.tools import _startup
from cvops.tools.terminal import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "cvops run [--quiet] [--without HOOK] [--replace spconv] [--add mmcv-onnx] "
        "(COMMAND | SCRIPT | -m MODULE) [ARGUMENT ...]"
    )
    parser.add_argument("--quiet", "-q", action="store_true", help="do not list the ops that ran")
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
        choices=OPTIONAL,
        help="export mmcv's ops as its own ONNX nodes, as mmdeploy needs",
    )
    parser.add_argument(
        "-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as `python -m` does"
    )
    parser.add_argument(
        "script", nargs=argparse.REMAINDER, help="a command or a Python file, and its arguments"
    )


def run(options: argparse.Namespace) -> NoReturn:
    """Replaces this process with the program, so signals, streams and exit status are its own."""
    startup = os.path.dirname(_startup.__file__)
    program, is_command = _command_line(options)
    folders = [startup, *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(folders),
        "CVOPS_RUN_WITHOUT": ",".join(options.without),
        "CVOPS_RUN_REPLACE": " ".join(options.replace),
        "CVOPS_RUN_ADD": " ".join(options.add),
    }
    if not options.quiet:
        log, environment["CVOPS_RUN_LOG"] = tempfile.mkstemp(prefix="cvops-run-")
        os.close(log)
        environment["CVOPS_RUN_PID"] = str(os.getpid())
        # The closing report is an exit handler of Python's, so other commands need a Python parent.
        if is_command:
            program = [sys.executable, os.path.join(startup, "_cvops_wait.py"), *program]
    _cores.restore()
    os.execvpe(program[0], program, environment)


def _command_line(options: argparse.Namespace) -> tuple[list[str], bool]:
    """Returns the command line, and whether it is a command and not a script or module."""
    if options.module:  # argparse ends a module's arguments at "--".
        return [sys.executable, "-m", *options.module, *options.script], False
    words = options.script[1:] if options.script[:1] == ["--"] else options.script
    if not words:
        raise UsageError("run needs a script, a command, or -m and a module")
    if _is_python_script(Path(words[0])) or words[0] == "-":
        return [sys.executable, *options.script], False
    if not shutil.which(words[0]):
        raise UsageError(f"run: {words[0]} is neither a Python file nor a command")
    return words, True


def _is_python_script(path: Path) -> bool:
    if not path.is_file():  # A pipe, as from the shell's <(...), must not be read here.
        return (path / "__main__.py").is_file() if path.is_dir() else path.exists()
    if path.suffix in (".py", ".pyc", ".pyz", ".zip"):
        return True
    with path.open("rb") as file:
        line = file.readline(256)
    return b"python" in line if line.startswith(b"#!") else not os.access(path, os.X_OK)
