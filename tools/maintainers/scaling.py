"""Prints how much faster all CPU threads are than one, for a batch of one image.

python -m cvops.tools.maintainers.scaling
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cvops.tools.timing import forward_and_step, wall_ms
from cvops.tools.workloads import all_workloads

_WORKLOADS = "attn_encoder", "roi_align_box", "dcn_v1_c3", "dcn_v2_c4"
_ROUNDS = 3


def first_image(args: list[Any]) -> list[Any]:
    """Cuts the batch down to its first image, and keeps only the boxes of that image."""

    def cut(arg: Any) -> Any:
        if not isinstance(arg, Tensor) or not arg.is_floating_point():
            return arg
        if len(arg) == len(args[0]):
            return arg[:1].detach().clone().requires_grad_()
        return arg if arg.requires_grad else arg[arg[:, 0] == 0]

    return [cut(arg) for arg in args]


def _ms_on(threads: int, call: Callable[[], object]) -> float:
    torch.set_num_threads(threads)
    return wall_ms(call, torch.device("cpu"))


def _report(name: str, call: Callable[[], object], threads: int) -> None:
    """Prints the best times. The two thread counts take turns, so a busy machine slows both."""
    rounds = [(_ms_on(1, call), _ms_on(threads, call)) for _ in range(_ROUNDS)]
    serial, threaded = (min(times) for times in zip(*rounds))
    speed_up = serial / threaded
    print(f"{name}: {serial:.1f} ms, and {threaded:.2f} on {threads} threads: {speed_up:.1f}x")


def main() -> None:
    threads, workloads = torch.get_num_threads(), all_workloads()
    for name in _WORKLOADS:
        torch.manual_seed(0)
        args = first_image(workloads[name].enlarged(1))
        for phase, call in forward_and_step(workloads[name].function, args).items():
            _report(f"{name} {phase}", call, threads)
    matrix = torch.randn(2048, 2048)
    _report("torch.mm", partial(torch.mm, matrix, matrix), threads)


if __name__ == "__main__":
    main()
