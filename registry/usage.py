"""Tells `cvops run` which ops ran on which backend, in any of the program's processes."""

from __future__ import annotations

import os
from contextlib import suppress

LOG = os.environ.get("CVOPS_RUN_LOG", "")
_noted: set[tuple[str, str]] = set()


def note(op: str, backend: str) -> None:
    """Logs an op's first use at once, since a worker may end without running its exit handlers."""
    if (op, backend) in _noted:
        return
    _noted.add((op, backend))
    # The log no longer exists once `cvops run` has ended, and never did on another machine.
    with suppress(OSError), open(os.open(LOG, os.O_WRONLY | os.O_APPEND), "w") as log:
        log.write(f"{backend} {op}\n")
