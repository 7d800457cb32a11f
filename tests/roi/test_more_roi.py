"""The RoI ops that are made of others, and the edges of the rest."""

import math

import pytest
import torch
from support import every_real_backend

import cvops

pytestmark = every_real_backend


def test_level_text_has_samples(tensor):
    top, bottom = [1, 1, 2, 1, 3, 1, 4, 1], [4, 3, 3, 3, 2, 3, 1, 3]
    ramp = tensor(torch.arange(5.0)[:, None].expand(1, 1, 5, 6)).requires_grad_()
    result = cvops.bezier_align(ramp, tensor([[0, *top, *bottom]]), (2, 3))
    assert result.flatten().tolist() == pytest.approx([0.5] * 3 + [1.5] * 3)
    assert torch.autograd.grad(result.sum(), ramp)[0].sum().item() == pytest.approx(6)


def test_precise_pooling_fades_outside_and_ignores_flat_boxes(tensor):
    rois = tensor([[0, -1, -1, 1, 1], [0, 0, 0, 0, 1], [0, -1e6, -1e6, 1e6, 1e6]]).requires_grad_()
    result = cvops.prroi_pool(tensor([[[[8]]]]), rois, 1)
    assert result.flatten().tolist() == pytest.approx([2, 0, 2e-12])
    assert torch.autograd.grad(result.sum(), rois)[0][:2].tolist() == [[0, 1, 1, -1, -1], [0] * 5]


def test_a_borders_first_sample_wins_and_one_outside_passes_nothing(tensor):
    maps = tensor(
        torch.ones(1, 4, 2, 2) * torch.tensor([1, 1, 1, -1]).view(4, 1, 1)
    ).requires_grad_()
    result = cvops.border_align(maps, tensor([[[0, 0, 1, 1], [0, -9, 1, 1]]]), 1)
    assert result.flatten().tolist() == [1, 1, 1, -1, 0, 1, 1, 0]
    gradient = torch.autograd.grad(result[0, 0, 0].sum() + result[0, 0, 1, 3], maps)[0]
    assert gradient.flatten(2)[0].tolist() == [[1, 0, 0, 0]] * 2 + [[0, 0, 0, 1]] * 2


def test_feature_align_adds_five_samples_with_y_first(tensor):
    maps = tensor(10 * torch.arange(5.0)[:, None] + torch.arange(6.0))[None, None]
    boxes = tensor([2, 3, 2, 1, math.pi / 6]).repeat(30, 1)
    boxes[0, 0] = math.nan
    added = cvops.rotated_feature_align(maps, boxes, 1.0, 5) - maps
    assert added.flatten().tolist() == pytest.approx([0] + [5 * 23] * 29)
    with pytest.raises(ValueError, match=r"best_rbboxes has shape \(29, 5\)"):
        cvops.rotated_feature_align(maps, boxes[1:])


def test_a_pyramid_gives_each_box_its_level_or_zeros(tensor):
    maps = [tensor(torch.full((1, 1, 64, 64), x)).requires_grad_() for x in (1.0, 2.0, 3.0)]
    sides = (3, 3), (7.99, 8), (4, 16), (16, 16), (60, 60), (-4, 4), (torch.nan, 4)
    rois = tensor([[0, 0, 0, *each] for each in sides])

    def pooled(**options):
        return cvops.pyramid_roi_align(maps, rois, 1, [1, 1, 1], 1, finest_scale=4, **options)

    assert pooled().flatten().tolist() == [1, 1, 2, 3, 3, 0, 0]
    given = pooled(levels=tensor([2, 0, 3, -1, 0, 9, 0], torch.int64))
    assert given.flatten().tolist() == [3, 1, 0, 0, 1, 0, 0]
    gradients = torch.autograd.grad(given.sum(), maps)
    assert [round(each.sum().item()) for each in gradients] == [2, 0, 1]
    with pytest.raises(ValueError, match="features is 9 maps"):
        cvops.pyramid_roi_align(maps * 3, rois, 1, [1] * 9)
