"""Text instances by expanding their kernels (Wang et al., "PSENet", 2019)."""

from __future__ import annotations

from typing import Any

import torch

from cvops.ops.text._flood import checked_labels, flood_labels, on_the_host

__all__ = ["contour_expand"]


def contour_expand(
    kernel_mask: Any, internal_kernel_label: Any, min_kernel_area: int, kernel_num: int
) -> list[list[int]]:
    """Grows text instances from their kernels, by PSENet's progressive scale expansion.

    The masks are nested predictions of the text, and the last and smallest holds the labelled
    pixels. The labels flood each larger mask in turn. It runs on the CPU.

    Args:
        kernel_mask: a tensor or NumPy array (K, H, W), largest mask first. With K = 1 nothing
            grows.
        internal_kernel_label: (H, W), the label of each pixel of the smallest mask, or 0 for none.
        min_kernel_area: labels with fewer pixels than this are removed first.
        kernel_num: the highest label allowed.

    Returns:
        Each pixel's label, as H lists of W ints.

    Example:
        >>> contour_expand(torch.ones(2, 1, 5), torch.tensor([[1, 0, 0, 0, 2]]), 1, 2)
        [[1, 1, 1, 2, 2]]
    """
    labels = checked_labels(
        "contour_expand", "internal_kernel_label", internal_kernel_label, kernel_num
    )
    masks = on_the_host(kernel_mask) != 0
    if masks.dim() != 3 or masks.shape[1:] != labels.shape:
        raise ValueError(
            f"contour_expand: kernel_mask has shape {tuple(masks.shape)}; "
            f"expected (K, H, W), with the labels' {tuple(labels.shape)}"
        )
    labels = torch.where(labels.flatten().bincount()[labels] < min_kernel_area, 0, labels).int()
    for is_open in masks[:-1].flip(0):
        labels = flood_labels(labels, (labels > 0).byte(), is_open.byte(), None, None, 0.0, True)
    return labels.tolist()
