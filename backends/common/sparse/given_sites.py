"""Launchers of the ops that search among given sites, in a grid or in none."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from cvops.backends.common.core.memory import new_output
from cvops.backends.common.core.native import as_indices, launch, launch_packed, register
from cvops.backends.python.sparse.tables import Ints


def _rulebook_between(
    indices: Tensor,
    batch_size: int,
    spatial_shape: Ints,
    out_indices: Tensor,
    out_shape: Ints,
    kernel_size: Ints,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
) -> tuple[Tensor, ...]:
    owners, out_owners = (x.new_empty(len(x), dtype=torch.int32) for x in (indices, out_indices))
    results = new_output(owners, (len(out_indices), math.prod(kernel_size))), owners, out_owners
    # The kernel walks from each output back to its inputs, so the two grids change places.
    options = {
        "batch": batch_size,
        "shape": out_shape,
        "out_shape": spatial_shape,
        "kernel": kernel_size,
        "stride": stride,
        "padding": padding,
        "dilation": dilation,
        "transposed": not transposed,
    }
    launch_packed("pair_given_sites", (*map(as_indices, (indices, out_indices)), *results), options)
    return results


def _look_up(sites: Tensor, queries: Tensor, offsets: Tensor) -> Tensor:
    table = new_output(sites, (queries.shape[0], offsets.shape[0]))
    launch("look_up_sites", sites.contiguous(), queries.contiguous(), offsets.contiguous(), table)
    return table


def _distinct(sites: Tensor, steps: Tensor) -> tuple[Tensor, ...]:
    rows = sites.shape[0]
    listed = new_output(sites, sites.shape), sites.new_empty(rows), sites.new_empty(rows)
    if not rows:
        return *listed, sites.new_zeros(1)
    results = *listed, sites.new_empty(1)
    launch("number_distinct_sites", sites.contiguous(), steps.contiguous(), *results)
    return results


register("sparse_map_between", _rulebook_between)
register("sparse_lookup", _look_up)
register("sparse_distinct", _distinct)
