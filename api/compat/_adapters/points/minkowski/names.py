"""What the stand-ins for `MinkowskiEngine` and its submodules hold."""

from __future__ import annotations

from types import ModuleType
from typing import Any, NoReturn

import torch

from cvops.compat._adapters.points.minkowski import (
    blocks,
    functions,
    manager,
    options,
    pointwise,
    spatial,
    tensors,
    utils,
)


def _public(*modules: ModuleType) -> dict[str, Any]:
    return {name: getattr(module, name) for module in modules for name in module.__all__}


def _lacking(name: str, instead: str) -> Any:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise options.not_served(name, instead)

    return refuse


def set_gpu_allocator(backend: options.GPUMemoryAllocatorType) -> None:
    """The choice changes no result, and cvops always allocates through torch."""
    options.GPUMemoryAllocatorType(backend)


_CONVERSIONS = "cat", "mean", "var", "dense_coordinates", "to_sparse", "to_sparse_all"
_ABOUT_THE_BUILD = "cuda_version", "cudart_version", "print_diagnostics"
_ABOUT_REGIONS = "KernelRegion", "convert_region_type"

BACKEND = {
    **_public(options),
    **{name: _lacking(name, "Run `cvops info`.") for name in _ABOUT_THE_BUILD},
    "CoordinateMapKey": manager.CoordinateMapKey,
    **dict.fromkeys(("quantize_np", "quantize_th"), utils.quantize),
    **dict.fromkeys(("quantize_label_np", "quantize_label_th"), utils.quantize_label),
    "get_gpu_memory_info": torch.cuda.mem_get_info,
    "is_cuda_available": torch.cuda.is_available,
}
_PUBLIC = {
    **BACKEND,
    **_public(manager, tensors),
    **{
        name: value
        for module in (functions, spatial, pointwise)
        for name, value in vars(module).items()
        if name.startswith("Minkowski") or name in _CONVERSIONS
    },
    **{name: _lacking(name, "Use a KernelGenerator.") for name in _ABOUT_REGIONS},
    "CoordsManager": _lacking("CoordsManager", "Release 0.5 replaced it by CoordinateManager."),
    "set_gpu_allocator": set_gpu_allocator,
    "set_memory_manager_backend": set_gpu_allocator,
    "spmm": functions.spmm,
}
TOP_LEVEL = {**_PUBLIC, "sum": pointwise._sum, "__version__": "0.5.4"}
# Each of the original's modules imports much of the others, and programs rely on that.
EVERYTHING = {
    **_PUBLIC,
    "Tensor": tensors.Tensor,
    "_get_coordinate_map_key": spatial._get_coordinate_map_key,
    "_sum": pointwise._sum,
}
FUNCTIONAL = pointwise.FUNCTIONAL
UTILS = _public(utils)
BLOCKS = _public(blocks)
