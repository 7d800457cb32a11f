from __future__ import annotations

from torch import Tensor

from cvops.backends.common.attention._launcher import backward, forward
from cvops.backends.cpu import backend


def _refuse(value: Tensor, *_: Tensor) -> str | None:
    return "it takes fewer than 2^30 pixels an image" if value.shape[1] >= 2**30 else None


backend.register("ms_deform_attn", forward, backward, _refuse)
