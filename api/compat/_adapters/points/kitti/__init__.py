"""The rotated overlaps of KITTI's metric in mmdetection3d and OpenPCDet.

Its module compiles a kernel with `numba.cuda` as it is imported. That needs a GPU, and a CUDA
toolkit that numba can use.
"""

from cvops.compat import Adapter

# These are the two versions of the file in mmdetection3d's history, and OpenPCDet's one.
_KNOWN = {"4f9cb91d7bc1", "a23f9d7d2a87", "e1258473d098"}

adapter = Adapter("kitti", "The rotated IoU of KITTI's metric in mmdetection3d and OpenPCDet.")
adapter.package(
    "mmdet3d.*.kitti_utils.rotate_iou",
    "*.kitti_object_eval_python.rotate_iou",
    contents=f"{__name__}.rotate_iou",
    in_place_of=_KNOWN,
)
