"""A layer's rulebook with its input and output sites, which is what an `indice_key` stores."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from cvops.ops.points._rows import gather_rows, reduce_rows
from cvops.ops.sparse._grouped import sparse_grouped_conv
from cvops.ops.sparse._moving import sparse_conv, sparse_conv_on_sites
from cvops.ops.sparse._tables import (
    Ints,
    sparse_neighbour_map,
    sparse_order,
    sparse_reverse,
    sparse_site_map,
)
from cvops.registry import Operator
from cvops.registry.declaration import CHECK_VALUES_EVERYWHERE
from cvops.registry.torch_internals import can_read, version_of

# Sorting the rows by which taps they have lets the CUDA kernels skip taps. The sort pays off once a
# tap's weights take this many bytes. The bar is lower for a submanifold rulebook, which several
# passes share.
_WORTH_ORDERING, _WORTH_ORDERING_SUBMANIFOLD = 4096, 1024


class Sites(NamedTuple):
    indices: Tensor
    batch_size: int
    shape: list[int]

    @staticmethod
    def of(indices: Tensor, batch_size: Any, shape: Sequence[Any]) -> Sites:
        """Converts the sizes to ints, since callers also pass NumPy integers and tensors."""
        return Sites(indices, int(batch_size), [int(side) for side in shape])


class Geometry(NamedTuple):
    kernel_size: Ints
    stride: Ints
    padding: Ints
    dilation: Ints
    output_padding: Ints | None = None  # None unless it is transposed

    def numbers(self) -> tuple[int, ...]:
        """Flattens it for comparison, as not every torch.compile can compare nested lists."""
        extra = self.output_padding or ()
        return *self.kernel_size, *self.stride, *self.padding, *self.dilation, *extra

    def out_shape(self, shape: Ints) -> list[int]:
        axes = list(zip(shape, self.kernel_size, self.stride, self.padding, self.dilation))
        if self.output_padding is None:
            return [(side + 2 * p - d * (k - 1) - 1) // s + 1 for side, k, s, p, d in axes]
        sides = [(side - 1) * s - 2 * p + d * (k - 1) + 1 for side, k, s, p, d in axes]
        return [side + extra for side, extra in zip(sides, self.output_padding)]


def can_compare(indices: Tensor) -> bool:
    """Whether the host may read the indices, which on an accelerator would synchronise."""
    return (indices.is_cpu or CHECK_VALUES_EVERYWHERE) and can_read(indices)


def is_capturing(indices: Tensor) -> bool:
    return not is_compiling() and indices.is_cuda and torch.cuda.is_current_stream_capturing()


def _version(indices: Tensor) -> int | None:
    return None if is_compiling() else version_of(indices)


class Pairs:
    """A layer's rulebook, or kernel map: the input row that each tap brings to each output row.

    Attributes:
        table: the rulebook itself, (output rows, taps) int32, with -1 where there is no input.
        geometry: the layer's kernel. A submanifold layer's has no stride or padding.
        owners: for each input row, the lowest row at its site. It is None if the host knows that no
            site is shared.
        snapshot: a private copy of the output indices, as they were when the rulebook was built. A
            later layer that reuses the rulebook compares its own input with it. It is None if no
            layer can reuse the rulebook.
    """

    # A pickle of format version 2 lacks these attributes. As it then has no snapshot, its rulebook
    # is built again when a layer needs it.
    owners: Tensor | None = None
    snapshot: Tensor | None = None
    _was_captured: bool = False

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
            table, owners = sparse_neighbour_map(*sites, kernel, dilation)
            pairs = Pairs(table, sites, sites, geometry, True)
            pairs.owners, pairs._was_captured = owners, is_capturing(sites.indices)
            return pairs
        if min(stride) < 1 or min(shape := geometry.out_shape(sites.shape), default=1) < 1:
            raise ValueError(
                f"kernel_size={kernel}, stride={stride}, padding={padding} and dilation={dilation} "
                f"leave nothing of spatial_shape={sites.shape}"
            )
        indices, table, owners, repeats = sparse_site_map(
            *sites, shape, kernel, stride, padding, dilation, output_padding is not None
        )
        pairs = Pairs(table, sites, Sites(indices, sites.batch_size, shape), geometry, False)
        if not can_read(repeats) or len(repeats):
            pairs.owners = owners
        return pairs

    # ---- Reuse

    def take_snapshot(self) -> None:
        self.snapshot = self.outputs.indices.clone()
        self._indices_version = _version(self.outputs.indices)

    def may_serve(self, sites: Sites) -> bool:
        """Whether a submanifold layer on these sites may reuse the rulebook.

        If the host cannot compare the indices, this is only a guess, and `convolve` has the device
        confirm it.
        """
        indices, snapshot = sites.indices, self.snapshot
        if snapshot is None or (sites.batch_size, sites.shape) != self.outputs[1:]:
            return False
        if can_compare(indices):
            return self.has_snapshot_of(indices)
        return (
            indices is self.outputs.indices
            and self._indices_version == _version(indices)
            # A CUDA graph must build its own rulebook, so that a replay follows new indices.
            and self._was_captured == is_capturing(indices)
        )

    def has_snapshot_of(self, indices: Tensor) -> bool:
        snapshot = self.snapshot
        if snapshot is None or snapshot.device != indices.device:
            return False
        return snapshot.shape == indices.shape and not (snapshot != indices).any()

    def borrow_order(self, other: Pairs) -> None:
        """Reuses another rulebook's row order. That is safe, as order affects only speed."""
        if other.table.shape == self.table.shape and other.table.device == self.table.device:
            self._order = other._order if other._was_captured == self._was_captured else None

    def moved(self, move: Callable[[Tensor], Tensor]) -> Pairs:
        """Returns the same rulebook with `move` applied to its tensors, and without its caches."""
        inputs, outputs = (x._replace(indices=move(x.indices)) for x in (self.inputs, self.outputs))
        pairs = Pairs(move(self.table), inputs, outputs, self.geometry, self.is_submanifold)
        pairs.owners = None if self.owners is None else move(self.owners)
        pairs._was_captured = self._was_captured
        if self.snapshot is not None:
            pairs.snapshot = move(self.snapshot)
            # The copy has a new version counter, which must not hide an edit made before the move.
            # No counter is ever -1.
            pairs._indices_version = (
                _version(outputs.indices) if self.may_serve(self.outputs) else -1
            )
        return pairs

    def reversed(self) -> Pairs:
        """Returns the rulebook that leads from the outputs back to the owners among the inputs."""
        if self._reverse is not None:
            return self._reverse
        table = self.table
        if self.is_submanifold and self.owners is not None:
            table = of_owners(table, self.owners)
        table = sparse_reverse(table, self.inputs.indices)
        reverse = Pairs(table, self.outputs, self.inputs, self.geometry, False)
        if not is_capturing(table):  # a captured table has no values until the graph is replayed
            self._reverse = reverse
        return reverse

    # ---- Moving features

    def convolve(
        self,
        features: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        indices: Tensor | None = None,
        groups: int = 1,
    ) -> Tensor:
        """Convolves the features. The result is NaN if `indices` differ from the snapshot."""
        if not self.is_submanifold:
            operands = self._merged(features, "sum"), weight, bias, self.table
            if groups > 1:
                return sparse_grouped_conv(*operands, groups, False, None, None, None)
            return sparse_conv(*operands, self._order_for(weight), False)
        is_symmetric = math.prod(self.geometry.kernel_size) % 2 == 1
        snapshot = None if indices is None else self.snapshot
        operands = features, weight, bias, self.table
        on_sites = is_symmetric, self.owners, indices, snapshot
        if groups > 1:
            return sparse_grouped_conv(*operands, groups, *on_sites)
        return sparse_conv_on_sites(*operands, self._order_for(weight), *on_sites)

    def convolve_back(
        self,
        features: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        indices: Tensor | None,
        groups: int = 1,
    ) -> Tensor:
        """Convolves as an inverse layer does. Rows that shared a site all get its result."""
        reverse, snapshot = self.reversed(), None if indices is None else self.snapshot
        operands, on_sites = (features, weight, bias, reverse.table), (None, indices, snapshot)
        if groups > 1:
            result = sparse_grouped_conv(*operands, groups, False, *on_sites)
        else:
            result = sparse_conv_on_sites(*operands, reverse._order_for(weight), False, *on_sites)
        return result if self.owners is None else gather_rows(result, self.owners)

    def pool(self, features: Tensor, maximum: Operator) -> Tensor:
        merged = self._merged(features, "max")
        if not self.is_submanifold or self.owners is None:
            return maximum(merged, self.table)
        return gather_rows(maximum(merged, of_owners(self.table, self.owners)), self.owners)

    def _merged(self, features: Tensor, reduce_type: str) -> Tensor:
        """Reduces the rows of each shared site into the row of its owner."""
        if self.owners is None:
            return features
        # `owners` also stands in for the counts, of which a sum or maximum reads only the length.
        return reduce_rows(features, self.owners, self.owners, reduce_type)

    def _order_for(self, weight: Tensor) -> Tensor | None:
        taps, inputs, outputs = weight.shape
        min_bytes = _WORTH_ORDERING_SUBMANIFOLD if self.is_submanifold else _WORTH_ORDERING
        if not (weight.is_cuda and taps > 3 and inputs * outputs * weight.itemsize >= min_bytes):
            return None
        if self._order is not None:
            return self._order
        order = sparse_order(self.table)
        if self._was_captured == is_capturing(order):
            self._order = order
        return order


def of_owners(table: Tensor, owners: Tensor) -> Tensor:
    """Clears the non-owners' rows of a submanifold rulebook, so that no tap reads a row twice."""
    is_owner = owners == torch.arange(owners.shape[0], device=owners.device)
    return torch.where(is_owner[:, None], table, -1)
