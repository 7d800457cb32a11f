"""`knn_cuda` and `knn_pytorch`. Both put a point's coordinates before its number."""

from __future__ import annotations

from torch import Tensor, nn

import cvops
from cvops.ops.points.knn import nearest

__all__ = ["KNN", "knn"]


def _search(points: Tensor, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Returns the Euclidean distances in float32, and the indices in int64, each (B, M, k)."""
    indices, squares = nearest(points.detach().float(), queries.detach().float(), k)
    return squares.sqrt(), indices.long()


def knn(ref: Tensor, query: Tensor, k: int) -> tuple[Tensor, ...]:
    """Searches one cloud (D, N) for queries (D, M), and returns two tensors (k, M)."""
    return tuple(x[0].T.contiguous() for x in _search(ref.T[None], query.T[None], k))


class KNN(nn.Module):
    """Takes (B, D, N) and (B, D, M) to two (B, k, M), or all of these transposed."""

    def __init__(self, k: int, transpose_mode: bool = False) -> None:
        super().__init__()
        self.k, self._t = k, transpose_mode

    def forward(self, ref: Tensor, query: Tensor) -> tuple[Tensor, ...]:
        if self._t:
            return _search(ref, query, self.k)
        return tuple(x.mT.contiguous() for x in _search(ref.mT, query.mT, self.k))


def _knn_from_one(points: Tensor, queries: Tensor, out: Tensor) -> None:
    """Fills `out` (B, k, M) with indices that count from 1."""
    out.copy_(cvops.knn(out.shape[1], points, queries, transposed=True) + 1)


KNN_PYTORCH = {"knn": _knn_from_one}
