"""mmcv, and mmdetection's loop over a feature pyramid."""

from __future__ import annotations

import importlib
from functools import partial
from types import ModuleType

from cvops.compat import Adapter, is_stand_in
from cvops.compat._rebinding import is_being_imported

adapter = Adapter("mmcv", "`mmcv.ops` and `mmcv._ext`, with the point-cloud ops and sparse layers.")
# Each module of mmcv.ops asserts at import that the extension has all its functions.
adapter.extension("mmcv._ext", contents=f"{__name__}.extension:FUNCTIONS", import_only=["*"])

# These are the versions from mmdetection 2.14 to 3.3, and that of its onedl fork.
_KNOWN_EXTRACTORS = {"afdfee1bb55e", "2208d6433e67", "ca31aa602acb", "b5327b835a4f"}


@adapter.patch("mmcv._ext")
def _versions(module: ModuleType) -> None:
    if is_stand_in(module):
        from cvops.compat._adapters._shared import versions

        vars(module).update(
            get_compiler_version=versions.compiler, get_compiling_cuda_version=versions.cuda
        )


@adapter.patch("mmcv.ops.*")
def _ops(module: ModuleType) -> None:
    from cvops.compat._adapters.libraries.mmcv.ops import replace_ops

    replace_ops(module)


@adapter.patch("mmcv.cnn.bricks.transformer")
def _attention_layer(module: ModuleType) -> None:
    """Repeats the module's import of the attention layer, if that failed for want of the adapter.

    The import also adds the layer to mmcv's registry.
    """
    name = "MultiScaleDeformableAttention"
    if name not in vars(module) and not is_being_imported(module):
        adapter.replace(module, name, getattr(importlib.import_module("mmcv.ops"), name))


@adapter.patch("mmdet.*.single_level_roi_extractor")
def _pyramid(module: ModuleType) -> None:
    methods = ["SingleRoIExtractor.forward", "SingleRoIExtractor.map_roi_levels"]
    adapter.require_known(module, methods, _KNOWN_EXTRACTORS)
    from cvops.compat._adapters._shared.pyramids import of_mmdet

    kind = module.SingleRoIExtractor
    adapter.divert(
        kind, "forward", partial(of_mmdet, kind.map_roi_levels), needs_native="pyramid_roi_align"
    )
