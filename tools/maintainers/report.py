"""Turns the output of `cvops bench --json` into the chart, table or raw rows of docs/."""

from __future__ import annotations

import argparse
import csv
import json
import math
from collections.abc import Iterator, Sequence
from html import escape
from pathlib import Path
from typing import Any

from cvops.tools.bench_tables import YARDSTICKS, Row

Run = dict[str, Any]

_NOT_RIVALS = "cvops", "python", *YARDSTICKS
_FIGURES = "forward_ms", "step_ms", "forward_busy_ms", "step_busy_ms", "peak_mib"
_CHARTED = {
    "attn_encoder": "Deformable attention",
    "roi_align_box": "RoI align",
    "roi_pool": "RoI pool",
    "dcn_v2_c4": "Deformable convolution",
    "upfirdn_blur": "StyleGAN's blur",
    "leaky_relu": "Fused leaky ReLU",
    "focal_sigmoid": "Focal loss",
    "nms": "NMS",
}
_PANEL_WIDTH, _LABEL_WIDTH, _LONGEST_BAR, _BAR, _ROW = 460, 150, 170, 13, 36
_COLOURS = {"forward": "#2a6fbb", "step": "#d9822b"}


def _find(run: Run, workload: str, dtype: str = "float32") -> dict[str, Row]:
    rows = (row for row in run["results"] if (row["workload"], row["dtype"]) == (workload, dtype))
    return {row["implementation"]: row for row in rows}


def _on_a_gpu(run: Run) -> bool:
    return "forward_busy_ms" in run["results"][0]


def _time_key(run: Run, phase: str) -> str:
    return f"{phase}_busy_ms" if _on_a_gpu(run) else f"{phase}_ms"


def _add_recorded(run: Run, path: Path) -> None:
    """Adds rivals that were timed apart, unless the run has timed them itself."""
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
    """How many times as long as cvops it takes, and its name."""
    rivals = [name for name in rows if name not in _NOT_RIVALS and key in rows[name]]
    return min(((rows[name][key] / rows["cvops"][key], name) for name in rivals), default=None)


def chart(runs: Sequence[Run]) -> str:
    """A panel for each run, of speed-ups in float32 on a logarithmic scale."""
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
    title += ", busy time" if _on_a_gpu(run) else f", {run['machine']['threads']} threads"
    yield f'<text x="8" y="20" font-weight="bold">{escape(title)}</text>'
    for number, (workload, label) in enumerate(_CHARTED.items()):
        top = 34 + number * _ROW
        yield f'<text x="8" y="{top + _BAR + 4}">{label}</text>'
        for y, (phase, colour) in zip((top, top + _BAR + 1), _COLOURS.items()):
            if rival := _fastest_rival(_find(run, workload), _time_key(run, phase)):
                length = round(max(1, _LONGEST_BAR * math.log(rival[0], 50)))
                size = f'width="{length}" height="{_BAR}"'
                yield f'<rect x="{_LABEL_WIDTH}" y="{y}" {size} fill="{colour}"/>'
                place = f'x="{_LABEL_WIDTH + length + 4}" y="{y + _BAR - 2}"'
                yield f"<text {place}>{rival[0]:.1f}× {escape(rival[1])}</text>"


def tables(run: Run) -> str:
    """In Markdown: the workloads from real models, and then the neighbours that vary them."""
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
            cells[f"{phase} speed-up"] = f"{rival[0]:.1f}× {rival[1]}"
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
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("form", choices=["chart", "table", "rows"])
    parser.add_argument("runs", nargs="+", type=Path, metavar="JSON")
    parser.add_argument("--recorded", type=Path, metavar="TSV", help="more rivals for GPU runs")
    options = parser.parse_args(argv)
    runs = [json.loads(path.read_bytes()) for path in options.runs]
    if options.recorded:
        for run in filter(_on_a_gpu, runs):
            _add_recorded(run, options.recorded)
    if options.form == "chart":
        print(chart(runs))
    else:
        print("\n\n".join(map(tables if options.form == "table" else raw_rows, runs)))


if __name__ == "__main__":
    main()
