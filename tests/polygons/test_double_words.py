"""Hard shapes on the Python backend, as on a device without float64, against float64."""

from unittest import mock

import pytest
import torch
from hard_shapes import (
    FOOTPRINT,
    KINDS,
    assert_rounded,
    largest_of_row,
    pairs,
    point_sets,
    quadrilaterals,
)
from support import NoFloat64, every_real_backend, only_if

import cvops
from cvops.backends.python.core import _fused

pytestmark = [every_real_backend, only_if(lambda backend: backend == "python")]
COUNT = 60


@pytest.fixture
def boxes():
    return torch.cat([pairs(kind, COUNT) for kind in KINDS], 1)


def in_both_dtypes(function, *inputs):
    with NoFloat64():
        actual = function(*inputs)
    return actual, function(*(x.double() for x in inputs))


@pytest.mark.parametrize("mode", ["iou", "iof"])
def test_overlaps(tensor, boxes, mode):
    for function, shapes in (
        (cvops.box_iou_rotated, [tensor(x[:, FOOTPRINT]) for x in boxes]),
        (cvops.box_iou_quadri, [tensor(quadrilaterals(x)) for x in boxes]),
    ):
        actual, expected = in_both_dtypes(lambda a, b, f=function: f(a, b, mode, True), *shapes)
        assert_rounded(actual, expected)
        assert (actual[expected == 0] == 0).all() and (actual[expected == 1] == 1).all()
        some = (x[::13] for x in shapes)
        assert_rounded(*in_both_dtypes(lambda a, b, f=function: f(a, b, mode), *some))


def test_suppression(tensor, boxes):
    boxes = boxes[:, ::13].flatten(0, 1)
    scores = tensor(torch.rand(len(boxes)))
    for suppress, shapes in (
        (cvops.nms_rotated, boxes[:, FOOTPRINT]),
        (cvops.nms_quadri, quadrilaterals(boxes)),
    ):
        kept = in_both_dtypes(lambda x, f=suppress: f(x, scores.to(x), 0.3)[1], tensor(shapes))
        assert torch.equal(*kept) and len(kept[0]) < len(boxes)


@pytest.mark.parametrize("columns", [FOOTPRINT, slice(None)], ids=["2d", "3d"])
@pytest.mark.parametrize("is_eager", [True, False], ids=["eager", "definition"])
def test_the_differentiable_iou(tensor, boxes, columns, is_eager):
    def results(*pair):
        function = cvops.diff_iou_rotated_2d if columns is FOOTPRINT else cvops.diff_iou_rotated_3d
        iou = function(*(x.requires_grad_() for x in pair))
        return iou.detach(), torch.cat(torch.autograd.grad(iou.sum(), pair), 2)

    with mock.patch.object(_fused, "is_plain", return_value=is_eager):
        actual, expected = in_both_dtypes(results, *(tensor(x[None, :, columns]) for x in boxes))
    assert_rounded(actual[0], expected[0])
    # Boxes whose intersection is lost in rounding error have no gradient. Otherwise a gradient is
    # measured against that of a whole edge, which is about 1 / the shortest side. It gets five more
    # bits of room, since edges that all but coincide cross at a place that 46 bits barely fix.
    overlap = (actual[0] > 0) == (expected[0] > 0)
    assert (overlap | (expected[0] < 2**-40)).all()
    per_side = 1 / tensor(boxes[..., 3:6].amin(2).amax(0)[:, None], torch.float64)
    scale = 2**5 * (largest_of_row(expected[1]) + per_side)
    assert_rounded(actual[1][overlap], expected[1][overlap], scale[overlap])


def test_point_sets(tensor, boxes):
    sets, targets = tensor(point_sets(boxes[0])), tensor(quadrilaterals(boxes[1]))
    assert_rounded(*in_both_dtypes(cvops.convex_iou, sets[::13], targets[::13]))
    (giou, gradient), expected = in_both_dtypes(cvops.convex_giou, sets, targets)
    assert_rounded(giou, expected[0])
    extent = largest_of_row(sets - sets[:, :2].repeat(1, 9))
    assert_rounded(gradient, expected[1], largest_of_row(expected[1]) + 1 / extent)
    assert_rounded(*in_both_dtypes(cvops.min_area_polygons, sets), extent)


def test_points_on_and_near_edges(tensor, boxes):
    outlines = tensor(quadrilaterals(boxes[0, ::3]))
    corners = outlines.view(-1, 4, 2)
    points = corners.lerp(corners.roll(1, 1), tensor(torch.randint(8, (len(corners), 4, 1)) / 8))
    assert torch.equal(*in_both_dtypes(cvops.points_in_polygons, points.view(-1, 2), outlines))
