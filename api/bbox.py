"""The counterpart of `mmcv.ops.bbox`, from which models import these names."""

from cvops.ops.bbox import *  # noqa: F403
from cvops.ops.bbox import __all__ as __all__
