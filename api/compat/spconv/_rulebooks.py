"""The entries of `indice_dict`, under the names that spconv gives their fields.

An entry is one of cvops' `Pairs`. Importing this module gives that class spconv's fields, each of
which is computed when it is first read. spconv has two kinds of entry, one for its native algorithm
and one for its implicit GEMM, and every entry here has the fields of both.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cvops.compat.spconv.core import ConvAlgo
from cvops.ops.sparse._pairs import Geometry, Pairs, Sites
from cvops.ops.sparse.sparse_ops import pair_lists

_MASK_BITS = 32


def _lists(pairs: Pairs) -> tuple[Tensor, Tensor]:
    """Returns each tap's input and output rows (2, K, N), and its number of pairs (K,)."""
    lists, counts = pair_lists(pairs)
    if pairs.is_submanifold and len(counts) % 2:
        # spconv counts only the taps before the centre, since the later ones mirror them.
        counts[len(counts) // 2 :] = 0
    return lists.transpose(0, 1).contiguous(), counts


def _forward_table(pairs: Pairs) -> Tensor:
    """Returns the input row that each tap brings to each output row, (K, M)."""
    return pairs.table.T.clamp(min=-1).contiguous()


def _backward_table(pairs: Pairs) -> Tensor:
    """Returns the output row that each tap makes of each input row, (K, N)."""
    table = pairs.reversed().table
    if pairs.owners is not None and not pairs.is_submanifold:
        table = table[pairs.owners]
    return table.T.clamp(min=-1).contiguous()


def _masks(table: Tensor) -> list[Tensor]:
    """Returns one split: for each column of the table, a bit for each tap that has a pair."""
    taps = torch.arange(len(table), device=table.device)
    bits = (table >= 0) * (1 << taps % _MASK_BITS)[:, None]
    words = bits.new_zeros(-(-len(table) // _MASK_BITS), table.shape[1])
    return [words.index_add_(0, taps // _MASK_BITS, bits).T.int().contiguous()]


def _order(table: Tensor) -> list[Tensor]:
    """The masks are not sorted, so their order is that of the rows."""
    return [torch.arange(table.shape[1], dtype=torch.int32, device=table.device)]


def _stride(pairs: Pairs) -> list[int]:
    kernel_size = pairs.geometry.kernel_size
    return [1] * len(kernel_size) if pairs.is_submanifold else list(pairs.geometry.stride)


def _padding(pairs: Pairs) -> list[int]:
    geometry = pairs.geometry
    if pairs.is_submanifold:
        return [k // 2 * d for k, d in zip(geometry.kernel_size, geometry.dilation)]
    return list(geometry.padding)


_FIELDS: dict[str, Callable[[Any], Any]] = {
    "indices": lambda pairs: pairs.inputs.indices,
    "out_indices": lambda pairs: pairs.outputs.indices,
    "spatial_shape": lambda pairs: list(pairs.inputs.shape),
    "out_spatial_shape": lambda pairs: list(pairs.outputs.shape),
    "is_subm": lambda pairs: pairs.is_submanifold,
    "algo": lambda _: ConvAlgo.Native,
    "ksize": lambda pairs: list(pairs.geometry.kernel_size),
    "stride": _stride,
    "padding": _padding,
    "dilation": lambda pairs: list(pairs.geometry.dilation),
    **dict.fromkeys(("voxel_num", "in_voxel_num", "out_voxel_num"), lambda _: None),
    "_native_lists": _lists,
    "indice_pairs": lambda pairs: pairs._native_lists[0],
    "indice_pair_num": lambda pairs: pairs._native_lists[1],
    "pair_fwd": _forward_table,
    "pair_bwd": _backward_table,
    "pair_mask_fwd_splits": lambda pairs: _masks(pairs.pair_fwd),
    "pair_mask_bwd_splits": lambda pairs: _masks(pairs.pair_bwd),
    "mask_argsort_fwd_splits": lambda pairs: _order(pairs.pair_fwd),
    "mask_argsort_bwd_splits": lambda pairs: _order(pairs.pair_bwd),
    "masks": lambda _: [np.array([2**_MASK_BITS - 1], dtype=np.uint32)],
}
for _name, _compute in _FIELDS.items():
    _field = cached_property(_compute)
    _field.__set_name__(Pairs, _name)
    setattr(Pairs, _name, _field)


def _table_of_lists(lists: Tensor, outputs: int) -> Tensor:
    """Converts lists of pairs (2, K, N), padded with -1, to a rulebook (outputs, K)."""
    inputs, targets = lists.transpose(1, 2)
    targets = torch.where(targets < 0, outputs, targets).long()
    table = inputs.new_full((outputs + 1, inputs.shape[1]), -1)
    return table.scatter_(0, targets, inputs)[:outputs].int()


class _AnyRulebook(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, Pairs)


class _Entry(Pairs, metaclass=_AnyRulebook):
    """An entry that a program has made from spconv's fields, or that spconv itself has pickled."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "table" not in state:
            self._convert(state)

    def _convert(self, fields: dict[str, Any]) -> None:
        indices, out_indices = fields["indices"], fields["out_indices"]
        # spconv's entries do not say how many scenes there are.
        batch_size = int(indices[:, 0].max()) + 1 if len(indices) else 0
        inputs = Sites.of(indices, batch_size, fields["spatial_shape"])
        outputs = Sites.of(out_indices, batch_size, fields["out_spatial_shape"])
        stride, padding = ([], []) if fields["is_subm"] else (fields["stride"], fields["padding"])
        geometry = Geometry(fields["ksize"], stride, padding, fields["dilation"])
        if "pair_fwd" in fields:
            table = fields["pair_fwd"].T.int().contiguous()
        else:
            table = _table_of_lists(fields["indice_pairs"], len(out_indices))
        vars(self).update(fields)
        Pairs.__init__(self, table, inputs, outputs, geometry, bool(fields["is_subm"]))
        self.take_snapshot()


class IndiceData(_Entry):
    """An entry of spconv's native algorithm, whose rulebook is a list of pairs for each tap."""

    def __init__(
        self,
        out_indices: Tensor,
        indices: Tensor,
        indice_pairs: Tensor,
        indice_pair_num: Tensor,
        spatial_shape: list[int],
        out_spatial_shape: list[int],
        is_subm: bool,
        algo: ConvAlgo,
        ksize: list[int],
        stride: list[int],
        dilation: list[int],
        padding: list[int],
        voxel_num: Any = None,
    ) -> None:
        self._convert({name: value for name, value in locals().items() if name in _FIELDS})


class ImplicitGemmIndiceData(_Entry):
    """An entry of spconv's implicit GEMM, whose rulebook is a table for each direction."""

    def __init__(
        self,
        out_indices: Tensor,
        indices: Tensor,
        pair_fwd: Tensor,
        pair_bwd: Tensor,
        pair_mask_fwd_splits: list[Tensor],
        pair_mask_bwd_splits: list[Tensor],
        mask_argsort_fwd_splits: list[Tensor],
        mask_argsort_bwd_splits: list[Tensor],
        masks: list[np.ndarray],
        spatial_shape: list[int],
        out_spatial_shape: list[int],
        is_subm: bool,
        algo: ConvAlgo,
        ksize: list[int],
        stride: list[int],
        dilation: list[int],
        padding: list[int],
        in_voxel_num: Any = None,
        out_voxel_num: Any = None,
    ) -> None:
        self._convert({name: value for name, value in locals().items() if name in _FIELDS})
