"""Measures the time and the memory that a call takes."""

from __future__ import annotations

import ctypes
import platform
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

_MIN_CALLS, _MAX_CALLS, _ENOUGH_SECONDS = 3, 40, 1.0
_PROFILED_CALLS = 10
_PEAK_RESET = Path("/proc/self/clear_refs")


def forward_and_step(
    function: Callable[..., Any], args: list[Any]
) -> dict[str, Callable[[], object]]:
    """Returns the calls to time: "forward", and "step" too if there is a backward pass."""
    inputs = [arg for arg in args if isinstance(arg, Tensor) and arg.requires_grad]
    phases: dict[str, Callable[[], object]] = {"forward": torch.no_grad()(lambda: function(*args))}
    if inputs and (result := function(*args)).requires_grad:
        upstream = torch.randn_like(result)
        phases["step"] = lambda: torch.autograd.grad(
            function(*args), inputs, upstream, allow_unused=True
        )
    return phases


def wall_ms(call: Callable[[], object], device: torch.device) -> float:
    """Returns the median time until the device has finished, after one call to warm up."""
    synchronize = getattr(torch, device.type).synchronize
    call()
    synchronize()
    times: list[float] = []
    while len(times) < _MIN_CALLS or (len(times) < _MAX_CALLS and sum(times) < _ENOUGH_SECONDS):
        start = time.perf_counter()
        call()
        synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e3


def busy_ms(call: Callable[[], object]) -> float:
    """Returns the mean time that a CUDA device spends in the call's kernels and copies."""
    activities = [torch.profiler.ProfilerActivity.CUDA]
    profile = torch.profiler.profile(activities=activities)
    # This silences a warning. It is set here because older torch has no such argument.
    profile.acc_events = True
    with profile:
        for _ in range(_PROFILED_CALLS):
            call()
        torch.cuda.synchronize()
    on_gpu = [e for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    return sum(event.device_time for event in on_gpu) / _PROFILED_CALLS / 1e3


def peak_mib(call: Callable[[], object], device: torch.device) -> float | None:
    """Returns the most memory that the call holds at once, or None if that cannot be measured."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        call()
        return (torch.cuda.max_memory_allocated(device) - before) / 2**20
    if device.type != "cpu" or platform.libc_ver()[0] != "glibc" or not _PEAK_RESET.exists():
        return None
    # Freed pages go back to the system first. Reusing them would not raise the resident size.
    ctypes.CDLL(None).malloc_trim(0)
    _PEAK_RESET.write_text("5")  # This is Linux's code for resetting the peak resident size.
    before = _resident_peak_kib()
    call()
    return (_resident_peak_kib() - before) / 2**10


def _resident_peak_kib() -> int:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
