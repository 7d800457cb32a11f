"""What the launchers of searches among points share."""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor


def as_coordinates(points: Tensor) -> Tensor:
    """Returns them contiguous, in float32 and with at least one column."""
    return (points if points.shape[-1] else F.pad(points, (0, 1))).float().contiguous()


def safe_offsets(ends: Tensor, total: int) -> Tensor:
    """Returns offsets that rise from 0 to at most `total`, given ends that nothing has checked."""
    return F.pad(ends.long().clamp(0, total).cummax(0)[0], (1, 0))
