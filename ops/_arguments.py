"""The argument forms that mmcv's functions and layers accept."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

from torch import nn

Size = int | Sequence[int]
Function = TypeVar("Function", bound=Callable[..., Any])


def per_axis(size: Size, axes: int = 2) -> tuple[int, ...]:
    return tuple(size) if isinstance(size, (tuple, list, Sequence)) else (size,) * axes


def old_keywords(**new_names: str) -> Callable[[Function], Function]:
    """Lets a function take keywords by their former names, as old configurations do."""

    def decorate(function: Function) -> Function:
        owner = function.__qualname__.removesuffix(".__init__")

        @functools.wraps(function)
        def renaming(*args: Any, **kwargs: Any) -> Any:
            for old, new in new_names.items():
                if old in kwargs:
                    if new in kwargs:
                        raise ValueError(f"{owner}: got both {old} and {new}; expected {new} alone")
                    warnings.warn(f"{owner}: {old} is now {new}", DeprecationWarning, stacklevel=2)
                    kwargs[new] = kwargs.pop(old)
            return function(*args, **kwargs)

        return cast(Function, renaming)

    return decorate


def describe(module: nn.Module, *attributes: str) -> str:
    return ", ".join(f"{name}={getattr(module, name)!r}" for name in attributes)
