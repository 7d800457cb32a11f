"""The implementation that cvops', mmcv's and spconv's sparse layers share.

The mmcv hook copies these methods onto mmcv's own classes, so they may use only attributes that
those classes have. The adapters for mmcv and spconv override a few of them, to keep the quirks that
trained checkpoints depend on.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from cvops.ops.core._arguments import Size, describe
from cvops.ops.sparse import _keys
from cvops.ops.sparse._epilogue import Epilogue
from cvops.ops.sparse._grouped import pointwise
from cvops.ops.sparse._moving import sparse_maximum
from cvops.ops.sparse._pairs import Filters, Geometry, Pairs, Sites, can_compare
from cvops.ops.sparse.sparse_structure import Sparse, successor
from cvops.registry.checks import AssertedValueError


def per_axis(name: str, size: Any, axes: int) -> list[int]:
    sizes = [int(x) for x in size] if hasattr(size, "__len__") else [int(size)] * axes
    if len(sizes) != axes:
        raise AssertedValueError(f"{name} is {size}; expected one number, or {axes}")
    return sizes


def check_unused(owner: str, kind: str, default: int, **options: list[int]) -> None:
    """Raises if an option that this kind of layer cannot honour differs from its default."""
    for name, sizes in options.items():
        if any(size != default for size in sizes):
            raise ValueError(f"{owner}: {name} is {sizes}; expected {default} in {kind}")


def sites_of(layer: Any, x: Any) -> Sites:
    sites = Sites.of(x.indices, x.batch_size, x.spatial_shape)
    if len(sites.shape) != layer.ndim or x.features.shape[:1] != x.indices.shape[:1]:
        raise ValueError(
            f"{type(layer).__name__}: got features {tuple(x.features.shape)}, indices "
            f"{tuple(x.indices.shape)} and spatial_shape {sites.shape}; expected as many rows in "
            f"both, and {layer.ndim} axes"
        )
    return sites


def _convolve_again(input: Sparse, filters: Filters, stored: Pairs) -> Sparse:
    """Runs a submanifold layer on a rulebook that an earlier one built."""
    unchecked_indices = None if can_compare(input.indices) else input.indices
    return successor(input, stored.convolve(input.features, filters, unchecked_indices))


class Convolution(nn.Module):
    _outputs_first = False  # whether the weight's first axis is the output channels, or its last

    def _set_up(
        self,
        ndim: int,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size,
        padding: Size,
        dilation: Size,
        groups: int,
        bias: bool,
        subm: bool,
        output_padding: Size,
        transposed: bool,
        inverse: bool,
        indice_key: str | None,
    ) -> None:
        if groups < 1 or in_channels % groups or out_channels % groups:
            raise AssertedValueError(
                f"groups is {groups}; expected a positive divisor of in_channels={in_channels} and "
                f"out_channels={out_channels}"
            )
        self.ndim, self.groups, self.indice_key = ndim, groups, indice_key
        self.in_channels, self.out_channels = in_channels, out_channels
        self.subm, self.transposed, self.inverse = subm, transposed, inverse
        self.kernel_size = per_axis("kernel_size", kernel_size, ndim)
        self.stride = per_axis("stride", stride, ndim)
        self.padding = per_axis("padding", padding, ndim)
        self.dilation = per_axis("dilation", dilation, ndim)
        self.output_padding = per_axis("output_padding", output_padding, ndim)
        self.conv1x1 = self._is_pointwise()
        self.weight = nn.Parameter(torch.empty(self._weight_shape()))
        self.bias = nn.Parameter(torch.empty(out_channels)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = max(math.prod(self.kernel_size) * self.in_channels // self.groups, 1) ** -0.5
        for parameter in self.parameters(recurse=False):
            nn.init.uniform_(parameter, -bound, bound)

    def forward(self, input: Sparse) -> Sparse:
        return self._forward_with(input, None)

    if TYPE_CHECKING:  # nn.Module.__call__ is declared to return Any
        __call__ = forward

    def _forward_with(self, input: Sparse, epilogue: Epilogue | None) -> Sparse:
        weight, stored = self.weight, self._stored_pairs(input)
        is_pointwise = self._is_pointwise()
        if is_pointwise and (stored is None or not self.inverse):
            return self._convolve_rows(input, epilogue)
        if is_pointwise or self.groups > 1:
            filters = Filters(self._matrices(weight), self.bias, self.groups, False, epilogue)
        else:
            filters = Filters(weight, self.bias, 1, self._outputs_first, epilogue)
        if (
            self.subm
            and stored is not None
            and stored.is_for(input, self.kernel_size, self.dilation)
        ):
            return _convolve_again(input, filters, stored)
        sites = sites_of(self, input)
        if self.inverse:
            return self._convolve_back(input, sites, filters, stored)
        geometry = self._geometry()
        if stored is not None:
            _keys.check_kind(self, stored)
            _keys.check_geometry(self, stored.geometry, geometry)
        return self._convolve(input, sites, filters, stored, geometry)

    def _convolve_rows(self, input: Sparse, epilogue: Epilogue | None) -> Sparse:
        features = pointwise(input.features, self._matrices(self.weight), self.bias, self.groups)
        return successor(input, features if epilogue is None else epilogue(features))

    def _convolve(
        self,
        input: Sparse,
        sites: Sites,
        filters: Filters,
        stored: Pairs | None,
        geometry: Geometry,
    ) -> Sparse:
        if self.subm and stored is not None:
            _keys.check_count(self, stored.inputs, sites)
            if stored.may_serve(sites):
                return _convolve_again(input, filters, stored)
        if self.subm:
            pairs, unkeyed = _keys.unkeyed_pairs(input, sites, geometry)
            result = successor(input, pairs.convolve(input.features, filters))
            result._unkeyed_pairs = unkeyed
            # If batch_size was given as a tensor, this spares later layers reading it again.
            result.batch_size = sites.batch_size
        else:
            pairs = Pairs.find(sites, geometry, False)
            result = successor(input, pairs.convolve(input.features, filters), pairs.outputs)
        _keys.store(self, result, pairs)
        return result

    def _convolve_back(
        self, input: Sparse, sites: Sites, filters: Filters, stored: Pairs | None
    ) -> Sparse:
        pairs = _keys.partner_of(self, input, stored, sites)
        geometry = pairs.geometry._replace(kernel_size=self.kernel_size)
        _keys.check_geometry(self, pairs.geometry, geometry)
        unchecked_indices = None if can_compare(sites.indices) else sites.indices
        features = pairs.convolve_back(input.features, filters, unchecked_indices)
        return successor(input, features, pairs.inputs)

    def _stored_pairs(self, input: Any) -> Pairs | None:
        return None if self.indice_key is None else input.indice_dict.get(self.indice_key)

    def _weight_shape(self) -> tuple[int, ...]:
        return *self.kernel_size, self.in_channels // self.groups, self.out_channels

    def _matrices(self, weight: Tensor) -> Tensor:
        """Views the weight as one matrix per tap: (taps, in_channels / groups, out_channels)."""
        return weight.flatten(0, -3)

    def _is_pointwise(self) -> bool:
        if math.prod(self.kernel_size) > 1:
            return False
        return self.subm or (
            max(self.stride) == 1 and not any(self.padding) and not any(self.output_padding)
        )

    def _geometry(self) -> Geometry:
        if self.subm:
            return Geometry(self.kernel_size, [], [], self.dilation)
        output_padding = self.output_padding if self.transposed else None
        return Geometry(self.kernel_size, self.stride, self.padding, self.dilation, output_padding)

    def extra_repr(self) -> str:
        steps = [] if self.subm or self.inverse else ["stride", "padding"]
        groups = [] if self.groups == 1 else ["groups"]
        options = describe(self, "kernel_size", *steps, "dilation", *groups, "indice_key")
        return f"{self.in_channels}, {self.out_channels}, {options}, bias={self.bias is not None}"


class MaxPool(nn.Module):
    def _set_up(
        self, ndim: int, kernel_size: Size, stride: Size, padding: Size, dilation: Size, subm: bool
    ) -> None:
        self.ndim, self.subm = ndim, subm
        self.kernel_size = per_axis("kernel_size", kernel_size, ndim)
        self.stride = per_axis("stride", stride, ndim)
        self.padding = per_axis("padding", padding, ndim)
        self.dilation = per_axis("dilation", dilation, ndim)

    def forward(self, input: Sparse) -> Sparse:
        key = getattr(self, "indice_key", None)
        if key is not None and key in input.indice_dict:
            raise ValueError(f"{type(self).__name__}: indice_key {key!r} is another layer's")
        geometry = Geometry(self.kernel_size, self.stride, self.padding, self.dilation)
        pairs = Pairs.find(sites_of(self, input), geometry, self.subm)
        result = successor(input, self._pool(pairs, input.features), pairs.outputs)
        _keys.store(self, result, pairs)
        return result

    if TYPE_CHECKING:  # nn.Module.__call__ is declared to return Any
        __call__ = forward

    def _pool(self, pairs: Pairs, features: Tensor) -> Tensor:
        return pairs.pool(features, sparse_maximum)

    def extra_repr(self) -> str:
        return describe(self, "kernel_size", "stride", "padding", "dilation")
