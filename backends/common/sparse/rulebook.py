"""Launchers of the ops that build rulebooks, or search among given sites."""

from __future__ import annotations

import weakref

from torch import Tensor

from cvops.backends.common.core.native import planned, register
from cvops.backends.common.sparse.cache import cached
from cvops.registry.constants import declare_constant, memo_of

TAP_ORDER = "order by taps"  # its name in a rulebook's cache

_reverse, _order = planned("sparse_reverse"), planned("sparse_order")


def reverse_rulebook(table: Tensor, sources: Tensor) -> Tensor:
    """Returns the output row that each of the len(sources) input rows feeds at each tap."""
    rows, memo = sources.shape[0], memo_of(table)
    origin = memo["reverse of"]() if memo and "reverse of" in memo else None
    if origin is not None and origin.shape[0] == rows:
        return origin

    def build() -> Tensor:
        # A backward pass has features in place of the sites, of which the plan reads only a size.
        sites = table.new_empty(size=(rows, 0)) if sources.dtype.is_floating_point else sources
        reverse = _reverse(table, sites)
        if memo is not None:
            declare_constant(reverse)["reverse of"] = weakref.ref(table)
        return reverse

    return cached(table, ("reverse", rows), build)


def sort_by_tap_mask(table: Tensor) -> Tensor:
    """Returns an order of the rows that puts those with the same taps together."""
    return cached(table, TAP_ORDER, lambda: _order(table))


for _op in "neighbour_map", "site_map", "map_between", "lookup", "distinct":
    register(f"sparse_{_op}", planned(f"sparse_{_op}"))
register("sparse_reverse", reverse_rulebook)
register("sparse_order", sort_by_tap_mask)
