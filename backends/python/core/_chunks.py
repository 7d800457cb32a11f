"""How much work a kernel does at once, where it splits a call to bound its memory."""

from __future__ import annotations

from torch import Tensor


def chunk_size(on_cpu: int, tensor: Tensor, times: int = 16) -> int:
    """Scales a chunk that suits a CPU's cache up to one that keeps an accelerator busy."""
    return on_cpu if tensor.is_cpu else on_cpu * times
