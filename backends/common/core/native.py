"""What the launchers of both native backends are written with."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, float32, float64, get_num_threads

from cvops.backends import cpu, cuda
from cvops.registry.tensors import in_format
from cvops.registry.torch_internals import current_raw_stream


def register(op: str, *kernels: Any, **named_kernels: Any) -> None:
    """`Backend.register` for both native backends."""
    for package in cpu, cuda:
        package.backend.register(op, *kernels, **named_kernels)


def launch(kernel: str, *tensors: Any, **options: Any) -> tuple[int, ...]:
    """Runs a native kernel on the first tensor's device, and returns its declared results.

    On CUDA it is queued on the current stream, and on the CPU it has torch's number of threads.
    """
    return launch_packed(kernel, tensors, options)


def launch_packed(
    kernel: str, tensors: tuple[Any, ...], options: dict[str, Any], is_brief: bool = False
) -> tuple[int, ...]:
    """`is_brief` says that the kernel will end within microseconds."""
    first = tensors[0]
    if first.is_cuda:
        device = first.get_device()
        stream = current_raw_stream(device)
        return cuda.library().launch(kernel, 1, device, stream, tensors, options)
    if first.dtype is float64:
        library = cpu.library_for("baseline")
    else:
        library = cpu.library_for_brief_calls() if is_brief else cpu.library()
    return library.launch(kernel, get_num_threads(), 0, 0, tensors, options)


def working_dtype(features: Tensor) -> torch.dtype:
    """That of coordinates and sums; `Working` in tensor.h."""
    return float64 if features.dtype is float64 else float32


def as_dense(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    # A needless `to` costs a microsecond.
    return (tensor if tensor.dtype == dtype else tensor.to(dtype)).contiguous()


def as_indices(indices: Tensor) -> Tensor:
    """For `Indices` in indices.h."""
    return as_dense(indices, torch.int32 if indices.dtype is torch.int32 else torch.int64)


def as_portable(tensor: Tensor) -> Tensor:
    """Dense, in a dtype of portable.h's kernels."""
    return as_dense(tensor, working_dtype(tensor)) if tensor.is_cpu else tensor.contiguous()


def as_aligned(tensor: Tensor, layout: torch.memory_format = torch.contiguous_format) -> Tensor:
    """Dense, and starting where a 16-byte load can."""
    tensor = in_format(tensor, layout)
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

    def double_backward(cotangents: Any, grad: Tensor, input: Tensor, *rest: Any) -> Any:
        *others, _needs = rest
        return [forward(cotangents[0], *others), None]

    return double_backward
