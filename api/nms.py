"""The counterpart of `mmcv.ops.nms`, from which models import these names."""

from cvops.ops.nms import *  # noqa: F403
from cvops.ops.nms import __all__ as __all__
