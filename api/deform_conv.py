"""The counterpart of `mmcv.ops.deform_conv`, from which models import these names."""

from cvops.ops.deform_conv import *  # noqa: F403
from cvops.ops.deform_conv import __all__ as __all__
