"""Helpers that the subcommands share: parsing options, showing progress and printing tables."""

from __future__ import annotations

import shutil
import sys
from collections.abc import Iterable, Sequence

import torch

from cvops.registry.checks import FLOAT_DTYPES
from cvops.testing import DEVICE_TYPES, why_unavailable
from cvops.tools import UsageError


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


DTYPES = {dtype_name(dtype): dtype for dtype in FLOAT_DTYPES}


def present_device_types() -> list[str]:
    """Returns "cpu", followed by the types of any accelerators."""
    return [each for each in DEVICE_TYPES if each != "lazy" and why_unavailable(each) is None]


def parse_device(text: str) -> torch.device:
    if reason := why_unavailable(text.partition(":")[0]):
        raise UsageError(f"cannot use the device {text!r}: {reason}")
    try:
        return torch.empty(0, device=text).device
    except RuntimeError as error:
        raise UsageError(f"cannot use the device {text!r}: {first_line(error)}") from error


def select(names: Iterable[str], prefixes: Sequence[str]) -> list[str]:
    """Returns the names that start with one of the prefixes, or all if there are no prefixes."""
    names = list(names)
    for prefix in prefixes:
        if not any(name.startswith(prefix) for name in names):
            raise UsageError(f"nothing starts with {prefix!r}; choose from {', '.join(names)}")
    return [name for name in names if not prefixes or name.startswith(tuple(prefixes))]


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]


def show_progress(text: str) -> None:
    """Writes to standard error. On a terminal the text replaces the last, and "" clears it."""
    if sys.stderr.isatty():
        # Spaces erase the last text, because Windows' console would print an escape sequence.
        width = shutil.get_terminal_size().columns - 1
        print(f"\r{text[:width]:<{width}}\r", end="", file=sys.stderr, flush=True)
    elif text:
        print(text, file=sys.stderr, flush=True)


def print_table(rows: Sequence[Sequence[str]], right_aligned_from: int | None = None) -> None:
    widths = [max(map(len, column)) for column in zip(*rows)]
    split = len(widths) if right_aligned_from is None else right_aligned_from
    for row in rows:
        cells = [
            c.ljust(w) if i < split else c.rjust(w) for i, (c, w) in enumerate(zip(row, widths))
        ]
        print("  ".join(cells).rstrip())
