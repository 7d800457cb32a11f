"""Membership, pooling and overlap of 3-D boxes, against their definitions."""

import math

import pytest
import torch
from support import every_real_backend

import cvops

pytestmark = every_real_backend
NAN, INF = math.nan, math.inf
BOX = [0, 0, 0, 4, 2, 1, 0]


def test_sides_are_outside_and_top_and_bottom_inside(tensor):
    points = tensor(
        [[[2, 0, 0.5], [0, 1, 0.5], [0, 0, 0], [0, 0, 1], [0, 0, NAN], [1.2, 1.2, 0.5]]]
    )
    boxes = tensor([[BOX, [*BOX[:6], math.pi / 4]]])
    assert cvops.points_in_boxes_part(points, boxes).tolist() == [[-1, 1, 0, 0, -1, 1]]
    assert cvops.points_in_boxes_all(points, boxes)[0].T.tolist() == [
        [0, 0, 1, 1, 0, 0],
        [0, 1, 1, 1, 0, 1],
    ]


def test_a_boxs_points_repeat_in_turn(tensor):
    points, boxes = tensor([[[1, 0, 0], [9, 0, 0], [-1, 0, 0]]]), tensor([[BOX, [50, *BOX[1:]]]])
    features = tensor([[[5], [6], [7]]]).requires_grad_()
    pooled, is_empty = cvops.RoIPointPool3d(3)(points, features, boxes)
    assert pooled[0, :, :, ::3].tolist() == [[[1, 5], [-1, 7], [1, 5]], [[0, 0]] * 3]
    assert is_empty.tolist() == [[0, 1]]
    assert torch.autograd.grad(pooled.sum(), features)[0].flatten().tolist() == [2, 0, 1]


@pytest.mark.parametrize(
    ("mode", "pooled", "gradient"),
    [("max", [3, 0, 0], [1, 0, 0, 0]), ("avg", [3, 0, -INF], [0.5, 0.5, 0, 1])],
)
def test_a_cell_keeps_as_many_points_as_its_limit(tensor, mode, pooled, gradient):
    points = tensor([[x, 0, 0.5] for x in (-1.5, -1.5, -1.5, 1.5)])
    features = tensor([[3], [3], [9], [-INF]]).requires_grad_()
    result = cvops.RoIAwarePool3d([3, 1, 1], 2, mode)(tensor([BOX]), points, features)
    assert result.flatten().tolist() == pooled
    assert (
        torch.autograd.grad(result, features, torch.ones_like(result))[0].flatten().tolist()
        == gradient
    )


def test_overlaps_have_no_margin(tensor):
    others = tensor(
        [[4.005, *BOX[1:]], [2, 0, 0.5, 4, 2, 1, 0], [0, 0, 0, -4, 2, 1, 0], [0, 0, NAN, *BOX[3:]]]
    )
    assert cvops.boxes_overlap_bev(tensor([BOX]), others[:3]).tolist() == [[0, 4, 0]]
    torch.testing.assert_close(
        cvops.boxes_iou3d(tensor([BOX]), others), tensor([[0, 2 / 14, 0, 0]])
    )
    with pytest.raises(AssertionError, match=r"boxes_a has shape \(1, 9\); expected \(n, 7\)"):
        cvops.boxes_overlap_bev(tensor([[*BOX, 0, 0]]), others)


def test_the_five_column_forms_warn(tensor):
    boxes, scores = (
        tensor([[0, 0, 4, 1, 0], [0, 0, 4, 1, 1.5], [9, 9, 10, 10, 0]]),
        tensor([2, 3, 1]),
    )
    with pytest.warns(DeprecationWarning, match="nms_bev"):
        assert cvops.nms_bev(boxes, scores, 0.5, 2).tolist() == [1, 0]
        assert cvops.nms_bev(boxes[:0], scores[:0], 0.5).shape == (0,)
    with pytest.warns(DeprecationWarning, match="nms_normal_bev"):
        assert cvops.nms_normal_bev(boxes, scores, 0.5).tolist() == [1, 2]


@pytest.mark.parametrize("kept", [1, 700, 4500, 9000])
def test_a_cell_keeps_its_first_points_however_late_it_fills(tensor, kept):
    points = tensor([[-1, 0, 0.5], [1, 0, 0.5]]).repeat(10_000, 1)
    numbers = tensor(torch.arange(20_000)[:, None])
    pooled = cvops.RoIAwarePool3d((2, 1, 1), kept)(tensor([BOX]), points, numbers)
    assert pooled.flatten().tolist() == [2 * kept - 2, 2 * kept - 1]
