"""The counterpart of `mmcv.ops.bias_act`, from which models import these names."""

from cvops.ops.bias_act import *  # noqa: F403
from cvops.ops.bias_act import __all__ as __all__
