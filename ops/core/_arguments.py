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
    """Repeats a single size for each axis, and turns a sequence into a tuple."""
    # An int is tested first, because `isinstance` with the abstract `Sequence` is slow.
    if type(size) is int:
        return (size,) * axes
    if type(size) is str:  # It is a Sequence too, but of letters.
        raise ValueError(f"a size is {size!r}; expected an integer, or one for each axis")
    return tuple(size) if isinstance(size, (tuple, list, Sequence)) else (size,) * axes


def renamed(owner: str, keywords: dict[str, Any], new_names: Mapping[str, str]) -> dict[str, Any]:
    """Replaces deprecated keywords by their new names, in place, and warns the caller's caller."""
    for old, new in new_names.items():
        if old in keywords:
            if new in keywords:
                raise ValueError(f"{owner}: got both {old} and {new}; expected {new} alone")
            warnings.warn(f"{owner}: {old} is now {new}", DeprecationWarning, stacklevel=3)
            keywords[new] = keywords.pop(old)
    return keywords


def check_keywords(owner: str, keywords: Mapping[str, Any], harmless: Collection[str]) -> None:
    """Raises `TypeError` for a keyword that is not listed in `harmless`, unless its value is None.

    Some layers take `**kwargs` only because other projects pass them keywords that have no effect.
    """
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
    """Returns a class whose `apply` is `function`, since mmcv also exposes ops as `X.apply`."""
    return type("Function", (), {"apply": staticmethod(function)})


def linear_in_first(needs: list[bool], _: Tensor, first: Tensor, *rest: Any) -> tuple[Any, ...]:
    """A `saves` rule for an op that is linear in its first argument.

    Only the gradient of the second differentiable argument reads the first argument's values. If
    that gradient is not needed, the backward pass keeps just an `Outline` of the first argument.
    """
    return first if needs[1] else Outline(first), *rest


def split_axis(tensor: Tensor, axis: int, sizes: Sequence[int]) -> Tensor:
    """Like `unflatten`, which TorchScript's ONNX exporter would export with fixed sizes."""
    return tensor.reshape(*tensor.shape[:axis], *sizes, *tensor.shape[axis + 1 :])


def joined(tensors: Sequence[Tensor], dim: int) -> Tensor:
    """Like `torch.cat`, but under CPU autocast it accepts float16 and bfloat16 alike."""
    if not (tensors[0].is_cpu and torch.is_autocast_enabled("cpu")):
        return torch.cat(list(tensors), dim)
    with torch.autocast("cpu", enabled=False):
        return torch.cat(list(tensors), dim)


def describe(module: nn.Module, *attributes: str) -> str:
    """Formats attributes as `name=value` for a module's `extra_repr`."""
    return ", ".join(f"{name}={getattr(module, name)!r}" for name in attributes)
