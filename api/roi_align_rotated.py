"""The counterpart of `mmcv.ops.roi_align_rotated`, from which models import these names."""

from cvops.ops.roi_align_rotated import *  # noqa: F403
from cvops.ops.roi_align_rotated import __all__ as __all__
