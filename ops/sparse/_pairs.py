"""A layer's pairs with both sets of sites, as an `indice_key` stores them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from cvops.ops.sparse._moving import sparse_conv
from cvops.ops.sparse._tables import (
    Ints,
    sparse_neighbours,
    sparse_order,
    sparse_reverse,
    sparse_sites,
)

# From this many bytes of weights a tap, the taps that ordered rows skip make up for ordering them.
# A submanifold table serves several passes.
_WORTH_ORDERING, _WORTH_ORDERING_SUBMANIFOLD = 4096, 1024


class Sites(NamedTuple):
    indices: Tensor
    batch_size: int
    shape: list[int]

    @staticmethod
    def of(indices: Tensor, batch_size: Any, shape: Sequence[Any]) -> Sites:
        """Callers bring NumPy's integers, and tensors."""
        return Sites(indices, int(batch_size), [int(side) for side in shape])


class Geometry(NamedTuple):
    kernel_size: Ints
    stride: Ints
    padding: Ints
    dilation: Ints
    output_padding: Ints | None = None  # None unless it is transposed

    def numbers(self) -> tuple[int, ...]:
        """To compare by: torch.compile cannot compare nested lists in all versions."""
        return tuple(number for axes in self for number in axes or ())

    def out_shape(self, shape: Ints) -> list[int]:
        axes = list(zip(shape, self.kernel_size, self.stride, self.padding, self.dilation))
        if self.output_padding is None:
            return [(side + 2 * p - d * (k - 1) - 1) // s + 1 for side, k, s, p, d in axes]
        sides = [(side - 1) * s - 2 * p + d * (k - 1) + 1 for side, k, s, p, d in axes]
        return [side + more for side, more in zip(sides, self.output_padding)]


class Pairs:
    """A submanifold layer's `geometry` has no stride or padding."""

    def __init__(
        self, table: Tensor, inputs: Sites, outputs: Sites, geometry: Geometry, is_submanifold: bool
    ) -> None:
        self.table, self.inputs, self.outputs = table, inputs, outputs
        self.geometry, self.is_submanifold = geometry, is_submanifold
        self._order: Tensor | None = None
        self._reverse: Pairs | None = None

    @staticmethod
    def find(sites: Sites, geometry: Geometry, is_submanifold: bool) -> Pairs:
        kernel, stride, padding, dilation, output_padding = geometry
        if is_submanifold:
            return Pairs(sparse_neighbours(*sites, kernel, dilation), sites, sites, geometry, True)
        if min(stride) < 1 or min(shape := geometry.out_shape(sites.shape), default=1) < 1:
            raise ValueError(
                f"kernel_size={kernel}, stride={stride}, padding={padding} and dilation={dilation} "
                f"leave nothing of spatial_shape={sites.shape}"
            )
        indices, table = sparse_sites(*sites, shape, *geometry[:4], output_padding is not None)
        return Pairs(table, sites, Sites(indices, sites.batch_size, shape), geometry, False)

    def reversed(self) -> Pairs:
        if self._reverse is None:
            table = sparse_reverse(self.table, self.inputs.indices)
            self._reverse = Pairs(table, self.outputs, self.inputs, self.geometry, False)
        return self._reverse

    def convolve(self, features: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        taps, inputs, outputs = weight.shape
        order, least = None, _WORTH_ORDERING_SUBMANIFOLD if self.is_submanifold else _WORTH_ORDERING
        if features.is_cuda and taps > 3 and inputs * outputs * weight.itemsize >= least:
            if self._order is None:
                self._order = sparse_order(self.table)
            order = self._order
        is_symmetric = self.is_submanifold and math.prod(self.geometry.kernel_size) % 2 == 1
        return sparse_conv(features, weight, bias, self.table, order, is_symmetric)
