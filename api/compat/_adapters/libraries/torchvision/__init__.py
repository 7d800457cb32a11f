"""`torchvision.ops`, whose layers and models call these functions."""

from __future__ import annotations

from functools import partial
from types import ModuleType

from cvops.compat import Adapter
from cvops.compat._rebinding import require_own

adapter = Adapter("torchvision", "torchvision's RoI ops, NMS and deformable convolution.")

# torchvision documents what these compute, and keeps that from one release to the next.
_FUNCTIONS = {
    "torchvision.ops.boxes": ["nms", "batched_nms"],
    "torchvision.ops.deform_conv": ["deform_conv2d"],
    "torchvision.ops.ps_roi_align": ["ps_roi_align"],
    "torchvision.ops.ps_roi_pool": ["ps_roi_pool"],
    "torchvision.ops.roi_align": ["roi_align"],
    "torchvision.ops.roi_pool": ["roi_pool"],
}
_KNOWN_POOLERS = {"734cdadfff2b"}  # the same from torchvision 0.19 to 0.29


@adapter.patch(*_FUNCTIONS)
def _public_functions(module: ModuleType) -> None:
    from cvops.compat._adapters.libraries.torchvision import ops

    for name in _FUNCTIONS[module.__name__]:
        if name in vars(module):
            with adapter.attempt(module.__name__):
                require_own(module, name)
                adapter.divert(module, name, getattr(ops, name), needs_native=True)


@adapter.patch("torchvision.ops.poolers")
def _pyramid(module: ModuleType) -> None:
    adapter.require_known(module, ["_multiscale_roi_align", "LevelMapper"], _KNOWN_POOLERS)
    from cvops.compat._adapters._shared.pyramids import of_torchvision

    ours = partial(of_torchvision, module.LevelMapper)
    adapter.divert(module, "_multiscale_roi_align", ours, needs_native="pyramid_roi_align")
