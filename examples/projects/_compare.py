"""What these scripts share: a model's results, gradients and time, with cvops and without.

They are the method behind the whole models in docs/benchmarks.md, and time a model alone. To check
that a project runs by its own entry point, use `python -m cvops.tools.maintainers.projects`.

Each runs from a clone of its project, with random weights: `cvops run python PATH/NAME.py`.
Add `--time` for the median times, and `--cuda` for a GPU. Started without `cvops run`, a script
only times the project on the extension that it has built itself.
"""

from __future__ import annotations

import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from cvops.compat import torchvision
from cvops.testing import record_kernels

Plain = Callable[[], AbstractContextManager[Any]]

DEVICE = "cuda" if "--cuda" in sys.argv else "cpu"
_ROUNDS = 15 if DEVICE == "cuda" else 5

sys.path.insert(0, "")  # the clone
torch.manual_seed(0)


def originals(*places: tuple[Any, str]) -> Plain:
    """Puts a project's own functions back where a hook has replaced them."""

    def restored() -> AbstractContextManager[Any]:
        stack = ExitStack()
        for holder, name in places:
            stack.enter_context(mock.patch.object(holder, name, getattr(holder, name).__wrapped__))
        return stack

    return restored


@contextmanager
def without_torchvision_hook() -> Iterator[None]:
    torchvision.uninstall()
    yield
    torchvision.install()


def unsettle(model: nn.Module) -> Any:
    """Layers that start at zero hide gradients, and sample on the kinks between pixels."""
    for parameter in model.parameters():
        if parameter.is_floating_point() and not parameter.any():
            nn.init.normal_(parameter, std=0.02)
    return model


def predict(name: str, run: Callable[[], object]) -> None:
    with torch.no_grad(), record_kernels() as calls:
        run()
    assert calls, f"{name} did not reach cvops"
    print(f"{name} predicted with {', '.join(sorted({call.op for call in calls}))}")
    if "--time" in sys.argv:
        report_share("prediction", torch.no_grad()(run))


def compare(name: str, model: nn.Module, run: Callable[[], Tensor], plain: Plain | None) -> None:
    """`run` calls the model. Inside `plain()`, it runs on the project's own PyTorch code."""

    @torch.backends.cudnn.flags(enabled=True, allow_tf32=False)
    def step() -> tuple[Tensor, Tensor]:
        torch.manual_seed(1)
        model.zero_grad()
        result = run()
        result.backward(torch.randn_like(result))
        gradients = [x.grad.flatten() for x in model.parameters() if x.grad is not None]
        return result.detach(), torch.cat(gradients)

    def train() -> None:
        model.zero_grad()
        result = run()
        result.backward(torch.ones_like(result))

    model.to(DEVICE)
    phases: dict[str, Callable[[], object]] = {
        "forward": torch.no_grad()(run),
        "forward and backward": train,
    }
    if "CVOPS_RUN_WITHOUT" not in os.environ:
        for title, function in phases.items():
            print(f"{name}, {title}: {median_ms(function):.1f} ms on its own extension")
        return
    with record_kernels() as calls:
        ours = step()
    assert calls and all(each.isfinite().all() for each in ours), f"{name} failed"
    print(f"{name}: {len(calls)} calls of cvops' kernels")
    for title, function in phases.items() if "--time" in sys.argv else ():
        report_times(title, function, plain) if plain else report_share(title, function)
    if plain:
        with plain(), record_kernels() as calls:
            theirs = step()
        assert not calls, "the plain version ran on cvops"
        errors = [
            ((a - b).double().norm() / b.double().norm()).item() for a, b in zip(ours, theirs)
        ]
        print(f"  relative difference: {errors[0]:.0e} in results, {errors[1]:.0e} in gradients")
        assert errors[0] < 1e-4 and errors[1] < 1e-2


def time_ms(function: Callable[[], object]) -> float:
    synchronize = getattr(torch, DEVICE).synchronize
    synchronize()
    start = time.perf_counter()
    function()
    synchronize()
    return (time.perf_counter() - start) * 1e3


def median_ms(function: Callable[[], object]) -> float:
    function()
    return statistics.median(time_ms(function) for _ in range(_ROUNDS))


def report_share(title: str, function: Callable[[], object]) -> None:
    """For a model that cannot run without cvops. On a GPU, the share is that of its kernels."""

    def is_ours(event: Any) -> bool:
        return event is not None and ("cvops" in event.name or is_ours(event.cpu_parent))

    whole = median_ms(function)
    activity = getattr(torch.profiler.ProfilerActivity, DEVICE.upper())
    with torch.profiler.profile(activities=[activity]) as profile:
        profiled = time_ms(function)
    ours = [event for event in profile.events() if is_ours(event)]
    if DEVICE == "cuda":
        share = sum(event.device_time for event in ours) / 1e3 / whole
    else:
        share = sum(event.self_cpu_time_total for event in ours) / 1e3 / profiled
    print(f"  {title}: {whole:.1f} ms, {share:.1%} of it in cvops")


def report_times(title: str, function: Callable[[], object], plain: Plain) -> None:
    """The two take turns, so that a busy machine slows both."""
    times: list[list[float]] = [[], []]
    contexts: list[Plain] = [plain, nullcontext]
    for _ in range(1 + _ROUNDS):
        for own, context in zip(times, contexts):
            with context():
                own.append(time_ms(function))
    before, after = (statistics.median(each[1:]) for each in times)
    print(f"  {title}: {before:.1f} ms without cvops, {after:.1f} with, {before / after:.2f}x")
