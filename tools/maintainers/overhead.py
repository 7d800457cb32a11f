"""What cvops costs before any kernel runs: `python -m cvops.tools.maintainers.overhead`. Needs torchvision."""

from __future__ import annotations

import statistics
import subprocess
import sys
import timeit
from collections.abc import Callable

import torch
from torchvision.ops import roi_align

from cvops import ms_deform_attn
from cvops.testing import Sample
from cvops.testing.records.attention.multi_scale_deform_attn import make_arguments, record
from cvops.tools.terminal import present_device_types

_IMPORTS = """from time import perf_counter as now
start = now(); import torch
middle = now(); import cvops
print(middle - start, now() - middle)"""


def _microseconds(*calls: Callable[[], object]) -> list[float]:
    """The best of interleaved rounds, so that a busy moment hurts no call more than another."""
    rounds = [[timeit.timeit(call, number=500) / 500 * 1e6 for call in calls] for _ in range(15)]
    return [min(times) for times in zip(*rounds)]


def _report_tiny_call(device: str, gradient: bool) -> None:
    tiny = make_arguments(batch=1, queries=2, points=2)
    args = record.arguments(Sample("tiny", tiny), device)
    args[0].requires_grad_(gradient)
    image = torch.randn(1, 4, 8, 8, device=device, requires_grad=gradient)
    boxes = torch.tensor([[0.0, 1, 1, 5, 5]], device=device)
    ours, theirs = _microseconds(lambda: ms_deform_attn(*args), lambda: roi_align(image, boxes, 2))
    print(
        f"tiny call on {device}{', recording a gradient' * gradient}: {ours:.1f} us, "
        f"{ours / theirs:.2f}x torchvision's roi_align ({theirs:.1f} us)"
    )


def main() -> None:
    for device in present_device_types():
        for gradient in False, True:
            _report_tiny_call(device, gradient)
    runs = [subprocess.check_output([sys.executable, "-c", _IMPORTS]).split() for _ in range(3)]
    of_torch, of_cvops = (statistics.median(map(float, times)) for times in zip(*runs))
    print(f"import cvops: {of_cvops * 1e3:.0f} ms, {of_cvops / of_torch:.1%} of import torch")


if __name__ == "__main__":
    main()
