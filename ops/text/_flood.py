"""The flood fill that grows text instances from their kernels, which are their shrunken cores."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from cvops.registry import Operator
from cvops.registry.checks import FLOAT_DTYPES, check_tensor


def _check(
    labels: Tensor,
    seeds: Tensor,
    open: Tensor,
    embedding: Any,
    means: Any,
    reach: float,
    rows_first: bool,
) -> None:
    shape = check_tensor("labels", labels, (torch.int32,), "H, W", None, None)
    check_tensor("seeds", seeds, (torch.uint8,), "H, W", *shape)
    check_tensor("open", open, (torch.uint8,), "H, W", *shape)
    if (embedding is None) != (means is None):
        raise ValueError("one of embedding and means is None; expected both or neither")
    if embedding is not None:
        depth = check_tensor("embedding", embedding, FLOAT_DTYPES, "H, W, E", *shape, None)[2]
        check_tensor("means", means, FLOAT_DTYPES, "labels, E", None, depth)


# This is a breadth-first flood fill from the labelled pixels where `seeds` is set. A pixel passes
# its label to each of its four neighbours that is `open` and has no label yet. With an embedding,
# the neighbour's must also be closer than `reach` to the label's mean. `rows_first` visits the
# neighbours above and below before those to the left and right.
flood_labels = Operator(
    "flood_labels",
    "Tensor labels, Tensor seeds, Tensor open, Tensor? embedding, Tensor? means, float reach, "
    "bool rows_first",
    differentiable=(),
    check=_check,
    output=lambda *, labels: labels.new_empty(labels.shape),
)


def on_the_host(array: Any) -> Tensor:
    return torch.from_numpy(array.copy()) if isinstance(array, np.ndarray) else array.detach().cpu()


def checked_labels(owner: str, name: str, array: Any, highest: int) -> Tensor:
    labels = on_the_host(array).long()
    if labels.numel() and not 0 <= labels.min() <= labels.max() <= highest:
        raise ValueError(
            f"{owner}: {name} has labels from {int(labels.min())} to {int(labels.max())}; "
            f"expected 0 to {highest}"
        )
    return labels
