"""The environment variables by which `cvops run` speaks to the program's processes."""

from __future__ import annotations

import os

LISTS = {"without": "CVOPS_RUN_WITHOUT", "replace": "CVOPS_RUN_REPLACE", "add": "CVOPS_RUN_ADD"}
DEVICE = "CVOPS_RUN_DEVICE"
LOG = "CVOPS_RUN_LOG"  # the folders that `cvops._usage` writes to, the innermost run's first
# These two hold process ids. Windows has neither, since there `cvops run` outlives the program.
PROGRAM = "CVOPS_RUN_PID"
OUTERMOST_PYTHON = "CVOPS_RUN_PYTHON"


def read_list(option: str) -> list[str]:
    return [name for name in os.environ.get(LISTS[option], "").split(",") if name]


def is_the_program() -> bool:
    """Whether this is the process that `cvops run` became, and not one of its descendants."""
    return os.environ.get(PROGRAM) == str(os.getpid())
