"""The counterpart of `mmcv.ops.carafe`, from which models import these names."""

from cvops.ops.carafe import *  # noqa: F403
from cvops.ops.carafe import __all__ as __all__
