"""Inspect, check and time cvops on this machine, or run a program on cvops' kernels."""

from __future__ import annotations

import argparse
import errno
import importlib
import io
import os
import sys
from collections.abc import Sequence

import cvops
from cvops.tools import UsageError

# Each command is a module of this package, with `add_arguments` and `run`.
_COMMANDS = {
    "info": "show versions and backends, and why a backend is missing",
    "check": "compare each backend with the Python backend",
    "bench": "time each op, beside the Python backend and any rivals",
    "scan": "say whether a repository will run on cvops, without running it",
    "run": "run an unmodified program on cvops' kernels",
}


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    if isinstance(sys.stdout, io.TextIOWrapper):  # Windows' code page may lack a path's letters.
        sys.stdout.reconfigure(errors="backslashreplace")
    parser = argparse.ArgumentParser(prog="cvops", description=__doc__)
    parser.add_argument("--version", action="version", version=f"cvops {cvops.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary)
        if name in argv[:1]:  # Only the chosen one is imported, since some import torch.
            module = importlib.import_module(f"cvops.tools.{name}")
            command.description = module.__doc__
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    options = parser.parse_args(argv)
    # A command that needs no ops has no backends either.
    backend_error = getattr(cvops, "BackendError", UsageError)
    try:
        status = options.run(options)
        sys.stdout.flush()
        return status
    except OSError as error:
        if not _is_a_closed_pipe(error):
            raise
        # Python flushes stdout again at exit, which must not fail too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (UsageError, backend_error) as error:
        print(f"cvops: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


def _is_a_closed_pipe(error: OSError) -> bool:
    """Whether the reader of standard output has stopped early, as `head` does."""
    if sys.platform == "win32" and error.errno == errno.EINVAL:  # This is Windows' word for it.
        return error.filename is None and not sys.stdout.isatty()
    return isinstance(error, BrokenPipeError)
