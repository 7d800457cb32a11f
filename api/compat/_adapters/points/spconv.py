"""The package `spconv`, and the little of `cumm` that programs written for it use."""

import os
from functools import partial

from cvops.compat import Adapter

_NAMES = "cvops.compat._extensions.spconv"
# A program may assign to these, which changes nothing.
_CONSTANTS = {
    "ALL_WEIGHT_IS_KRSC": True,
    "FILTER_HWIO": False,
    "SAVED_WEIGHT_LAYOUT": os.environ.get("SPCONV_SAVED_WEIGHT_LAYOUT", ""),
    "SPCONV_ALLOW_TF32": False,
    "SPCONV_DEBUG_WEIGHT": False,
    "SPCONV_DO_SORT": True,
    "SPCONV_FX_TRACE_MODE": False,
    "SPCONV_USE_DIRECT_TABLE": True,
}

adapter = Adapter("spconv", "`spconv.pytorch`, if spconv is not installed.", replaceable=True)
adapter.package("spconv", contents=f"{_NAMES}:TOP_LEVEL")

_part = partial(adapter.package, part_of="spconv")
_part("spconv.constants", contents=_CONSTANTS)
# Every algorithm is accepted on every device, which in spconv only a CUDA build does.
_part("spconv.cppconstants", contents={"CPU_ONLY_BUILD": False})
_part("spconv.core", contents=f"{_NAMES}:CORE")
_part("spconv.tools", contents=f"{_NAMES}:TOOLS")
_part("spconv.utils", contents=f"{_NAMES}:UTILS")

_part("spconv.pytorch", contents=f"{_NAMES}:PYTORCH")
for _name in "conv", "core", "identity", "modules", "pool", "spatial", "tables":
    _part(f"spconv.pytorch.{_name}", contents=f"{_NAMES}:LAYERS")
for _name in "functional", "hash", "ops", "utils":
    _part(f"spconv.pytorch.{_name}", contents=f"cvops.compat.spconv.{_name}")

# spconv 1 had no `pytorch` in its modules' names.
for _name in "conv", "identity", "modules", "pool", "tables":
    _part(f"spconv.{_name}", contents=f"{_NAMES}:VERSION_1")
_part("spconv.ops", contents=f"{_NAMES}:VERSION_1_OPS")

_part("cumm", contents={})
_cumm = partial(adapter.package, part_of="cumm")
_cumm("cumm.tensorview", contents=f"{_NAMES}:TENSORVIEW")
# A layer that spconv has pickled names a class of this module.
_cumm("cumm.core_cc", contents={})
_cumm("cumm.core_cc.tensorview_bind", contents=f"{_NAMES}:TENSORVIEW_BINDINGS")
