"""Run an unmodified program and its child processes with mmcv and transformers on cvops."""

from __future__ import annotations

import argparse
import os
import sys
from typing import NoReturn

from cvops import _cores
from cvops.tools import _startup
from cvops.tools.terminal import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "cvops run (SCRIPT | -m MODULE) [ARGUMENT ...]"
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="as `python -m`")
    parser.add_argument("script", nargs=argparse.REMAINDER, help="a file, and its arguments")


def run(options: argparse.Namespace) -> NoReturn:
    """This process becomes the program, so signals, streams and exit status are its own."""
    if not (options.module or options.script):
        raise UsageError("run needs a script, or -m and a module")
    # argparse ends a module's arguments at "--".
    program = ["-m", *options.module, *options.script] if options.module else options.script
    folders = [os.path.dirname(_startup.__file__), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(folders)}
    _cores.restore()
    os.execve(sys.executable, [sys.executable, *program], environment)
