"""The counterpart of `mmcv.ops.focal_loss`, from which models import these names."""

from cvops.ops.focal_loss import *  # noqa: F403
from cvops.ops.focal_loss import __all__ as __all__
