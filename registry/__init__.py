"""Declaring an op, registering its kernels, and choosing among them."""

from cvops.registry.backend import Backend, BackendError, BackendWarning, add_backend, backends
from cvops.registry.onnx import use_onnx_nodes
from cvops.registry.operator import Operator, operators
from cvops.registry.selection import Explanation, explain, use_backend

__all__ = [
    "Backend",
    "BackendError",
    "BackendWarning",
    "Explanation",
    "Operator",
    "add_backend",
    "backends",
    "explain",
    "operators",
    "use_backend",
    "use_onnx_nodes",
]
