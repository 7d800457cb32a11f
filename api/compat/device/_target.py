"""The device that stands in for CUDA, and which arguments name CUDA."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch

from cvops.compat import Adapter


def names_cuda(device: object) -> bool:
    """Whether it is "cuda", "cuda:1", such a `torch.device`, or the index of a GPU."""
    if isinstance(device, str):
        return device.partition(":")[0] == "cuda"
    if isinstance(device, torch.device):
        return device.type == "cuda"
    return isinstance(device, int) and not isinstance(device, bool)


class Target:
    """A type of device that this machine has.

    Attributes:
        module: its counterpart of `torch.cuda`, such as `torch.mps`.
        is_like_cuda: whether it has numbered devices and streams of its own, as XPUs and NPUs do.
    """

    def __init__(self, device_type: str) -> None:
        self.type = device_type
        if not hasattr(getattr(torch, device_type, None), "device_count"):
            raise RuntimeError(
                f"cvops: --device {device_type}: torch knows no such device. Name cpu, mps or xpu, "
                "or install the package that adds this device to torch."
            )
        self.module = getattr(torch, device_type)
        if not self.module.device_count():
            raise RuntimeError(
                f"cvops: --device {device_type}: torch {torch.__version__} finds no "
                f"{device_type} device on this machine. --device cpu works everywhere."
            )
        self.is_cpu = device_type == "cpu"
        self.is_like_cuda = not self.is_cpu and hasattr(self.module, "Stream")

    def translate(self, device: Any) -> Any:
        """Returns the device that stands in for a CUDA device. Any other value stays as it is."""
        if not names_cuda(device):
            return device
        if not self.is_like_cuda:
            return torch.device(self.type)
        index = device if isinstance(device, int) else torch.device(device).index
        return torch.device(self.type, index)


def rewrite_arguments(
    adapter: Adapter, owner: Any, name: str, rewrite: Callable[[dict[str, Any]], None]
) -> None:
    """Has `rewrite` edit the arguments of each call of a Python function, by name."""
    original = getattr(owner, name)
    signature = inspect.signature(original)

    @wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        call.apply_defaults()
        rewrite(call.arguments)
        return original(*call.args, **call.kwargs)

    adapter.replace(owner, name, wrapper, in_importers=False)
