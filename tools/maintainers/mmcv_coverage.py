"""Prints the table in docs/mmcv.md, from the installed mmcv."""

from __future__ import annotations

import importlib
from pathlib import Path

from cvops.compat import mmcv


def _status(module: Path) -> str:
    if module.stem in {*mmcv.REBINDINGS, *mmcv.BORROWED, "info"}:
        return "Run on cvops"
    if "load_ext(" in module.read_text(encoding="utf-8"):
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
