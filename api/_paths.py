"""The short paths of the ops' modules, which programs import from and stored pickles name."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from types import ModuleType

# Release 6ec6303 had no family folders, so its pickles name layers and functions by these modules,
# as `cvops.ops.NAME`. Later pickles name `cvops.ops.FAMILY.NAME`, so this list never grows.
_NAMED_BY_OLD_PICKLES = (
    "bbox",
    "bias_act",
    "box_iou_rotated",
    "carafe",
    "dcnv2_conv",
    "deform_conv",
    "deform_psroi_pool",
    "deform_roi_pool",
    "focal_loss",
    "fused_bias_leakyrelu",
    "masked_conv",
    "modulated_deform_conv",
    "multi_scale_deform_attn",
    "nms",
    "psa_mask",
    "roi_align",
    "roi_align_rotated",
    "roi_pool",
    "tin_shift",
    "upfirdn2d",
)


def declare_ops() -> None:
    """Imports every `cvops.ops.FAMILY.NAME`.

    One that has `__all__` is the counterpart of `mmcv.ops.NAME`, and also becomes `cvops.NAME`.
    """
    # The registry imports torch, which the other users of this module must do without.
    from cvops.registry.families import import_families

    for module in import_families("cvops.ops"):
        name = module.__name__.rpartition(".")[2]
        if name in _NAMED_BY_OLD_PICKLES:
            _add_alias(f"cvops.ops.{name}", module)
        if hasattr(module, "__all__"):
            _add_alias(f"cvops.{name}", module)
            vars(sys.modules["cvops"]).setdefault(name, module)  # a function of that name stays


def _add_alias(path: str, module: ModuleType) -> None:
    if sys.modules.setdefault(path, module) is not module:
        raise ImportError(f"{module.__name__} cannot also be {path}, which is another module")


def lazy_submodules(package: str, *names: str) -> Callable[[str], ModuleType]:
    """A `__getattr__` for the package, which imports each of these when it is first named."""

    def import_submodule(name: str) -> ModuleType:
        if name not in names:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return importlib.import_module(f"{package}.{name}")

    return import_submodule
