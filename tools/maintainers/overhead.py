"""Times tiny calls beside torchvision's, to show the host's overhead. It needs torchvision.

python -m cvops.tools.maintainers.overhead
"""

from __future__ import annotations

import itertools
import statistics
import subprocess
import sys
import timeit
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torchvision import ops as torchvision

import cvops
from cvops.tools.terminal import present_device_types

_TIME_THE_IMPORTS = """from time import perf_counter as now
start = now(); import torch
middle = now(); import cvops
print(middle - start, now() - middle)"""
_CALLS, _ROUNDS = 100, 30

Op = Callable[[Tensor, Tensor], Tensor]


def _tiny_problems(device: str) -> Iterator[tuple[str, Op, Op, list[Tensor]]]:
    """Yields an op's name, cvops' and torchvision's functions, and a list of second arguments."""
    box = torch.tensor([[0.0, 1, 1, 5, 5]], device=device)
    boxes = [box.repeat(count, 1) for count in range(1, 9)]
    yield (
        "roi_align",
        lambda x, rois: cvops.roi_align(x, rois, 2, 1.0, 2, "avg", True),
        lambda x, rois: torchvision.roi_align(x, rois, 2, 1.0, 2, True),
        boxes,
    )
    yield (
        "roi_pool",
        lambda x, rois: cvops.roi_pool(x, rois, 2),
        lambda x, rois: torchvision.roi_pool(x, rois, 2),
        boxes,
    )
    weight = torch.randn(4, 4, 3, 3, device=device)
    yield (
        "deform_conv2d",
        lambda x, offset: cvops.deform_conv2d(x, offset, weight, 1, 1),
        lambda x, offset: torchvision.deform_conv2d(x, offset, weight, None, 1, 1),
        [torch.randn(1, 18, 8, 8, device=device)],
    )


def _call(op: Op, image: Tensor, others: list[Tensor]) -> Callable[[], object]:
    in_turn = itertools.cycle(others)
    return lambda: op(image, next(in_turn))


def _step(op: Op, image: Tensor, others: list[Tensor]) -> Callable[[], object]:
    image = image.detach().requires_grad_()
    grad = torch.ones_like(op(image, others[0]))
    return lambda: torch.autograd.grad(op(image, others[0]), image, grad)


def _microseconds(*calls: Callable[[], object]) -> list[float]:
    """Returns each call's best time. The calls take turns, so a busy machine slows all alike."""
    rounds = [[timeit.timeit(call, number=_CALLS) for call in calls] for _ in range(_ROUNDS)]
    return [min(times) / _CALLS * 1e6 for times in zip(*rounds)]


def _report_tiny_calls(device: str) -> None:
    image = torch.randn(1, 4, 8, 8, device=device)
    for name, ours, theirs, others in _tiny_problems(device):
        cases: dict[str, tuple[Any, ...]] = {
            "call": (_call, others[:1], nullcontext),
            "step": (_step, others[:1], nullcontext),
            "call under autocast": (_call, others[:1], partial(torch.autocast, device)),
        }
        if len(others) > 1:
            cases["call, 1 to 8 boxes"] = (_call, others, nullcontext)
        for case, (make, given, context) in cases.items():
            with context():
                mine, rival = _microseconds(make(ours, image, given), make(theirs, image, given))
            print(f"{device:5}{name:15}{case:21}{mine:7.1f}{rival:13.1f}{mine / rival:8.2f}")


def main() -> None:
    torch.set_num_threads(1)
    print(f"{'Microseconds, on one thread':41}{'cvops':>7}{'torchvision':>13}{'ratio':>8}")
    for device in present_device_types():
        _report_tiny_calls(device)
    runs = [
        subprocess.check_output([sys.executable, "-c", _TIME_THE_IMPORTS]).split() for _ in range(3)
    ]
    torch_seconds, cvops_seconds = (statistics.median(map(float, times)) for times in zip(*runs))
    share = cvops_seconds / torch_seconds
    print(f"import cvops: {cvops_seconds * 1e3:.0f} ms, {share:.1%} of import torch")


if __name__ == "__main__":
    main()
