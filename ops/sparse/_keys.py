"""Looking up and storing rulebooks by `indice_key`.

A layer stores its rulebook in its result, and never writes into its input. Before a later layer
reuses the rulebook, its indices are compared with a snapshot of those that the rulebook was built
for. The host compares them where that needs no synchronisation, and otherwise the kernel does.
"""

from __future__ import annotations

from typing import Any

from torch.compiler import is_compiling

from cvops.ops.sparse._pairs import Geometry, Pairs, Sites, can_compare
from cvops.registry.checks import AssertedValueError


def key_error(layer: Any, problem: str) -> ValueError:
    return ValueError(f"{type(layer).__name__}: indice_key {layer.indice_key!r} {problem}")


def check_count(layer: Any, stored: Sites, sites: Sites) -> None:
    rows, stored_rows = sites.indices.shape[0], stored.indices.shape[0]
    if rows != stored_rows or sites.shape != stored.shape:
        raise key_error(
            layer,
            f"has the pairs of {stored_rows} sites in {stored.shape}; got {rows} in {sites.shape}",
        )


def check_kind(layer: Any, stored: Pairs) -> None:
    if layer.subm != stored.is_submanifold:
        raise key_error(layer, "has the pairs of another layer; expected a key of this layer's own")


def check_geometry(layer: Any, stored: Geometry, geometry: Geometry) -> None:
    if not is_compiling() and geometry == stored:  # the quick test, which usually passes
        return
    if geometry.numbers() != stored.numbers():
        raise key_error(
            layer,
            f"has the pairs of {stored}; this layer has {geometry}. Give it a key of its own",
        )


def partner_of(layer: Any, x: Any, stored: Pairs | None, sites: Sites) -> Pairs:
    """Returns the rulebook that an inverse layer reverses, after checking that it fits `sites`."""
    if stored is None:
        raise AssertedValueError(
            f"{type(layer).__name__}: indice_key is {layer.indice_key!r}; expected that of an "
            f"earlier layer, one of {list(x.indice_dict)}"
        )
    if stored.snapshot is None:
        stored = Pairs.find(stored.inputs, stored.geometry, stored.is_submanifold)
        stored.take_snapshot()
    check_count(layer, stored.outputs, sites)
    if can_compare(sites.indices) and not stored.has_snapshot_of(sites.indices):
        raise key_error(
            layer, "has the pairs of other sites; expected its layer's results, in the same order"
        )
    return stored


def unkeyed_pairs(x: Any, sites: Sites, geometry: Geometry) -> tuple[Pairs, dict[Any, Pairs]]:
    """Returns a rulebook for a submanifold layer that found none to reuse under its key.

    The second result is the cache of recent rulebooks, which the layer's result keeps. Layers with
    no key, or with different keys, often run on the same sites. They share a rulebook only if the
    host can prove that the indices are equal, since a model is free to edit the indices between
    such layers.
    """
    if is_compiling():
        return Pairs.find(sites, geometry, True), {}
    recent, cache_key = (
        getattr(x, "_unkeyed_pairs", {}),
        (*geometry.kernel_size, *geometry.dilation),
    )
    earlier, can_prove = recent.get(cache_key), can_compare(sites.indices)
    if earlier is not None and can_prove and earlier.may_serve(sites):
        return earlier, recent
    pairs = Pairs.find(sites, geometry, True)
    if can_prove:
        pairs.take_snapshot()
    if earlier is not None:
        pairs.borrow_order(earlier)
    return pairs, {**recent, cache_key: pairs}


def store(layer: Any, result: Any, pairs: Pairs) -> None:
    if (key := getattr(layer, "indice_key", None)) is not None:
        if pairs.snapshot is None:
            pairs.take_snapshot()
        result.indice_dict = {**result.indice_dict, key: pairs}
