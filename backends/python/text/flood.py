"""The breadth-first flood fill, on Python lists."""

from __future__ import annotations

import math
from collections import deque
from typing import Any

import torch
from torch import Tensor

from cvops.backends.python import backend


def _flood(
    labels: Tensor,
    seeds: Tensor,
    open: Tensor,
    embedding: Any,
    means: Any,
    reach: float,
    rows_first: bool,
) -> Tensor:
    if means is not None:
        embedding, means = embedding.tolist(), means.tolist()
    (height, width), grown, is_open = labels.shape, labels.tolist(), open.tolist()
    across, down = [(0, -1), (0, 1)], [(-1, 0), (1, 0)]
    queue = deque(((seeds != 0) & (labels != 0)).nonzero().tolist())
    while queue:
        row, column = queue.popleft()
        label = grown[row][column]
        for dy, dx in down + across if rows_first else across + down:
            y, x = row + dy, column + dx
            if not (0 <= y < height and 0 <= x < width) or grown[y][x] or not is_open[y][x]:
                continue
            if means is None or (
                0 < label < len(means) and math.dist(embedding[y][x], means[label]) < reach
            ):
                grown[y][x] = label
                queue.append((y, x))
    return torch.tensor(grown, dtype=torch.int32, device="cpu").view(labels.shape).to(labels.device)


backend.register("flood_labels", _flood)
