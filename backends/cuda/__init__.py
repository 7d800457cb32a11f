"""CUDA C++, for sm_75 and later."""

from __future__ import annotations

from functools import cache
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from cvops.backends.native import as_views, load_module
from cvops.registry import Backend


@cache
def _module() -> ModuleType:
    toolchain = "GCC and the CUDA toolkit (or set CVOPS_BUILD_CUDA=pypi to have it fetched)"
    return load_module(f"{__name__}._kernels", toolchain)


def _load(device: torch.device) -> None:
    module = _module()
    if torch.version.cuda is None or not torch.cuda.is_available():
        raise RuntimeError("torch sees no NVIDIA GPU.")
    index = torch.cuda.current_device() if device.index is None else device.index
    if problem := module.device_problem(index):
        major, minor = torch.cuda.get_device_capability(index)
        raise RuntimeError(
            f"{problem.rstrip('.')}. It was built with CUDA {module.toolkit} for "
            f"{module.architectures}. Update the driver, or reinstall cvops with "
            f"TORCH_CUDA_ARCH_LIST={major}.{minor} and a toolkit that the driver supports."
        )


def launch(kernel: str, first: Tensor, *args: Any) -> None:
    """Queues a native kernel on the current stream of its first argument's device."""
    device = first.get_device()
    # torch.cuda.current_stream would build a Stream object, for several microseconds a call.
    stream = torch._C._cuda_getCurrentRawStream(device)
    getattr(_module(), kernel)(1, device, stream, as_views((first, *args)))


def _describe() -> dict[str, str]:
    return {"toolkit": _module().toolkit, "architectures": _module().architectures}


backend = Backend("cuda", ("cuda",), priority=10, load=_load, describe=_describe)
