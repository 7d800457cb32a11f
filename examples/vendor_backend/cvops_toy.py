"""All that a vendor writes for cvops. The other ops run on the Python backend."""

from __future__ import annotations

from collections.abc import Sequence

import numpy
import torch_toy
from torch import Tensor

from cvops.registry import Backend

backend = Backend("toy", device_types=("toy",), describe=lambda: {"driver": "simulated"})


def shift_kernel(clips: Tensor, shift: Tensor, direction: int) -> Tensor:
    """Stands for a call into the vendor's library, which sees dense memory and no tensors."""
    output = clips.new_zeros(clips.shape)
    if output.numel() == 0:
        return output
    frames, groups = clips.shape[1], shift.shape[1]
    source, target = (
        torch_toy.bytes_of(each).reshape(len(clips), frames, groups, -1)
        for each in (clips.contiguous(), output)
    )
    steps = shift.tolist()
    for clip, frame, group in numpy.ndindex(target.shape[:3]):
        origin = frame - direction * steps[clip][group]
        if 0 <= origin < frames:
            target[clip, frame, group] = source[clip, origin, group]
    return output


def forward(input: Tensor, shift: Tensor) -> Tensor:
    return shift_kernel(input, shift, 1)


def backward(grad: Tensor, input: Tensor, shift: Tensor, needs: Sequence[bool]) -> list[Tensor]:
    return [shift_kernel(grad, shift, -1)]


backend.register("tin_shift", forward, backward)
