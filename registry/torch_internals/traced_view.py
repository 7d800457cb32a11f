"""A `view` that is right for empty tensors in a model from TorchScript's ONNX exporter."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cvops.registry.torch_internals.optional import untraced


def traced_view(tensor: Tensor, shape: Sequence[Any]) -> Tensor:
    """The exporter's own Reshape takes a size of 0 to mean that the axis keeps its size."""
    is_exporting = "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()
    if not (is_exporting and shape):
        return tensor.view(shape)
    sizes = [x[None] if isinstance(x, Tensor) else torch.full((1,), x) for x in shape]
    return _Reshape.apply(tensor, torch.cat(sizes))


class _Reshape(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, shape: Tensor) -> Tensor:
        with untraced():
            sizes = shape.tolist()
        return tensor.view(sizes).clone()

    @staticmethod
    def symbolic(graph: Any, tensor: Any, shape: Any) -> Any:
        return graph.op("Reshape", tensor, shape, **{"allowzero_i": 1} if graph.opset >= 14 else {})
