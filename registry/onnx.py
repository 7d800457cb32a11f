"""Exporting ops to ONNX, with either of torch's exporters.

An op's standard form is traced through its lowering if it has one, and otherwise through the Python
backend. Its other form is one node in the domain `cvops`.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from cvops.registry.backend import PYTHON, BackendError, backend_named
from cvops.registry.torch_internals import dispatch_modes, is_jit_tracing, untraced

# backends/onnx fills these. A lowering takes the op's arguments, and a node `(args, result)`.
lowerings: dict[str, Callable[..., Any]] = {}
nodes: dict[str, Callable[[Sequence[Any], Any], Any]] = {}

_prefers_nodes = ContextVar("prefers_nodes", default=False)


class NoOnnxForm(Exception):
    """Raised by a lowering or a node, with the reason."""


@contextmanager
def use_onnx_nodes() -> Iterator[None]:
    """Has this thread export ops to ONNX as cvops' own nodes, even if they have a standard form.

    A node runs cvops' CPU kernel, and checks its arguments. ONNX Runtime then needs the library at
    `library_path("onnxruntime")`. An op that has no node keeps its standard form. Outside an
    export, this has no effect, so it may also surround just a part of a model's `forward`.

    Example:
        >>> import cvops, io, onnx
        >>> layer, file = cvops.RoIAlign(2), io.BytesIO()
        >>> inputs = torch.rand(1, 3, 8, 8), torch.tensor([[0.0, 1, 1, 5, 5]])
        >>> with cvops.use_onnx_nodes():
        ...     torch.onnx.export(layer, inputs, file, dynamo=False)
        >>> [(x.domain, x.op_type) for x in onnx.load_from_string(file.getvalue()).graph.node]
        [('cvops', 'roi_align')]
    """
    token = _prefers_nodes.set(True)
    try:
        yield
    finally:
        _prefers_nodes.reset(token)


def is_exporting() -> bool:
    if torch.compiler.is_dynamo_compiling():
        return False
    is_traced = is_jit_tracing() or dispatch_modes() > 0
    return is_traced and "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


def is_exporting_nodes() -> bool:
    """Whether an export is under way for which the user has asked for cvops' nodes."""
    return is_exporting() and _prefers_nodes.get()


def export(op: str, is_traceable: bool, args: Sequence[Any], result: Any) -> Any:
    """Traces the preferred one of the op's two forms, or else the other.

    TorchScript's tracer runs the rest of the model on real values, which `result` supplies.
    """
    python = backend_named(PYTHON)  # which also loads the lowerings and the nodes
    # The dynamo exporter cannot promote a CUDA leaf that has a gradient.
    prepare = _on_the_cpu if is_jit_tracing() else Tensor.detach
    args = [prepare(x) if isinstance(x, Tensor) else x for x in args]

    def as_standard() -> Any:
        if op not in lowerings and not is_traceable:
            raise NoOnnxForm("no standard operator computes it")
        lowered = lowerings.get(op, python.kernels[op].forward)(*args)
        return lowered if result is None else _with_values(lowered, result)

    def as_node() -> Any:
        if op not in nodes:
            raise NoOnnxForm("cvops has no node for it")
        return nodes[op](args, result)

    reasons = []
    for form in (as_node, as_standard) if _prefers_nodes.get() else (as_standard, as_node):
        try:
            return form()
        except NoOnnxForm as reason:
            reasons.append(str(reason))
    raise BackendError(f"{op} cannot be exported to ONNX: {', and '.join(reasons)}")


def require_symbolic_ops() -> None:
    """The dynamo exporter can write a node of our choice only through `torch.onnx.ops`."""
    if not hasattr(torch.onnx, "ops"):
        raise NoOnnxForm("before torch 2.8 it needs dynamo=False")


def as_vector(numbers: Sequence[Any], dtype: torch.dtype) -> Tensor:
    """Joins numbers that the graph may compute into a tensor on the CPU.

    TorchScript's tracer has such a number as a tensor, and the dynamo exporter as a SymInt.
    """
    items = (
        x.reshape(1).to("cpu", dtype)
        if isinstance(x, Tensor)
        else torch.full((1,), x, dtype=dtype, device="cpu")
        for x in numbers
    )
    return torch.cat(list(items))


def _on_the_cpu(tensor: Tensor) -> Tensor:
    """TorchScript's exporter fails when it folds a GPU's constants with its own on the CPU."""
    return tensor if tensor.is_cpu else _UnfoldedCopy.apply(tensor)


def _with_values(lowered: Any, result: Any) -> Any:
    if isinstance(result, tuple):
        return tuple(map(_with_values, lowered, result))
    return _WithValues.apply(lowered, lambda: result)


def node(
    kind: str,
    opset: int,
    inputs: Sequence[Tensor],
    shape: Sequence[int | None],
    dtype: torch.dtype,
    **attributes: int | str | Sequence[int],
) -> Tensor:
    """The first result of a standard operator. In its shape, None is a size that data decides.

    TorchScript's tracer gets zeros in its place.
    """
    if is_jit_tracing():
        with untraced():
            zeros = inputs[0].new_zeros([1 if n is None else int(n) for n in shape], dtype=dtype)
        return _Node.apply(lambda: (kind, opset, attributes, zeros), *inputs)
    require_symbolic_ops()
    # nonzero makes a new unknown size. The exporter drops it, as no operator reads it.
    sizes = [inputs[0].flatten().nonzero().shape[0] if n is None else n for n in shape]
    on_cpu = torch.onnx.ops.symbolic(kind, inputs, attributes, dtype=dtype, shape=sizes)  # type: ignore[arg-type]
    return on_cpu.to(inputs[0].device)


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, description: Callable[[], Any], *inputs: Tensor) -> Tensor:
        return description()[-1].clone()

    @staticmethod
    def symbolic(graph: Any, description: Callable[[], Any], *inputs: Any) -> Any:
        kind, opset, attributes, _ = description()
        if graph.opset < opset:
            raise BackendError(f"cvops exports {kind}, which needs opset_version={opset} or later")
        typed = {f"{k}_{'s' if isinstance(v, str) else 'i'}": v for k, v in attributes.items()}
        return graph.op(kind, *inputs, **typed)


class _UnfoldedCopy(torch.autograd.Function):
    """A copy to the CPU, exported as Identity so that constant folding cannot undo it."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return tensor.cpu()

    @staticmethod
    def symbolic(graph: Any, tensor: Any) -> Any:
        return graph.op("Identity", tensor)


class _WithValues(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, lowered: Tensor, values: Callable[[], Tensor]) -> Tensor:
        return values().detach().clone()

    @staticmethod
    def symbolic(graph: Any, lowered: Any, values: Any) -> Any:
        return lowered
