"""Polygons, against shapely and against their definitions."""

import math

import pytest
import torch
from support import every_real_backend

import cvops
from cvops.diff_iou_rotated import box2corners, oriented_box_intersection_2d

pytestmark = every_real_backend
SQUARE = [0, 0, 2, 0, 2, 2, 0, 2]


def doubles(tensor, values):
    return tensor(values, torch.float64)


@pytest.fixture
def shapely():
    return pytest.importorskip("shapely")


def hulls(shapely, rows):
    return [shapely.MultiPoint(row.view(-1, 2).tolist()).convex_hull for row in rows]


def iou(a, b):
    return a.intersection(b).area / a.union(b).area


def around(count):
    """Simple quadrilaterals, often concave, listed either way round."""
    angles = (torch.arange(4) + torch.rand(count, 4) * 0.9).double() * math.pi / 2
    corners = torch.view_as_real(
        torch.polar(0.2 + torch.rand(count, 4).double(), angles)
    ) + torch.rand(count, 1, 2)
    return torch.cat([corners[::2], corners[1::2].flip(1)]).flatten(1)


def test_overlaps_are_shapelys(shapely, tensor):
    quadrilaterals, sets = around(30), torch.randn(20, 18).double()
    shapes = [shapely.Polygon(row.view(4, 2).tolist()) for row in quadrilaterals]
    given = doubles(tensor, quadrilaterals)
    for actual, firsts in (
        (cvops.box_iou_quadri(given, given), shapes),
        (cvops.convex_iou(doubles(tensor, sets), given), hulls(shapely, sets)),
    ):
        torch.testing.assert_close(
            actual, doubles(tensor, [[iou(a, b) for b in shapes] for a in firsts])
        )


@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (2**-18, 0), (2**40, 0), (1, 2**20)])
def test_touching_equal_reversed_and_thin_shapes(tensor, scale, shift):
    others = [
        SQUARE,
        SQUARE[::-1],
        [2, 0, 4, 0, 4, 2, 2, 2],
        [1, 0, 3, 0, 3, 2, 1, 2],
        [0, 0, 1, 1, 2, 2, 1, 1],
        [0, 0, 2, 0, 2, 0.125, 0, 0.125],
    ]
    first, second = (tensor(x) * scale + shift for x in ([SQUARE], others))
    torch.testing.assert_close(
        cvops.box_iou_quadri(first, second), tensor([[1, 1, 0, 1 / 3, 0, 1 / 16]])
    )


def test_the_gradient_of_giou_is_its_derivative(tensor):
    sets, targets = doubles(tensor, torch.randn(40, 18)), doubles(tensor, around(40))
    step, (_, gradient) = 1e-7 * torch.randn_like(sets), cvops.convex_giou(sets, targets)
    after, before = (cvops.convex_giou(sets + x, targets)[0] for x in (step, -step))
    torch.testing.assert_close(
        (after - before) / 2, (gradient * step).sum(1), rtol=1e-5, atol=1e-13
    )


def test_the_smallest_rectangle(shapely, tensor):
    sets = torch.randn(50, 18).double()
    actual = hulls(shapely, cvops.min_area_polygons(doubles(tensor, sets)).cpu())
    for rectangle, hull in zip(actual, hulls(shapely, sets)):
        assert rectangle.area == pytest.approx(hull.minimum_rotated_rectangle.area, rel=2e-6)
        assert rectangle.buffer(1e-9).contains(hull)


def test_degenerate_and_tied_rectangles(tensor):
    sets = [
        [5, 7] * 9,
        [0, 0, 1, 1, 3, 3] * 3,
        [1, 1, 3, 1, 8, 8, 1, 3] * 2 + [2, 2],
        [math.nan] * 18,
    ]
    tied = [8, 8, 2.3243, 0.0541, 0.0541, 1.6757, 5.7297, 9.6216]
    expected = tensor([[5, 7] * 4, [3, 3, 0, 0, 0, 0, 3, 3], tied, [0] * 8])
    torch.testing.assert_close(cvops.min_area_polygons(tensor(sets)), expected, rtol=0, atol=1e-4)


def test_a_huge_prediction_overlaps_nothing_and_has_no_gradient(tensor):
    giou, slopes = cvops.convex_giou(tensor([[1e30] + [1] * 17]), tensor([SQUARE]))
    assert not giou.any() and not slopes.any()
    box = tensor([[[0, 0, 1e30, 2, 0]]]).requires_grad_()
    iou = cvops.diff_iou_rotated_2d(box, tensor([[[0, 0, 2, 2, 0]]]))
    assert not iou.any() and not torch.autograd.grad(iou.sum(), box)[0].any()


def test_a_point_on_an_edge_is_outside(tensor):
    points = tensor([[1, 1], [1, 2], [0, 1], [2, 2], [0.25, 1], [math.nan, 1]])
    bow = [0, 0, 2, 2, 2, 0, 0, 2]
    assert cvops.points_in_polygons(points, tensor([SQUARE, bow])).T.tolist() == [
        [1, 0, 0, 0, 1, 0],
        [0, 0, 0, 0, 1, 0],
    ]


def test_suppression_by_class(tensor):
    boxes, scores = tensor([SQUARE] * 3), tensor([0.7, 0.8, 0.9])
    config = {"type": "nms_quadri", "iou_threshold": 0.5}
    assert cvops.batched_nms(boxes, scores, tensor([0, 1, 1], torch.int64), config)[1].tolist() == [
        2,
        0,
    ]
    assert cvops.nms_quadri(boxes, scores, 1)[0].shape == (3, 9)


def boxes_in_an_image(count):
    return torch.rand(1, count, 5) * torch.tensor([1024, 1024, 32, 32, 6]) + 8


def test_the_loss_is_continuous_where_boxes_meet(tensor):
    targets = tensor(boxes_in_an_image(500))
    for noise in 0, 1e-4:
        boxes = (targets + noise * torch.randn_like(targets)).requires_grad_()
        ious = cvops.diff_iou_rotated_2d(boxes, targets)
        assert 1 - 20 * noise <= ious.min() <= ious.max() <= 1
        assert torch.autograd.grad(ious.sum(), boxes)[0].abs().max() < 9


def test_the_loss_is_the_rotated_iou_and_the_helpers_area(tensor):
    first = doubles(tensor, boxes_in_an_image(60))
    second = first + 5 * torch.randn_like(first).clamp(-1.5, 1.5)
    ious, areas = (
        cvops.diff_iou_rotated_2d(first, second),
        (first[..., 2] * first[..., 3] + second[..., 2] * second[..., 3]),
    )
    torch.testing.assert_close(ious[0], cvops.box_iou_rotated(first[0], second[0], aligned=True))
    shared, outline = oriented_box_intersection_2d(box2corners(first), box2corners(second))
    torch.testing.assert_close(shared / (areas - shared), ious)
    assert outline.shape == (1, 60, 9, 2)


def test_the_solid_loss_has_its_derivative(tensor):
    boxes = [
        doubles(tensor, torch.rand(1, 6, 7) + torch.tensor([0, 0, 0, 1, 1, 1, 0])).requires_grad_()
        for _ in range(2)
    ]
    assert torch.autograd.gradcheck(cvops.diff_iou_rotated_3d, boxes)
