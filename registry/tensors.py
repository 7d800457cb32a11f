"""Questions about a tensor that the registry and the backends must answer alike."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from cvops.registry.torch_internals import can_read, reshaped

__all__ = [
    "Outline",
    "autocast_dtype",
    "can_read",
    "common_dtype",
    "descending_argsort",
    "in_format",
    "in_nearest_format",
    "memory_format_of",
    "reshaped",
    "unknown_size",
    "unknown_sizes_from",
    "widened",
]


def widened(tensor: Tensor) -> Tensor:
    """Converts to the dtype of coordinates and sums, which is at least float32."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    """Returns autocast's dtype if it is on for the tensor's device."""
    kind = "cuda" if tensor.is_cuda else tensor.device.type  # Reading a device's type is slow.
    is_on = (kind == "cuda" or torch.amp.is_autocast_available(kind)) and torch.is_autocast_enabled(
        kind
    )
    return torch.get_autocast_dtype(kind) if is_on else None


def common_dtype(first: Tensor, second: Tensor) -> torch.dtype:
    """Returns the dtype that holds two sets of coordinates without rounding either."""
    return torch.float64 if torch.float64 in (first.dtype, second.dtype) else torch.float32


def memory_format_of(tensor: Tensor) -> torch.memory_format:
    """The dense layout nearest to that of a feature map, which its gradient should have.

    A map of one pixel is both. It counts as contiguous, since compilers are free to change the
    strides of axes of length 1.
    """
    strides = tensor.stride()
    if len(strides) in (4, 5) and strides[1] == 1:
        _, channels, *sides = tensor.shape
        if channels > 1 and math.prod(sides) > 1:
            return torch.channels_last if len(sides) == 2 else torch.channels_last_3d
    return torch.contiguous_format


def in_format(tensor: Tensor, layout: torch.memory_format) -> Tensor:
    if layout is torch.contiguous_format:
        return tensor.contiguous()  # a keyword takes longer to parse than all the rest
    return tensor.contiguous(memory_format=layout)


def in_nearest_format(tensor: Tensor) -> Tensor:
    if tensor.is_contiguous():
        return tensor
    return tensor.contiguous(memory_format=memory_format_of(tensor))


def descending_argsort(scores: Tensor) -> Tensor:
    """A stable sort, so ties keep their order. NaN counts as minus infinity."""
    keys = scores.detach().nan_to_num(-math.inf, math.inf, -math.inf)
    return keys.sort(stable=True, dim=0, descending=True)[1]


_size_source: ContextVar[Callable[[], Any] | None] = ContextVar("size_source", default=None)


def unknown_size() -> torch.SymInt:
    """Returns a size that depends on the data, for the `output` of a `sized_by_values` op."""
    return (_size_source.get() or torch.library.get_ctx().new_dynamic_size)()


@contextmanager
def unknown_sizes_from(source: Callable[[], Any]) -> Iterator[None]:
    """Lets an op's `output` run outside a fake kernel, where torch offers no unknown size."""
    token = _size_source.set(source)
    try:
        yield
    finally:
        _size_source.reset(token)


class Outline:
    """A tensor's shape, dtype, device and layout, for a backward pass that needs no values."""

    __slots__ = "channels_last", "device", "dtype", "shape"

    def __init__(self, tensor: Tensor) -> None:
        self.shape, self.dtype, self.device = tensor.shape, tensor.dtype, tensor.device
        self.channels_last = memory_format_of(tensor) is not torch.contiguous_format

    def unset(self) -> Tensor:
        """Returns a tensor of this outline. It takes the memory of one uninitialised pixel."""
        strides = [0] * len(self.shape)
        if self.channels_last:
            strides[1] = 1
        return torch.empty_strided(self.shape, strides, dtype=self.dtype, device=self.device)

    def zeros(self) -> Tensor:
        pixel = (self.shape[1], *[1] * (len(self.shape) - 2)) if self.channels_last else ()
        return torch.zeros(pixel, dtype=self.dtype, device=self.device).expand(self.shape)
