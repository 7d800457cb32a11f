"""The Python side of the boundary with the native modules; common/bind.h is the other side."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

# Equal to kInterfaceVersion in common/kernel.h.
_INTERFACE_VERSION = 3
# In the order of Dtype in common/tensor.h.
_DTYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int32)
_DTYPE_CODES = {dtype: code for code, dtype in enumerate(_DTYPES)}

# A backend's `launch(kernel, *arguments)`.
Launch = Callable[..., None]


def load_module(name: str, toolchain: str) -> ModuleType:
    """Imports a native module, or raises an `ImportError` that gives the cause and the cure."""
    cure = f"Install {toolchain}, then reinstall cvops with `pip install --no-cache-dir`."
    try:
        module = importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise ImportError(f"cvops was installed without it. {cure}") from error
    except ImportError as error:
        raise ImportError(f"{error}. {cure}") from error
    if module.interface_version != _INTERFACE_VERSION:
        raise ImportError(f"{module.__file__} is from another version of cvops. {cure}")
    return module


def as_views(args: tuple[Any, ...]) -> list[Any]:
    """Replaces each tensor by a plain view. The caller must keep the tensors alive."""
    return [
        (arg.data_ptr(), _DTYPE_CODES[arg.dtype], arg.shape, arg.stride())
        if isinstance(arg, Tensor)
        else arg
        for arg in args
    ]


def working_dtype(features: Tensor) -> torch.dtype:
    """That of coordinates and sums; `Working` in common/tensor.h."""
    return torch.float64 if features.dtype == torch.float64 else torch.float32


def as_dense(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    # A needless `to` costs a microsecond.
    return (tensor if tensor.dtype == dtype else tensor.to(dtype)).contiguous()


def as_aligned(tensor: Tensor, layout: torch.memory_format = torch.contiguous_format) -> Tensor:
    """Dense, and starting where a 16-byte load can."""
    tensor = tensor.contiguous(memory_format=layout)
    return tensor.clone(memory_format=layout) if tensor.data_ptr() % 16 else tensor


def as_geometry(features: Tensor, *tensors: Tensor) -> list[Tensor]:
    """Contiguous tensors in one dtype that kernels take: the features', or their working dtype."""
    dtype = features.dtype
    for tensor in tensors:
        if tensor.dtype != dtype:
            dtype = torch.promote_types(dtype, torch.float32)
            return [each.to(dtype).contiguous() for each in tensors]
    return [each.contiguous() for each in tensors]


def double_backward_of_linear(forward: Callable[..., Tensor]) -> Callable[..., list[Tensor | None]]:
    """For an op that is linear in its one differentiable argument, and so is its own."""
    return lambda cotangents, grad, input, *rest: [forward(cotangents[0], *rest[:-1]), None]
