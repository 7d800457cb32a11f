"""The workloads that `cvops bench` times. Each module in a family's folder has `WORKLOADS`.

Most workloads come from a real model. A neighbour is a variation of one of those, with another
shape or with degenerate data, which shows whether a kernel is fast only on the model's exact input.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cvops import explain
from cvops.registry import Operator, operators
from cvops.registry.families import import_families
from cvops.testing import op_records

Function = Callable[..., Any]
Peers = Mapping[str, Callable[[], Function]]


@dataclass(frozen=True)
class Workload:
    """An op on inputs of a real model's size.

    Args:
        function: the cvops function to time.
        make_arguments: returns the arguments, on the CPU. Tensors that require a gradient are
            later converted to the dtype under test, and the others keep their own.
        peers: the rival implementations, by name. Each value is a loader, which returns a function
            of the same arguments, or raises `ImportError` if its library is not installed.
        quick: whether `--quick` runs this workload. Each op has exactly one that it runs.
        near: if this is a neighbour, the name of the workload that it varies.
        work: `work(*args)` returns the number of multiply-adds, by which a neighbour's time is
            scaled when it is compared with the original's.
        product: `product(*args)` returns the sizes (groups, positions, depth, outputs) of the op's
            matrix product. If it is given, `--floor` times that product instead of a copy.
        joined: `joined(calls)` returns the arguments of one call that does the work of several. It
            is needed if their tensors cannot simply be concatenated.
    """

    function: Function
    make_arguments: Callable[[], tuple[Any, ...]]
    peers: Peers
    quick: bool = False
    near: str | None = None
    work: Callable[..., float] | None = None
    product: Callable[..., tuple[int, ...]] | None = None
    joined: Callable[[list[tuple[Any, ...]]], list[Any]] | None = None

    def enlarged(self, times: int) -> list[Any]:
        """Returns arguments with `times` as many images, rows or boxes, all newly generated."""
        parts = [self.make_arguments() for _ in range(times)]
        if times == 1:
            return list(parts[0])
        if self.joined:
            return self.joined(parts)
        op = explain(self.function, *parts[0]).op
        names, batched = operators()[op].argument_names, op_records()[op].batched
        grows = [name in batched or not batched for name in names]
        args = {
            name: _joined(name, each) if grow else each[0]
            for name, grow, each in zip(names, grows, zip(*parts))
        }
        if "sample_offsets" in args:
            args["num_samples"] *= times
        return list(args.values())


def _joined(name: str, parts: tuple[Any, ...]) -> Any:
    """Joins one argument of several calls. The offsets of a ragged batch continue each other."""
    first = parts[0]
    if not isinstance(first, Tensor):
        return first
    if name.endswith("offsets") and not first.is_floating_point():
        return torch.cat([first[:1], *(x.diff() for x in parts)]).cumsum(0, dtype=first.dtype)
    return torch.cat(parts)


def neighbours(
    workloads: Mapping[str, Workload], name: str, **makers: Callable[[], tuple[Any, ...]]
) -> dict[str, Workload]:
    """Returns a neighbour of the named workload for each function that makes other arguments."""
    return {
        f"{name}_{variant}": replace(
            workloads[name], make_arguments=make, peers={}, quick=False, near=name
        )
        for variant, make in makers.items()
    }


def edited_neighbours(
    workloads: Mapping[str, Workload],
    name: str,
    *arguments: str,
    **edits: Callable[[Tensor], object],
) -> dict[str, Workload]:
    """Returns a neighbour for each edit, which changes the named arguments in place."""
    function = workloads[name].function
    if isinstance(function, Operator):
        names = list(function.argument_names)
    else:
        names = list(inspect.signature(function).parameters)
    positions = [names.index(argument) for argument in arguments]

    def edited(edit: Callable[[Tensor], object]) -> tuple[Any, ...]:
        args = workloads[name].make_arguments()
        for position in positions:
            edit(args[position].detach())
        return args

    return neighbours(workloads, name, **{x: partial(edited, edit) for x, edit in edits.items()})


def zero_half(rows: Tensor) -> None:
    """Zeroes every other row, as in a batch that is padded to a fixed size."""
    rows[..., ::2, :] = 0


def repeat_one(rows: Tensor) -> None:
    """Makes every other row a copy of row 1."""
    rows[..., ::2, :] = rows[..., 1:2, :]


def all_workloads() -> dict[str, Workload]:
    modules = import_families(__name__)
    return {name: workload for module in modules for name, workload in module.WORKLOADS.items()}
