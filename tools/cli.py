"""Inspect, check and time cvops on this machine, or run a program on cvops' kernels."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence

import cvops
from cvops.tools import bench, check, info, run
from cvops.tools.terminal import UsageError


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="cvops", description=__doc__)
    parser.add_argument("--version", action="version", version=f"cvops {cvops.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in {"info": info, "check": check, "bench": bench, "run": run}.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    options = parser.parse_args(argv)
    try:
        status = options.run(options)
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # The reader has closed the pipe, as `head` does.
        # Python flushes stdout again at exit, which must not fail too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (UsageError, cvops.BackendError) as error:
        print(f"cvops: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
