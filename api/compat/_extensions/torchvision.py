"""`torchvision.ops`, whose layers and models call these five functions."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import ModuleType

from cvops.compat import torchvision
from cvops.compat._patching import instead_of, rebind

_FUNCTIONS = {
    "torchvision.ops.boxes": ("nms", "batched_nms"),
    "torchvision.ops.deform_conv": ("deform_conv2d",),
    "torchvision.ops.roi_align": ("roi_align",),
    "torchvision.ops.roi_pool": ("roi_pool",),
}
# By the full name of what was patched: how to undo that.
patched: dict[str, Callable[[], None]] = {}


def _patch(module: ModuleType) -> None:
    for name in _FUNCTIONS[module.__name__]:
        theirs = getattr(module, name)
        rebind(module, {name: instead_of(theirs, getattr(torchvision, name), lenient=True)})
        patched[f"{module.__name__}.{name}"] = partial(rebind, module, {name: theirs})
