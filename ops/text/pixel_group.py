"""Text instances by pixel aggregation (Wang et al., "PAN", 2019)."""

from __future__ import annotations

from typing import Any

from cvops.ops.text._flood import checked_labels, flood_labels, on_the_host

__all__ = ["pixel_group"]


def pixel_group(
    score: Any,
    mask: Any,
    embedding: Any,
    kernel_label: Any,
    kernel_contour: Any,
    kernel_region_num: int,
    distance_threshold: float,
) -> list[list[float]]:
    """Grows text instances from their kernels, by PAN's pixel aggregation.

    Each labelled kernel floods the text pixels whose embeddings are near its own mean embedding.
    The inputs may be tensors or NumPy arrays. It runs on the CPU.

    Args:
        score: (H, W), each pixel's text score.
        mask: (H, W), not zero where a pixel is text.
        embedding: (H, W, E), with any strides.
        kernel_label: (H, W), each pixel's kernel, or 0 for none.
        kernel_contour: (H, W), not zero at the labelled pixels from which growth starts.
        kernel_region_num: the number of labels, including 0. Every label must be below it.
        distance_threshold: a pixel joins a kernel only if its embedding is closer than this to the
            kernel's mean.

    Returns:
        A list for each label, `[mean score, pixel count, x, y, x, y, ...]`. That of label 0 has no
        pixels.

    Example:
        >>> import torch
        >>> ones, labels = torch.ones(1, 3), torch.tensor([[1, 0, 0]])
        >>> pixel_group(ones, ones, torch.tensor([[[0.0], [1], [9]]]), labels, ones, 2, 3)
        [[0.0, 0.0], [1.0, 2.0, 0.0, 0.0, 1.0, 0.0]]
    """
    count = int(kernel_region_num)
    labels = checked_labels("pixel_group", "kernel_label", kernel_label, count - 1)
    scores, vectors = on_the_host(score).double(), on_the_host(embedding).double()
    if vectors.dim() != 3 or not labels.shape == scores.shape == vectors.shape[:2]:
        raise ValueError(
            f"pixel_group: score, embedding and kernel_label have shapes {tuple(scores.shape)}, "
            f"{tuple(vectors.shape)} and {tuple(labels.shape)}; expected (H, W), (H, W, E), (H, W)"
        )
    pixel_labels = labels[labels > 0]
    sums = vectors.new_zeros(count, vectors.shape[2]).index_add_(
        0, pixel_labels, vectors[labels > 0]
    )
    means = sums / pixel_labels.bincount(minlength=count)[:, None]
    masks = ((on_the_host(x) != 0).byte() for x in (kernel_contour, mask))
    grown = flood_labels(
        labels.int(), *masks, vectors, means, float(distance_threshold), False
    ).long()
    pixel_labels, xy = grown[grown > 0], grown.nonzero().flip(1).float()
    sizes = pixel_labels.bincount(minlength=count)
    averages = (
        scores.new_zeros(count).index_add_(0, pixel_labels, scores[grown > 0]) / sizes.clamp(min=1)
    ).float()
    groups = xy[pixel_labels.argsort(stable=True)].split(sizes.tolist())
    return [
        [x, float(len(group)), *group.flatten().tolist()]
        for x, group in zip(averages.tolist(), groups)
    ]
