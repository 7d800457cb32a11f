"""Helpers for launchers: the Python functions that prepare tensors and start Triton kernels.

Launchers are imported on the first call of any op, so neither they nor this module import Triton.
"""

from __future__ import annotations

from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from cvops.backends.triton import IS_INTERPRETED
from cvops.registry import BackendError


class LazyKernels:
    """Stands for a module of kernels, and imports it when one of them is first named."""

    def __init__(self, module: str) -> None:
        self.module = f"cvops.backends.triton.{module}"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # Tools that inspect every object must not import Triton.
            raise AttributeError(name)
        kernel = self.__dict__[name] = getattr(import_module(self.module), name)
        return kernel


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
    """Queues a kernel on the current stream of the device of its first argument, a tensor.

    An empty grid does nothing. Only the grid's first axis may be longer than 65,535.
    """
    if 0 not in grid:
        first = args[0]
        with (torch.xpu if first.is_xpu else torch.cuda).device_of(first):
            kernel[grid](*args, **constants)


def ceil_div(count: int, block: int) -> int:
    return -(-count // block)


def block_size(count: int, most: int, least: int = 1) -> int:
    """Returns the smallest power of two that holds `count`, kept between two other such powers."""
    return max(min(1 << max(count - 1, 0).bit_length(), most), least)


def tile_shape(channels: int, features: Tensor, has_atomics: bool) -> tuple[int, int]:
    """Returns the rows and the channels of a tile in which a program moves rows of a tensor.

    With fewer rows than threads, Triton lets each thread load what belongs to its row, instead of
    passing it through shared memory.
    """
    # A thread loads up to 16 bytes at a time, and adds up to four floats atomically.
    channels_per_thread = 4 if has_atomics else 16 // features.itemsize
    block = block_size(channels, 128)
    return min(128 * channels_per_thread // block, 64), block


def dot_precision(operand: Tensor) -> str:
    """Returns `tl.dot`'s `input_precision`, which is TF32 only if torch's own products use it."""
    if operand.dtype is not torch.float32 or not operand.is_cuda or torch.version.hip:
        return "ieee"  # Most AMD GPUs have no TF32, and torch's setting is for CUDA devices.
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee"


def dtype_refusal(*tensors: Tensor | None) -> str | None:
    """Returns why no Triton kernel takes these tensors' dtypes, or None."""
    for tensor in tensors:
        if tensor is None:
            continue
        if tensor.dtype is torch.float64:
            return "it takes float32, float16 and bfloat16, not float64"
        if IS_INTERPRETED and tensor.dtype is torch.bfloat16:
            return "Triton's interpreter computes wrong results in bfloat16"
    return None


def atomics_refusal() -> str | None:
    """Returns why an op that adds floats atomically cannot run now, or None."""
    if torch.are_deterministic_algorithms_enabled():
        return "it adds gradients atomically, in no fixed order, and deterministic mode is on"
    return None


def zeros_for_atomics(like: Tensor) -> Tensor:
    """Returns a contiguous float32 tensor of that shape, for a backward kernel to add to."""
    if reason := atomics_refusal():  # The mode was turned on after the forward pass.
        raise BackendError(f"the triton backend cannot run this backward pass: {reason}")
    return like.new_zeros(like.shape, dtype=torch.float32)
