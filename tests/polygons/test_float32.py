"""Hard shapes in float32, against the same numbers in float64.

CUDA computes float32 shapes in float32 instructions, and turns to float64 where an error bound
leaves a result in doubt. These shapes lie on both sides of each such bound.
"""

import math

import pytest
import torch
from support import every_real_backend, only_if

import cvops

KINDS = [
    "ordinary",
    "equal",
    "nearly equal",
    "parallel",
    "thin",
    "thin and nearly equal",
    "touching",
    "corner to side",
    "on a lattice",
    "far away",
    "tiny in huge",
    "any scale",
    "any angle",
]
pytestmark = [
    every_real_backend,
    only_if(lambda backend: backend != "python"),
    pytest.mark.parametrize("kind", KINDS),
]
FOOTPRINT = [0, 1, 3, 4, 6]
SQUARE = torch.tensor([[-0.5, -0.5], [0.5, -0.5], [0.5, 0.5], [-0.5, 0.5]])


def signed(*shape):
    return torch.rand(shape, dtype=torch.float64) * 2 - 1


def powers(low, high, *shape):
    """Numbers whose base-2 logarithms are uniform."""
    return 2 ** (low + (high - low) * torch.rand(shape, dtype=torch.float64))


def placed(boxes, offsets):
    """Moves offsets (N, K, 2) from each box's own frame, where its sides are 1, to the plane."""
    u, v = (offsets * boxes[:, None, 3:5]).unbind(2)
    cos, sin = boxes[:, 6:].cos(), boxes[:, 6:].sin()
    return boxes[:, None, :2] + torch.stack([u * cos - v * sin, u * sin + v * cos], 2)


def pairs(kind, count):
    """Two sets of 3-D boxes, in float64."""
    first = torch.cat([signed(count, 3), powers(3, 7, count, 3), 4 * signed(count, 1)], 1)
    first[::2, :2] *= 1000
    if "thin" in kind:
        first[:, 3] *= powers(-14, -2, count)
    noise = powers(-24, -3, count, 1) if "nearly" in kind else 0 if kind == "equal" else 0.7
    change, slight = noise * signed(count, 7), signed(count) * powers(-30, -6, count)
    second = first + change
    second[:, 3:6] = first[:, 3:6] * (1 + change[:, 3:6])
    if kind in ("parallel", "touching"):
        second[:, 6] = first[:, 6] + slight + torch.randint(4, (count,)) * (math.pi / 2)
    if kind == "tiny in huge":
        second[:, 3:5] *= powers(-20, -2, count, 1)
    if kind in ("touching", "corner to side"):
        turn = second[:, 6] - first[:, 6]
        reach = second[:, 3] * turn.cos().abs() + second[:, 4] * turn.sin().abs()
        change[:, 0] = (1 + reach / first[:, 3]) / 2 * (1 + slight.flip(0))
    second[:, :2] = placed(first, change[:, None, :2])[:, 0]
    both = torch.stack([first, second])
    if kind == "on a lattice":
        both = torch.randint(1, 6, both.shape).double()
        both[..., 6] = (both[..., 6] - 3).clamp(min=0) * (math.pi / 4)
    elif kind == "far away":
        both[..., :3] += signed(count, 3) * powers(12, 26, count, 3)
    elif kind == "any scale":
        both[..., :6] *= powers(-40, 40, count, 1)
    elif kind == "any angle":
        both[..., 6] *= powers(-30, 14, 2, count)
    both[:, ::3] = both[:, ::3].flip(0)
    return both


def quadrilaterals(boxes):
    """A third have any corners, and may be concave or cross themselves. Half run clockwise."""
    offsets = SQUARE.double().repeat(len(boxes), 1, 1)
    offsets[::3] = signed(*offsets[::3].shape)
    offsets[::2] = offsets[::2].flip(1)
    return placed(boxes, offsets).flatten(1)


def point_sets(boxes):
    """Grids of 3 x 3 points, from regular, where points are collinear, to scattered."""
    axis = torch.tensor([-0.5, 0, 0.5])
    noise = signed(len(boxes), 9, 2) * powers(-26, 0, len(boxes), 1, 1)
    return placed(boxes, torch.cartesian_prod(axis, axis) + noise).flatten(1)


@pytest.fixture
def boxes(kind, device):
    return pairs(kind, 20_000 if device == "cuda" else 300)


def in_both_dtypes(function, *inputs):
    return function(*inputs), function(*(x.double() for x in inputs))


def assert_rounded(actual, expected, scale=1):
    """Allows one rounding to float32, and 2^-25 of the scale before it."""
    assert actual.dtype == torch.float32
    assert ((actual - expected).abs() <= 2**-24 * expected.abs() + 2**-25 * scale).all()


def largest_of_row(values):
    return values.abs().amax(-1, keepdim=True)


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
