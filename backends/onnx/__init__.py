"""How ops are exported to ONNX, where tracing the Python backend would not do."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, float64

from cvops.backends import python
from cvops.backends.onnx.nodes import as_node
from cvops.registry import onnx, operators

onnx.nodes.update({op: partial(as_node, op) for op in operators()})


def in_float32(lowering: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """For a lowering to operators that onnxruntime lacks in float64."""

    def narrowed(input: Tensor, *others: Any) -> Tensor:
        args = input, *others
        narrow = (x.float() if isinstance(x, Tensor) and x.dtype == float64 else x for x in args)
        return lowering(*narrow).to(input.dtype)

    return narrowed


def traced_in_float32(op: str) -> Callable[..., Tensor]:
    return in_float32(lambda *args: python.backend.kernels[op].forward(*args))
