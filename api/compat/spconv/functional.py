"""`spconv.pytorch.functional`: `sparse_add`, and the passes of ops.py with gradients."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from cvops.compat import _sparse_quirks
from cvops.compat.spconv import _fx
from cvops.compat.spconv.core import Activation, ConvAlgo
from cvops.compat.spconv.ops import convolve, lists_of_pairs, lists_of_tables
from cvops.ops.core._arguments import function_form
from cvops.ops.sparse.sparse_functional import average_lists
from cvops.ops.sparse.sparse_structure import Sparse, sum_by_site

__all__ = [
    "SparseAvgPoolImplicitGemmFunction",
    "SparseConvFunction",
    "SparseImplicitGemmFunction",
    "SparseInverseConvFunction",
    "SparseMaxPoolFunction",
    "SparseMaxPoolImplicitGemmFunction",
    "SubMConvFunction",
    "implicit_gemm",
    "indice_avgpool_implicit_gemm",
    "indice_conv",
    "indice_inverse_conv",
    "indice_maxpool",
    "indice_maxpool_implicit_gemm",
    "indice_subm_conv",
    "sparse_add",
    "sparse_add_hash_based",
]


def sparse_add(*tens: Sparse) -> Sparse:
    """Adds sparse tensors whose sites may differ.

    Args:
        *tens: one or more tensors with the same grid, batch size and number of channels.

    Returns:
        A tensor with one row for each site of any of them, sorted. If the largest of them has all
        those sites, the sum keeps its `indice_dict`, so an inverse layer can follow. Otherwise,
        and always in a compiled graph, its `indice_dict` is empty.

    Example:
        >>> from cvops.compat import spconv
        >>> x = spconv.SparseConvTensor(torch.ones(2, 1), torch.tensor([[0, 3], [0, 1]]), [4], 1)
        >>> y = spconv.SparseConvTensor(torch.ones(2, 1), torch.tensor([[0, 1], [0, 2]]), [4], 1)
        >>> sparse_add(x, y).dense().tolist()
        [[[0.0, 2.0, 1.0, 1.0]]]
    """
    if not tens:
        raise ValueError("sparse_add: expected at least one sparse tensor")
    if _fx.is_traced(tens):
        return _fx.record_call(sparse_add, *tens)
    result = sum_by_site(tens)
    result.indice_dict = {}
    if not torch.compiler.is_compiling():
        largest = max(tens, key=lambda x: x.indices.shape[0])
        if largest.indices.shape[0] == result.indices.shape[0]:
            result.indice_dict = largest.indice_dict
    return result


sparse_add_hash_based = sparse_add


def _native_convolution(name: str, inverse: bool, subm: bool) -> Any:
    def function(
        features: Tensor,
        filters: Tensor,
        indice_pairs: Tensor,
        indice_pair_num: Tensor,
        num_activate_out: int,
        algo: ConvAlgo,
        timer: Any = None,
        bias: Tensor | None = None,
        act_alpha: float = 0.0,
        act_beta: float = 0.0,
        act_type: Activation = Activation.None_,
    ) -> Tensor:
        lists = lists_of_pairs(indice_pairs, indice_pair_num, inverse, subm)
        return convolve(features, filters, lists, num_activate_out, bias, act_alpha, act_type)

    function.__name__ = function.__qualname__ = name  # by which a pickle finds it
    return function


indice_conv = _native_convolution("indice_conv", inverse=False, subm=False)
indice_inverse_conv = _native_convolution("indice_inverse_conv", inverse=True, subm=False)
indice_subm_conv = _native_convolution("indice_subm_conv", inverse=False, subm=True)


def implicit_gemm(
    features: Tensor,
    filters: Tensor,
    pair_fwd: Tensor,
    pair_bwd: Tensor,
    pair_mask_fwd_splits: list[Tensor],
    pair_mask_bwd_splits: list[Tensor],
    mask_argsort_fwd_splits: list[Tensor],
    mask_argsort_bwd_splits: list[Tensor],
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
) -> Tensor:
    lists = lists_of_tables(pair_fwd, pair_bwd)
    return convolve(features, filters, lists, num_activate_out, bias, act_alpha, act_type)


def indice_maxpool(
    features: Tensor, indice_pairs: Tensor, indice_pair_num: Tensor, num_activate_out: int
) -> Tensor:
    lists = lists_of_pairs(indice_pairs, indice_pair_num)
    return _sparse_quirks.indice_maxpool(features, *lists, num_activate_out)


def indice_maxpool_implicit_gemm(
    features: Tensor, indice_pairs_fwd: Tensor, indice_pairs_bwd: Tensor, num_activate_out: int
) -> Tensor:
    lists = lists_of_tables(indice_pairs_fwd, indice_pairs_bwd)
    return _sparse_quirks.indice_maxpool(features, *lists, num_activate_out)


def indice_avgpool_implicit_gemm(
    features: Tensor,
    indice_pairs_fwd: Tensor,
    indice_pairs_bwd: Tensor,
    num_activate_out: int,
    calc_count: bool,
) -> Tensor:
    lists = lists_of_tables(indice_pairs_fwd, indice_pairs_bwd)
    return average_lists(features, *lists, num_activate_out)


SparseConvFunction = function_form(indice_conv)
SparseInverseConvFunction = function_form(indice_inverse_conv)
SubMConvFunction = function_form(indice_subm_conv)
SparseImplicitGemmFunction = function_form(implicit_gemm)
SparseMaxPoolFunction = function_form(indice_maxpool)
SparseMaxPoolImplicitGemmFunction = function_form(indice_maxpool_implicit_gemm)
SparseAvgPoolImplicitGemmFunction = function_form(indice_avgpool_implicit_gemm)
