"""Both versions of bird's-eye pooling, and the other extensions that FlashOCC imports.

They are matched by their last names, since BEVDet, BEVFusion, MapTR, OpenPCDet and FlashOCC each
keep a copy in their own package.
"""

from typing import Any, NoReturn

from cvops.compat import Adapter, Declined

adapter = Adapter("bev-pool", "`bev_pool_ext`, `bev_pool_v2_ext`, and FlashOCC's other imports.")
adapter.extension(
    "*.bev_pool_ext",
    contents=f"{__name__}.extensions:FIRST_VERSION",
    import_only=["bev_sum_pool_*", "bev_max_pool_*"],
)
adapter.extension("*.bev_pool_v2_ext", contents=f"{__name__}.extensions:SECOND_VERSION")
# Only FlashOCC's panoptic models call this one.
adapter.extension("*.nearest_assign_ext", contents={}, import_only=["nearest_assign_forward"])


def _render_forward(*_: Any) -> NoReturn:
    raise Declined("it casts rays, for which cvops has no op")


# FlashOCC builds this as it is imported. The build now waits until the RayIoU metric calls it.
adapter.build("dvr", contents={"render_forward": _render_forward})
