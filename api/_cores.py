"""The cores that this process had before it imported torch, which OMP_PROC_BIND narrows to one."""

import os

_AT_START = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None


def restore() -> None:
    if _AT_START:
        os.sched_setaffinity(0, _AT_START)
