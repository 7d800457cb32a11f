"""Tensors whose values never change, so that a backend may keep what it derives from them.

Many sparse layers share one rulebook, and each of their backward passes needs the same lists made
from it. A backend cannot tell by itself that a tensor is unchanged: torch.compile reuses a tensor
for other values without raising its version. So the tensor's maker must say so.
"""

from __future__ import annotations

import weakref
from typing import Any

from torch import Tensor

_memos: dict[int, dict[Any, Any]] = {}


def declare_constant(tensor: Tensor) -> dict[Any, Any]:
    """Promises that nothing will write to the tensor, and returns its memo."""
    if id(tensor) not in _memos:
        _memos[id(tensor)] = {}
        weakref.finalize(tensor, _memos.pop, id(tensor), None)
    return _memos[id(tensor)]


def memo_of(tensor: Tensor) -> dict[Any, Any] | None:
    """Returns a dictionary that lives as long as a constant tensor, or None for any other tensor.

    Nothing in it may refer to that tensor, which would then never be freed.
    """
    return _memos.get(id(tensor))
