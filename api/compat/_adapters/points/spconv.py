"""The packages `spconv` and `cumm`, as far as mmdetection3d, OpenPCDet and Pointcept use them."""

from functools import partial

from cvops.compat import Adapter

_NAMES = "cvops.compat._extensions.spconv"

adapter = Adapter("spconv", "`spconv.pytorch`, if spconv is not installed.", replaceable=True)
adapter.package("spconv", contents=f"{_NAMES}:TOP_LEVEL")

_part = partial(adapter.package, part_of="spconv")
_part("spconv.constants", contents={"SPCONV_USE_DIRECT_TABLE": True})
_part("spconv.core", contents=f"{_NAMES}:TOP_LEVEL")
_part("spconv.pytorch", contents=f"{_NAMES}:LAYERS")
_part(*(f"spconv.pytorch.{x}" for x in ("conv", "core", "pool")), contents=f"{_NAMES}:LAYERS")
_part("spconv.pytorch.modules", contents=f"{_NAMES}:MODULES")
_part("spconv.pytorch.ops", contents={})  # CenterPoint imports it, and uses nothing of it.
_part("spconv.utils", contents=f"{_NAMES}:UTILS")
_part("cumm", contents={})
adapter.package("cumm.tensorview", contents=f"{_NAMES}:TENSORVIEW", part_of="cumm")
