"""`torchvision.ops`, whose layers and models call these functions."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from cvops.compat import torchvision
from cvops.compat._extensions.pyramids import of_torchvision
from cvops.compat._patching import instead_of, rebind

_FUNCTIONS: dict[str, dict[str, Callable[..., Any]]] = {
    "torchvision.ops.boxes": {"nms": torchvision.nms, "batched_nms": torchvision.batched_nms},
    "torchvision.ops.deform_conv": {"deform_conv2d": torchvision.deform_conv2d},
    "torchvision.ops.poolers": {"_multiscale_roi_align": of_torchvision},
    "torchvision.ops.roi_align": {"roi_align": torchvision.roi_align},
    "torchvision.ops.roi_pool": {"roi_pool": torchvision.roi_pool},
}
# By the full name of what was patched: how to undo that.
patched: dict[str, Callable[[], None]] = {}


def _patch(module: ModuleType) -> None:
    for name, ours in _FUNCTIONS[module.__name__].items():
        theirs = getattr(module, name)
        rebind(module, {name: instead_of(theirs, ours, lenient=True)})
        patched[f"{module.__name__}.{name}"] = partial(rebind, module, {name: theirs})
