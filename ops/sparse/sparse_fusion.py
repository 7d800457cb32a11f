"""A sparse convolution with the batch norm, residual and activation that follow it."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor, nn

from cvops.ops.sparse._epilogue import Epilogue, is_fixed_norm, may_fuse, negative_slope_of
from cvops.ops.sparse._sequential import apply_to_rows, takes_epilogue
from cvops.ops.sparse.sparse_structure import Sparse, successor

__all__ = ["fused_sparse_conv"]


def fused_sparse_conv(
    conv: nn.Module,
    input: Sparse,
    norm: nn.Module | None = None,
    residual: Tensor | None = None,
    activation: Callable[[Tensor], Tensor] | None = None,
) -> Sparse:
    """Computes `activation(norm(conv(input).features) + residual)`, in one kernel where it can.

    Under `torch.no_grad()` or `torch.inference_mode()`, the convolution's kernel applies a batch
    norm in evaluation mode, the residual, and a ReLU or leaky ReLU as it stores its sums. Any other
    step runs after it as usual, and so does every step in training. So a block can call this in
    both modes. `SparseSequential` does the same by itself.

    Args:
        conv: a sparse convolution layer, in cvops', mmcv's or spconv's form.
        input: that layer's input.
        norm: a module for the features (M, C), such as `BatchNorm1d`.
        residual: features (M, C) to add, with a row for each of the result's.
        activation: a module or function for the features, such as `nn.ReLU()` or `torch.relu`.

    Returns:
        A sparse tensor at the sites of the layer's result.

    Example:
        >>> import torch
        >>> from cvops import SparseConvTensor, SubMConv2d
        >>> x = SparseConvTensor(torch.randn(2, 8), torch.tensor([[0, 0, 0], [0, 0, 1]]), [4, 4], 1)
        >>> conv, norm = SubMConv2d(8, 8, 3), torch.nn.BatchNorm1d(8).eval()
        >>> with torch.no_grad():
        ...     y = fused_sparse_conv(conv, x, norm, residual=x.features, activation=torch.relu)
        >>> torch.allclose(y.features, (norm(conv(x).features) + x.features).relu(), atol=1e-6)
        True
    """
    if not (residual is None or isinstance(residual, Tensor)):
        raise TypeError(
            f"fused_sparse_conv: residual is a {type(residual).__name__}; expected a tensor of "
            "features, such as `x.features`"
        )
    if may_fuse() and takes_epilogue(conv, input) and (norm is None or is_fixed_norm(norm)):
        if negative_slope_of(activation) is not None:
            return conv._forward_with(input, Epilogue(norm, residual, activation))  # type: ignore[operator]
        result = conv._forward_with(input, Epilogue(norm, residual))  # type: ignore[operator]
        return result if activation is None else successor(result, activation(result.features))
    result = conv(input)
    features = result.features if norm is None else apply_to_rows(norm, result.features)
    return successor(result, Epilogue(None, residual, activation)(features))
