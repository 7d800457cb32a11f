"""Prints the table of ops against backends, dtypes, gradients and export, as Markdown.

python -m cvops.tools.maintainers.manual.op_table
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable

import torch

import cvops
from cvops.backends.onnx.nodes import plans
from cvops.registry import backends, operators
from cvops.registry.families import import_families
from cvops.testing import OpRecord
from cvops.testing.devices import float_dtypes

BUILT_IN_BACKENDS = "cuda", "cpu", "triton", "python"
DTYPE_NAMES = {
    torch.float64: "f64",
    torch.float32: "f32",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
}
COLUMNS = "Op", "Backends", "Dtypes", "Gradients for", "torch.export", "ONNX", "Plan"


def accepts(record: OpRecord, dtype: torch.dtype) -> bool:
    """Whether the op's checks pass a sample of that dtype. No kernel runs."""
    try:
        cvops.explain(record.function, *record.arguments(record.smooth()[0], dtype=dtype))
    except ValueError:
        return False
    return True


def dtypes_of(record: OpRecord) -> str:
    if not any(torch.is_tensor(x) and x.is_floating_point() for x in record.smooth()[0].args):
        return "integers"
    return ", ".join(DTYPE_NAMES[each] for each in float_dtypes("cpu") if accepts(record, each))


def cells_of(record: OpRecord) -> list[str]:
    """The op's row, without its name. The tests in tests/generic check the last three cells."""
    arguments = operators()[record.op].argument_names
    return [
        ", ".join(name for name in BUILT_IN_BACKENDS if record.op in backends()[name].kernels),
        dtypes_of(record),
        ", ".join(f"`{arguments[i]}`" for i in record.differentiable) or "none",
        "yes, data-dependent size" if record.sized_by_values else "yes",
        "standard" if record.has_onnx_form else "node" if record.op in plans() else "no",
        "yes" if record.op in plans() else "no",
    ]


def records_by_family() -> dict[str, list[OpRecord]]:
    """An op's family is the folder that holds its record."""
    families: dict[str, list[OpRecord]] = defaultdict(list)
    for module in import_families("cvops.testing.records"):
        for value in vars(module).values():
            items = value if isinstance(value, list) else [value]
            families[module.__name__.split(".")[-2]] += [x for x in items if type(x) is OpRecord]
    return families


def op_table(title: Callable[[str], str] = str, label: Callable[[str], str] = "`{}`".format) -> str:
    """One table for each family. `title` formats a family's name, and `label` an op's."""
    lines = []
    for family, records in records_by_family().items():
        rows = [[label(x.op), *cells_of(x)] for x in sorted(records, key=lambda x: x.op)]
        lines += [f"## {title(family)}", ""]
        lines += [f"| {' | '.join(row)} |" for row in (COLUMNS, ["---"] * len(COLUMNS), *rows)]
        lines += [""]
    return "\n".join(lines)


if __name__ == "__main__":
    print(op_table())
