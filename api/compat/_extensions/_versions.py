"""What projects print about the compiler of their extension."""

from __future__ import annotations

import cvops


def compiler() -> str:
    return f"cvops {cvops.__version__}"


def cuda() -> str:
    try:
        return cvops.registry.backends()["cuda"].describe()["toolkit"]
    except ImportError:
        return "not available"
