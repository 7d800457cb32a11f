"""The detectors that need no extension, as they write deformable attention with `grid_sample`."""

from __future__ import annotations

import sys
from functools import partial
from types import ModuleType

from cvops.compat import Adapter, Declined

adapter = Adapter(
    "detectors", "The deformable attention of RT-DETR, D-FINE, DEIM, rfdetr and ultralytics."
)

_KNOWN = {
    # These are all the versions in the histories of RT-DETR, D-FINE and DEIM.
    "deformable_attention_core_func": {"afe0db0fb26c"},
    "deformable_attention_core_func_v2": {"844bbef9e1e6", "44a954254d93", "f3a35ac468a5"},
    # These are of ultralytics 8.0 to 8.4.
    "multi_scale_deformable_attn_pytorch": {"d830e90861f0", "007e92c52b3e"},
    # These are of rfdetr 1.0 to 1.13.
    "ms_deform_attn_core_pytorch": {
        *("70f90f178b4d", "c654fd5a40c3", "96f196c30a0e", "5e66a15b8693"),
        *("4c3e0e949b67", "8c305ae1ca01", "571ce37bd043", "686145d10313"),
    },
    "_bilinear_grid_sample": {"736e35f8734d", "ba5b18e63ced", "cbcbcc831977"},
    "_native_grid_sample": {"e7b35ab0353c"},
}
_TRANSLATIONS = {
    "deformable_attention_core_func": "attend",
    "deformable_attention_core_func_v2": "attend_v2",
    "multi_scale_deformable_attn_pytorch": "attend",
}


@adapter.patch("*.rtdetr.utils", "*.dfine.utils", "*.deim.utils", "*.ultralytics.nn.modules.utils")
def _rt_detr(module: ModuleType) -> None:
    for name in filter(vars(module).__contains__, _TRANSLATIONS):
        with adapter.attempt(module.__name__):
            _require_known(module, name)
            from cvops.compat._adapters._shared import grid_sample_attention

            ours = getattr(grid_sample_attention, _TRANSLATIONS[name])
            adapter.divert(module, name, ours, needs_native="ms_deform_attn", exports_nodes=True)


@adapter.patch("*.rfdetr.models.ops.functions.ms_deform_attn_func")
def _rfdetr(module: ModuleType) -> None:
    name = "ms_deform_attn_core_pytorch"
    _require_known(module, name)
    samplers = []
    # From version 1.6 it samples through a function of another module, which must be known too.
    if sampler := vars(module).get("_bilinear_grid_sample"):
        home = sys.modules[sampler.__module__]
        if vars(home).get("_bilinear_grid_sample") is not sampler:
            raise Declined("its sampler has been replaced")
        for each in filter(
            vars(home).__contains__, ["_bilinear_grid_sample", "_native_grid_sample"]
        ):
            _require_known(home, each)
            samplers.append(vars(home)[each])
    from cvops.compat._adapters.images.detectors.rfdetr import attend_channels_first

    adapter.divert(
        module,
        name,
        partial(attend_channels_first, samplers),
        needs_native="ms_deform_attn",
        exports_nodes=True,
    )


def _require_known(module: ModuleType, name: str) -> None:
    adapter.require_known(module, [name], _KNOWN[name])
