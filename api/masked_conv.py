"""The counterpart of `mmcv.ops.masked_conv`, from which models import these names."""

from cvops.ops.masked_conv import *  # noqa: F403
from cvops.ops.masked_conv import __all__ as __all__
