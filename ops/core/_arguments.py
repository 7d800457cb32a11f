"""The argument forms that mmcv's functions and layers accept."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from cvops.registry.tensors import Outline

Size = int | Sequence[int]
Function = TypeVar("Function", bound=Callable[..., Any])


def per_axis(size: Size, axes: int = 2) -> tuple[int, ...]:
    if type(size) is int:  # an abstract class takes long to turn it down
        return (size,) * axes
    return tuple(size) if isinstance(size, (tuple, list, Sequence)) else (size,) * axes


def renamed(owner: str, keywords: dict[str, Any], new_names: Mapping[str, str]) -> dict[str, Any]:
    """Changes the keywords in place, with a warning to the caller's caller."""
    for old, new in new_names.items():
        if old in keywords:
            if new in keywords:
                raise ValueError(f"{owner}: got both {old} and {new}; expected {new} alone")
            warnings.warn(f"{owner}: {old} is now {new}", DeprecationWarning, stacklevel=3)
            keywords[new] = keywords.pop(old)
    return keywords


def check_keywords(owner: str, keywords: Mapping[str, Any], harmless: Collection[str]) -> None:
    """For a `**kwargs` that exists because other projects pass the harmless ones."""
    for name, value in keywords.items():
        if name not in harmless and value is not None:
            raise TypeError(f"{owner} got an unexpected keyword argument {name!r}")


def old_keywords(**new_names: str) -> Callable[[Function], Function]:
    """Lets a function take keywords by their former names, as old configurations do."""

    def decorate(function: Function) -> Function:
        owner = function.__qualname__.removesuffix(".__init__")

        @functools.wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return function(*args, **renamed(owner, kwargs, new_names))

        return cast(Function, wrapper)

    return decorate


def function_form(function: Callable[..., Any]) -> type:
    """The function as mmcv also spells it: an autograd Function's `apply`."""
    return type("Function", (), {"apply": staticmethod(function)})


def linear_in_first(needs: list[bool], _: Tensor, first: Tensor, *rest: Any) -> tuple[Any, ...]:
    """For `saves`, where only the second gradient reads the first argument."""
    return first if needs[1] else Outline(first), *rest


def split_axis(tensor: Tensor, axis: int, sizes: Sequence[int]) -> Tensor:
    """`unflatten`, for which TorchScript's ONNX exporter would fix the other axes' sizes."""
    return tensor.reshape(*tensor.shape[:axis], *sizes, *tensor.shape[axis + 1 :])


def joined(tensors: Sequence[Tensor], dim: int) -> Tensor:
    """`torch.cat`, which under the CPU's autocast refuses the other 16-bit dtype."""
    if not (tensors[0].is_cpu and torch.is_autocast_enabled("cpu")):
        return torch.cat(list(tensors), dim)
    with torch.autocast("cpu", enabled=False):
        return torch.cat(list(tensors), dim)


def describe(module: nn.Module, *attributes: str) -> str:
    return ", ".join(f"{name}={getattr(module, name)!r}" for name in attributes)
