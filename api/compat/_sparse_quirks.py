"""cvops' sparse layers, plus the quirks that mmcv's and spconv's checkpoints depend on."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from cvops.ops.core._arguments import Size, function_form
from cvops.ops.points._rows import gather_rows
from cvops.ops.sparse import _keys, _layers, sparse_functional, sparse_ops
from cvops.ops.sparse._epilogue import Epilogue
from cvops.ops.sparse._moving import sparse_conv, sparse_max_pool
from cvops.ops.sparse._pairs import Filters, Geometry, Pairs, Sites, of_owners
from cvops.ops.sparse._tables import Ints, sparse_neighbour_map
from cvops.ops.sparse.sparse_structure import Sparse, successor


def cropping_padding(kernel_size: Ints, dilation: Ints, output_padding: Ints) -> list[int]:
    """mmcv and spconv leave the dilation out of a transposed layer's size, which crops it."""
    return [extra - (k - 1) * (d - 1) for k, d, extra in zip(kernel_size, dilation, output_padding)]


def _keys_of_branches(x: Any) -> dict[Any, Pairs]:
    """Returns the latest rulebook under each key, from all layers that descend from one input.

    In mmcv a layer also sees the keys of a parallel branch, and Cylinder3D relies on that. Only an
    inverse layer uses these rulebooks, after checking them. Other layers read only their geometry.
    """
    if not hasattr(x, "_keys_of_branches"):
        x._keys_of_branches, x._inherited = {}, ("_keys_of_branches", "_inherited")
    return x._keys_of_branches


class Convolution(_layers.Convolution):
    """mmcv's convolution, in which the first layer with a key fixes that key's geometry.

    A later layer with the key and a larger kernel uses only its first taps, as many as the first
    layer has.
    """

    def _forward_with(self, input: Sparse, epilogue: Epilogue | None) -> Sparse:
        if self._is_pointwise():
            return self._convolve_rows(input, epilogue)
        matrices, key = self._matrices(self.weight), self.indice_key
        filters = Filters(matrices, self.bias, epilogue=epilogue)
        sites, stored = _layers.sites_of(self, input), self._stored_pairs(input)
        branches = {} if key is None else _keys_of_branches(input)
        first = branches.get(key) if stored is None else stored
        if self.inverse:
            return self._convolve_back(input, sites, filters, first)
        geometry = self._geometry()
        if first is not None:
            _keys.check_kind(self, first)
            if len(matrices) < (taps := first.table.shape[1]):
                _keys.check_geometry(self, first.geometry, geometry)
            geometry = first.geometry
            if len(matrices) > taps:
                filters = filters._replace(weight=matrices[:taps])
        axes = zip(geometry.kernel_size, geometry.dilation)
        if self.subm and any(k > 1 and d > 1 for k, d in axes):
            features = _off_centre(input.features, filters.weight, self.bias, sites, geometry)
            return successor(input, features if epilogue is None else epilogue(features))
        result = self._convolve(input, sites, filters, stored, geometry)
        if key is not None:
            branches[key] = result.indice_dict[key]
        return result

    def _is_pointwise(self) -> bool:
        """mmcv treats a kernel of one tap as pointwise, whatever its stride and padding."""
        return math.prod(self.kernel_size) == 1

    def _geometry(self) -> Geometry:
        return cropped(_layers.Convolution._geometry(self))


def cropped(geometry: Geometry) -> Geometry:
    if geometry.output_padding is None:
        return geometry
    extra = cropping_padding(geometry.kernel_size, geometry.dilation, geometry.output_padding)
    return geometry._replace(output_padding=extra)


def _off_centre(
    features: Tensor, matrices: Tensor, bias: Tensor | None, sites: Sites, geometry: Geometry
) -> Tensor:
    """Computes mmcv's dilated submanifold layer, which is padded as if it had no dilation.

    mmcv takes the tap with the most pairs to be the centre, and has it read each site itself.
    """
    indices, rows = sites.indices, sites.indices.shape[0]
    shifts = [k // 2 * (d - 1) for k, d in zip(geometry.kernel_size, geometry.dilation)]
    shifted = torch.stack([x + shift for x, shift in zip(indices.unbind(1), [0, *shifts])], 1)
    table, owners = sparse_neighbour_map(
        torch.cat([indices, shifted]),
        sites.batch_size,
        [side + shift for side, shift in zip(sites.shape, shifts)],
        geometry.kernel_size,
        geometry.dilation,
    )
    # The shifted rows serve only as centres to search from, so entries that name them are dropped.
    table = torch.where(table[rows:] < rows, table[rows:], -1).clone()
    centre = 0
    for side in geometry.kernel_size:
        centre = centre * side + side // 2
    table[:, centre] = torch.where(owners[rows:] < rows, owners[rows:], table[:, centre])
    is_busiest = torch.arange(table.shape[1], device=table.device) == (table >= 0).sum(0).argmax()
    table = of_owners(torch.where(is_busiest, owners[:rows, None], table), owners[:rows])
    return gather_rows(sparse_conv(features, matrices, bias, table, None, False), owners[:rows])


class MaxPool(_layers.MaxPool):
    """Max pooling whose result is at least 0, as mmcv's and spconv's is."""

    def _pool(self, pairs: Pairs, features: Tensor) -> Tensor:
        return pairs.pool(features, sparse_max_pool)


def get_deconv_output_size(
    input_size: Ints,
    kernel_size: Ints,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    output_padding: Ints,
) -> list[int]:
    geometry = Geometry(kernel_size, stride, padding, dilation, output_padding)
    return cropped(geometry).out_shape(input_size)


def get_indice_pairs(
    indices: Tensor,
    batch_size: int,
    spatial_shape: Ints,
    ksize: Size = 3,
    stride: Size = 1,
    padding: Size = 0,
    dilation: Size = 1,
    out_padding: Size = 0,
    subm: bool = False,
    transpose: bool = False,
    grid: Any = None,
) -> tuple[Tensor, Tensor, Tensor]:
    given = {"ksize": ksize, "dilation": dilation, "out_padding": out_padding}
    sizes = (_layers.per_axis(name, x, len(spatial_shape)) for name, x in given.items())
    extra = cropping_padding(*sizes) if transpose else 0
    steps = 1 if subm else stride, padding, dilation, extra
    return sparse_ops.get_indice_pairs(
        indices, batch_size, spatial_shape, ksize, *steps, subm, transpose
    )


def indice_maxpool(
    features: Tensor, indice_pairs: Tensor, indice_pair_num: Tensor, num_activate_out: int
) -> Tensor:
    lists = indice_pairs, indice_pair_num, num_activate_out
    return sparse_functional.pool_lists(sparse_max_pool, features, *lists)


SparseMaxPoolFunction = function_form(indice_maxpool)
