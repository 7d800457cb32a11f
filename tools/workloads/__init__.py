"""The inputs on which speed is judged. Each module has `WORKLOADS` for one family of ops."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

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
    """

    function: Function
    make_arguments: Callable[[], tuple[Any, ...]]
    peers: Peers
    quick: bool = False


def all_workloads() -> dict[str, Workload]:
    names = [each.name for each in pkgutil.iter_modules(__path__) if not each.name.startswith("_")]
    modules = (importlib.import_module(f"{__name__}.{name}") for name in names)
    return {name: workload for module in modules for name, workload in module.WORKLOADS.items()}
