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
    """A deprecated name for `torch.nn.Conv2d`, which new code should use.

    It is torch's layer, but its constructor also issues a `DeprecationWarning`.

    Args:
        *args: the arguments of `torch.nn.Conv2d`.
        **kwargs: the same arguments, by name.

    Shape:
        - Input: (N, C, H, W).
        - Output: (N, O, Ho, Wo).

    State dict:
        `weight`, and `bias` if the layer has one.

    Example:
        >>> import torch
        >>> import warnings
        >>> with warnings.catch_warnings():
        ...     warnings.simplefilter("ignore", DeprecationWarning)
        ...     layer = Conv2d(2, 4, 3)
        >>> layer(torch.ones(1, 2, 5, 5)).shape
        torch.Size([1, 4, 3, 3])
    """


class ConvTranspose2d(_Deprecated, nn.ConvTranspose2d):
    """A deprecated name for `torch.nn.ConvTranspose2d`, which new code should use.

    It is torch's layer, but its constructor also issues a `DeprecationWarning`.

    Args:
        *args: the arguments of `torch.nn.ConvTranspose2d`.
        **kwargs: the same arguments, by name.

    Shape:
        - Input: (N, C, H, W).
        - Output: (N, O, Ho, Wo).

    State dict:
        `weight`, and `bias` if the layer has one.

    Example:
        >>> import torch
        >>> import warnings
        >>> with warnings.catch_warnings():
        ...     warnings.simplefilter("ignore", DeprecationWarning)
        ...     layer = ConvTranspose2d(2, 4, 3)
        >>> layer(torch.ones(1, 2, 5, 5)).shape
        torch.Size([1, 4, 7, 7])
    """


class Linear(_Deprecated, nn.Linear):
    """A deprecated name for `torch.nn.Linear`, which new code should use.

    It is torch's layer, but its constructor also issues a `DeprecationWarning`.

    Args:
        *args: the arguments of `torch.nn.Linear`.
        **kwargs: the same arguments, by name.

    Shape:
        - Input: (..., `in_features`).
        - Output: (..., `out_features`).

    State dict:
        `weight`, and `bias` if the layer has one.

    Example:
        >>> import torch
        >>> import warnings
        >>> with warnings.catch_warnings():
        ...     warnings.simplefilter("ignore", DeprecationWarning)
        ...     layer = Linear(2, 4)
        >>> layer(torch.ones(3, 2)).shape
        torch.Size([3, 4])
    """


class MaxPool2d(_Deprecated, nn.MaxPool2d):
    """A deprecated name for `torch.nn.MaxPool2d`, which new code should use.

    It is torch's layer, but its constructor also issues a `DeprecationWarning`.

    Args:
        *args: the arguments of `torch.nn.MaxPool2d`.
        **kwargs: the same arguments, by name.

    Shape:
        - Input: (N, C, H, W).
        - Output: (N, C, Ho, Wo).

    State dict:
        None. The layer has no parameters or buffers.

    Example:
        >>> import torch
        >>> import warnings
        >>> with warnings.catch_warnings():
        ...     warnings.simplefilter("ignore", DeprecationWarning)
        ...     layer = MaxPool2d(2)
        >>> layer(torch.ones(1, 2, 6, 6)).shape
        torch.Size([1, 2, 3, 3])
    """
