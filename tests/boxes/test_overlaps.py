"""Overlaps against torchvision, shapely and worked examples."""

import math

import pytest
import torch
import torchvision
from support import every_dtype, every_real_backend, running_on

from cvops import bbox_overlaps, box_iou_rotated
from cvops.testing import assert_matches, requires_device


@every_real_backend
def test_upright_matches_torchvision_on_a_column_slice(tensor):
    corners = torch.rand(50, 2) * 20
    dets = torch.cat([corners, corners + torch.rand(50, 2) * 9, torch.rand(50, 1)], 1)
    actual = bbox_overlaps(tensor(dets)[:20, :4], tensor(dets)[:, :4])
    assert_matches(actual, torchvision.ops.box_iou(dets[:20, :4], dets[:, :4]))


@every_real_backend
def test_modes_and_the_offset(tensor):
    a, b = tensor([[0, 0, 1, 1]]), tensor([[1, 0, 4, 1]])
    assert [bbox_overlaps(a, b, "iou", True, n).item() for n in (0, 1)] == pytest.approx([0, 0.2])
    assert bbox_overlaps(a, b, "iof", offset=1).item() == 0.5
    small = tensor([[0, 0, -0.5, -0.5]])
    assert bbox_overlaps(small, small, offset=1).item() == 0.25


@every_real_backend
@every_dtype
def test_large_areas_do_not_overflow(tensor, dtype):
    assert (
        bbox_overlaps(tensor([[0, 0, 1024, 1024]], dtype), tensor([[0, 0, 1024, 512]], dtype))
        == 0.5
    )


@every_real_backend
def test_float64_corners_are_not_rounded(tensor):
    boxes = tensor([[2**30, 0, 2**30 + 4, 1], [2**30 + 3, 0, 2**30 + 4, 1]], torch.float64)
    assert bbox_overlaps(boxes[:1], boxes[1:]).item() == 0.25


@every_real_backend
@pytest.mark.parametrize("mode", ["iou", "iof"])
def test_a_box_with_no_area_or_no_place_overlaps_nothing(tensor, mode):
    far = math.nan, math.inf, 1e30
    upright = tensor(
        [[1, 1, 1, 1], [3, 3, 0, 0], [3, 0, 0, 3], *([0, 0, 3, x] for x in far), [0, 0, 3, 3]]
    )
    rotated = tensor(
        [[0, 0, 0, 3, 1], [0, 0, 1e-19, 1e-19, 1], *([0, 0, 3, 3, x] for x in far), [0, 0, 3, 3, 1]]
    )
    for overlaps in bbox_overlaps(upright, upright, mode), box_iou_rotated(rotated, rotated, mode):
        assert overlaps[-1, -1] == overlaps.sum() == 1


@pytest.mark.parametrize(("function", "columns"), [(bbox_overlaps, 4), (box_iou_rotated, 5)])
def test_a_bare_empty_tensor_and_no_gradient(function, columns):
    boxes = torch.rand(3, columns, requires_grad=True)
    assert function(torch.tensor([]), boxes).shape == (0, 3)
    assert not function(boxes, boxes).requires_grad
    with pytest.raises(AssertionError, match="mode is"):
        function(boxes, boxes, "giou")


def by_shapely(first, second):
    from shapely import Polygon

    def polygon(x, y, width, height, angle):
        cos, sin = math.cos(angle), math.sin(angle)
        offsets = [(i * width / 2, j * height / 2) for i, j in ((1, 1), (1, -1), (-1, -1), (-1, 1))]
        return Polygon([(x + u * cos - v * sin, y + u * sin + v * cos) for u, v in offsets])

    pairs = [(polygon(*a), polygon(*b)) for a, b in zip(first.tolist(), second.tolist())]
    shared = [a.intersection(b).area for a, b in pairs]
    return [s / (a.area + b.area - s) for s, (a, b) in zip(shared, pairs)]


def random_rotated(count, scale=1):
    boxes = torch.rand(count, 5, dtype=torch.float64) * torch.tensor(
        [6, 6, 9, 9, 14]
    ) + torch.tensor([0, 0, 0.3, 0.3, -7])
    return boxes * torch.tensor([scale] * 4 + [1], dtype=torch.float64)


@every_real_backend
@pytest.mark.parametrize("scale", [1, 1e-6, 1e12])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("kind", ["random", "nearly equal", "parallel", "thin", "on a grid"])
def test_rotated_matches_shapely(device, backend, scale, dtype, kind):
    pytest.importorskip("shapely")
    first, second = random_rotated(300, scale), random_rotated(300, scale)
    if kind == "nearly equal":
        second = first * (1 + 1e-6 * torch.randn_like(first))
    elif kind == "parallel":
        second[:, 4] = first[:, 4] + torch.randint(4, (300,)) * (math.pi / 2)
    elif kind == "thin":
        first[:, 2] *= 300
    elif kind == "on a grid":
        for boxes in first, second:
            boxes[:, :4], boxes[:, 4] = (boxes[:, :4] / scale).ceil() * scale, 0
    first, second = first.to(dtype), second.to(dtype)
    with running_on(backend):
        actual = box_iou_rotated(first.to(device), second.to(device), aligned=True)
    limit = 1e-7 if dtype == torch.float32 else 1e-11
    assert actual.tolist() == pytest.approx(by_shapely(first, second), abs=limit, rel=0)
    assert 0 <= actual.min() < actual.max() <= 1


@every_real_backend
@pytest.mark.parametrize("scale", [1, 1e-6, 1e12])
def test_identical_boxes_give_exactly_one_and_touching_ones_zero(tensor, scale):
    boxes = random_rotated(200, scale)
    beside = boxes.clone()
    beside[:, :2] += boxes[:, 2:3] * torch.stack([boxes[:, 4].cos(), boxes[:, 4].sin()], 1)
    boxes, beside = (tensor(x, torch.float64) for x in (boxes, beside))
    assert (box_iou_rotated(boxes, boxes).diagonal() == 1).all()
    assert (box_iou_rotated(boxes, beside, aligned=True) == 0).all()


@every_real_backend
def test_the_sense_of_the_angle(tensor):
    bar, down_and_right = tensor([[0, 0, 20, 2, math.pi / 4]]), tensor([[5, 5, 1, 1, 0]])
    assert [
        box_iou_rotated(down_and_right, bar, "iof", clockwise=x).item() for x in (True, False)
    ] == [1, 0]


@requires_device("cuda")
@pytest.mark.parametrize(("function", "columns"), [(bbox_overlaps, 4), (box_iou_rotated, 5)])
def test_more_than_2_to_the_31_pairs(function, columns):
    boxes = torch.rand(47_000, columns, device="cuda").mul(9)
    boxes[:, :2] *= 100
    if columns == 4:
        boxes[:, 2:] += boxes[:, :2]
    with running_on("cuda"):
        every, alone = function(boxes.half(), boxes), function(boxes[-1:].half(), boxes)
    assert alone.any()
    assert torch.equal(every[-1:], alone)
