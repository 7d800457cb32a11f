"""Allocation of the tensors that native kernels fill."""

from __future__ import annotations

import ctypes
import mmap
from collections.abc import Sequence
from math import nan, prod

import torch
from torch import Tensor, contiguous_format

_HUGE_PAGE = 2**21
_HAS_HUGE_PAGES = hasattr(mmap, "MADV_HUGEPAGE")


def new_output(
    like: Tensor,
    shape: Sequence[int],
    layout: torch.memory_format = contiguous_format,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Returns an uninitialised tensor on the device of `like`, and by default of its dtype.

    A large CPU tensor is placed on transparent huge pages, because faulting it in by 4 KiB pages
    takes longer than most kernels take to fill it.
    """
    dtype = dtype or like.dtype
    if like.is_cpu and prod(shape) * dtype.itemsize >= 2 * _HUGE_PAGE and _HAS_HUGE_PAGES:
        return _on_huge_pages(shape, layout, dtype)
    if layout is contiguous_format:
        # torch parses `size` in two thirds of the time when it is passed by keyword.
        return like.new_empty(size=shape, dtype=dtype)
    return torch.empty(size=shape, dtype=dtype, device=like.device, memory_format=layout)


def _on_huge_pages(shape: Sequence[int], layout: torch.memory_format, dtype: torch.dtype) -> Tensor:
    # This starts from a bare storage because, in deterministic mode, `torch.empty` would touch
    # every page before `madvise` is called.
    storage = torch.UntypedStorage(prod(shape) * dtype.itemsize, device="cpu")
    skipped = -storage.data_ptr() % _HUGE_PAGE
    start = ctypes.c_void_p(storage.data_ptr() + skipped)
    length = ctypes.c_size_t((storage.nbytes() - skipped) // _HUGE_PAGE * _HUGE_PAGE)
    ctypes.pythonapi.madvise(start, length, mmap.MADV_HUGEPAGE)
    strides = torch.empty(shape, device="meta", memory_format=layout).stride()
    output = torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, shape, strides)
    fills = torch.utils.deterministic.fill_uninitialized_memory  # type: ignore[attr-defined]
    if fills and torch.are_deterministic_algorithms_enabled():
        output.fill_(nan if dtype.is_floating_point else _greatest(dtype))
    return output


def _greatest(dtype: torch.dtype) -> int:
    return 1 if dtype is torch.bool else torch.iinfo(dtype).max
