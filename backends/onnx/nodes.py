"""Exporting an op that has a plan as one node in the domain `cvops`.

docs/reference/nodes.md describes the nodes, and bindings/onnxruntime.cpp runs them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from cvops.backends import cpu
from cvops.backends.bindings import PlannedOp
from cvops.registry.declaration import Declaration, as_tuple, declarations
from cvops.registry.onnx import NoOnnxForm, as_vector, require_symbolic_ops
from cvops.registry.selection import refusal_while_tracing
from cvops.registry.tensors import unknown_sizes_from
from cvops.registry.torch_internals import assume, is_jit_tracing, untraced

DOMAIN = "cvops"
_DTYPES = {"int": torch.int64, "float": torch.float64}  # of the options that may be inputs

Attributes = dict[str, Any]


def plans() -> dict[str, PlannedOp]:
    """The ops that have a node, by name."""
    return {op: plan for op, plan in cpu.library().ops.items() if not plan.is_private}


def as_node(op: str, args: Sequence[Any], result: Any) -> Any:
    """Traces the op's node. `result` is the op's own, which TorchScript's tracer goes on with."""
    if error := cpu.backend.load_error(torch.device("cpu")):
        raise NoOnnxForm(f"cvops' nodes need the cpu backend, which failed to load: {error}")
    if op not in plans():
        raise NoOnnxForm("cvops has no node for it")
    with untraced():
        refuse = cpu.backend.kernels[op].refuse
        if refuse and (reason := refusal_while_tracing(refuse, args)):
            raise NoOnnxForm(f"cvops' node cannot run it: {reason}")
    inputs, attributes = inputs_and_attributes(plans()[op].parameters, args)
    kind = f"{DOMAIN}::{op}"
    if is_jit_tracing():
        outputs = _Node.apply(lambda: (kind, attributes, as_tuple(result)), *inputs)
    else:
        outputs = _symbolic_node(kind, inputs, attributes, declarations[op], args)
    return tuple(outputs) if len(outputs) > 1 else outputs[0]


def inputs_and_attributes(
    parameters: Sequence[tuple[str, str]], args: Sequence[Any]
) -> tuple[list[Tensor | None], Attributes]:
    """An option is an attribute, unless the graph computes it. Then it follows the tensors."""
    tensors: list[Tensor | None] = []
    options: list[Tensor | None] = []
    attributes: Attributes = {}
    for (name, kind), arg in zip(parameters, args, strict=True):
        item_kind, items = kind.rstrip("[]?"), arg if kind.endswith("[]") else [arg]
        if item_kind == "Tensor":
            tensors.append(arg)
        elif item_kind not in _DTYPES:
            attributes[name] = arg if item_kind == "str" else int(arg)
        elif any(isinstance(x, (Tensor, torch.SymInt, torch.SymFloat)) for x in items):
            options.append(as_vector(items, _DTYPES[item_kind]))
        else:
            options.append(None)
            if item_kind == "float":  # A float attribute has only 32 bits.
                attributes[name] = " ".join("none" if x is None else repr(float(x)) for x in items)
            else:
                attributes[name] = list(map(int, items)) if kind.endswith("[]") else int(arg)
    inputs = tensors + options
    while inputs[-1] is None:
        inputs.pop()
    return inputs, attributes


class _Node(torch.autograd.Function):
    """For TorchScript's exporter. The description is a function, which hides it from the tracer."""

    @staticmethod
    def forward(ctx: Any, description: Callable[[], Any], *inputs: Any) -> tuple[Tensor, ...]:
        return tuple(x.detach().clone() for x in description()[-1])

    @staticmethod
    def symbolic(graph: Any, description: Callable[[], Any], *inputs: Any) -> Any:
        kind, attributes, results = description()
        given = [_absent_input(graph) if x is None else x for x in inputs]
        typed = {f"{k}_{'s' if isinstance(v, str) else 'i'}": v for k, v in attributes.items()}
        outputs = graph.op(kind, *given, outputs=len(results), **typed)
        # The runtime needs each output's dtype. The traced sizes may not hold for other inputs.
        for output, result in zip(as_tuple(outputs), results):
            tensor_type = torch.TensorType.create_from_tensor(result)
            output.setType(tensor_type.with_sizes([None] * result.dim()))  # type: ignore[attr-defined]
        return outputs


def _absent_input(graph: Any) -> Any:
    return graph.op("prim::Constant").setType(torch.OptionalType.ofTensor())


def _symbolic_node(
    kind: str,
    inputs: Sequence[Any],
    attributes: Attributes,
    declared: Declaration,
    args: Sequence[Any],
) -> list[Tensor]:
    """For the dynamo exporter, which must be told the outputs' shapes."""
    require_symbolic_ops()

    def blank_outputs() -> tuple[Tensor, ...]:
        # nonzero makes a new unknown size. The exporter drops it, as no operator reads it.
        with unknown_sizes_from(lambda: args[0].flatten().nonzero().shape[0]):
            return as_tuple(declared.output(*args))

    blanks = blank_outputs()
    outputs = torch.onnx.ops.symbolic_multi_out(
        kind,
        inputs,
        attributes,
        dtypes=[x.dtype for x in blanks],
        shapes=[x.shape for x in blanks],
        version=1,
    )
    if declared.sized_by_values:
        outputs = _with_measured_sizes(outputs, blank_outputs())
    return [x.to(args[0].device) for x in outputs]


def _with_measured_sizes(outputs: Sequence[Tensor], others: Sequence[Tensor]) -> list[Tensor]:
    """Replaces each unknown size by one that is read from the node's output.

    Code that uses such a size would otherwise get the count of `nonzero`. `others` have the same
    shapes, but with other unknowns, which is how those sizes are told apart without a guard.
    """
    symbolic, measured, results = torch.onnx.ops.symbolic, {}, []
    for output, other in zip(outputs, others):
        shape: list[Any] = list(output.shape)
        for axis, name in enumerate(map(str, output.shape)):
            if name != str(other.shape[axis]) and name not in measured:
                sizes = symbolic("Shape", [output], dtype=torch.int64, shape=[output.dim()])
                measured[name] = sizes[axis].item()
                assume(measured[name] >= 0)
            shape[axis] = measured.get(name, shape[axis])
        results.append(symbolic("Identity", [output], dtype=output.dtype, shape=shape))
    return results
