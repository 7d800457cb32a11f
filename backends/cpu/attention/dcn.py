"""Registers DCNv3 and DCNv4 with the CPU backend. They run on deformable attention's kernels."""

from __future__ import annotations

from torch import Tensor

from cvops.backends.common.attention import _dcn_launcher
from cvops.backends.cpu import backend


def _refuse(input: Tensor, offset: Tensor, groups: int) -> str | None:
    if input.shape[1] * input.shape[2] >= 2**30 or offset.shape[3] >= 2**30:
        return "it takes fewer than 2^30 pixels an image, and as many offsets a pixel"
    return None


_dcn_launcher.register(backend, _dcn_launcher.backward, _refuse)
