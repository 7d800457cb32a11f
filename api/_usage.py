"""Records what cvops did in this process, for the closing report of `cvops run`.

This module imports neither torch nor the rest of cvops, so that it can be used as Python starts.
Outside `cvops run`, and with `--quiet`, it records nothing.
"""

from __future__ import annotations

import os

# Each run has a folder, with a file for each process. A run within a run adds a second folder.
FOLDERS = [folder for folder in os.environ.get("CVOPS_RUN_LOG", "").split(os.pathsep) if folder]
# A reason may quote sizes, so a long program could otherwise give no end of them.
_MOST_REASONS = 5
_recorded: dict[tuple[str, str], set[tuple[str, ...]]] = {}


def record(kind: str, subject: str, *details: str) -> None:
    """Writes a new fact at once, since a worker may end without running its exit handlers."""
    if not FOLDERS:
        return
    known = _recorded.setdefault((kind, subject), set())
    if details in known or len(known) >= _MOST_REASONS:
        return
    known.add(details)
    for folder in FOLDERS:
        try:
            with open(os.path.join(folder, f"{os.getpid()}.log"), "a", encoding="ascii") as log:
                log.write(f"{(kind, subject, *details)!a}\n")
        except OSError:  # The folder goes when its run ends, and other machines never had it.
            continue
