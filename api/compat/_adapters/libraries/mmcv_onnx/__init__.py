"""mmcv's own ONNX nodes. This builds on the `mmcv` adapter."""

from __future__ import annotations

from types import ModuleType

from cvops.compat import Adapter

adapter = Adapter(
    "mmcv-onnx", "Exports mmcv's ops as its own ONNX nodes, as mmdeploy needs.", optional=True
)


@adapter.patch("mmcv.ops.*")
def _symbolic_functions(module: ModuleType) -> None:
    from cvops.compat._adapters.libraries.mmcv_onnx.symbolic import make_exportable

    make_exportable(module)
