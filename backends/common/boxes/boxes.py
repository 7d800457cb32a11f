"""Registers the plans of the IoU ops and of non-maximum suppression."""

from cvops.backends.common.core.native import planned, register

for _op in "bbox_overlaps", "box_iou_rotated", "box_iou_quadri", "nms", "nms_rotated", "nms_quadri":
    register(_op, planned(_op))
