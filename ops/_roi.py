"""The checks and argument forms that the RoI ops share."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from cvops.registry.checks import FLOAT_DTYPES, check_tensor

Size = int | Sequence[int]
Init = TypeVar("Init", bound=Callable[..., None])

# Beyond this float32 cannot place a sample within a pixel.
MAX_MAP_SIDE = 2**22
# Far above any real use, and low enough that a mistake is refused and not computed for hours.
MAX_OUTPUT_SIDE = 2**14
MAX_SAMPLING_RATIO = 2**10
# Up to this many boxes, Python reads their image indices sooner than torch reduces them.
_FEW_BOXES = 32


def as_pair(size: Size) -> tuple[int, ...]:
    return tuple(size) if isinstance(size, (tuple, list, Sequence)) else (size, size)


def check_range(name: str, value: int, lowest: int, highest: int) -> None:
    if not lowest <= value <= highest:
        raise ValueError(f"{name} is {value}; expected {lowest} to {highest}")


def check_finite(name: str, value: float) -> None:
    if not math.isfinite(value):
        raise ValueError(f"{name} is {value}; expected a finite number")


def check_boxes(
    input: Tensor, rois: Tensor, output_size: Sequence[int], spatial_scale: float, columns: int = 5
) -> None:
    shape = check_tensor("input", input, FLOAT_DTYPES, "N, C, H, W", None, None, None, None)
    if shape[2] > MAX_MAP_SIDE or shape[3] > MAX_MAP_SIDE:
        raise ValueError(f"input has shape {tuple(shape)}; expected H and W up to {MAX_MAP_SIDE}")
    check_tensor("rois", rois, FLOAT_DTYPES, f"K, {columns}", None, columns)
    if len(output_size) != 2 or min(output_size) < 1 or max(output_size) > MAX_OUTPUT_SIDE:
        raise ValueError(
            f"output_size is {tuple(output_size)}; expected two sizes from 1 to {MAX_OUTPUT_SIDE}"
        )
    check_finite("spatial_scale", spatial_scale)


def check_sampling_ratio(sampling_ratio: int) -> None:
    if sampling_ratio > MAX_SAMPLING_RATIO:
        raise ValueError(
            f"sampling_ratio is {sampling_ratio}; expected at most {MAX_SAMPLING_RATIO}"
        )


def check_images(input: Tensor, rois: Tensor, *_: Any) -> None:
    """An index is truncated, so anything above -1 and below N names an image."""
    images = input.shape[0]
    if rois.shape[0] > _FEW_BOXES:
        lowest, highest = torch.aminmax(rois.detach()[:, 0])
        if lowest.item() > -1 and highest.item() < images:
            return
    for number, box in enumerate(rois.tolist()):
        if not -1 < box[0] < images:
            raise ValueError(
                f"rois[{number}] has image index {box[0]:g}; "
                f"expected at least 0 and less than input's N={images}"
            )


def pooled_output(input: Tensor, rois: Tensor, output_size: Sequence[int], *_: Any) -> Tensor:
    return input.new_empty(rois.shape[0], input.shape[1], *output_size)


def accepts_old_keywords(init: Init) -> Init:
    """Lets a module's constructor take `out_size` and `sample_num`, as old configurations do."""

    @functools.wraps(init)
    def renaming(self: Any, *args: Any, **kwargs: Any) -> None:
        owner = type(self).__name__
        for old, new in ("out_size", "output_size"), ("sample_num", "sampling_ratio"):
            if old in kwargs:
                if new in kwargs:
                    raise ValueError(f"{owner}: got both {old} and {new}; expected {new} alone")
                warnings.warn(f"{owner}: {old} is now {new}", DeprecationWarning, stacklevel=2)
                kwargs[new] = kwargs.pop(old)
        init(self, *args, **kwargs)

    return cast(Init, renaming)


def describe(module: torch.nn.Module, *attributes: str) -> str:
    return ", ".join(f"{name}={getattr(module, name)!r}" for name in attributes)


def perceptron(*widths: int) -> torch.nn.Sequential:
    """Linear layers with ReLUs between. The last starts at zero, and so moves nothing at first."""
    linears = [torch.nn.Linear(a, b) for a, b in pairwise(widths)]
    for parameter in linears[-1].parameters():
        torch.nn.init.zeros_(parameter)
    layers = [layer for linear in linears for layer in (linear, torch.nn.ReLU(inplace=True))]
    return torch.nn.Sequential(*layers[:-1])
