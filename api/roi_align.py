"""The counterpart of `mmcv.ops.roi_align`, from which models import these names."""

from cvops.ops.roi_align import *  # noqa: F403
from cvops.ops.roi_align import __all__ as __all__
