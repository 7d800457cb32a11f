"""Keeps what the launchers derive from a rulebook, for the other layers and passes that use it."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor

from cvops.registry.constants import memo_of
from cvops.registry.torch_internals import current_raw_stream

Plan = TypeVar("Plan")


def _key(table: Tensor, name: Hashable) -> Hashable:
    """A plan serves only the stream that made it, since another would not wait for it."""
    return (name, current_raw_stream(table.get_device())) if table.is_cuda else name


def kept(table: Tensor, name: Hashable) -> Any:
    """Returns the plan that `keep` was given, or None."""
    memo = memo_of(table)
    return memo.get(_key(table, name)) if memo else None


def keep(table: Tensor, name: Hashable, plan: Any) -> None:
    """Keeps a plan if the rulebook is a constant. One in a CUDA graph has no values yet."""
    memo = memo_of(table)
    if memo is not None and not (table.is_cuda and torch.cuda.is_current_stream_capturing()):
        memo[_key(table, name)] = plan


def cached(table: Tensor, name: Hashable, build: Callable[[], Plan]) -> Plan:
    if (plan := kept(table, name)) is None:
        keep(table, name, plan := build())
    return plan
