"""pointnet2's and chamfer's extensions, and mmdetection3d's own calls of `mmcv._ext`."""

import pytest
import torch
from support import every_real_device

import cvops
from cvops.compat._adapters.libraries.mmcv import extension_points as mmcv
from cvops.compat._adapters.points.chamfer import extension as chamfer
from cvops.compat._adapters.points.pointnet2 import extension as pointnet2

pytestmark = every_real_device


def test_pointnet2_passes_over_the_origin(device):
    points = torch.tensor([[[5.0, 0, 0], [0.01, 0, 0], [4, 0, 0]]], device=device)
    assert pointnet2.furthest_point_sampling(points, 3).tolist() == [[0, 2, 0]]
    assert pointnet2.ball_query(points[:, 2:], points, 1.5, 3).tolist() == [[[0, 2, 0]]]
    squares, indices = pointnet2.three_nn(points[:, :1] + 2, points)
    assert (squares[0, 0, :2].tolist(), indices.tolist()) == ([12, 17], [[[0, 2, 1]]])


@pytest.mark.parametrize("name", ["gather_points", "group_points", "three_interpolate"])
def test_pointnet2s_gradients(device, name):
    features = torch.randn(2, 4, 6, device=device, requires_grad=True)
    indices, weight = (
        torch.randint(6, (2, 5, 3), device=device).int(),
        torch.rand(2, 5, 3, device=device),
    )
    args = {"gather_points": [indices[..., 0]], "group_points": [indices]}.get(
        name, [indices, weight]
    )
    result = getattr(pointnet2, name)(features, *args)
    grad = torch.randn_like(result)
    expected = torch.autograd.grad(result, features, grad)[0]
    torch.testing.assert_close(getattr(pointnet2, f"{name}_grad")(grad, *args, 6), expected)


def test_voxels_are_written_into_the_arguments(device):
    points = torch.tensor([[1.5, 0, 0, 7], [9, 0, 0, 8], [1.25, 0, 0, 9]], device=device)
    grid, count = (torch.ones(3), torch.tensor([0.0, 0, 0, 2, 2, 2])), torch.tensor(0)
    voxels, cells, sizes = (
        points.new_zeros(3, 2, 4),
        *(points.new_zeros(x).int() for x in ((3, 3), 3)),
    )
    mmcv.hard_voxelize_forward(
        points, *grid, voxels, cells, sizes, count, max_points=2, max_voxels=3, NDim=3
    )
    assert (count, voxels[..., 3].tolist(), sizes.tolist()) == (
        1,
        [[7, 9], [0, 0], [0, 0]],
        [2, 0, 0],
    )
    mmcv.dynamic_voxelize_forward(points, *grid, cells, NDim=3)
    assert cells.tolist() == [[0, 0, 1], [-1, -1, -1], [0, 0, 1]]


@pytest.mark.parametrize("kind", ["max", "mean"])
def test_scatter_hands_its_state_to_its_backward(device, kind):
    features = torch.randn(9, 2, device=device, requires_grad=True)
    cells = torch.randint(-1, 3, (9, 1), device=device).int()
    expected = cvops.dynamic_scatter(features, cells, kind)
    reduced, distinct, *state = mmcv.dynamic_point_to_voxel_forward(features.detach(), cells, kind)
    torch.testing.assert_close((reduced, distinct), expected)
    grad, written = torch.randn_like(reduced), torch.full_like(features, torch.nan)
    mmcv.dynamic_point_to_voxel_backward(written, grad, features.detach(), reduced, *state, kind)
    torch.testing.assert_close(written, torch.autograd.grad(expected[0], features, grad)[0])


def test_suppression_of_sorted_boxes(device):
    boxes = torch.tensor([[x, 0, 0, 4, 2, 1, 0.0] for x in (0, 0.1, 9)], device=device)
    keep, count = boxes.new_zeros(3).long(), boxes.new_zeros(()).long()
    mmcv.iou3d_nms3d_forward(boxes, keep, count, nms_overlap_thresh=0.5)
    assert keep[:count].tolist() == [0, 2]


def test_both_answer_to_their_names(device, run_python, tmp_path):
    for package in "mmcv", "pointnet2_ops":
        (tmp_path / package).mkdir()
        (tmp_path / package / "__init__.py").touch()
    program = f"""
        import torch, cvops.compat
        cvops.compat.install()
        import mmcv._ext, pointnet2_ops._ext
        points = torch.tensor([[1.0, 1, 1], [2, 1, 1]], device="{device}")
        assert pointnet2_ops._ext.furthest_point_sampling(points[None], 2).tolist() == [[0, 1]]
        sums, *_ = mmcv._ext.dynamic_point_to_voxel_forward(points, points.int(), "sum")
        assert sums.equal(points)
    """
    run_python(program, path=[tmp_path])


def test_chamfer_reads_wider_points_as_triples_in_both_passes(device):
    clouds = [torch.randn(2, count, 4, device=device, requires_grad=True) for count in (3, 5)]
    *_, there, back = chamfer.forward(*clouds)
    ones = (torch.ones(2, count, device=device) for count in (3, 5))
    found = chamfer.backward(*clouds, there, back, *ones)
    triples = [x.flatten()[: x.numel() // 4 * 3].view(2, -1, 3) for x in clouds]
    squares = torch.cdist(*triples).square()
    expected = torch.autograd.grad(squares.amin(1).sum() + squares.amin(2).sum(), clouds)
    torch.testing.assert_close(found, list(expected))
