"""torch's layers, under the names that mmcv.ops once had for them."""

from __future__ import annotations

import warnings
from typing import Any

from torch import nn

__all__ = ["Conv2d", "ConvTranspose2d", "Linear", "MaxPool2d"]


class _Deprecated:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        name = type(self).__name__
        warnings.warn(
            f"{name} is deprecated here; use torch.nn's", DeprecationWarning, stacklevel=2
        )
        super().__init__(*args, **kwargs)


class Conv2d(_Deprecated, nn.Conv2d):
    """Deprecated: `torch.nn.Conv2d`."""


class ConvTranspose2d(_Deprecated, nn.ConvTranspose2d):
    """Deprecated: `torch.nn.ConvTranspose2d`."""


class Linear(_Deprecated, nn.Linear):
    """Deprecated: `torch.nn.Linear`."""


class MaxPool2d(_Deprecated, nn.MaxPool2d):
    """Deprecated: `torch.nn.MaxPool2d`."""
