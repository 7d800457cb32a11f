"""Mixed precision that is meant for a GPU: autocast and GradScaler."""

from __future__ import annotations

from functools import wraps
from typing import Any

import torch
from torch import Tensor

from cvops.compat import Adapter
from cvops.compat.device._target import Target, names_cuda, rewrite_arguments
from cvops.compat.device._tensors import wrap_builtin


def install(adapter: Adapter, target: Target) -> None:
    def translate(arguments: dict[str, Any]) -> None:
        for name in arguments.keys() & {"device", "device_type"}:
            if names_cuda(arguments[name]):
                arguments[name] = target.type

    rewrite_arguments(adapter, torch.amp.GradScaler, "__init__", translate)
    rewrite_arguments(adapter, torch.amp, "custom_fwd", translate)
    rewrite_arguments(adapter, torch.amp, "custom_bwd", translate)
    _redirect_autocast(adapter, target)
    if target.is_cpu:
        for name in "batch_norm", "group_norm", "instance_norm", "layer_norm":
            wrap_builtin(adapter, torch, name, _normalize_in_float32)


def _redirect_autocast(adapter: Adapter, target: Target) -> None:
    """On the CPU, a region that asks for CUDA's autocast casts to float32.

    The CPU's own autocast would leave sums, exponentials and softmax in 16 bits, where CUDA's
    widens them, and so could overflow. Most CPUs are also many times slower in float16. Merely
    turning autocast off would break the programs that rely on it to mix dtypes.
    """
    original = torch.autocast.__init__

    @wraps(original)
    def initialize(
        self: Any,
        device_type: str,
        dtype: torch.dtype | None = None,
        enabled: bool = True,
        cache_enabled: bool | None = None,
    ) -> None:
        if names_cuda(device_type):
            device_type = target.type
            dtype = torch.float32 if target.is_cpu else dtype or torch.get_autocast_dtype("cuda")
        # Checkpointing and `custom_bwd` also come here, to enter such a region a second time.
        widens = (
            device_type == "cpu" and (dtype or torch.get_autocast_dtype("cpu")) is torch.float32
        )
        # The constructor refuses float32, although the casts themselves can use it.
        original(self, device_type, torch.bfloat16 if widens else dtype, enabled, cache_enabled)
        if widens:
            self.fast_dtype = torch.float32

    adapter.replace(torch.autocast, "__init__", initialize)


def _normalize_in_float32(original: Any, /, *args: Any, **kwargs: Any) -> Tensor:
    """The CPU's autocast passes these by, so a 16-bit layer would refuse its float32 input."""
    if not (torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") is torch.float32):
        return original(*args, **kwargs)

    def widen(value: Any) -> Any:
        is_narrow = isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16)
        return value.float() if is_narrow else value

    wide = [widen(each) for each in args]
    result = original(*wide, **{name: widen(each) for name, each in kwargs.items()})
    if original.__name__ in ("batch_norm", "instance_norm"):
        # After the input, weight and bias come the running statistics, which the op has updated.
        for statistic, updated in zip(args[3:5], wide[3:5]):
            if updated is not statistic:
                statistic.data.copy_(updated)
    return result
