"""Two operators that programs exported with format version 2 call, built on the current ones.

Where rows share a site, the rulebooks of these two leave every row but the owner (see _tables.py)
with only its centre tap. The `sparse_conv` that follows in such a program relies on that.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cvops.ops.sparse._tables import STRIDED_SEARCH, SUBMANIFOLD_SEARCH
from cvops.registry.opaque import define, library


def _neighbours(*args: Any) -> Tensor:
    table, owners = torch.ops.cvops.sparse_neighbour_map(*args)
    rows = torch.arange(table.shape[0], device=table.device)[:, None]
    return torch.where((owners[:, None] == rows) | (table == rows), table, -1)


def _sites(*args: Any) -> tuple[Tensor, Tensor]:
    out_indices, table, _owners, _repeats = torch.ops.cvops.sparse_site_map(*args)
    return out_indices, table


def _declare(name: str, arguments: str, returns: str, function: Callable[..., Any]) -> None:
    public = f"{name}({arguments}, str? backend=None)"
    decomposed = f"_{name}_forward({arguments}, str backend)"
    for signature in public, decomposed:
        library.impl(define(f"{signature} -> {returns}"), function, "CompositeImplicitAutograd")


_declare("sparse_neighbours", SUBMANIFOLD_SEARCH, "Tensor", _neighbours)
_declare("sparse_sites", STRIDED_SEARCH, "(Tensor, Tensor)", _sites)
