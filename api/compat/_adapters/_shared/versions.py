"""What projects print about the compiler of their extension."""

from __future__ import annotations

import cvops


def compiler() -> str:
    return f"cvops {cvops.__version__}"


cuda = cvops.get_compiling_cuda_version
