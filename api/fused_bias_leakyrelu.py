"""The counterpart of `mmcv.ops.fused_bias_leakyrelu`, from which models import these names."""

from cvops.ops.fused_bias_leakyrelu import *  # noqa: F403
from cvops.ops.fused_bias_leakyrelu import __all__ as __all__
