"""The counterpart of `mmcv.ops.upfirdn2d`, from which models import these names."""

from cvops.ops.upfirdn2d import *  # noqa: F403
from cvops.ops.upfirdn2d import __all__ as __all__
