"""Registers `nms_match` and `soft_nms`, which are sequential and have no CUDA kernel."""

from cvops.backends.common.core.native import planned
from cvops.backends.cpu import backend

for _op in "nms_match", "soft_nms":
    backend.register(_op, planned(_op))
