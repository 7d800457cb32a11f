"""The inputs on which speed is judged. Each module in a family folder has `WORKLOADS`."""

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
        function: cvops' function.
        make_arguments: on the CPU. Those that require a gradient take the dtype under test.
        peers: by name, what returns a function of the same arguments, or raises `ImportError`.
        quick: whether `--quick` runs it; true for one workload an op.
        near: for a neighbour, which `--all` runs: the workload that it varies.
        work: `work(*args)` counts the multiply-adds, by which neighbours are compared.
        product: `product(*args)` gives the (groups, positions, depth, outputs) of a matrix product
            that is a higher floor than the bytes.
    """

    function: Function
    make_arguments: Callable[[], tuple[Any, ...]]
    peers: Peers
    quick: bool = False
    near: str | None = None
    work: Callable[..., float] | None = None
    product: Callable[..., tuple[int, ...]] | None = None

    def enlarged(self, times: int) -> list[Any]:
        """Arguments with so many times the images, rows or boxes, each share drawn afresh."""
        shares = [self.make_arguments() for _ in range(times)]
        if times == 1:
            return list(shares[0])
        op = explain(self.function, *shares[0]).op
        names, batched = operators()[op].argument_names, op_records()[op].batched
        grows = [name in batched or not batched for name in names]
        return [
            torch.cat(each) if grow and isinstance(each[0], Tensor) else each[0]
            for grow, each in zip(grows, zip(*shares))
        ]


def neighbours(
    workloads: Mapping[str, Workload], name: str, **makers: Callable[[], tuple[Any, ...]]
) -> dict[str, Workload]:
    """The named workload's op on other arguments."""
    return {
        f"{name}_{variant}": replace(
            workloads[name], make_arguments=make, peers={}, quick=False, near=name
        )
        for variant, make in makers.items()
    }


def oddities(
    workloads: Mapping[str, Workload],
    name: str,
    *arguments: str,
    **edits: Callable[[Tensor], object],
) -> dict[str, Workload]:
    """Neighbours in which the named arguments of the function have been edited in place."""
    function = workloads[name].function
    if isinstance(function, Operator):
        names = list(function.argument_names)
    else:
        names = list(inspect.signature(function).parameters)
    places = [names.index(argument) for argument in arguments]

    def edited(edit: Callable[[Tensor], object]) -> tuple[Any, ...]:
        args = workloads[name].make_arguments()
        for place in places:
            edit(args[place].detach())
        return args

    return neighbours(workloads, name, **{x: partial(edited, edit) for x, edit in edits.items()})


def zero_half(rows: Tensor) -> None:
    rows[..., ::2, :] = 0


def repeat_one(rows: Tensor) -> None:
    rows[..., ::2, :] = rows[..., 1:2, :]


def all_workloads() -> dict[str, Workload]:
    modules = import_families(__name__)
    return {name: workload for module in modules for name, workload in module.WORKLOADS.items()}
