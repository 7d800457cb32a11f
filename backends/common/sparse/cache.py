"""Keeps the tensors derived from a rulebook, for the other layers and passes that use it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from cvops.registry.constants import memo_of
from cvops.registry.torch_internals import current_raw_stream


def _cache_of(table: Tensor) -> dict[Hashable, Tensor]:
    """Each stream has its own, as it would not wait for another stream to fill a tensor.

    Unless the rulebook is a constant, the cache is a new one that nothing keeps.
    """
    if (memo := memo_of(table)) is None:
        return {}
    stream = current_raw_stream(table.get_device()) if table.is_cuda else None
    return memo.setdefault(("stream", stream), {})


def _has_values(derived: Tensor) -> bool:
    """A tensor in a CUDA graph has none until the graph is replayed."""
    return not (derived.is_cuda and torch.cuda.is_current_stream_capturing())


def cached(table: Tensor, name: Hashable, build: Callable[[], Tensor]) -> Tensor:
    cache = _cache_of(table)
    if name in cache:
        return cache[name]
    if _has_values(derived := build()):
        cache[name] = derived
    return derived


def run_with_cache(
    plan: Callable[..., Any], args: Sequence[Any], table: Tensor, names: Sequence[Hashable]
) -> Any:
    """Runs a private op whose last arguments and last outputs are `Cached` (products.h).

    `names` identify those tensors. The result is the op's other outputs.
    """
    cache = _cache_of(table)
    outputs = plan(*args, *map(cache.get, names))
    for name, built in zip(names, outputs[-len(names) :]):
        if built is not None and _has_values(built):
            cache[name] = built
    return outputs[: -len(names)]
