"""What these scripts share: a model's results, gradients and time, with cvops and without.

Each runs from a clone of its project, with random weights: `cvops run python PATH/NAME.py`.
Add `--time` for the median times.
"""

from __future__ import annotations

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

    def step() -> tuple[Tensor, Tensor]:
        torch.manual_seed(1)
        model.zero_grad()
        result = run()
        result.backward(torch.randn_like(result))
        gradients = [x.grad.flatten() for x in model.parameters() if x.grad is not None]
        return result.detach(), torch.cat(gradients)

    with record_kernels() as calls:
        ours = step()
    assert calls and all(each.isfinite().all() for each in ours), f"{name} failed"
    print(f"{name}: {len(calls)} calls of cvops' kernels")
    if plain:
        with plain(), record_kernels() as calls:
            theirs = step()
        assert not calls, "the plain version ran on cvops"
        errors = [
            ((a - b).double().norm() / b.double().norm()).item() for a, b in zip(ours, theirs)
        ]
        print(f"  relative difference: {errors[0]:.0e} in results, {errors[1]:.0e} in gradients")
        assert errors[0] < 1e-4 and errors[1] < 1e-2
    if "--time" in sys.argv:
        for title, function in ("forward", torch.no_grad()(run)), ("forward and backward", step):
            report_times(title, function, plain) if plain else report_share(title, function)


def report_share(title: str, function: Callable[[], object]) -> None:
    """For a model that cannot run without cvops."""

    def is_ours(event: Any) -> bool:
        return event is not None and ("cvops" in event.name or is_ours(event.cpu_parent))

    times, shares = [], []
    for _ in range(6):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            start = time.perf_counter()
            function()
            times.append(time.perf_counter() - start)
        ours = sum(event.self_cpu_time_total for event in profile.events() if is_ours(event))
        shares.append(ours / 1e6 / times[-1])
    seconds, share = (statistics.median(each[1:]) for each in (times, shares))
    print(f"  {title}: {seconds:.2f} s, {share:.1%} of it in cvops")


def report_times(title: str, function: Callable[[], object], plain: Plain) -> None:
    """The two take turns, so that a busy machine slows both."""
    times: list[list[float]] = [[], []]
    contexts: list[Plain] = [plain, nullcontext]
    for _ in range(6):
        for seconds, context in zip(times, contexts):
            with context():
                start = time.perf_counter()
                function()
                seconds.append(time.perf_counter() - start)
    before, after = (statistics.median(each[1:]) for each in times)
    print(f"  {title}: {before:.2f} s without cvops, {after:.2f} s with, {before / after:.2f}x")
