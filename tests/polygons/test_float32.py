"""Hard shapes in float32, against the same numbers in float64.

CUDA computes float32 shapes in float32 instructions, and turns to float64 where an error bound
leaves a result in doubt. These shapes lie on both sides of each such bound.
"""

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
from support import every_real_backend, only_if

import cvops

pytestmark = [
    every_real_backend,
    only_if(lambda backend: backend != "python"),
    pytest.mark.parametrize("kind", KINDS),
]


@pytest.fixture
def boxes(kind, device):
    return pairs(kind, 20_000 if device == "cuda" else 300)


def in_both_dtypes(function, *inputs):
    return function(*inputs), function(*(x.double() for x in inputs))


@pytest.mark.parametrize("mode", ["iou", "iof"])
def test_overlaps(tensor, boxes, mode):
    for function, shapes in (
        (cvops.box_iou_rotated, [tensor(x[:, FOOTPRINT]) for x in boxes]),
        (cvops.box_iou_quadri, [tensor(quadrilaterals(x)) for x in boxes]),
    ):
        actual, expected = in_both_dtypes(lambda a, b, f=function: f(a, b, mode, True), *shapes)
        assert_rounded(actual, expected)
        assert (actual[expected == 0] == 0).all() and (actual[expected == 1] == 1).all()
        assert_rounded(function(*(x[:300] for x in shapes), mode).diagonal(), expected[:300])


def test_suppression_at_the_threshold(tensor, boxes):
    """Each pair is a class. The thresholds are some pairs' IoUs, and the floats just below."""
    boxes = boxes[:, :1000]
    count = boxes.shape[1]
    scores, labels = tensor([1] * count + [0] * count), tensor([*range(count)] * 2, torch.int64)
    for suppress, overlap, shapes in (
        (cvops.nms_rotated, cvops.box_iou_rotated, tensor(boxes[..., FOOTPRINT])),
        (cvops.nms_quadri, cvops.box_iou_quadri, tensor(quadrilaterals(boxes.flatten(0, 1)))),
    ):
        shapes = shapes.reshape(2 * count, -1)
        ious = overlap(*shapes.double().chunk(2), aligned=True).float()
        some = ious[ious > 1e-9][:4]
        for threshold in [1e-9, 0.5, *some.tolist(), *some.nextafter(some * 0).tolist()]:
            kept, expected = in_both_dtypes(
                lambda x, f=suppress, t=threshold: f(x, scores.to(x), t, labels)[1], shapes
            )
            assert torch.equal(kept, expected)


@pytest.mark.parametrize("columns", [FOOTPRINT, slice(None)], ids=["2d", "3d"])
def test_the_differentiable_iou(tensor, boxes, columns):
    def results(*pair):
        function = cvops.diff_iou_rotated_2d if columns is FOOTPRINT else cvops.diff_iou_rotated_3d
        iou = function(*(x.requires_grad_() for x in pair))
        return iou.detach(), torch.cat(torch.autograd.grad(iou.sum(), pair), 2)

    actual, expected = in_both_dtypes(results, *(tensor(x[None, :, columns]) for x in boxes))
    assert_rounded(actual[0], expected[0])
    # A gradient is measured against that of a whole edge, which is about 1 / the shortest side.
    per_side = 1 / tensor(boxes[..., 3:6].amin(2).amax(0)[:, None], torch.float64)
    assert_rounded(actual[1], expected[1], largest_of_row(expected[1]) + per_side)


def test_point_sets(tensor, boxes, kind):
    sets, targets = tensor(point_sets(boxes[0])), tensor(quadrilaterals(boxes[1]))
    if kind == "on a lattice":
        sets, targets = sets.round(), targets.round()
    assert_rounded(*in_both_dtypes(cvops.convex_iou, sets[:300], targets[:300]))
    (giou, gradient), expected = in_both_dtypes(cvops.convex_giou, sets, targets)
    assert_rounded(giou, expected[0])
    assert_rounded(gradient, expected[1], largest_of_row(expected[1]) + 2**-120)
    actual, expected = in_both_dtypes(cvops.min_area_polygons, sets)
    assert_rounded(actual, expected, largest_of_row(sets - sets[:, :2].repeat(1, 9)))


def test_points_on_and_near_edges(tensor, boxes):
    outlines = tensor(quadrilaterals(boxes[0, :300]))
    corners = outlines.view(-1, 4, 2)
    points = corners.lerp(corners.roll(1, 1), tensor(torch.randint(8, (300, 4, 1)) / 8))
    assert torch.equal(*in_both_dtypes(cvops.points_in_polygons, points.view(-1, 2), outlines))
