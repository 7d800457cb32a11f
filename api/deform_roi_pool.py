"""The counterpart of `mmcv.ops.deform_roi_pool`, from which models import these names."""

from cvops.ops.deform_roi_pool import *  # noqa: F403
from cvops.ops.deform_roi_pool import __all__ as __all__
