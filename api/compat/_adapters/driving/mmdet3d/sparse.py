"""`sparse_conv_ext`, for the pooling layers, and for convolutions whose Python has been edited."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from cvops.compat import Declined, _sparse_quirks
from cvops.compat._adapters._shared.gradients import recomputed_gradients
from cvops.ops.sparse.sparse_functional import indice_conv, indice_inverse_conv


def _find_pairs(
    indices: Tensor,
    batch_size: int,
    output_shape: Sequence[int],
    shape: Sequence[int],
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    output_padding: Sequence[int],
    subm: int,
    transpose: int,
) -> list[Tensor]:
    """The output's shape follows from the other arguments."""
    if subm and any(k > 1 and d > 1 for k, d in zip(kernel_size, dilation, strict=True)):
        raise Declined("it is given a dilated submanifold layer, which the original misaligns")
    geometry = kernel_size, stride, padding, dilation, output_padding
    return list(
        _sparse_quirks.get_indice_pairs(
            indices, batch_size, shape, *geometry, bool(subm), bool(transpose)
        )
    )


def _convolve(
    features: Tensor,
    weight: Tensor,
    pairs: Tensor,
    counts: Tensor,
    rows: int,
    inverse: int,
    subm: int,
) -> Tensor:
    return (indice_inverse_conv if inverse else indice_conv)(features, weight, pairs, counts, rows)


def _convolve_backward(
    features: Tensor,
    weight: Tensor,
    grad: Tensor,
    pairs: Tensor,
    counts: Tensor,
    inverse: int,
    subm: int,
) -> list[Tensor]:
    rest = pairs, counts, len(grad), inverse, subm
    return recomputed_gradients(_convolve, grad, [features, weight], *rest)


def _pool_backward(
    features: Tensor, pooled: Tensor, grad: Tensor, pairs: Tensor, counts: Tensor
) -> Tensor:
    rest = pairs, counts, len(grad)
    return recomputed_gradients(_sparse_quirks.indice_maxpool, grad, [features], *rest)[0]


_BY_DTYPE = {
    "indice_conv": _convolve,
    "indice_conv_backward": _convolve_backward,
    "indice_maxpool": _sparse_quirks.indice_maxpool,
    "indice_maxpool_backward": _pool_backward,
}
FUNCTIONS = {
    **{f"get_indice_pairs_{axes}d": _find_pairs for axes in (2, 3, 4)},
    **{f"{name}_{dtype}": x for name, x in _BY_DTYPE.items() for dtype in ("fp32", "half")},
}
