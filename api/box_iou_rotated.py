"""The counterpart of `mmcv.ops.box_iou_rotated`, from which models import these names."""

from cvops.ops.box_iou_rotated import *  # noqa: F403
from cvops.ops.box_iou_rotated import __all__ as __all__
