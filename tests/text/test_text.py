"""Growing text instances."""

import numpy as np
import pytest
import torch
from support import running_on

import cvops

pytestmark = pytest.mark.parametrize("kernels", ["cpu", "python"])


def test_small_kernels_are_erased_and_the_first_seed_wins(kernels):
    labels = np.array([[1, 0, 2, 0, 3], [1, 0, 2, 0, 0]], np.int64)
    with running_on(kernels):
        assert (
            cvops.contour_expand(np.ones((2, 2, 5), np.uint8), labels, 2, 3)
            == [[1, 1, 2, 2, 2]] * 2
        )
    assert cvops.contour_expand(np.ones((1, 2, 5)), labels, 1, 3) == labels.tolist()
    with pytest.raises(ValueError, match="labels from 0 to 3; expected 0 to 2"):
        cvops.contour_expand(np.ones((2, 2, 5)), labels, 1, 2)


def test_pixels_join_by_the_mean_of_the_original_ones(kernels):
    embedding = torch.tensor([[[0.0, 2, 3.5, 4, 1]], [[0, 0, 0, 0, 0]]]).permute(1, 2, 0)
    labels, score = torch.tensor([[2, 2, 0, 0, 0]]), torch.tensor([[1.0, 2, 6, 0, 0]])
    with running_on(kernels):
        groups = cvops.pixel_group(score, score > -1, embedding, labels, labels, 3, 3)
    assert groups == [[0, 0], [0, 0], [3, 3, 0, 0, 1, 0, 2, 0]]


def test_contours_fill_each_mask_in_turn(kernels):
    """The second label fills its own middle region before the first, which is nearer, may enter."""
    masks = torch.tensor([[1, 1, 1, 1, 1, 1], [1, 0, 1, 1, 1, 1], [1, 0, 0, 0, 0, 1]])[:, None]
    with running_on(kernels):
        labels = cvops.contour_expand(masks, torch.tensor([[1, 0, 0, 0, 0, 2]]), 1, 2)
    assert labels == [[1, 1, 2, 2, 2, 2]]
