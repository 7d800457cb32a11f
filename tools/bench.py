"""Time each op, forward and with its backward pass, beside the Python backend and any peers."""

from __future__ import annotations

import argparse
import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

from cvops import use_backend
from cvops.testing import record_kernels
from cvops.tools.floor import floor_calls, tensor_bytes
from cvops.tools.info import device_name, versions
from cvops.tools.terminal import (
    DTYPES,
    UsageError,
    first_line,
    parse_device,
    present_device_types,
    print_table,
    select,
    show_progress,
)
from cvops.tools.timing import busy_ms, forward_and_step, peak_mib, wall_ms
from cvops.tools.workloads import Function, Workload, all_workloads

Row = dict[str, Any]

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


def add_arguments(parser: argparse.ArgumentParser) -> None:
    breadth = parser.add_mutually_exclusive_group()
    breadth.add_argument("--quick", action="store_true", help="one workload an op, and no peers")
    breadth.add_argument(
        "--all", action="store_true", help="also neighbouring shapes, and their relative cost"
    )
    parser.add_argument(
        "--only", nargs="+", default=[], metavar="NAME", help="prefixes of workload names"
    )
    parser.add_argument(
        "--without",
        nargs="+",
        default=[],
        metavar="NAME",
        help="rivals to leave out, such as python",
    )
    parser.add_argument(
        "--deterministic", action="store_true", help="compare with deterministic mode, not rivals"
    )
    parser.add_argument(
        "--scale", type=int, metavar="N", help="compare with N times the input, not rivals"
    )
    parser.add_argument(
        "--floor", action="store_true", help="also time a copy of the bytes, or the matrix product"
    )
    parser.add_argument("--device", help="default: an accelerator if there is one, else cpu")
    parser.add_argument("--dtype", nargs="+", choices=DTYPES, default=["float32"])
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")


def run(options: argparse.Namespace) -> int:
    device = parse_device(options.device or present_device_types()[-1])
    if device.type == "lazy":
        raise UsageError("the lazy device defers its work, so it cannot be timed")
    if options.scale is not None and options.scale < 1:
        raise UsageError(f"--scale is {options.scale}; expected 1 or more")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    workloads = all_workloads()
    cases = list(product(_chosen(workloads, options), options.dtype))
    rows: list[Row] = []

    @lru_cache(2)  # drawing takes longer than timing, and each dtype can have the same
    def drawn(name: str, scale: int) -> list[Any]:
        torch.manual_seed(0)
        return workloads[name].enlarged(scale)

    for number, (name, dtype) in enumerate(cases, 1):
        measurements = _measurements(workloads[name], partial(drawn, name), device, dtype, options)
        for implementation, measure in measurements:
            show_progress(f"[{number}/{len(cases)}] {name} {dtype} {implementation}")
            row = {"workload": name, "dtype": dtype, "implementation": implementation}
            rows.append(row | measure())
    show_progress("")
    _add_relative_costs(rows, workloads)
    machine = {"device": device_name(device), "threads": torch.get_num_threads(), **versions()}
    if options.json:
        print(json.dumps({"machine": machine, "results": rows}, indent=2))
    else:
        print("cvops {cvops}, torch {torch}, {device}, {threads} threads\n".format(**machine))
        _print_rows(rows)
    return 0


def _chosen(workloads: dict[str, Workload], options: argparse.Namespace) -> list[str]:
    """A neighbour runs with `--all` or by its whole name, with the workload that it varies."""
    names = select(workloads, options.only)
    if options.quick and not options.only:
        return [name for name in names if workloads[name].quick]
    names = [
        name for name in names if options.all or not workloads[name].near or name in options.only
    ]
    wanted = {*names, *(workloads[name].near for name in names)}
    return [name for name in workloads if name in wanted]


def _add_relative_costs(rows: list[Row], workloads: dict[str, Workload]) -> None:
    """A neighbour's time over its workload's: a byte or a multiply-add, whichever is less."""
    ours = {(row["workload"], row["dtype"]): row for row in rows if "bytes" in row}
    for (name, dtype), row in ours.items():
        if near := workloads[name].near:
            usual = ours[near, dtype]
            size = max(row[key] / usual[key] for key in ("bytes", "multiply_adds") if key in row)
            for phase in "forward", "step":
                key = f"{phase}_busy_ms" if "forward_busy_ms" in row else f"{phase}_ms"
                row[f"{phase}_cost"] = row[key] / usual[key] / size


def _measurements(
    workload: Workload,
    drawn: Callable[[int], list[Any]],
    device: torch.device,
    dtype: str,
    options: argparse.Namespace,
) -> Iterator[tuple[str, Callable[[], Row]]]:
    args = _converted(drawn(1), device, DTYPES[dtype])
    sizes: Row = {"bytes": tensor_bytes(workload, args)}
    if workload.work:
        sizes["multiply_adds"] = workload.work(*args)
    yield "cvops", lambda: _measure_cvops(workload.function, args) | sizes
    if options.floor:
        yield "floor", lambda: _times(floor_calls(workload, args), device)
    if options.deterministic:
        yield "cvops, deterministic", partial(_measure_deterministic, workload.function, args)
    if options.scale:
        larger = _converted(drawn(options.scale), device, DTYPES[dtype])
        yield (
            f"cvops, {options.scale}x the input",
            partial(_measure_cvops, workload.function, larger),
        )
    if not (options.deterministic or options.scale or workload.near):
        for name, function in _rivals(workload, peers=not options.quick):
            if name not in options.without:
                yield name, partial(_measure_rival, function, args)


def _converted(args: list[Any], device: torch.device, dtype: torch.dtype) -> list[Any]:
    def convert(arg: Tensor) -> Tensor:
        if arg.requires_grad:
            return arg.detach().to(device, dtype).requires_grad_()
        return arg.to(device)

    return [convert(arg) if isinstance(arg, Tensor) else arg for arg in args]


def _rivals(workload: Workload, peers: bool) -> Iterator[tuple[str, Function]]:
    yield "python", use_backend("python")(workload.function)
    for name, load in workload.peers.items() if peers else ():
        with suppress(ImportError):
            yield name, load()


def _measure_cvops(function: Function, args: list[Any]) -> Row:
    with record_kernels() as calls:
        function(*args)
    return {"backend": calls[0].backend, **_measure(function, args)}


def _measure_deterministic(function: Function, args: list[Any]) -> Row:
    torch.use_deterministic_algorithms(True)
    try:
        return _measure_cvops(function, args)
    finally:
        torch.use_deterministic_algorithms(False)


def _measure_rival(function: Function, args: list[Any]) -> Row:
    """A rival may refuse the input or run out of memory. A failure of cvops is an error."""
    try:
        return _measure(function, args)
    except RuntimeError as error:
        return {"error": first_line(error)}


def _measure(function: Function, args: list[Any]) -> Row:
    device = args[0].device
    phases = forward_and_step(function, args)
    row = _times(phases, device)
    if (peak := peak_mib(phases.get("step", phases["forward"]), device)) is not None:
        row["peak_mib"] = peak
    return row


def _times(phases: dict[str, Callable[[], object]], device: torch.device) -> Row:
    row = {f"{phase}_ms": wall_ms(call, device) for phase, call in phases.items()}
    if device.type == "cuda":
        row |= {f"{phase}_busy_ms": busy_ms(call) for phase, call in phases.items()}
    return row


def _ratio(row: Row, ours: Row, key: str) -> str:
    return f"{row[key] / ours[key]:.1f}x" if key in row and ours.get(key) else "-"


def _print_rows(rows: list[Row]) -> None:
    columns = [key for key in _HEADINGS if any(key in row for row in rows)]
    headings = ["workload", "dtype", "implementation", *(_HEADINGS[key] for key in columns)]
    table = [[*headings, "times cvops'"]]
    for row in rows:
        name, ratios = row["implementation"], ""
        if name == "cvops":
            ours, name = row, f"cvops ({row['backend']} backend)"
        elif "error" not in row:
            ratios = ", ".join(_ratio(row, ours, key) for key in _COMPARED)
        name = "cvops (python backend)" if name == "python" else name
        figures = [f"{row[key]:.4g}" if key in row else "-" for key in columns]
        table.append([row["workload"], row["dtype"], name, *figures, ratios])
    print_table(table, right_aligned_from=3)
    print("\nA step is the forward and backward pass. Ratios are of forward, step and peak memory.")
    if "step_cost" in columns:
        print("A neighbour's cost is its time a byte or multiply-add, over that of its workload.")
    for row in rows:
        if "error" in row:
            print("{implementation} failed on {workload} in {dtype}: {error}".format(**row))
