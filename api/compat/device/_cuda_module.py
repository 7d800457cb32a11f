"""What the program finds in `torch.cuda`: a GPU, with its streams, events and statistics.

torch, Triton and cvops still find the real contents. If they were told of a GPU, they would call
its driver.
"""

from __future__ import annotations

import ctypes
import os
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial, wraps
from itertools import islice
from types import FrameType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from cvops.compat import Adapter
from cvops.compat.device._target import Target, names_cuda
from cvops.compat.device._tensors import legacy_types

_TOLD_THE_TRUTH = {"torch", "triton", "cvops"}
# Programs ask for 7.0 before they use mixed precision, and for 8.0 before they use kernels that
# exist only for CUDA, such as FlashAttention.
_CAPABILITY = 7, 0
_MEMORY_COUNTERS = (
    *("memory_allocated", "memory_reserved", "memory_cached"),
    *("max_memory_allocated", "max_memory_reserved", "max_memory_cached"),
)
_WITHOUT_EFFECT = (
    *("init", "set_stream", "ipc_collect", "set_per_process_memory_fraction"),
    *("reset_peak_memory_stats", "reset_accumulated_memory_stats"),
    *("reset_max_memory_allocated", "reset_max_memory_cached"),
)


def install(adapter: Adapter, target: Target) -> None:
    substitutes = _devices(target) | _streams(target) | _memory(target) | _random_numbers(target)
    if target.is_like_cuda:
        for name in substitutes.keys() & dir(target.module):
            substitutes[name] = _with_translated_devices(getattr(target.module, name), target)
    # Other devices' modules have functions of these names too, but with other results.
    substitutes |= _properties(target) | legacy_types(target)
    for module in torch.cuda, torch.cuda.memory, torch.cuda.random, torch.cuda.streams:
        _show_to_the_program(adapter, module, substitutes)
    markers = dict.fromkeys(("range_push", "range_pop", "mark"), _do_nothing)
    _show_to_the_program(adapter, torch.cuda.nvtx, markers | {"range": _empty_context})


def _is_the_programs(frame: FrameType) -> bool:
    return (frame.f_globals.get("__name__") or "").partition(".")[0] not in _TOLD_THE_TRUTH


def _by_caller(original: Any, substitute: Any) -> Any:
    @wraps(original)
    def function(*args: Any, **kwargs: Any) -> Any:
        return (substitute if _is_the_programs(sys._getframe(1)) else original)(*args, **kwargs)

    return function


def _show_to_the_program(adapter: Adapter, module: ModuleType, substitutes: dict[str, Any]) -> None:
    """A function is chosen by who calls it, so that torch.compile always finds the same object.

    A class is chosen by who reads it from the module, since torch also derives from its classes.
    """
    classes = {}
    for name in substitutes.keys() & vars(module).keys():
        original = vars(module)[name]
        if isinstance(original, type):
            classes[name] = original
        else:
            function = _by_caller(original, substitutes[name])
            adapter.replace(module, name, function, in_importers=False)

    class RedirectedModule(ModuleType):
        def __getattribute__(self, name: str) -> Any:
            value = super().__getattribute__(name)
            # What the program itself has assigned to the module is not an original, and stays.
            is_original = name in classes and value is classes[name]
            if is_original and _is_the_programs(sys._getframe(1)):
                return substitutes[name]
            return value

    adapter.on_uninstall(partial(setattr, module, "__class__", type(module)))
    module.__class__ = RedirectedModule


def _with_translated_devices(function: Any, target: Target) -> Any:
    def translate(value: Any) -> Any:
        # An integer may be a seed, and as an index it needs no translation.
        return value if isinstance(value, int) else target.translate(value)

    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*map(translate, args), **{k: translate(v) for k, v in kwargs.items()})

    if not isinstance(function, type):
        return call

    class Proxy(type):  # Programs also use a class in annotations and with `isinstance`.
        __call__ = staticmethod(call)

        def __instancecheck__(cls, value: object) -> bool:
            return isinstance(value, function)

    return Proxy(function.__name__, (), {})


def _do_nothing(*args: Any, **kwargs: Any) -> None:
    pass


def _empty_context(*args: Any, **kwargs: Any) -> nullcontext[None]:
    return nullcontext()


def _devices(target: Target) -> dict[str, Any]:
    """Every index names the one device. The current index is kept, since it may be a rank."""
    current = 0

    def device_count() -> int:
        if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
            return len(visible.split(","))
        return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))  # torchrun sets it.

    def set_device(device: Any) -> None:
        nonlocal current
        is_spelt_out = names_cuda(device) and not isinstance(device, int)
        index = torch.device(device).index if is_spelt_out else device
        if isinstance(index, int) and index >= 0:
            current = index

    @contextmanager
    def on_device(device: Any) -> Iterator[None]:
        before = current
        set_device(device)
        try:
            yield
        finally:
            set_device(before)

    return {
        "is_available": lambda: True,
        "device_count": device_count,
        "current_device": lambda: current,
        "set_device": set_device,
        "device": on_device,
        "device_of": _empty_context,
        "synchronize": lambda device=None: target.module.synchronize(),
        "is_bf16_supported": lambda including_emulation=True: True,
        "is_current_stream_capturing": lambda: False,
        **dict.fromkeys(_WITHOUT_EFFECT, _do_nothing),
    }


def _properties(target: Target) -> dict[str, Any]:
    def get_device_properties(device: Any = None) -> SimpleNamespace:
        if target.is_like_cuda:
            own = target.module.get_device_properties(target.translate(device))
            name, memory = own.name, own.total_memory
        else:
            name, memory = target.type, _host_memory()
        major, minor = _CAPABILITY
        processors = torch.get_num_threads()
        return SimpleNamespace(
            name=name,
            total_memory=memory,
            major=major,
            minor=minor,
            multi_processor_count=processors,
        )

    return {
        "get_device_properties": get_device_properties,
        "get_device_name": lambda device=None: get_device_properties(device).name,
        "get_device_capability": lambda device=None: _CAPABILITY,
    }


def _host_memory() -> int:
    if sys.platform == "win32":
        kilobytes = ctypes.c_ulonglong()
        ctypes.windll.kernel32.GetPhysicallyInstalledSystemMemory(ctypes.byref(kilobytes))
        return kilobytes.value * 1024
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _streams(target: Target) -> dict[str, Any]:
    """The device works in the order in which it is asked, so no stream waits for another."""

    def wait() -> None:
        target.module.synchronize()

    class Event:
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            self.seconds: float | None = None

        def record(self, stream: object = None) -> None:
            wait()
            self.seconds = time.perf_counter()

        def elapsed_time(self, end_event: Event) -> float:
            if self.seconds is None or end_event.seconds is None:
                raise RuntimeError("both events must be recorded before their elapsed time is read")
            return (end_event.seconds - self.seconds) * 1e3

        def query(self) -> bool:
            return True

        wait = synchronize = _do_nothing

    class Stream(nullcontext[None]):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__()
            self.device = torch.device(target.type)

        def record_event(self, event: Event | None = None) -> Event:
            event = event or Event()
            event.record()
            return event

        def synchronize(self) -> None:
            wait()

        def query(self) -> bool:
            wait()
            return True

        wait_stream = wait_event = _do_nothing

    default = Stream()
    return {
        "Event": Event,
        "Stream": Stream,
        "stream": _empty_context,
        "current_stream": lambda device=None: default,
        "default_stream": lambda device=None: default,
    }


def _memory(target: Target) -> dict[str, Any]:
    """torch does not count what it allocates on the host, so the counters stay at zero."""
    return {
        **dict.fromkeys(_MEMORY_COUNTERS, lambda device=None: 0),
        "memory_stats": lambda device=None: defaultdict(int),
        "memory_summary": lambda device=None, abbreviated=False: "No memory is in use on a GPU.",
        "mem_get_info": lambda device=None: (_host_memory(), _host_memory()),
        "empty_cache": getattr(target.module, "empty_cache", _do_nothing),
    }


def _random_numbers(target: Target) -> dict[str, Callable[..., Any]]:
    """These act on the generator that the program's "CUDA" tensors are drawn from."""
    random = torch.random if target.is_cpu else target.module

    def manual_seed(seed: int) -> None:
        random.manual_seed(int(seed))

    def seed() -> None:
        random.seed()

    def set_rng_state(new_state: Tensor, device: Any = "cuda") -> None:
        if new_state.shape == random.get_rng_state().shape:
            random.set_rng_state(new_state)
        else:  # It was stored from a real GPU, whose seed and offset no other generator can use.
            manual_seed(hash(tuple(new_state.tolist())))

    def set_rng_state_all(new_states: Iterable[Tensor]) -> None:
        for state in islice(new_states, 1):  # A machine without a GPU has stored an empty list.
            set_rng_state(state)

    return {
        "manual_seed": manual_seed,
        "manual_seed_all": manual_seed,
        "seed": seed,
        "seed_all": seed,
        "initial_seed": torch.initial_seed,
        "get_rng_state": lambda device="cuda": random.get_rng_state(),
        "get_rng_state_all": lambda: [random.get_rng_state()],
        "set_rng_state": set_rng_state,
        "set_rng_state_all": set_rng_state_all,
    }
