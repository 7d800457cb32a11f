"""A layer's rulebook with its input and output sites, which is what an `indice_key` stores."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from cvops.ops.points._rows import gather_rows, reduce_rows
from cvops.ops.sparse._epilogue import Epilogue, sparse_conv_fused
from cvops.ops.sparse._grouped import sparse_grouped_conv
from cvops.ops.sparse._moving import sparse_conv_on_sites
from cvops.ops.sparse._tables import (
    Ints,
    sparse_neighbour_map,
    sparse_order,
    sparse_reverse,
    sparse_site_map,
)
from cvops.registry import Operator
from cvops.registry.constants import declare_constant
from cvops.registry.declaration import CHECK_VALUES_EVERYWHERE
from cvops.registry.shortcut import Shortcut
from cvops.registry.tensors import autocast_dtype
from cvops.registry.torch_internals import can_read, version_of

# Sorting the rows by which taps they have lets the CUDA kernels skip taps. The sort pays off once a
# tap's weights take this many bytes. The bar is lower for a submanifold rulebook, which several
# passes share.
_WORTH_ORDERING, _WORTH_ORDERING_SUBMANIFOLD = 4096, 1024
# Nor does it pay for a small product, whose time is less than that of launching the sort. This is a
# number of multiply-adds, times the square of their operands' bytes.
_SMALLEST_ORDERED_PRODUCT = 2**34

_OF_A_LAYER = "features", "weight", "bias", "indices"
_OF_AN_EPILOGUE = "mean", "variance", "norm_weight", "norm_bias", "residual"
_BY_ROWS = "features", "indices", "residual"
_convolve = Shortcut(sparse_conv_on_sites, _OF_A_LAYER, _BY_ROWS)
_convolve_fused = Shortcut(sparse_conv_fused, _OF_A_LAYER + _OF_AN_EPILOGUE, _BY_ROWS)


class Sites(NamedTuple):
    indices: Tensor
    batch_size: int
    shape: list[int]

    @staticmethod
    def of(indices: Tensor, batch_size: Any, shape: Sequence[Any]) -> Sites:
        """Converts the sizes to ints, since callers also pass NumPy integers and tensors."""
        return Sites(indices, int(batch_size), list(map(int, shape)))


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


class Filters(NamedTuple):
    """What a layer brings to a rulebook.

    `weight` and `outputs_first` are as sparse_conv_on_sites takes them. With groups, the weight is
    as sparse_grouped_conv takes it.
    """

    weight: Tensor
    bias: Tensor | None
    groups: int = 1
    outputs_first: bool = False
    epilogue: Epilogue | None = None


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
        if can_read(table):
            self._was_captured = is_capturing(table)
            if not self._was_captured:  # A CUDA graph writes its rulebook again at each replay.
                declare_constant(table)

    @staticmethod
    def find(sites: Sites, geometry: Geometry, is_submanifold: bool) -> Pairs:
        kernel, stride, padding, dilation, output_padding = geometry
        if is_submanifold:
            table, owners = sparse_neighbour_map(*sites, kernel, dilation)
            pairs = Pairs(table, sites, sites, geometry, True)
            pairs.owners = owners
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
        if not can_read(repeats) or repeats.shape[0]:
            pairs.owners = owners
        return pairs

    # ---- Reuse

    def take_snapshot(self) -> None:
        self.snapshot = self.outputs.indices.clone()
        self._indices_version = _version(self.outputs.indices)

    def is_for(self, x: Any, kernel_size: Ints, dilation: Ints) -> bool:
        """A quick test that a submanifold layer on `x` may reuse the rulebook.

        It passes in the usual case. If it fails, the layer's full checks decide.
        """
        sites, geometry, shape = self.outputs, self.geometry, x.spatial_shape
        return (
            not is_compiling()
            and x.indices is sites.indices
            and x.batch_size is sites.batch_size
            and type(shape) is list
            and shape == sites.shape
            and self.is_submanifold
            and kernel_size == geometry.kernel_size
            and dilation == geometry.dilation
            and x.features.shape[:1] == self.table.shape[:1]
            and self.may_serve(sites)
        )

    def may_serve(self, sites: Sites) -> bool:
        """Whether a submanifold layer on these sites may reuse the rulebook.

        If the host cannot compare the indices, this is only a guess, and `convolve` has the device
        confirm it.
        """
        indices, snapshot = sites.indices, self.snapshot
        if snapshot is None or (sites is not self.outputs and sites[1:] != self.outputs[1:]):
            return False
        if can_compare(indices):
            return self.has_snapshot_of(indices)
        if indices is not self.outputs.indices:
            return False
        if is_compiling():
            return self._indices_version is None and not self._was_captured
        # A CUDA graph must build its own rulebook, so that a replay follows new indices.
        is_captured = indices.is_cuda and torch.cuda.is_current_stream_capturing()
        return self._indices_version == version_of(indices) and self._was_captured == is_captured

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

    def convolve(self, features: Tensor, filters: Filters, indices: Tensor | None = None) -> Tensor:
        """Convolves the features. The result is NaN if `indices` differ from the snapshot."""
        if not self.is_submanifold:
            features = self._merged(features, "sum")
        return self._multiply(
            features, filters, indices, None if indices is None else self.snapshot
        )

    def convolve_back(
        self, features: Tensor, filters: Filters, indices: Tensor | None = None
    ) -> Tensor:
        """Convolves as an inverse layer does. Rows that shared a site all get its result."""
        reverse, expected = self.reversed(), None if indices is None else self.snapshot
        if self.owners is None:
            return reverse._multiply(features, filters, indices, expected)
        result = reverse._multiply(features, filters._replace(epilogue=None), indices, expected)
        result = gather_rows(result, self.owners)
        return result if filters.epilogue is None else filters.epilogue(result)

    def _multiply(
        self, features: Tensor, filters: Filters, indices: Tensor | None, expected: Tensor | None
    ) -> Tensor:
        """The layers have seen to it that `features` and `indices` have a row for each input."""
        weight, bias, groups, outputs_first, epilogue = filters
        if weight.dtype is not features.dtype and autocast_dtype(features) is None:
            raise ValueError(
                f"a sparse layer's weight has dtype {weight.dtype}; expected {features.dtype}, as "
                "its features have, unless autocast is on"
            )
        table, owners, is_symmetric = self.table, None, False
        if self.is_submanifold:
            owners, is_symmetric = self.owners, math.prod(self.geometry.kernel_size) % 2 == 1
        if groups > 1:
            result = sparse_grouped_conv(
                features, weight, bias, table, groups, is_symmetric, owners, indices, expected
            )
            return result if epilogue is None else epilogue(result)
        (rows, taps), order = table.shape, self._order
        if order is None and table.is_cuda:
            order = self._order_for(rows, taps, weight.numel(), features.itemsize)
        operands = features, weight, bias, table, order
        context = taps, table.device, outputs_first
        if epilogue is not None and epilogue.fits(
            features, rows, weight.shape[0 if outputs_first else -1]
        ):
            steps = epilogue.arguments()
            return _convolve_fused(
                (context, steps[-1]), *operands, indices, expected, outputs_first, *steps
            )
        result = _convolve(
            context, *operands, is_symmetric, owners, indices, expected, outputs_first
        )
        return result if epilogue is None else epilogue(result)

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

    def _order_for(self, rows: int, taps: int, weights: int, itemsize: int) -> Tensor | None:
        # A graph must not depend on the number of rows.
        is_known = not is_dynamo_compiling() and type(rows) is int
        if is_known and rows * weights * itemsize**2 < _SMALLEST_ORDERED_PRODUCT:
            return None
        min_bytes = _WORTH_ORDERING_SUBMANIFOLD if self.is_submanifold else _WORTH_ORDERING
        if taps <= 3 or weights * itemsize < taps * min_bytes:
            return None
        order = sparse_order(self.table)
        if self._was_captured == is_capturing(order):
            self._order = order
        return order


def of_owners(table: Tensor, owners: Tensor) -> Tensor:
    """Clears the non-owners' rows of a submanifold rulebook, so that no tap reads a row twice."""
    is_owner = owners == torch.arange(owners.shape[0], device=owners.device)
    return torch.where(is_owner[:, None], table, -1)
