"""spconv's table modules, which branch a sparse tensor into a list and merge such lists."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import reduce
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from cvops.compat.spconv import _fx
from cvops.compat.spconv.functional import sparse_add
from cvops.compat.spconv.modules import SparseModule
from cvops.ops.sparse.sparse_structure import Sparse, successor
from cvops.registry.torch_internals import children_of

__all__ = ["AddTable", "AddTableMisaligned", "ConcatTable", "JoinTable"]


class _Merge(SparseModule):
    def forward(self, input: Sequence[Sparse]) -> Sparse:
        if _fx.is_traced(input):
            return _fx.record_layer(self, _Merge.forward, input)
        if not isinstance(input, (list, tuple)) or not input:
            got = "an empty one" if isinstance(input, (list, tuple)) else type(input).__name__
            raise ValueError(f"{type(self).__name__}: expected a list of sparse tensors; got {got}")
        return self._merge(input)

    def _merge(self, tensors: Sequence[Sparse]) -> Sparse:
        raise NotImplementedError

    def input_spatial_size(self, out_size: Any) -> Any:
        return out_size


class AddTable(_Merge):
    """Adds a list of sparse tensors site by site, as `+` does.

    Args:
        name: a label, kept as the attribute `name`.

    Shape:
        - Input: a list of sparse tensors on one grid, each with features (N, C).
        - Output: features (N, C) at the first one's sites, and with its rulebooks. If the tensors'
          indices differ, it has a row for each site of any of them, sorted.

    State dict:
        It has no keys.

    Example:
        >>> from cvops.compat import spconv
        >>> x = spconv.SparseConvTensor(torch.tensor([[1.0, 2]]), torch.tensor([[0, 3]]), [4], 1)
        >>> spconv.AddTable()([x, x, x]).features.tolist()
        [[3.0, 6.0]]
    """

    def _merge(self, tensors: Sequence[Sparse]) -> Sparse:
        return reduce(operator.add, tensors)


class AddTableMisaligned(_Merge):
    """`sparse_add` as a layer, which takes a list of sparse tensors."""

    def _merge(self, tensors: Sequence[Sparse]) -> Sparse:
        return sparse_add(*tensors)


class JoinTable(_Merge):
    """Concatenates the channels of a list of sparse tensors, site by site.

    Args:
        name: a label, kept as the attribute `name`.

    Shape:
        - Input: a list of sparse tensors on one grid, with features (N, C1), (N, C2) and so on.
        - Output: features (N, C1 + C2 + ...), at the sites that `AddTable` gives. A tensor that
          lacks one of those sites supplies zeros there.

    State dict:
        It has no keys.

    Example:
        >>> from cvops.compat import spconv
        >>> x = spconv.SparseConvTensor(torch.tensor([[1.0, 2]]), torch.tensor([[0, 3]]), [4], 1)
        >>> spconv.JoinTable()([x, x.minus()]).features.tolist()
        [[1.0, 2.0, -1.0, -2.0]]
    """

    def _merge(self, tensors: Sequence[Sparse]) -> Sparse:
        if all(x.indices is tensors[0].indices for x in tensors):
            return successor(tensors[0], torch.cat([x.features for x in tensors], 1))
        # Each tensor gets its own range of the channels, and the sum matches their sites.
        ends = list(accumulate(x.features.shape[1] for x in tensors))
        spread = [
            successor(x, F.pad(x.features, (end - x.features.shape[1], ends[-1] - end)))
            for x, end in zip(tensors, ends)
        ]
        return reduce(operator.add, spread)


class ConcatTable(SparseModule):
    """Gives its input to each of the modules that were added to it, and returns their results.

    Args:
        name: a label, kept as the attribute `name`.

    Shape:
        It takes what its modules take, and returns a list with one result for each.

    State dict:
        Each module's keys, after its position: `0.weight` and so on.

    Example:
        >>> from cvops.compat import spconv
        >>> x = spconv.SparseConvTensor(torch.tensor([[-1.0, 2]]), torch.tensor([[0, 3]]), [4], 1)
        >>> branches = spconv.ConcatTable().add(spconv.Identity()).add(spconv.SparseReLU())
        >>> spconv.SparseSequential(branches, spconv.AddTable())(x).features.tolist()
        [[-1.0, 4.0]]
    """

    def forward(self, input: Any) -> list[Any]:
        return [module(input) for module in children_of(self).values()]

    def add(self, module: nn.Module) -> ConcatTable:
        """Appends a module, and returns this table."""
        self.add_module(str(len(children_of(self))), module)
        return self

    def input_spatial_size(self, out_size: Any) -> Any:
        return children_of(self)["0"].input_spatial_size(out_size)
