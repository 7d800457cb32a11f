"""The counterpart of `mmcv.ops.tin_shift`, from which models import these names."""

from cvops.ops.tin_shift import *  # noqa: F403
from cvops.ops.tin_shift import __all__ as __all__
