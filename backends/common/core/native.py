"""Helpers for launchers: the Python functions that prepare tensors and call native kernels."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, float32, float64, get_num_threads

from cvops.backends import cpu, cuda
from cvops.registry.torch_internals import current_raw_stream


def register(op: str, *kernels: Any, **named_kernels: Any) -> None:
    """Registers the same launchers with the CPU and the CUDA backend. See `Backend.register`."""
    for package in cpu, cuda:
        package.backend.register(op, *kernels, **named_kernels)


def planned(op: str, is_brief: Callable[..., bool] | None = None) -> Callable[..., Any]:
    """Returns a function that runs the op's plan (plan.h) on its first tensor's device.

    On the CPU, `is_brief(*args)` says whether the call will end within microseconds. Such a call
    avoids AVX-512, which lowers some processors' clock for much longer than that.
    """

    def run(*args: Any) -> Any:
        first = args[0]
        if first.is_cuda:
            library, device = cuda.library(), first.get_device()
            return library.run(library.ops[op].place, 1, device, current_raw_stream(device), args)
        library = cpu.library_for_brief_calls() if is_brief and is_brief(*args) else cpu.library()
        # The CPU's libraries list the same ops in the same order.
        call = library.ops[op].place, get_num_threads(), 0, 0, args
        outputs = library.run(*call)
        return cpu.library_for("baseline").run(*call) if outputs is NotImplemented else outputs

    return run


def launch(kernel: str, *tensors: Any, **options: Any) -> tuple[int, ...]:
    """Runs a native kernel on the first tensor's device, and returns its declared results.

    On CUDA the kernel is queued on the current stream. On the CPU it uses torch's number of
    threads.
    """
    first = tensors[0]
    if first.is_cuda:
        device = first.get_device()
        stream = current_raw_stream(device)
        return cuda.library().launch(kernel, 1, device, stream, tensors, options)
    library = cpu.library_for("baseline") if first.dtype is float64 else cpu.library()
    return library.launch(kernel, get_num_threads(), 0, 0, tensors, options)


def working_dtype(features: Tensor) -> torch.dtype:
    """Returns the dtype in which kernels keep coordinates and sums (`Working` in tensor.h)."""
    return float64 if features.dtype is float64 else float32


def as_dense(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns the tensor contiguous and in `dtype`, with a copy only if one is needed."""
    # The dtype is tested first because even a `to` that does nothing costs a microsecond.
    return (tensor if tensor.dtype == dtype else tensor.to(dtype)).contiguous()


def as_indices(indices: Tensor) -> Tensor:
    """Returns a contiguous int32 or int64 tensor, as `Indices` in indices.h reads it."""
    return as_dense(indices, torch.int32 if indices.dtype is torch.int32 else torch.int64)


def as_portable(tensor: Tensor) -> Tensor:
    """Returns the tensor contiguous, and in a dtype that the kernels of portable.h take.

    On the CPU, 16-bit floats become float32. On CUDA the dtype stays.
    """
    return as_dense(tensor, working_dtype(tensor)) if tensor.is_cpu else tensor.contiguous()


def as_aligned(tensor: Tensor) -> Tensor:
    """Returns the tensor contiguous, and aligned for 16-byte loads."""
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


def double_backward_of_linear(forward: Callable[..., Tensor]) -> Callable[..., list[Tensor | None]]:
    """Returns the double backward of an op that is linear in its one differentiable argument.

    The backward pass of such an op is its transpose, so the derivative of that is the op itself.
    """

    def double_backward(cotangents: Any, grad: Tensor, input: Tensor, *rest: Any) -> Any:
        *others, _needs = rest
        return [forward(cotangents[0], *others), None]

    return double_backward
