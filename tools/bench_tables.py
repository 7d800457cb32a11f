"""The tables that `cvops bench` prints."""

from __future__ import annotations

from itertools import groupby
from typing import Any

from cvops.tools.terminal import print_table

Row = dict[str, Any]

# These rows are timed for comparison. They do not compute the op, so they are not rivals.
REFERENCE_ROWS = "floor", "clone", "ordinary convolution"

_HEADINGS = {
    "forward_ms": "forward ms",
    "step_ms": "step ms",
    "forward_busy_ms": "forward busy",
    "step_busy_ms": "step busy",
    "peak_mib": "peak MiB",
    "forward_cost": "forward cost",
    "step_cost": "step cost",
}
_COMPARED = "forward_ms", "step_ms", "peak_mib"


def print_summary(rows: list[Row]) -> None:
    """Prints one line for each op, with its speed-up over the fastest rival."""
    table = [["op", "dtype", "backend", "best rival", "cvops ms", "rival ms", "speed-up"]]
    for _, (ours, *others) in groupby(rows, lambda row: (row["workload"], row["dtype"])):
        timed = [row for row in others if "forward_ms" in row]
        line = [ours["op"], ours["dtype"], ours["backend"], "none", _ms(ours), "-", "-"]
        if best := min(timed, key=lambda row: row["forward_ms"], default=None):
            name = best["implementation"]
            line[3] = "plain PyTorch" if name == "python" else name
            line[5:] = _ms(best), _ratio(best, ours, "forward_ms")
        table.append(line)
    print_table(table, right_aligned_from=4)
    print("\nTimes are per forward pass. Plain PyTorch is cvops' own Python backend.")


def _ms(row: Row) -> str:
    return f"{row['forward_ms']:.3f}"


def _ratio(row: Row, ours: Row, key: str) -> str:
    return f"{row[key] / ours[key]:.1f}x" if key in row and ours.get(key) else "-"


def print_rows(rows: list[Row]) -> None:
    columns = [key for key in _HEADINGS if any(key in row for row in rows)]
    headings = ["workload", "dtype", "implementation", *(_HEADINGS[key] for key in columns)]
    table = [[*headings, "relative to cvops"]]
    for row in rows:
        name, ratios = row["implementation"], ""
        if name == "cvops":
            ours, name = row, f"cvops ({row['backend']} backend)"
        elif "forward_ms" in row:
            ratios = ", ".join(_ratio(row, ours, key) for key in _COMPARED)
        name = "cvops (python backend)" if name == "python" else name
        figures = [f"{row[key]:.4g}" if key in row else "-" for key in columns]
        table.append([row["workload"], row["dtype"], name, *figures, ratios])
    print_table(table, right_aligned_from=3)
    print("\nA step is the forward and backward pass. Ratios are of forward, step and peak memory.")
    if "forward_cost" in columns:
        print("Cost is the time per byte or multiply-add, relative to the workload that is varied.")
    for row in rows:
        if "error" in row:
            print("{implementation} failed on {workload} in {dtype}: {error}".format(**row))
