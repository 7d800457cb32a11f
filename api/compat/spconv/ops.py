"""`spconv.pytorch.ops`: rulebooks in spconv's formats, and the passes over them, without autograd.

A rulebook of the native algorithm is `indice_pairs` (2, K, N), which has each tap's input rows and
then its output rows, padded with -1, and `indice_pair_num` (K,), which counts them. One of the
implicit GEMM is `pair_fwd` (K, M), which has each output's input at each tap, and `pair_bwd`
(K, N), which has each input's output. The masks and their orders only tell spconv's kernels what
to skip, so they are returned and not read. Filters are (O, *kernel_size, I).

Arguments that choose or time spconv's algorithms are accepted and ignored.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from cvops.compat import _sparse_quirks
from cvops.compat._adapters._shared.gradients import recomputed_gradients
from cvops.compat._sparse_quirks import get_deconv_output_size
from cvops.compat.spconv import _rulebooks  # noqa: F401 (gives a rulebook spconv's fields)
from cvops.compat.spconv.conv import activated
from cvops.compat.spconv.core import NO_INT8, Activation, ConvAlgo
from cvops.ops.sparse import sparse_functional, sparse_ops
from cvops.ops.sparse._layers import per_axis
from cvops.ops.sparse._pairs import Geometry, Pairs, Sites
from cvops.ops.sparse._tables import Ints

__all__ = [
    "ConvAlgo",
    "get_conv_output_size",
    "get_deconv_output_size",
    "get_indice_pairs",
    "get_indice_pairs_implicit_gemm",
    "global_pool_rearrange",
    "implicit_gemm",
    "implicit_gemm_backward",
    "indice_avgpool_implicit_gemm",
    "indice_avgpool_implicit_gemm_backward",
    "indice_conv",
    "indice_conv_backward",
    "indice_maxpool",
    "indice_maxpool_backward",
    "indice_maxpool_implicit_gemm",
    "indice_maxpool_implicit_gemm_backward",
    "maximum_value_int_",
]

# ---- Rulebooks


def get_conv_output_size(
    input_size: Ints, kernel_size: Ints, stride: Ints, padding: Ints, dilation: Ints
) -> list[int]:
    """Returns the grid of a regular layer's result. A kernel size of -1 gives a side of 1."""
    sides = sparse_ops.get_conv_output_size(input_size, kernel_size, stride, padding, dilation)
    return [1 if size == -1 else side for side, size in zip(sides, kernel_size)]


def _find(
    sites: Sites, sizes: dict[str, Ints], subm: bool, transpose: bool, num_out_act_bound: int
) -> Any:
    geometry = Geometry(*(per_axis(name, x, len(sites.shape)) for name, x in sizes.items()))
    if not transpose or subm:
        geometry = geometry._replace(output_padding=None)
    pairs = Pairs.find(sites, _sparse_quirks.cropped(geometry), subm)
    if not subm and 0 < num_out_act_bound < len(pairs.table):
        raise ValueError(
            f"the layer has {len(pairs.table)} output sites; expected at most "
            f"num_out_act_bound={num_out_act_bound}, beyond which spconv would drop some"
        )
    return pairs


def get_indice_pairs(
    indices: Tensor,
    batch_size: int,
    spatial_shape: Ints,
    algo: ConvAlgo,
    ksize: Ints,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    out_padding: Ints,
    subm: bool = False,
    transpose: bool = False,
    num_out_act_bound: int = -1,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns a layer's output sites, `indice_pairs` and `indice_pair_num`."""
    sizes = _named(ksize, stride, padding, dilation, out_padding)
    sites = Sites.of(indices, batch_size, spatial_shape)
    pairs = _find(sites, sizes, subm, transpose, num_out_act_bound)
    return pairs.out_indices, pairs.indice_pairs, pairs.indice_pair_num


def _named(*sizes: Ints) -> dict[str, Ints]:
    return dict(zip(("ksize", "stride", "padding", "dilation", "out_padding"), sizes))


def get_indice_pairs_implicit_gemm(
    indices: Tensor,
    batch_size: int,
    spatial_shape: Ints,
    algo: ConvAlgo,
    ksize: Ints,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    out_padding: Ints,
    subm: bool = False,
    transpose: bool = False,
    is_train: bool = True,
    alloc: Any = None,
    timer: Any = None,
    num_out_act_bound: int = -1,
    direct_table: bool = True,
    do_sort: bool = True,
) -> tuple[Any, ...]:
    """Returns the output sites, each tap's number of pairs, both tables, and their masks."""
    sizes = _named(ksize, stride, padding, dilation, out_padding)
    sites = Sites.of(indices, batch_size, spatial_shape)
    pairs = _find(sites, sizes, subm, transpose, num_out_act_bound)
    return (
        pairs.out_indices,
        (pairs.pair_fwd >= 0).sum(1, dtype=torch.int32),
        pairs.pair_fwd,
        pairs.pair_bwd,
        pairs.pair_mask_fwd_splits,
        pairs.pair_mask_bwd_splits,
        pairs.mask_argsort_fwd_splits,
        pairs.mask_argsort_bwd_splits,
        pairs.masks,
    )


def _all_of(lists: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the lists (K, 2, N) with counts that leave it to their padding to end them."""
    return lists, lists.new_full(lists.shape[:1], lists.shape[2])


def lists_of_pairs(
    indice_pairs: Tensor, indice_pair_num: Tensor, inverse: bool = False, subm: bool = False
) -> tuple[Tensor, Tensor]:
    """Converts a native rulebook to mmcv's format. A submanifold one counts only half its taps."""
    if indice_pairs.dim() != 3 or len(indice_pairs) != 2:
        raise ValueError(f"indice_pairs has shape {tuple(indice_pairs.shape)}; expected (2, K, N)")
    lists = (indice_pairs.flip(0) if inverse else indice_pairs).transpose(0, 1)
    return _all_of(lists) if subm else (lists, indice_pair_num)


def lists_of_tables(pair_fwd: Tensor | None, pair_bwd: Tensor | None) -> tuple[Tensor, Tensor]:
    """Converts a rulebook of the implicit GEMM to mmcv's format, given either table or both.

    Where rows share a site, only one of the tables has room for all their pairs.
    """
    candidates = []
    for table, is_forward in (pair_fwd, True), (pair_bwd, False):
        if table is not None and table.dim() == 2:  # spconv passes `Tensor()` for an absent one
            rows = torch.arange(table.shape[1], dtype=table.dtype, device=table.device)
            rows = torch.where(table < 0, -1, rows)
            candidates.append(torch.stack([table, rows] if is_forward else [rows, table], 1))
    if not candidates:
        raise ValueError("expected a table of pairs (K, rows)")
    return _all_of(max(candidates, key=lambda lists: int((lists >= 0).sum())))


# ---- Convolution


def convolve(
    features: Tensor,
    filters: Tensor,
    lists: tuple[Tensor, Tensor],
    outputs: int,
    bias: Tensor | None = None,
    act_alpha: float = 0.0,
    act_type: Activation = Activation.None_,
) -> Tensor:
    if features.is_quantized or filters.is_quantized:
        raise NotImplementedError(NO_INT8)
    result = sparse_functional.indice_conv(features, filters.movedim(0, -1), *lists, outputs)
    return activated(result if bias is None else result + bias.to(result), act_type, act_alpha)


@torch.no_grad()
def indice_conv(
    features: Tensor,
    filters: Tensor,
    indice_pairs: Tensor,
    indice_pair_num: Tensor,
    num_activate_out: int,
    inverse: bool = False,
    subm: bool = False,
    algo: ConvAlgo = ConvAlgo.Native,
    timer: Any = None,
    bias: Tensor | None = None,
    act_alpha: float = 0.0,
    act_beta: float = 0.0,
    act_type: Activation = Activation.None_,
) -> Tensor:
    lists = lists_of_pairs(indice_pairs, indice_pair_num, inverse, subm)
    return convolve(features, filters, lists, num_activate_out, bias, act_alpha, act_type)


def indice_conv_backward(
    features: Tensor,
    filters: Tensor,
    out_bp: Tensor,
    indice_pairs: Tensor,
    indice_pair_num: Tensor,
    inverse: bool = False,
    subm: bool = False,
    algo: ConvAlgo = ConvAlgo.Native,
    timer: Any = None,
) -> tuple[Tensor, ...]:
    """Returns the gradients of the features and of the filters."""
    lists = lists_of_pairs(indice_pairs, indice_pair_num, inverse, subm)
    return tuple(recomputed_gradients(convolve, out_bp, [features, filters], lists, len(out_bp)))


@torch.no_grad()
def implicit_gemm(
    features: Tensor,
    filters: Tensor,
    pair_fwd: Tensor,
    pair_mask_fwd_splits: list[Tensor],
    mask_argsort_fwd_splits: list[Tensor],
    num_activate_out: int,
    masks: Any,
    is_train: bool,
    is_subm: bool,
    timer: Any = None,
    fp32_accum: bool | None = None,
    bias: Tensor | None = None,
    act_alpha: float = 0.0,
    act_beta: float = 0.0,
    act_type: Activation = Activation.None_,
    output_scale: float = 1.0,
    scale: Tensor | None = None,
    output_add: Tensor | None = None,
    output_add_scale: float = 0.0,
    output_dtype: torch.dtype | None = None,
) -> tuple[Tensor, None, int]:
    """Returns the result, and two values that only `implicit_gemm_backward` takes."""
    is_scaled = output_scale != 1 or scale is not None or output_add_scale != 0
    if is_scaled or not (output_dtype or features.dtype).is_floating_point:
        raise NotImplementedError(NO_INT8)
    result = convolve(features, filters, lists_of_tables(pair_fwd, None), num_activate_out, bias)
    result = result if output_add is None else result + output_add
    return activated(result, act_type, act_alpha).to(output_dtype or result.dtype), None, -1


def implicit_gemm_backward(
    features: Tensor,
    filters: Tensor,
    out_bp: Tensor,
    pair_fwd: Tensor,
    pair_bwd: Tensor,
    pair_mask_fwd_splits: list[Tensor],
    pair_mask_bwd_splits: list[Tensor],
    mask_argsort_fwd_splits: list[Tensor],
    mask_argsort_bwd_splits: list[Tensor],
    mask_output_fwd: Tensor | None,
    masks: Any,
    mask_width: int,
    is_subm: bool,
    timer: Any = None,
    fp32_accum: bool | None = None,
) -> tuple[Tensor, ...]:
    """Returns the gradients of the features and of the filters."""
    lists = lists_of_tables(pair_fwd, None)
    return tuple(recomputed_gradients(convolve, out_bp, [features, filters], lists, len(out_bp)))


# ---- Pooling


@torch.no_grad()
def indice_maxpool(
    features: Tensor, indice_pairs: Tensor, indice_pair_num: Tensor, num_activate_out: int
) -> Tensor:
    lists = lists_of_pairs(indice_pairs, indice_pair_num)
    return _sparse_quirks.indice_maxpool(features, *lists, num_activate_out)


def indice_maxpool_backward(
    features: Tensor,
    out_features: Tensor,
    out_bp: Tensor,
    indice_pairs: Tensor,
    indice_pair_num: Tensor,
) -> Tensor:
    rest = *lists_of_pairs(indice_pairs, indice_pair_num), len(out_bp)
    return recomputed_gradients(_sparse_quirks.indice_maxpool, out_bp, [features], *rest)[0]


@torch.no_grad()
def indice_maxpool_implicit_gemm(
    features: Tensor, indice_pairs: Tensor, num_activate_out: int
) -> Tensor:
    """Its `indice_pairs` is `pair_fwd`."""
    lists = lists_of_tables(indice_pairs, None)
    return _sparse_quirks.indice_maxpool(features, *lists, num_activate_out)


def indice_maxpool_implicit_gemm_backward(
    features: Tensor, out_features: Tensor, out_bp: Tensor, indice_pairs: Tensor
) -> Tensor:
    """Its `indice_pairs` is `pair_bwd`."""
    rest = *lists_of_tables(None, indice_pairs), len(out_bp)
    return recomputed_gradients(_sparse_quirks.indice_maxpool, out_bp, [features], *rest)[0]


@torch.no_grad()
def indice_avgpool_implicit_gemm(
    features: Tensor, indice_pairs: Tensor, num_activate_out: int, calc_count: bool
) -> tuple[Tensor, Tensor]:
    """Returns the means, and each one's number of inputs. Its `indice_pairs` is `pair_fwd`."""
    lists = lists_of_tables(indice_pairs, None)
    means = sparse_functional.average_lists(features, *lists, num_activate_out)
    return means, (indice_pairs >= 0).sum(0, dtype=torch.int32)


def indice_avgpool_implicit_gemm_backward(
    out_bp: Tensor, indice_pairs: Tensor, count_out: Tensor
) -> Tensor:
    """Its `indice_pairs` is `pair_bwd`."""
    # A mean is linear, so any features give the same gradient.
    features = out_bp.new_zeros(indice_pairs.shape[1], out_bp.shape[1])
    rest = *lists_of_tables(None, indice_pairs), len(out_bp)
    return recomputed_gradients(sparse_functional.average_lists, out_bp, [features], *rest)[0]


def global_pool_rearrange(coords: Tensor, batch_size: int) -> tuple[Tensor, Tensor]:
    """Returns each scene's rows (batch_size, N), and how many of those it has (batch_size,)."""
    is_member = coords[:, 0] == torch.arange(batch_size, device=coords.device)[:, None]
    rows = (~is_member).byte().argsort(dim=1, stable=True)
    return rows.int(), is_member.sum(1, dtype=torch.int32)


def maximum_value_int_(ten: Tensor, value: int) -> None:
    ten.clamp_(min=value)
