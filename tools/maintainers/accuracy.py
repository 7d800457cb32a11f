"""Prints each op's error against float64, in each narrower dtype.

python -m cvops.tools.maintainers.accuracy [DEVICE]
"""

from __future__ import annotations

import argparse
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from cvops import use_backend
from cvops.testing import OpRecord, op_records, results_of
from cvops.tools.terminal import dtype_name, print_table

_DTYPES = torch.float32, torch.float16, torch.bfloat16


def _as_float64_on_cpu(arg: Any) -> Any:
    if not isinstance(arg, Tensor):
        return arg
    return arg.cpu().double() if arg.is_floating_point() else arg.cpu()


def _relative_error(actual: Tensor, exact: Tensor) -> float:
    largest = exact.abs().max()
    return ((actual.cpu() - exact).abs().max() / largest).item() if largest else 0


def largest_errors(record: OpRecord, device: str, dtype: torch.dtype) -> tuple[float, float]:
    """Returns the largest error of the results and that of the gradients, over all samples.

    An error is relative to the largest element of its tensor.
    """

    def with_rounded_upstream(*args: Any) -> Any:
        result = record.function(*args)
        if isinstance(result, Tensor) and result.requires_grad:
            result.register_hook(lambda upstream: upstream.to(dtype).double())
        return result

    result_errors, gradient_errors = [0.0], [0.0]
    for sample in record.samples():
        if "wild" in sample.name:  # A coordinate of 1e9 has no fractional part in float32.
            continue
        args = record.arguments(sample, device, dtype, torch.float32)
        with use_backend("python"):
            exact = results_of(
                replace(record, function=with_rounded_upstream), [*map(_as_float64_on_cpu, args)]
            )
        for name, actual in results_of(record, args).items():
            if actual.is_floating_point() and actual.numel():
                errors = result_errors if name.startswith("result") else gradient_errors
                errors.append(_relative_error(actual, exact[name]))
    return max(result_errors), max(gradient_errors)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", nargs="?", default="cpu")
    device = parser.parse_args().device
    rows = [["op: result / gradients", *map(dtype_name, _DTYPES)]]
    for op, record in op_records().items():
        # Ops whose size depends on the data only select items, so they have no rounding error.
        if not record.sized_by_values:
            pairs = [largest_errors(record, device, dtype) for dtype in _DTYPES]
            shown = 2 if record.differentiable else 1
            rows.append([op, *(" / ".join(f"{x:.1e}" for x in pair[:shown]) for pair in pairs)])
    print_table(rows)


if __name__ == "__main__":
    main()
