"""Prints the inputs, attributes and outputs of each of cvops' ONNX nodes, as Markdown.

python -m cvops.tools.maintainers.manual.node_table
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations, product
from typing import Any
from unittest import mock

import sympy
import torch
from torch import Tensor

from cvops.backends.onnx.nodes import plans
from cvops.registry.declaration import as_tuple, declarations
from cvops.registry.tensors import unknown_sizes_from
from cvops.testing import OpRecord
from cvops.tools.maintainers.manual.op_table import records_by_family

ATTRIBUTE_TYPES = {"bool": "flag", "int": "int", "int[]": "ints", "str": "string"}
ATTRIBUTE_TYPES |= {"float": "number", "float[]": "numbers", "float?": "number or none"}
MOST_VARIANTS = 4


@dataclass(frozen=True)
class Formal:
    """Stands for a tensor in an op's `output` rule, with a formula for each size.

    `dtype_source` names the argument whose dtype it has taken, if any.
    """

    shape: tuple[Any, ...]
    dtype: torch.dtype
    dtype_source: str | None
    device = None

    def new_empty(self, *shape: Any, dtype: torch.dtype | None = None) -> Formal:
        sizes = tuple(shape[0]) if isinstance(shape[0], (tuple, list)) else shape
        return Formal(sizes, dtype or self.dtype, None if dtype else self.dtype_source)

    def dim(self) -> int:
        return len(self.shape)

    def stride(self) -> tuple[int, ...]:
        """A node's tensors are contiguous, so no rule may take this one for channels-last."""
        return ()


def formal_outputs(op: str, args: Sequence[Any]) -> tuple[Any, ...]:
    """Runs the op's `output` rule with a symbol for each size and each integer option."""

    def symbols(name: str, count: int) -> tuple[Any, ...]:
        return tuple(sympy.Symbol(f"{name}[{i}]", integer=True) for i in range(count))

    def formal(name: str, arg: Any) -> Any:
        if isinstance(arg, Tensor):
            return Formal(symbols(name, arg.dim()), arg.dtype, name)
        if isinstance(arg, (tuple, list)):
            return symbols(name, len(arg))
        return sympy.Symbol(name, integer=True) if type(arg) is int and name != "dim" else arg

    unknowns = iter(sympy.symbols("N M"))
    factories = mock.patch.multiple(
        torch,
        empty=lambda shape, dtype, **_: Formal(tuple(shape), dtype, None),
        empty_like=lambda like, **_: like,
    )
    with unknown_sizes_from(lambda: next(unknowns)), factories:
        return as_tuple(declarations[op].output(*map(formal, declarations[op].names, args)))


def traits_of(op: str, args: Sequence[Any]) -> dict[str, str]:
    """What may choose among an output's formulas, in words for each argument."""
    traits = {}
    for name, arg in zip(declarations[op].names, args):
        if arg is None or isinstance(arg, Tensor):
            traits[name] = f"no `{name}`" if arg is None else f"`{name}` of rank {arg.dim()}"
        elif isinstance(arg, (tuple, list)):
            traits[name] = f"`{name}` of length {len(arg)}"
        elif isinstance(arg, bool) or name == "dim":
            traits[name] = f"`{name}` = {int(arg)}"
    return traits


def with_every_choice(op: str, args: Sequence[Any]) -> Iterator[tuple[Any, ...]]:
    """Varies the flags and `dim`, which the samples may tie to a rank by chance."""
    choices = (
        range(max(args[0].dim(), 1)) if name == "dim" else (False, True) if type(x) is bool else [x]
        for name, x in zip(declarations[op].names, args)
    )
    return product(*choices)


def shapes_of(cases: Sequence[tuple[dict[str, str], tuple[Any, ...]]]) -> str:
    """Lists an output's distinct formulas, each with the fewest traits that choose it."""
    names = [x for x in cases[0][0] if all(x in traits for traits, _ in cases)]
    for chosen in (x for count in range(len(names) + 1) for x in combinations(names, count)):
        variants = {(" and ".join(traits[x] for x in chosen), shape) for traits, shape in cases}
        if len(dict(variants)) == len(variants):
            break
    lines = [
        f"`({', '.join(map(str, shape))})`" + (f" with {condition}" if condition else "")
        for condition, shape in sorted(variants, key=lambda variant: variant[0])
    ]
    return "<br>".join(lines[:MOST_VARIANTS] + ["and so on"] * (len(lines) > MOST_VARIANTS))


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_of(record: OpRecord, output: int) -> str:
    narrow, wide = (
        formal_outputs(record.op, record.arguments(record.smooth()[0], dtype=dtype))[output]
        for dtype in (torch.float16, torch.float64)
    )
    if narrow.dtype_source:
        return f"that of `{narrow.dtype_source}`"
    if narrow.dtype == wide.dtype:
        return name_of(wide.dtype)
    is_widened = narrow.dtype == torch.float32
    return "float32, or float64 for such inputs" if is_widened else "that of the float inputs"


def rows_of(record: OpRecord) -> Iterator[tuple[str, ...]]:
    op, plan = record.op, plans()[record.op]
    calls = [sample.args for sample in (*record.smooth(), *record.samples())]
    tensors = [i for i, (_, kind) in enumerate(plan.parameters) if kind.startswith("Tensor")]
    for place, i in enumerate(tensors):
        name, kind = plan.parameters[i]
        given = [args[i] for args in calls if args[i] is not None]
        dtypes = {"float" if x.is_floating_point() else name_of(x.dtype) for x in given}
        ranks = ", ".join(map(str, sorted({x.dim() for x in given})))
        role = f"Input {place}" + ", optional" * kind.endswith("?")
        yield role, f"`{name}`", " or ".join(sorted(dtypes)), ranks and f"rank {ranks}"
    place = len(tensors)
    for i, (name, kind) in enumerate(plan.parameters):
        if kind.startswith(("int", "float")):
            yield f"Attribute, or input {place}", f"`{name}`", ATTRIBUTE_TYPES[kind], ""
            place += 1
        elif i not in tensors:
            values = sorted({f"`{args[i]}`" for args in calls if kind == "str"})
            yield "Attribute", f"`{name}`", ATTRIBUTE_TYPES[kind], ", ".join(values)
    distinct = {str(traits_of(op, x)): x for args in calls for x in with_every_choice(op, args)}
    results = [(traits_of(op, args), formal_outputs(op, args)) for args in distinct.values()]
    for i, name in enumerate(plan.outputs):
        shapes = shapes_of([(traits, outputs[i].shape) for traits, outputs in results])
        yield f"Output {i}", f"`{name}`", dtype_of(record, i), shapes


def node_table(
    title: Callable[[str], str] = str, label: Callable[[str], str] = "`{}`".format
) -> str:
    """One table for each node. `title` formats a family's name, and `label` an op's."""
    lines = []
    for family, records in records_by_family().items():
        planned = sorted((x for x in records if x.op in plans()), key=lambda x: x.op)
        lines += [f"## {title(family)}", ""] if planned else []
        for record in planned:
            rows = ("Role", "Name", "Type", "Shape or values"), ["---"] * 4, *rows_of(record)
            lines += [f"### {label(record.op)}", ""]
            lines += [*(f"| {' | '.join(row)} |" for row in rows), ""]
    return "\n".join(lines)


if __name__ == "__main__":
    print(node_table())
