"""The pooling of Pointcept's PTv3, the dynamic pillars of OpenPCDet, and attention over edges."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from cvops import scatter_reduce, scatter_softmax, segment_reduce, segment_softmax
from cvops.compat import is_stand_in
from cvops.tools.workloads import Function, Peers, Workload, neighbours


def _index(rows: int, groups: int, in_first_group: int = 0) -> Tensor:
    """No group is empty, as after `torch.unique`."""
    index = torch.cat([torch.arange(groups), torch.randint(groups, (rows - groups,))])
    index[rows - in_first_group :] = 0
    return index[torch.randperm(rows)]


def _by_index(rows: int, groups: int, channels: int, *options: Any, **skew: int) -> tuple[Any, ...]:
    input = torch.randn(rows, channels, requires_grad=True)
    return input, _index(rows, groups, **skew), *options, groups


def _by_offsets(
    rows: int, groups: int, channels: int, *options: Any, **skew: int
) -> tuple[Any, ...]:
    input, index, _ = _by_index(rows, groups, channels, **skew)
    return input, torch.nn.functional.pad(index.bincount().cumsum(0), (1, 0)), *options


def _labels() -> tuple[Any, ...]:
    return torch.randint(20, (_ROOMS[0], 1)), _by_offsets(*_ROOMS, 1)[1], "max"


def _joined(calls: list[tuple[Any, ...]]) -> list[Any]:
    """Numbers the groups of several calls in sequence. An index comes with their number last."""
    inputs, groupings = [call[0] for call in calls], [call[1] for call in calls]
    options = list(calls[0][2:])
    if len(groupings[0]) != len(inputs[0]):
        sizes = torch.cat([offsets.diff() for offsets in groupings])
        return [torch.cat(inputs), torch.nn.functional.pad(sizes.cumsum(0), (1, 0)), *options]
    groups = options.pop()
    index = torch.cat([index + i * groups for i, index in enumerate(groupings)])
    return [torch.cat(inputs), index, *options, groups * len(calls)]


def _max_with_rows(input: Tensor, index: Tensor, groups: int) -> Tensor:
    """OpenPCDet calls `scatter_max`, which finds the rows too, and uses only the maxima."""
    return scatter_reduce(input, index, "max", groups, return_indices=True)[0]


def _torch_scatter(call: Callable[..., Any]) -> Function:
    torch_scatter = import_module("torch_scatter")
    if is_stand_in(torch_scatter):
        raise ImportError("torch_scatter is cvops' own stand-in")
    return partial(call, torch_scatter)


def _peers(eager: Function | None, of_torch_scatter: Callable[..., Any]) -> Peers:
    rival = {"torch_scatter": partial(_torch_scatter, of_torch_scatter)}
    return {"eager": lambda: eager, **rival} if eager else rival


def _torch_by_index(input: Tensor, index: Tensor, reduce: str, groups: int) -> Tensor:
    """Unlike cvops, this splits the gradient of a maximum among the rows that tie for it."""
    start, index = input.new_zeros(groups, input.shape[1]), index[:, None].expand_as(input)
    if reduce == "sum":
        return start.scatter_add_(0, index, input)
    return start.scatter_reduce_(0, index, input, reduce.replace("max", "amax"), include_self=False)


def _torch_by_offsets(input: Tensor, offsets: Tensor, reduce: str) -> Tensor:
    return torch.segment_reduce(input, reduce, offsets=offsets, unsafe=True)


def _torch_softmax(input: Tensor, index: Tensor, groups: int) -> Tensor:
    maxima = _torch_by_index(input.detach(), index, "max", groups)
    powers = (input - maxima.index_select(0, index)).exp()
    return powers / _torch_by_index(powers, index, "sum", groups).index_select(0, index)


def _scatter(package: ModuleType, input: Tensor, index: Tensor, reduce: str, groups: int) -> Tensor:
    return package.scatter(input, index, 0, dim_size=groups, reduce=reduce)


def _segment_csr(package: ModuleType, input: Tensor, offsets: Tensor, reduce: str) -> Tensor:
    return package.segment_csr(input, offsets, reduce=reduce)


# These are rows and groups. The rooms are one GPU's batch of ScanNet in PTv3's first pooling.
_ROOMS, _PILLARS, _EDGES = (300_000, 80_000), (200_000, 24_000), (800_000, 50_000)
_INDEX_PEERS = _peers(_torch_by_index, _scatter)
_OFFSET_PEERS = _peers(_torch_by_offsets, _segment_csr)
_Workload = partial(Workload, joined=_joined)

WORKLOADS = {
    "segment_max_ptv3": _Workload(
        segment_reduce, partial(_by_offsets, *_ROOMS, 64, "max"), _OFFSET_PEERS, True
    ),
    "segment_mean_coordinates": _Workload(
        segment_reduce, partial(_by_offsets, *_ROOMS, 3, "mean"), _OFFSET_PEERS
    ),
    "segment_mean_scenes": _Workload(
        segment_reduce, partial(_by_offsets, _ROOMS[0], 3, 64, "mean"), _OFFSET_PEERS
    ),
    "segment_max_labels": _Workload(segment_reduce, _labels, _peers(None, _segment_csr), True),
    "segment_softmax_edges": _Workload(segment_softmax, partial(_by_offsets, *_EDGES, 8), {}),
    "scatter_sum_pillars": _Workload(
        scatter_reduce, partial(_by_index, *_PILLARS, 64, "sum"), _INDEX_PEERS
    ),
    "scatter_max_pillars": _Workload(
        scatter_reduce, partial(_by_index, *_PILLARS, 64, "max"), _INDEX_PEERS
    ),
    "scatter_mean_coordinates": _Workload(
        scatter_reduce, partial(_by_index, *_PILLARS, 3, "mean"), _INDEX_PEERS
    ),
    "scatter_argmax_pillars": _Workload(
        _max_with_rows,
        partial(_by_index, *_PILLARS, 64),
        _peers(None, lambda x, input, index, size: x.scatter_max(input, index, 0, None, size)[0]),
        True,
    ),
    "scatter_softmax_edges": _Workload(
        scatter_softmax,
        partial(_by_index, *_EDGES, 8),
        _peers(
            _torch_softmax, lambda x, input, index, size: x.scatter_softmax(input, index, 0, size)
        ),
        True,
    ),
}
for _name, _make in {
    "segment_max_ptv3": partial(_by_offsets, *_ROOMS, 64, "max"),
    "scatter_sum_pillars": partial(_by_index, *_PILLARS, 64, "sum"),
    "scatter_mean_coordinates": partial(_by_index, *_PILLARS, 3, "mean"),
    "scatter_max_pillars": partial(_by_index, *_PILLARS, 64, "max"),
    "scatter_softmax_edges": partial(_by_index, *_EDGES, 8),
}.items():
    WORKLOADS |= neighbours(
        WORKLOADS, _name, one_large_group=partial(_make, in_first_group=150_000)
    )
