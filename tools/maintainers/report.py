"""Turns the output of `cvops bench --json` into the figures of the documentation.

It prints one of four forms:

    chart      docs/benchmarks/speed.svg
    headline   the speed-ups and the memory of the headline ops, in docs/benchmarks.md
    table      the long tables of docs/benchmarks/tables.md, then of neighbours.md beside it
    rows       the raw rows, as in docs/benchmarks/h100_bench.tsv
"""

from __future__ import annotations

import argparse
import csv
import json
import math
import sys
from collections.abc import Iterator, Sequence
from html import escape
from itertools import product
from pathlib import Path
from typing import Any

from cvops.tools.bench_tables import REFERENCE_ROWS, Row

Run = dict[str, Any]

_NOT_RIVALS = "cvops", "python", *REFERENCE_ROWS
_FIGURES = "forward_ms", "step_ms", "forward_busy_ms", "step_busy_ms", "peak_mib"
_HEADLINE_WORKLOADS = {
    "attn_encoder": "Deformable attention",
    "roi_align_box": "RoI align",
    "roi_pool": "RoI pool",
    "dcn_v2_c4": "Deformable convolution",
    "upfirdn_blur": "StyleGAN's blur",
    "leaky_relu": "Fused leaky ReLU",
    "focal_sigmoid": "Focal loss",
    "nms": "NMS",
}
# Each figure stands in one place, so the long tables link to the headline speed-ups.
_HEADLINE_LINK = "[headline](../benchmarks.md#single-ops)"
# The chart's dimensions, in pixels.
_PANEL_WIDTH, _LABEL_WIDTH, _LONGEST_BAR, _BAR_HEIGHT, _ROW_HEIGHT = 460, 150, 170, 13, 36
_COLOURS = {"forward": "#2a6fbb", "step": "#d9822b"}


def _find(run: Run, workload: str, dtype: str = "float32") -> dict[str, Row]:
    """Returns a workload's rows, by the name of the implementation."""
    rows = (row for row in run["results"] if (row["workload"], row["dtype"]) == (workload, dtype))
    return {row["implementation"]: row for row in rows}


def _on_a_gpu(run: Run) -> bool:
    return "forward_busy_ms" in run["results"][0]


def _time_key(run: Run, phase: str) -> str:
    return f"{phase}_busy_ms" if _on_a_gpu(run) else f"{phase}_ms"


def _add_recorded(run: Run, path: Path) -> None:
    """Adds rivals that were timed in another run, unless this run has timed them itself."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        for row in csv.DictReader(file, delimiter="\t"):
            timed = _find(run, row["workload"], row["dtype"])
            if timed and row["impl"] not in timed:
                figures = {key: float(row[key]) for key in _FIGURES if key in row}
                run["results"].append(
                    {"workload": row["workload"], "dtype": row["dtype"]}
                    | {"implementation": row["impl"]}
                    | {key: figure for key, figure in figures.items() if not math.isnan(figure)}
                )


def _fastest_rival(rows: dict[str, Row], key: str) -> tuple[float, str] | None:
    """Returns cvops' speed-up over the fastest rival, and that rival's name."""
    rivals = [name for name in rows if name not in _NOT_RIVALS and key in rows[name]]
    return min(((rows[name][key] / rows["cvops"][key], name) for name in rivals), default=None)


def chart(runs: Sequence[Run]) -> str:
    """Returns an SVG with one panel of float32 speed-ups for each run, on a logarithmic scale."""
    width, height = _PANEL_WIDTH * len(runs), _ROW_HEIGHT * len(_HEADLINE_WORKLOADS) + 62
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
    title += ", busy time" if _on_a_gpu(run) else f", {run['machine']['threads']} threads"
    yield f'<text x="8" y="20" font-weight="bold">{escape(title)}</text>'
    for number, (workload, label) in enumerate(_HEADLINE_WORKLOADS.items()):
        top = 34 + number * _ROW_HEIGHT
        yield f'<text x="8" y="{top + _BAR_HEIGHT + 4}">{label}</text>'
        for y, (phase, colour) in zip((top, top + _BAR_HEIGHT + 1), _COLOURS.items()):
            if rival := _fastest_rival(_find(run, workload), _time_key(run, phase)):
                length = round(max(1, _LONGEST_BAR * math.log(rival[0], 50)))
                size = f'width="{length}" height="{_BAR_HEIGHT}"'
                yield f'<rect x="{_LABEL_WIDTH}" y="{y}" {size} fill="{colour}"/>'
                place = f'x="{_LABEL_WIDTH + length + 4}" y="{y + _BAR_HEIGHT - 2}"'
                yield f"<text {place}>{rival[0]:.1f}× {escape(rival[1])}</text>"


def headline(runs: Sequence[Run]) -> str:
    """Returns Markdown tables: the headline ops' speed-ups, then each GPU run's peak memory."""
    speed_ups = []
    for workload, label in _HEADLINE_WORKLOADS.items():
        cells = {"Op": label, "Workload": f"`{workload}`"}
        for run, phase in product(runs, _COLOURS):
            if rival := _fastest_rival(_find(run, workload), _time_key(run, phase)):
                cells[f"{'GPU' if _on_a_gpu(run) else 'CPU'}, {phase}"] = _speed_up(*rival)
        if any(_find(run, workload) for run in runs):
            speed_ups.append(cells)
    parts = speed_ups, *(list(_peak_memory(run)) for run in runs if _on_a_gpu(run))
    return "\n\n".join(_markdown(part) for part in parts if part)


def _peak_memory(run: Run) -> Iterator[dict[str, str]]:
    for workload, label in _HEADLINE_WORKLOADS.items():
        rows = _find(run, workload)
        peaks = {name: row["peak_mib"] for name, row in rows.items() if "peak_mib" in row}
        if "cvops" in peaks:
            rivals = sorted((peak, name) for name, peak in peaks.items() if name not in _NOT_RIVALS)
            yield {
                "Op": label,
                "cvops": _three_digits(peaks["cvops"]),
                "Rivals": "; ".join(f"{name} {_three_digits(peak)}" for peak, name in rivals),
            }


def _speed_up(ratio: float, rival: str) -> str:
    return f"{ratio:.1f}× {rival}"


def tables(run: Run) -> str:
    """Returns Markdown tables: the workloads from real models, then their neighbours."""
    workloads = dict.fromkeys(row["workload"] for row in run["results"])
    lines = [_cells(run, workload) for workload in workloads]
    neighbours = [line for line in lines if "Cost per unit" in line]
    models = [line for line in lines if line not in neighbours]
    return "\n\n".join(_markdown(part) for part in (models, neighbours) if part)


def _cells(run: Run, workload: str) -> dict[str, str]:
    dtypes = [name for name in ("float32", "float16") if _find(run, workload, name)]
    rows = _find(run, workload, dtypes[0])
    in_each_dtype = [_find(run, workload, dtype)["cvops"] for dtype in dtypes]
    keys = {phase.title(): _time_key(run, phase) for phase in _COLOURS}
    keys = {phase: key for phase, key in keys.items() if key in rows["cvops"]}
    cells = {"Workload": f"`{workload}`"}
    for dtype, ours in zip(dtypes, in_each_dtype):
        for phase, key in keys.items():
            cells[phase if dtype == "float32" else f"{phase}, {dtype}"] = _three_digits(ours[key])
    costs = [row[key] for row in in_each_dtype for key in row if key.endswith("_cost")]
    if costs:
        return cells | {"Cost per unit": f"{max(costs):.2f}"}
    for phase, key in keys.items():
        if key in rows.get("floor", {}):
            cells[f"{phase} over floor"] = f"{rows['cvops'][key] / rows['floor'][key]:.2f}"
    for phase, key in keys.items():
        if rival := _fastest_rival(rows, key):
            is_headline = workload in _HEADLINE_WORKLOADS
            cells[f"{phase} speed-up"] = _HEADLINE_LINK if is_headline else _speed_up(*rival)
    return cells


def _markdown(lines: list[dict[str, str]]) -> str:
    fullest_first = sorted(lines, key=len, reverse=True)
    headings = list(dict.fromkeys(heading for line in fullest_first for heading in line))
    body = [[line.get(heading, "") for heading in headings] for line in lines]
    return "\n".join(f"| {' | '.join(row)} |" for row in (headings, ["---"] * len(headings), *body))


def _three_digits(number: float) -> str:
    return f"{number:#.3g}" if number < 99.95 else f"{number:,.0f}"


def raw_rows(run: Run) -> str:
    lines = ["\t".join(["workload", "dtype", "impl", *_FIGURES])]
    for row in run["results"]:
        figures = (f"{row.get(key, math.nan):.4g}" for key in _FIGURES)
        lines.append("\t".join([row["workload"], row["dtype"], row["implementation"], *figures]))
    return "\n".join(lines)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("form", choices=["chart", "headline", "table", "rows"])
    parser.add_argument(
        "runs", nargs="+", type=Path, metavar="JSON", help="the output of `cvops bench --json`"
    )
    parser.add_argument(
        "--recorded", type=Path, metavar="TSV", help="add these rivals' rows to the GPU runs"
    )
    options = parser.parse_args(argv)
    runs = [json.loads(path.read_bytes()) for path in options.runs]
    if options.recorded:
        for run in filter(_on_a_gpu, runs):
            _add_recorded(run, options.recorded)
    if options.form == "chart":
        print(chart(runs))
    elif options.form == "headline":
        print(headline(runs))
    else:
        print("\n\n".join(map(tables if options.form == "table" else raw_rows, runs)))


if __name__ == "__main__":
    # The output goes into the manual, and Windows would write a file in its legacy code page.
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    main()
