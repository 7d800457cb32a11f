"""OpenPCDet's extensions for boxes, against Shapely and loops over points."""

import importlib
import itertools
import math

import pytest
import torch
from support import every_real_device
from torch.testing import assert_close

from cvops.compat import is_stand_in
from cvops.compat._adapters.points import kitti
from cvops.testing import record_kernels


@pytest.fixture
def ops(project):
    """The four extensions, as a package that is not OpenPCDet's imports them."""
    names = "iou3d_nms_cuda, roiaware_pool3d_cuda, roipoint_pool3d_cuda, ingroup_inds_cuda"
    project.write("detector.ops", f"# (x, y, z, dx, dy, dz, heading)\nfrom . import {names}")
    return importlib.import_module("detector.ops")


def random_boxes(*shape):
    low, high = torch.tensor([[-2, -2, -1, 1, 1, 1, -4], [2, 2, 1, 4, 3, 3, 4]])
    return low + torch.rand(*shape, 7) * (high - low)


def footprint(box, turned=True):
    shapely = pytest.importorskip("shapely")
    x, y, _, dx, dy, _, heading = box.tolist()
    upright = shapely.box(x - dx / 2, y - dy / 2, x + dx / 2, y + dy / 2)
    rotate = importlib.import_module("shapely.affinity").rotate
    return rotate(upright, heading * turned, use_radians=True)


def iou(first, second):
    return first.intersection(second).area / first.union(second).area


def place_in(box, point):
    """Returns where the point lies along each side of the box, from 0 to 1, or None if outside."""
    x, y, z, dx, dy, dz, heading = box.tolist()
    px, py, pz = point.tolist()
    flat = complex(px - x, py - y) * complex(math.cos(heading), -math.sin(heading))
    shares = flat.real / dx + 0.5, flat.imag / dy + 0.5, (pz - z) / dz + 0.5
    return shares if all(0 < share < 1 for share in shares) else None


@every_real_device
@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("boxes_overlap_bev_gpu", (5, 5)),
        ("boxes_iou_bev_gpu", (5, 5)),
        ("boxes_iou_bev_cpu", (5, 5)),
        ("boxes_aligned_overlap_bev_gpu", (5, 1)),
        ("paired_boxes_overlap_bev_gpu", (5, 1)),
        ("boxes_aligned_iou_bev_cpu", (5,)),
    ],
)
def test_overlaps(ops, device, name, shape):
    boxes, others, out = random_boxes(5), random_boxes(5), torch.empty(shape, device=device)
    with record_kernels() as calls:
        getattr(ops.iou3d_nms_cuda, name)(boxes.to(device).requires_grad_(), others.to(device), out)
    measure = iou if "iou" in name else lambda a, b: a.intersection(b).area
    table = torch.tensor([[measure(footprint(a), footprint(b)) for b in others] for a in boxes])
    assert_close(out.cpu(), table if shape == (5, 5) else table.diagonal().reshape(shape))
    assert calls and not out.requires_grad


@every_real_device
@pytest.mark.parametrize("name", ["nms_gpu", "nms_normal_gpu"])
@pytest.mark.parametrize("count", [0, 20])
def test_suppression(ops, device, name, count):
    boxes, keep, expected = random_boxes(count), torch.full((count,), -7), []
    shapes = [footprint(box, turned=name == "nms_gpu") for box in boxes]
    for number, shape in enumerate(shapes):
        if all(iou(shape, shapes[earlier]) <= 0.2 for earlier in expected):
            expected.append(number)
    kept = getattr(ops.iou3d_nms_cuda, name)(boxes.to(device), keep, 0.2)
    assert isinstance(kept, int) and keep[:kept].tolist() == expected


def test_boxes_by_their_corners_go_to_the_extension_that_was_built_for_them(project):
    project.compile("iou3d_nms_cuda", "def nms_gpu(boxes, keep, threshold): return 'theirs'")
    extension = importlib.import_module("iou3d_nms_cuda")
    assert extension.nms_gpu(torch.ones(1, 5), torch.zeros(1).long(), 0.5) == "theirs"
    assert extension.nms_gpu(torch.ones(1, 7), torch.zeros(1).long(), 0.5) == 1


def test_a_wrapper_with_another_layout_of_boxes_is_not_served(project):
    with pytest.raises(ImportError):
        project.run("# (x, y, z, w, l, h, ry)\nimport roiaware_pool3d_cuda")


@every_real_device
def test_the_first_box_of_each_point(ops, device):
    boxes, points = random_boxes(2, 4), torch.randn(2, 40, 3)
    out = torch.full((2, 40), -1, dtype=torch.int32, device=device)
    ops.roiaware_pool3d_cuda.points_in_boxes_gpu(boxes.to(device), points.to(device), out)
    assert out.tolist() == [
        [next((i for i, box in enumerate(scene) if place_in(box, point)), -1) for point in cloud]
        for scene, cloud in zip(boxes, points)
    ]


def test_the_margins_of_the_sides(ops):
    box = torch.tensor([[0.0, 0, 3, 2, 2, 2, 0]])
    points = torch.tensor(
        [[1, 0, 3], [0, -1.009, 3], [1.011, 0, 3], [0, 0, 2], [0, 0, 4], [0, 0, 4.001]]
    )
    inside, first = torch.zeros(1, 6).int(), torch.full((1, 6), -1).int()
    ops.roiaware_pool3d_cuda.points_in_boxes_cpu(box, points, inside)
    ops.roiaware_pool3d_cuda.points_in_boxes_gpu(box[None], points[None], first)
    assert inside.tolist() == [[1, 1, 0, 1, 1, 0]] and first.tolist() == [[0, -1, -1, 0, 0, -1]]
    assert box.tolist() == [[0, 0, 3, 2, 2, 2, 0]]


@every_real_device
@pytest.mark.parametrize("mode", [0, 1], ids=["max", "mean"])
@pytest.mark.parametrize(("count", "rois"), [(150, 3), (0, 3), (5, 0)])
def test_roi_aware_pooling(ops, device, mode, count, rois):
    boxes, points, size, slots = random_boxes(rois), torch.randn(count, 3), (2, 3, 1), 4
    features = torch.randint(-3, 3, (count, 2)).float().requires_grad_()  # These have ties.
    members = torch.zeros(rois, *size, slots, dtype=torch.int32)
    argmax = torch.full((rois, *size, 2), -1, dtype=torch.int32)
    pooled = torch.zeros(argmax.shape) + 0 * features.sum()
    for roi, point in itertools.product(range(rois), range(count)):
        if shares := place_in(boxes[roi], points[point]):
            row = members[(roi, *(int(share * side) for share, side in zip(shares, size)))]
            if row[0] < slots - 1:
                row[0] += 1
                row[row[0]] = point
    for cell in map(tuple, members[..., 0].nonzero().tolist()):
        own = members[cell][1 : 1 + members[cell][0]].long()
        argmax[cell] = own[features[own].argmax(0)]
        pooled[cell] = features[own].mean(0) if mode else features[argmax[cell].long(), [0, 1]]
    grad = torch.randn_like(pooled)

    inputs = [x.to(device) for x in (boxes, points, features)]
    outputs = [torch.zeros_like(x, device=device) for x in (argmax, members, pooled)]
    features_grad = torch.ones_like(features, device=device)
    ops.roiaware_pool3d_cuda.forward(*inputs, *outputs, mode)
    ops.roiaware_pool3d_cuda.backward(outputs[1], outputs[0], grad.to(device), features_grad, mode)
    assert_close(outputs[1:], [members, pooled], check_device=False)
    assert mode or outputs[0].cpu().equal(argmax)
    assert_close(features_grad.cpu(), 1 + torch.autograd.grad(pooled, features, grad)[0])


@every_real_device
def test_roi_point_pooling(ops, device):
    boxes, points, features = random_boxes(2, 3), torch.randn(2, 30, 3), torch.randn(2, 30, 2)
    boxes[1, 0, 0] = 100
    pooled = torch.zeros(2, 3, 6, 5, device=device)
    is_empty = torch.zeros(2, 3, dtype=torch.int32, device=device)
    inputs = (x.to(device) for x in (points, boxes, features))
    ops.roipoint_pool3d_cuda.forward(*inputs, pooled, is_empty)
    for scene, box in itertools.product(range(2), range(3)):
        inside = [i for i, point in enumerate(points[scene]) if place_in(boxes[scene, box], point)]
        rows = torch.cat([points, features], 2)[scene, (inside * 6)[:6]]
        assert is_empty[scene, box] == (not inside)
        assert_close(pooled[scene, box].cpu(), rows if inside else torch.zeros(6, 5))


@every_real_device
def test_ranks_within_groups(ops, device):
    groups = torch.randint(5, (30,), device=device) * 10**12
    out, listed = torch.full_like(groups, -1), groups.tolist()
    ops.ingroup_inds_cuda.forward(groups, out)
    assert out.tolist() == [listed[:place].count(group) for place, group in enumerate(listed)]


def test_what_the_package_needs_beside_its_extensions(project):
    project.write("pcdet.__init__", "from .version import __version__")
    metric = "pcdet.datasets.kitti.kitti_object_eval_python.rotate_iou"
    project.trust(kitti._KNOWN, project.write(metric, "raise OSError('numba finds no CUDA')"))
    assert isinstance(importlib.import_module("pcdet").__version__, str)
    assert is_stand_in(importlib.import_module(metric))
    assert is_stand_in(project.run("from spconv.pytorch import ops").ops)
