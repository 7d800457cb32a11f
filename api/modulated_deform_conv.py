"""The counterpart of `mmcv.ops.modulated_deform_conv`, from which models import these names."""

from cvops.ops.modulated_deform_conv import *  # noqa: F403
from cvops.ops.modulated_deform_conv import __all__ as __all__
