"""The counterpart of `mmcv.ops.roi_pool`, from which models import these names."""

from cvops.ops.roi_pool import *  # noqa: F403
from cvops.ops.roi_pool import __all__ as __all__
