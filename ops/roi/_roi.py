"""The checks and argument forms that the RoI ops share."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from math import inf
from typing import Any

import torch
from torch import Tensor

from cvops.ops.core._arguments import old_keywords
from cvops.ops.core._torchvision_form import points_to_torchvision
from cvops.registry.checks import FLOAT_DTYPES, check_finite, check_tensor

# Beyond this float32 cannot place a sample within a pixel.
MAX_MAP_SIDE = 2**22
# These limits are far above any real use. They turn a mistake into an error, and not hours of work.
MAX_OUTPUT_SIDE = 2**14
MAX_SAMPLING_RATIO = 2**10
# For up to this many boxes, checking the image indices in Python is faster than a torch reduction.
_FEW_BOXES = 32

accepts_old_keywords = old_keywords(out_size="output_size", sample_num="sampling_ratio")


def check_boxes(
    input: Tensor, rois: Tensor, output_size: Sequence[int], spatial_scale: float, columns: int = 5
) -> None:
    """Checks the arguments that all RoI ops have.

    A detector calls this hundreds of times a step, so the tests are inline, and the slower helpers
    run only to raise an error.
    """
    shape, boxes = input.shape, rois.shape
    if len(shape) != 4 or input.dtype not in FLOAT_DTYPES:
        check_tensor("input", input, FLOAT_DTYPES, "N, C, H, W", None, None, None, None)
    if shape[2] > MAX_MAP_SIDE or shape[3] > MAX_MAP_SIDE:
        raise ValueError(f"input has shape {tuple(shape)}; expected H and W up to {MAX_MAP_SIDE}")
    if len(boxes) != 2 or boxes[1] != columns or rois.dtype not in FLOAT_DTYPES:
        check_tensor("rois", rois, FLOAT_DTYPES, f"K, {columns}", None, columns)
    if len(output_size) != 2 or not (
        1 <= output_size[0] <= MAX_OUTPUT_SIDE and 1 <= output_size[1] <= MAX_OUTPUT_SIDE
    ):
        raise ValueError(
            f"output_size is {tuple(output_size)}; expected two sizes from 1 to {MAX_OUTPUT_SIDE}"
        )
    if not -inf < spatial_scale < inf:
        check_finite("spatial_scale", spatial_scale)


def check_sampling_ratio(sampling_ratio: int) -> None:
    if sampling_ratio > MAX_SAMPLING_RATIO:
        raise ValueError(
            f"sampling_ratio is {sampling_ratio}; expected at most {MAX_SAMPLING_RATIO}"
        )


class ImageIndexError(ValueError):
    """A box names an image that the batch lacks."""


def check_images(input: Tensor, rois: Tensor, *_: Any) -> None:
    """Checks the boxes' image indices. They are truncated, so any value in (-1, N) is valid."""
    images = input.shape[0]
    if rois.shape[0] > _FEW_BOXES:
        lowest, highest = torch.aminmax(rois.detach()[:, 0])
        if lowest.item() > -1 and highest.item() < images:
            return
    boxes = rois.tolist()
    for box in boxes:
        if not -1 < box[0] < images:
            raise ImageIndexError(
                f"rois[{boxes.index(box)}] has image index {box[0]:g}; "
                f"expected at least 0 and less than input's N={images}"
            )


def pooled_output(*, input: Tensor, rois: Tensor, output_size: Sequence[int]) -> Tensor:
    return input.new_empty(rois.shape[0], input.shape[1], *output_size)


def multiply_adds(rois: Tensor, channels: int, output_size: Sequence[int], ratio: int) -> int:
    """Counts four for each sample. With adaptive sampling, a bin counts as 2 x 2 samples."""
    samples = ratio**2 if ratio > 0 else 4
    return rois.shape[0] * channels * output_size[0] * output_size[1] * samples * 4


def aligned_multiply_adds(
    *, input: Tensor, rois: Tensor, output_size: Sequence[int], sampling_ratio: int
) -> int:
    return multiply_adds(rois, input.shape[1], output_size, sampling_ratio)


def perceptron(*widths: int) -> torch.nn.Sequential:
    """Returns an MLP with ReLUs. Its last layer starts at zero, so its first offsets are zero."""
    linears = [torch.nn.Linear(a, b) for a, b in pairwise(widths)]
    for parameter in linears[-1].parameters():
        torch.nn.init.zeros_(parameter)
    layers = [layer for linear in linears for layer in (linear, torch.nn.ReLU(inplace=True))]
    return torch.nn.Sequential(*layers[:-1])


def _is_torchvisions(
    input: Any = None,
    rois: Any = None,
    output_size: Any = None,
    spatial_scale: Any = None,
    sampling_ratio: Any = None,
    pool_mode: Any = None,
    /,
    *_: Any,
    **keywords: Any,
) -> bool:
    """Recognises torchvision's form by a list of boxes, `boxes=`, or a bool for `pool_mode`."""
    return isinstance(rois, (list, tuple)) or "boxes" in keywords or isinstance(pool_mode, bool)


not_torchvisions = points_to_torchvision(_is_torchvisions)
