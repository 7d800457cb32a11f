"""Time each op, forward and with its backward pass, beside the Python backend and any rivals."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout, suppress
from functools import lru_cache, partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

from cvops import BackendError, explain, use_backend
from cvops.backends import cuda
from cvops.testing import record_kernels
from cvops.tools.bench_tables import REFERENCE_ROWS, Row, print_rows, print_summary
from cvops.tools.floor import floor_calls, tensor_bytes
from cvops.tools.info import device_name, versions
from cvops.tools.terminal import (
    DTYPES,
    UsageError,
    first_line,
    parse_device,
    present_device_types,
    select,
    show_progress,
)
from cvops.tools.timing import busy_ms, forward_and_step, peak_mib, wall_ms
from cvops.tools.workloads import Function, Workload, all_workloads

# `--quick` skips the reference rows, and the compiled rival because torch.compile takes long.
_SKIPPED_WHEN_QUICK = "compiled", *REFERENCE_ROWS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    scope = parser.add_mutually_exclusive_group()
    scope.add_argument(
        "--quick", action="store_true", help="print one line for each op, beside its fastest rival"
    )
    scope.add_argument(
        "--all", action="store_true", help="also time neighbouring shapes and degenerate inputs"
    )
    parser.add_argument(
        "--only",
        nargs="+",
        default=[],
        metavar="NAME",
        help="time only the workloads whose names start with one of these",
    )
    parser.add_argument(
        "--without",
        nargs="+",
        default=[],
        metavar="NAME",
        help="leave out these rivals, such as python",
    )
    parser.add_argument(
        "--deterministic",
        action="store_true",
        help="compare with deterministic mode instead of with rivals",
    )
    parser.add_argument(
        "--scale",
        type=int,
        metavar="N",
        help="compare with an input N times as large instead of with rivals",
    )
    parser.add_argument(
        "--floor",
        action="store_true",
        help="also time a lower bound: a copy of the op's bytes, or a convolution's matrix product",
    )
    parser.add_argument(
        "--device", help="the device to time (default: an accelerator if there is one, else cpu)"
    )
    parser.add_argument(
        "--dtype",
        nargs="+",
        choices=DTYPES,
        default=["float32"],
        help="the dtypes to time (default: float32)",
    )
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
    cases = list(product(_chosen_workloads(workloads, options), options.dtype))
    rows: list[Row] = []

    # Generating the inputs takes longer than timing them, so all dtypes share one set.
    @lru_cache(2)
    def make_arguments(name: str, scale: int) -> list[Any]:
        torch.manual_seed(0)
        return workloads[name].enlarged(scale)

    with redirect_stdout(sys.stderr):  # Some rivals print, which would spoil the JSON.
        for number, (name, dtype) in enumerate(cases, 1):
            measurements = _measurements(
                workloads[name], partial(make_arguments, name), device, dtype, options
            )
            try:
                for implementation, measure in measurements:
                    show_progress(f"[{number}/{len(cases)}] {name} {dtype} {implementation}")
                    row = {"workload": name, "dtype": dtype, "implementation": implementation}
                    rows.append(row | measure())
            except BackendError as error:  # A backend that is forced may serve only some ops.
                if number == len(cases) and not rows:
                    raise
                print(f"left out {name} in {dtype}: {error}")
    show_progress("")
    _add_relative_costs(rows, workloads)
    machine = {"device": device_name(device), "threads": torch.get_num_threads(), **versions()}
    if any(row.get("backend") == "cuda" for row in rows) and (imitated := cuda.imitation()):
        machine["device"] = f"{machine['device']}, IMITATING {imitated}"
    if options.json:
        print(json.dumps({"machine": machine, "results": rows}, indent=2))
    else:
        print("cvops {cvops}, torch {torch}, {device}, {threads} threads\n".format(**machine))
        (print_summary if _is_summary(options) else print_rows)(rows)
    return 0


def _is_summary(options: argparse.Namespace) -> bool:
    asks_for_more = options.json or options.floor or options.deterministic or options.scale
    return options.quick and not asks_for_more


def _chosen_workloads(workloads: dict[str, Workload], options: argparse.Namespace) -> list[str]:
    """Returns the names of the workloads to time.

    A neighbour runs only with `--all`, or if `--only` gives its whole name. The workload that it
    varies then runs too.
    """
    names = select(workloads, options.only)
    if options.quick and not options.only:
        return [name for name in names if workloads[name].quick]
    names = [
        name for name in names if options.all or not workloads[name].near or name in options.only
    ]
    wanted = {*names, *(workloads[name].near for name in names)}
    return [name for name in workloads if name in wanted]


def _add_relative_costs(rows: list[Row], workloads: dict[str, Workload]) -> None:
    """Adds to each neighbour's row its time relative to that of the workload that it varies.

    Times are taken per byte or per multiply-add, whichever gives the lower ratio.
    """
    ours = {(row["workload"], row["dtype"]): row for row in rows if "bytes" in row}
    for (name, dtype), row in ours.items():
        if original := ours.get((workloads[name].near, dtype)):
            size = max(row[key] / original[key] for key in ("bytes", "multiply_adds") if key in row)
            for phase in "forward", "step":
                key = f"{phase}_busy_ms" if "forward_busy_ms" in row else f"{phase}_ms"
                if key in row:
                    row[f"{phase}_cost"] = row[key] / original[key] / size


def _measurements(
    workload: Workload,
    make_arguments: Callable[[int], list[Any]],
    device: torch.device,
    dtype: str,
    options: argparse.Namespace,
) -> Iterator[tuple[str, Callable[[], Row]]]:
    args = _converted(make_arguments(1), device, DTYPES[dtype])
    if _is_summary(options):
        args = [x.detach() if isinstance(x, Tensor) else x for x in args]
    sizes: Row = {"bytes": tensor_bytes(workload, args)}
    if workload.work:
        sizes["multiply_adds"] = workload.work(*args)
    yield "cvops", lambda: _measure_cvops(workload.function, args) | sizes
    if options.floor:
        yield "floor", lambda: _times(floor_calls(workload, args), device)
    if options.deterministic:
        yield "cvops, deterministic", partial(_measure_deterministic, workload.function, args)
    if options.scale:
        larger = _converted(make_arguments(options.scale), device, DTYPES[dtype])
        yield (
            f"cvops, {options.scale}x the input",
            partial(_measure_cvops, workload.function, larger),
        )
    if not (options.deterministic or options.scale or workload.near):
        without = {*options.without, *(_SKIPPED_WHEN_QUICK if options.quick else ())}
        for name, function in _rivals(workload, args, without):
            yield name, partial(_measure_rival, function, args)


def _converted(args: list[Any], device: torch.device, dtype: torch.dtype) -> list[Any]:
    def convert(arg: Tensor) -> Tensor:
        if arg.requires_grad:
            return arg.detach().to(device, dtype).requires_grad_()
        return arg.to(device)

    return [convert(arg) if isinstance(arg, Tensor) else arg for arg in args]


def _rivals(
    workload: Workload, args: list[Any], without: set[str]
) -> Iterator[tuple[str, Function]]:
    if "python" not in without and explain(workload.function, *args).backend != "python":
        yield "python", use_backend("python")(workload.function)
    for name, load in workload.peers.items():
        if name not in without:
            with suppress(ImportError):
                yield name, load()


def _measure_cvops(function: Function, args: list[Any]) -> Row:
    with record_kernels() as calls:
        function(*args)
    return {"op": calls[0].op, "backend": calls[0].backend, **_measure(function, args)}


def _measure_deterministic(function: Function, args: list[Any]) -> Row:
    torch.use_deterministic_algorithms(True)
    try:
        return _measure_cvops(function, args)
    finally:
        torch.use_deterministic_algorithms(False)


def _measure_rival(function: Function, args: list[Any]) -> Row:
    """A rival may refuse the input or its backward pass, so its error is recorded, not raised."""
    try:
        return _measure(function, args)
    except RuntimeError as error:
        row: Row = {"error": first_line(error)}
    with suppress(RuntimeError):
        row |= _measure(torch.no_grad()(function), args)
    return row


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
