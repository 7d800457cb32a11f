"""Timing a call on any device."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable

import torch

_MIN_CALLS, _MAX_CALLS, _ENOUGH_SECONDS = 3, 200, 1.0
_PROFILED_CALLS = 10


def wall_ms(call: Callable[[], object], device: torch.device) -> float:
    """The median time from the call until the device has finished, after one call to warm up."""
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
    """The mean time that a CUDA device spends in the call's kernels and copies."""
    activities = [torch.profiler.ProfilerActivity.CUDA]
    with torch.profiler.profile(activities=activities, acc_events=True) as profile:
        for _ in range(_PROFILED_CALLS):
            call()
        torch.cuda.synchronize()
    on_gpu = [e for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    return sum(event.device_time for event in on_gpu) / _PROFILED_CALLS / 1e3


def peak_mib(call: Callable[[], object], device: torch.device) -> float:
    """The most CUDA memory that the call holds at once."""
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    call()
    return (torch.cuda.max_memory_allocated(device) - before) / 2**20
