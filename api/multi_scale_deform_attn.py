"""The counterpart of `mmcv.ops.multi_scale_deform_attn`, from which models import these names."""

from cvops.ops.multi_scale_deform_attn import *  # noqa: F403
from cvops.ops.multi_scale_deform_attn import __all__ as __all__
