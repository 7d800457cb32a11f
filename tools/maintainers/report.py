"""Turns the output of `cvops bench --json` into the chart, table or raw rows of docs/."""

from __future__ import annotations

import argparse
import json
import math
from collections.abc import Iterator, Sequence
from html import escape
from pathlib import Path
from typing import Any

Row = dict[str, Any]
Run = dict[str, Any]

_NOT_RIVALS = "cvops", "python", "floor", "clone", "ordinary convolution"
_FIGURES = "forward_ms", "step_ms", "forward_busy_ms", "step_busy_ms", "peak_mib"
_CHARTED = (
    "attn_encoder",
    "roi_align_box",
    "roi_pool",
    "dcn_v2_c4",
    "upfirdn_blur",
    "leaky_relu",
    "focal_sigmoid",
    "nms",
)
_PANEL_WIDTH, _LABEL_WIDTH, _LONGEST_BAR, _BAR, _ROW = 420, 105, 170, 13, 36
_COLOURS = {"forward": "#2a6fbb", "step": "#d9822b"}


def _find(run: Run, workload: str, dtype: str = "float32") -> dict[str, Row]:
    rows = (row for row in run["results"] if (row["workload"], row["dtype"]) == (workload, dtype))
    return {row["implementation"]: row for row in rows}


def _fastest_rival(rows: dict[str, Row], key: str) -> tuple[float, str] | None:
    """How many times as long as cvops it takes, and its name."""
    rivals = [name for name in rows if name not in _NOT_RIVALS and key in rows[name]]
    return min(((rows[name][key] / rows["cvops"][key], name) for name in rivals), default=None)


def chart(runs: Sequence[Run]) -> str:
    """A panel for each run, of wall-time speed-ups in float32 on a logarithmic scale."""
    width, height = _PANEL_WIDTH * len(runs), _ROW * len(_CHARTED) + 62
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        'font-family="sans-serif" font-size="12">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="8" y="{height - 8}">Speed-up over the fastest rival, on a logarithmic scale: '
        f'<tspan fill="{_COLOURS["forward"]}">forward</tspan>, and '
        f'<tspan fill="{_COLOURS["step"]}">with backward</tspan></text>',
    ]
    for number, run in enumerate(runs):
        parts += [f'<g transform="translate({number * _PANEL_WIDTH})">', *_panel(run), "</g>"]
    return "\n".join([*parts, "</svg>"])


def _panel(run: Run) -> Iterator[str]:
    title = run["machine"]["device"]
    if "forward_busy_ms" not in run["results"][0]:
        title += f", {run['machine']['threads']} threads"
    yield f'<text x="8" y="20" font-weight="bold">{escape(title)}</text>'
    for number, workload in enumerate(_CHARTED):
        top = 34 + number * _ROW
        yield f'<text x="8" y="{top + _BAR + 4}">{workload}</text>'
        for y, (phase, colour) in zip((top, top + _BAR + 1), _COLOURS.items()):
            if rival := _fastest_rival(_find(run, workload), f"{phase}_ms"):
                length = round(max(1, _LONGEST_BAR * math.log(rival[0], 50)))
                size = f'width="{length}" height="{_BAR}"'
                yield f'<rect x="{_LABEL_WIDTH}" y="{y}" {size} fill="{colour}"/>'
                place = f'x="{_LABEL_WIDTH + length + 4}" y="{y + _BAR - 2}"'
                yield f"<text {place}>{rival[0]:.1f}× {escape(rival[1])}</text>"


def table(run: Run) -> str:
    """In Markdown, with the GPU's busy time where there is one, and without empty columns."""
    kind = "_busy_ms" if "forward_busy_ms" in run["results"][0] else "_ms"
    keys = f"forward{kind}", f"step{kind}"
    dtypes = list(dict.fromkeys(row["dtype"] for row in run["results"]))
    headings = "Workload", *dtypes, "Times the floor", "Fastest rival", "Neighbour's cost"
    rows_of_cells = []
    for workload in dict.fromkeys(row["workload"] for row in run["results"]):
        rows = _find(run, workload, dtypes[0])
        ours, floor = rows["cvops"], rows.get("floor", {})
        in_each_dtype = [_find(run, workload, dtype)["cvops"] for dtype in dtypes]
        rivals = filter(None, (_fastest_rival(rows, key) for key in keys))
        costs = [f"{phase}_cost" for phase in _COLOURS if f"{phase}_cost" in ours]
        cells = [
            *([_three_digits(row[key]) for key in keys if key in row] for row in in_each_dtype),
            [f"{ours[key] / floor[key]:.2f}" for key in keys if key in floor],
            [f"{times:.1f}× {name}" for times, name in rivals],
            [f"{max(row[key] for row in in_each_dtype):.2f}" for key in costs],
        ]
        rows_of_cells.append([f"`{workload}`", *map(" / ".join, cells)])
    columns = [
        (name, "---", *cells) for name, *cells in zip(headings, *rows_of_cells) if any(cells)
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*columns))


def _three_digits(number: float) -> str:
    return f"{number:#.3g}" if number < 99.95 else f"{number:,.0f}"


def raw_rows(run: Run) -> str:
    lines = ["\t".join(["workload", "dtype", "impl", *_FIGURES])]
    for row in run["results"]:
        figures = (f"{row.get(key, math.nan):.4g}" for key in _FIGURES)
        lines.append("\t".join([row["workload"], row["dtype"], row["implementation"], *figures]))
    return "\n".join(lines)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("form", choices=["chart", "table", "rows"])
    parser.add_argument("runs", nargs="+", type=Path, metavar="JSON")
    options = parser.parse_args(argv)
    runs = [json.loads(path.read_bytes()) for path in options.runs]
    if options.form == "chart":
        print(chart(runs))
    else:
        print("\n\n".join(map(table if options.form == "table" else raw_rows, runs)))


if __name__ == "__main__":
    main()
