"""The counterpart of `mmcv.ops.psa_mask`, from which models import these names."""

from cvops.ops.psa_mask import *  # noqa: F403
from cvops.ops.psa_mask import __all__ as __all__
