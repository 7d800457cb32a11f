"""Tells `cvops run` which ops ran on which backend, in any of the program's processes."""

from __future__ import annotations

import os
from contextlib import suppress

LOG = os.environ.get("CVOPS_RUN_LOG", "")
_noted: set[tuple[str, str]] = set()


def note(op: str, backend: str) -> None:
    """At the first use, since a worker may be killed, or end without running its exit handlers."""
    if (op, backend) in _noted:
        return
    _noted.add((op, backend))
    # The log is gone once the command has ended, and was never on another machine.
    with suppress(OSError), open(os.open(LOG, os.O_WRONLY | os.O_APPEND), "w") as log:
        log.write(f"{backend} {op}\n")
