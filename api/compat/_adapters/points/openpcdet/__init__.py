"""The extensions of open-mmlab/OpenPCDet for boxes, which many other detectors have copied.

They are matched by their last names, in any package. The adapter `pointnet2` serves the two for
sampling and grouping, and `kitti` serves the metric.
"""

from cvops.compat import Adapter

adapter = Adapter("openpcdet", "OpenPCDet's extensions for 3-D boxes, and `pcdet.version`.")
adapter.extension("*.iou3d_nms_cuda", contents=f"{__name__}.overlaps")
# The calls do not show how a box is laid out. A wrapper that uses OpenPCDet's layout documents it
# as (x, y, z, dx, dy, dz, heading), and one that speaks of (w, l, h, ry) is left alone.
adapter.extension(
    "*.roiaware_pool3d_cuda", contents=f"{__name__}.pooling", if_importer_uses=["heading"]
)
adapter.extension("*.roipoint_pool3d_cuda", contents=f"{__name__}.pooling:ROI_POINT_POOL")
adapter.extension("*.ingroup_inds_cuda", contents=f"{__name__}.pooling:INGROUP_INDICES")
# The package imports this module, which its build step writes.
adapter.package("pcdet.version", contents={"__version__": "unknown"})
