"""Compare each backend with the Python backend, and exit with 1 if any result differs."""

from __future__ import annotations

import argparse
from itertools import product

import torch

from cvops.registry import Backend, BackendError, backends, operators
from cvops.testing import OpRecord, check_parity, op_records
from cvops.testing.devices import backends_for, float_dtypes
from cvops.tools.terminal import (
    dtype_name,
    parse_device,
    present_device_types,
    print_table,
    select,
    show_progress,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device", nargs="+", help="the devices to check (default: all that are present)"
    )
    parser.add_argument(
        "--only",
        nargs="+",
        default=[],
        metavar="OP",
        help="check only the ops whose names start with one of these",
    )


def run(options: argparse.Namespace) -> int:
    devices = [parse_device(text) for text in options.device or present_device_types()]
    records = op_records()
    ops = select(records, options.only)
    rows, failures = [["op", "device", "backend", "dtype", "result"]], []
    for device in devices:
        for backend in (backends()[name] for name in backends_for(device.type)):
            if error := backend.load_error(device):
                if device in backend.not_made_for:
                    continue
                rows.append(["all", str(device), backend.name, "all", "FAILED to load"])
                failures.append(f"the {backend.name} backend failed to load: {error}")
            if error or (backend.name, device.type) == ("python", "cpu"):
                continue
            failures += [
                f"the {backend.name} backend has a kernel for {op!r}, but no op has that name"
                for op in sorted(backend.kernels.keys() - operators().keys())
            ]
            served = [op for op in ops if op in backend.kernels]
            for op, dtype in product(served, float_dtypes(device.type)):
                case = [op, str(device), backend.name, dtype_name(dtype)]
                show_progress(f"checking {' '.join(case)}")
                result, errors = _check(records[op], device, backend, dtype)
                rows.append([*case, result])
                failures += [f"{' '.join(case)}, {error}" for error in errors]
    show_progress("")
    print_table(rows)
    for failure in failures:
        print(f"\n{failure}")
    if failures:
        print(f"\n{len(failures)} failed")
    elif len(rows) == 1:
        print("\nnothing was compared: only the Python backend has these ops on these devices")
    else:
        print("\nevery backend matches the Python backend")
    return int(bool(failures))


def _check(
    record: OpRecord, device: torch.device, backend: Backend, dtype: torch.dtype
) -> tuple[str, list[str]]:
    """Checks the op's samples. Returns a summary, and a message for each failure."""
    gradients = backend.name == "python" or backend.kernels[record.op].backward is not None
    passed, declined, errors = 0, 0, []
    for sample in record.samples():
        try:
            check_parity(record, record.arguments(sample, device, dtype), backend.name, gradients)
            passed += 1
        except BackendError:
            declined += 1
        except Exception as error:
            errors.append(f"sample {sample.name!r}: {error}")
    counts = {"FAILED": len(errors), "ok": passed, "declined": declined}
    return ", ".join(f"{count} {word}" for word, count in counts.items() if count), errors
