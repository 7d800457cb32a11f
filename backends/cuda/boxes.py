from __future__ import annotations

from torch import Tensor

from cvops.backends import boxes
from cvops.backends.cuda import backend, launch

# Room for the largest `Candidate` in nms.cu, by a box's columns; and for its `Workspace`.
_CANDIDATE_BYTES = {4: 48, 5: 112}
_WORKSPACE_BYTES = 2**17 + 2**13
# Equal to kShelves there.
_SHELVES = 128


def _suppress(
    candidates: Tensor, order: Tensor, classes: Tensor | None, options: list[float], most: int
) -> Tensor:
    """Memory is linear in the boxes. Reading the count is the one synchronisation."""
    room = most if classes is None else min(len(order), most * _SHELVES)
    size = _WORKSPACE_BYTES + (len(order) + room) * _CANDIDATE_BYTES[candidates.shape[1]]
    scratch, kept = order.new_empty(size // 8), order.new_empty(most + 1)
    launch("nms", candidates, order, classes, options, scratch, kept)
    return kept[: int(kept[most])]


boxes.register(backend, launch, _suppress)
