"""What mmcv's and spconv's forms of the layers share.

The hook lends these methods to mmcv's own classes, so they use only attributes that those have.
"""

from __future__ import annotations

import math
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from cvops.ops.core._arguments import Size, describe
from cvops.ops.sparse._moving import sparse_max_pool
from cvops.ops.sparse._pairs import Geometry, Pairs, Sites
from cvops.ops.sparse.sparse_structure import Sparse, successor
from cvops.registry.checks import AssertedValueError
from cvops.registry.torch_internals import version_of


def per_axis(name: str, size: Any, axes: int) -> list[int]:
    sizes = [int(x) for x in size] if hasattr(size, "__len__") else [int(size)] * axes
    if len(sizes) != axes:
        raise AssertedValueError(f"{name} is {size}; expected one number, or {axes}")
    return sizes


def _is_spconvs(layer: Any) -> bool:
    return getattr(layer, "_is_spconv_form", False)


def is_pointwise(layer: Any) -> bool:
    if math.prod(layer.kernel_size) > 1:
        return False
    return layer.subm or (
        max(layer.stride) == 1 and not any(layer.padding) and not any(layer.output_padding)
    )


def matrices_of(layer: Any, weight: Tensor) -> Tensor:
    """A weight in that layer's layout, viewed as (K, I, O)."""
    if not _is_spconvs(layer):
        return weight.flatten(0, -3)
    if is_pointwise(layer):  # spconv does not transpose these, and checkpoints depend on it
        return weight.reshape(1, weight.shape[-1], weight.shape[0])
    return weight.flatten(1, -2).permute(1, 2, 0)


def _sites_of(layer: Any, x: Any) -> Sites:
    sites = Sites.of(x.indices, x.batch_size, x.spatial_shape)
    if len(sites.shape) != layer.ndim or x.features.shape[:1] != x.indices.shape[:1]:
        raise ValueError(
            f"{type(layer).__name__}: got features {tuple(x.features.shape)}, indices "
            f"{tuple(x.indices.shape)} and spatial_shape {sites.shape}; expected as many rows in "
            f"both, and {layer.ndim} axes"
        )
    return sites


def _check_stored(layer: Any, pairs: Pairs, sites: Sites, geometry: Geometry) -> None:
    about = f"{type(layer).__name__}: indice_key {layer.indice_key!r} has the pairs of"
    rows, stored_rows = sites.indices.shape[0], pairs.inputs.indices.shape[0]
    if rows != stored_rows or sites.shape != pairs.inputs.shape:
        raise ValueError(
            f"{about} {stored_rows} sites in {pairs.inputs.shape}; got {rows} in {sites.shape}"
        )
    if layer.inverse:
        geometry = pairs.geometry._replace(kernel_size=geometry.kernel_size)
    elif layer.subm != pairs.is_submanifold or (_is_spconvs(layer) and not layer.subm):
        raise ValueError(f"{about} another layer; expected a key of this layer's own")
    if geometry.numbers() != pairs.geometry.numbers():
        problem = f"{about} {pairs.geometry}; this layer has {geometry}"
        if _is_spconvs(layer) or math.prod(geometry.kernel_size) < pairs.table.shape[1]:
            raise ValueError(problem)
        if not torch.compiler.is_compiling():  # Cylinder3D's checkpoints need this outcome
            warnings.warn(f"{problem}. As in mmcv, its first taps meet those stored", stacklevel=2)


def _recent_or_new(x: Any, sites: Sites, geometry: Geometry) -> tuple[Pairs, dict[Any, Any]]:
    """Submanifold layers with no key, or with different keys, often run on the same sites."""
    version = None if torch.compiler.is_compiling() else version_of(x.indices)
    if version is None:
        return Pairs.find(sites, geometry, True), {}
    recent, name = getattr(x, "_recent_pairs", {}), (*geometry.kernel_size, *geometry.dilation)
    pairs, stored_version = recent.get(name, (None, None))
    if (
        stored_version != version
        or pairs.inputs.indices is not x.indices
        or pairs.inputs[1:] != sites[1:]
    ):
        pairs = Pairs.find(sites, geometry, True)
    return pairs, {**recent, name: (pairs, version)}


def _store(layer: Any, result: Any, pairs: Pairs) -> None:
    if getattr(layer, "indice_key", None) is not None:
        if _is_spconvs(layer):
            result.indice_dict = dict(result.indice_dict)
        result.indice_dict[layer.indice_key] = pairs


class Convolution(nn.Module):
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
        if groups != 1:
            raise AssertedValueError(f"groups is {groups}; expected 1")
        self.ndim, self.groups, self.indice_key = ndim, groups, indice_key
        self.in_channels, self.out_channels = in_channels, out_channels
        self.subm, self.transposed, self.inverse = subm, transposed, inverse
        self.kernel_size = per_axis("kernel_size", kernel_size, ndim)
        self.stride = per_axis("stride", stride, ndim)
        self.padding = per_axis("padding", padding, ndim)
        self.dilation = per_axis("dilation", dilation, ndim)
        self.output_padding = per_axis("output_padding", output_padding, ndim)
        self.conv1x1 = is_pointwise(self)
        shape = *self.kernel_size, in_channels
        self.weight = nn.Parameter(
            torch.empty((out_channels, *shape) if _is_spconvs(self) else (*shape, out_channels))
        )
        self.bias = nn.Parameter(torch.empty(out_channels)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = max(math.prod(self.kernel_size) * self.in_channels, 1) ** -0.5
        for parameter in self.parameters(recurse=False):
            nn.init.uniform_(parameter, -bound, bound)

    def forward(self, input: Sparse) -> Sparse:
        weight = matrices_of(self, self.weight)
        pairs = None if self.indice_key is None else input.indice_dict.get(self.indice_key)
        if is_pointwise(self) and (pairs is None or not self.inverse):
            return successor(input, nn.functional.linear(input.features, weight[0].T, self.bias))
        sites = _sites_of(self, input)
        steps = ([], []) if self.subm else (self.stride, self.padding)
        more = self.output_padding if self.transposed else None
        geometry = Geometry(self.kernel_size, *steps, self.dilation, more)
        is_new, recent = pairs is None, None
        if pairs is not None:
            pairs = pairs.reversed() if self.inverse else pairs
            _check_stored(self, pairs, sites, geometry)
            if weight.shape[0] > pairs.table.shape[1]:
                weight = weight[: pairs.table.shape[1]]
        elif self.inverse:
            raise AssertedValueError(
                f"{type(self).__name__}: indice_key is {self.indice_key!r}; expected that of an "
                f"earlier layer, one of {list(input.indice_dict)}"
            )
        elif self.subm:
            pairs, recent = _recent_or_new(input, sites, geometry)
        else:
            pairs = Pairs.find(sites, geometry, False)
        features = pairs.convolve(input.features, weight, self.bias)
        result = successor(input, features, None if self.subm else pairs.outputs)
        result.batch_size = sites.batch_size  # a tensor's would be read again in every layer
        if recent:
            result._recent_pairs = recent
        if is_new:
            _store(self, result, pairs)
        return result

    def extra_repr(self) -> str:
        steps = [] if self.subm or self.inverse else ["stride", "padding"]
        options = describe(self, "kernel_size", *steps, "dilation", "indice_key")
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
        pairs = Pairs.find(_sites_of(self, input), geometry, self.subm)
        result = successor(input, sparse_max_pool(input.features, pairs.table), pairs.outputs)
        _store(self, result, pairs)
        return result

    def extra_repr(self) -> str:
        return describe(self, "kernel_size", "stride", "padding", "dilation")
