"""Finding torch's private interfaces by name, and reporting those that are missing."""

from __future__ import annotations

import importlib
import warnings
from typing import Any

import torch

# The dotted names of the interfaces that cvops has asked this release of torch for.
required: list[str] = []
# Those of them that it lacks.
missing: list[str] = []
_has_warned = False


def find(name: str) -> Any:
    """Returns what a dotted name such as "torch._C._is_tracing" stands for, or None.

    "()" after a class looks at a new instance of it.
    """
    parts = name.split(".")
    found: Any = torch
    try:
        for count, part in enumerate(parts[1:], start=2):
            if part.endswith("()"):
                found = getattr(found, part.removesuffix("()"))()
            elif hasattr(found, part):
                found = getattr(found, part)
            else:  # It may be a submodule that nobody has imported yet.
                found = importlib.import_module(".".join(parts[:count]))
    except (AttributeError, ImportError):
        return None
    return found


def require(name: str) -> Any:
    """Like `find`, but records the name, and whether it is missing."""
    found = find(name)
    if name not in required:
        required.append(name)
        if found is None:
            missing.append(name)
    return found


def warn_if_any_is_missing() -> None:
    """Warns at most once in a process."""
    global _has_warned
    if missing and not _has_warned:
        _has_warned = True
        warnings.warn(
            f"cvops: torch {torch.__version__} lacks {', '.join(missing)}, so cvops makes do with "
            "torch's public API. Results stay right, but calls take longer. A newer cvops may "
            "know this release of torch.",
            RuntimeWarning,
            stacklevel=2,
        )
