"""Prints the table of ops, backends and dtypes in docs/backends.md, from the registry."""

from __future__ import annotations

from cvops.registry import Backend, backends, operators
from cvops.testing import op_records
from cvops.tools.terminal import DTYPES

_BUILT_IN = "cuda", "cpu", "python"


def _dtypes(op: str, backend: Backend) -> str:
    """Those in which the backend accepts the op's smallest sample."""
    if (kernel := backend.kernels.get(op)) is None:
        return ""
    record, accepted = op_records()[op], []
    for name, dtype in DTYPES.items():
        args = record.arguments(record.smooth()[0], "cpu", dtype)
        if kernel.refuse is None or kernel.refuse(*args) is None:
            accepted.append(name.replace("float", "f"))
    return " ".join(accepted)


def table() -> str:
    lines = [f"| `torch.ops.cvops.` | {' | '.join(_BUILT_IN)} | Gradients |", "|---" * 5 + "|"]
    for op in sorted(op_records()):
        cells = [_dtypes(op, backends()[name]) for name in _BUILT_IN]
        gradients = "yes" if operators()[op].differentiable else ""
        lines.append(f"| `{op}` | {' | '.join(cells)} | {gradients} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(table())
