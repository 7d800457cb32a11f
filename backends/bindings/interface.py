"""The version of the kernels' interface. setup.py runs this file too, so it imports no torch."""

from __future__ import annotations

import hashlib
import re
from pathlib import Path

_DECLARATION = re.compile(
    r"^CVOPS_(?:KERNEL|OP|PRIVATE_OP|OPTIONS|CHOICES)\(.*?\)(?: \{|;)", re.M | re.S
)
_HEADER = "include/cvops_kernels.h"


def interface_version(backends: Path) -> str:
    """A digest of the C header and of the ops' and kernels' declarations in that folder of sources.

    It changes with any name or type that crosses the boundary, but not with a kernel's body.
    """
    declarations = [(backends / _HEADER).read_text("utf-8")]
    for path in backends.rglob("*"):
        if path.suffix in (".h", ".cpp", ".cu", ".cuh"):
            declarations += _DECLARATION.findall(path.read_text("utf-8"))
    texts = sorted(re.sub(r"/\*.*?\*/|//[^\n]*|\s", "", each, flags=re.S) for each in declarations)
    return hashlib.sha256("\n".join(texts).encode()).hexdigest()[:16]
