"""Prints the table in docs/mmcv.md, from the installed mmcv."""

from __future__ import annotations

import importlib
from pathlib import Path

from cvops.compat import mmcv

# These reach the extension through other modules.
_INDIRECT = {"points_sampler", "sparse_conv", "sparse_functional", "sparse_pool"}


def _status(module: Path) -> str:
    if module.stem in {*mmcv.REBINDINGS, "info"}:
        return "Run on cvops"
    if module.stem in _INDIRECT or "load_ext(" in module.read_text(encoding="utf-8"):
        return "Need a compiled mmcv"
    return "Plain PyTorch already"


def table() -> str:
    mmcv.install()
    modules = sorted(Path(importlib.import_module("mmcv.ops").__path__[0]).glob("[a-z]*.py"))
    lines = ["| Status | Modules of `mmcv.ops` |", "|---|---|"]
    for status in "Run on cvops", "Plain PyTorch already", "Need a compiled mmcv":
        names = (f"`{module.stem}`" for module in modules if _status(module) == status)
        lines.append(f"| {status} | {', '.join(names)} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(table())
