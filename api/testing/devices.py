"""Which devices this machine has, and pytest parameters that skip the rest with the reason."""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch

from cvops.registry import backends
from cvops.registry.torch_internals import start_lazy_device

# torch's lazy device needs no hardware, and takes the path of any device without native kernels.
# It has no real strides and no autocast, so it suits tests of forward and backward parity alone.
_KNOWN_TYPES = ("cpu", "cuda", "npu", "musa", "xpu", "mps", "lazy")
_SERVED_TYPES = [each for backend in backends().values() for each in backend.device_types or ()]
DEVICE_TYPES = tuple(dict.fromkeys([*_KNOWN_TYPES, *_SERVED_TYPES]))
"""The device types that cvops knows of, and those that an installed backend serves."""
_VENDOR_PACKAGES = {"npu": "torch_npu", "musa": "torch_musa"}


@cache
def why_unavailable(device_type: str) -> str | None:
    """Why tensors cannot be put on this type of device here, or None once it is ready for them."""
    if device_type == "lazy":
        return None if start_lazy_device() else "this release of torch has no lazy device"
    if package := _VENDOR_PACKAGES.get(device_type):
        if importlib.util.find_spec(package) is None:
            return f"{package} is not installed"
        importlib.import_module(package)
    module: Any = getattr(torch, device_type, None)
    if not hasattr(module, "is_available"):
        return f"this torch has no {device_type} support"
    return None if module.is_available() else f"torch sees no {device_type} device"


def float_dtypes(device_type: str) -> list[torch.dtype]:
    """The dtypes that ops take and that the device has."""
    narrow = [torch.float32, torch.float16, torch.bfloat16]
    return narrow if device_type in ("mps", "npu", "musa") else [torch.float64, *narrow]


def backends_for(device_type: str) -> list[str]:
    """The names of the backends that should serve a type of device, best first."""
    return [name for name, backend in backends().items() if backend.serves(device_type)]


def requires_device(device_type: str) -> Any:
    """A pytest marker that skips a test, with the reason, on a machine without the device."""
    import pytest

    reason = why_unavailable(device_type)
    skip_if: Any = pytest.mark.skipif  # Its annotations allow no keyword of our own.
    return skip_if(reason is not None, reason=reason or "", device=device_type)


def device_params(device_types: Sequence[str] = DEVICE_TYPES) -> list[Any]:
    """Returns the values for `pytest.mark.parametrize("device", ...)`.

    A device that this machine lacks is skipped, with the reason.
    """
    import pytest

    return [pytest.param(each, marks=requires_device(each)) for each in device_types]


def backend_params(device_types: Sequence[str] = DEVICE_TYPES) -> list[Any]:
    """Returns the values for `pytest.mark.parametrize("device, backend", ...)`.

    There is one for each backend of each device. A backend that fails to load on a device that is
    present is not skipped: its tests fail.
    """
    import pytest

    return [
        pytest.param(each, backend, marks=requires_device(each))
        for each in device_types
        for backend in backends_for(each)
    ]
