"""The eleven extensions of mmdetection3d 0.17, in a mock of its folders."""

import math
import sys
from importlib import import_module

import pytest
import torch
import torch.nn.functional as F
from support import every_real_device

import cvops
from cvops.compat import MissingKernel
from cvops.compat._adapters.driving import mmdet3d
from cvops.testing import record_kernels


@pytest.fixture
def load(project):
    """Returns a function that imports an extension, beside a CUDA source with the given text."""

    def load(name, source="empty.cu", text=""):
        folder = project.write(f"mmdet3d.ops.{name.partition('.')[0]}.wrapper").parent / "src"
        folder.mkdir(exist_ok=True)
        (folder / source).write_text(text)
        return import_module(f"mmdet3d.ops.{name}")

    return load


@every_real_device
@pytest.mark.parametrize("sign", "+-")
def test_boxes_turn_as_the_source_says(load, device, sign):
    text = f"(p.x - center.x) * angle_cos {sign} (p.y - center.y) * angle_sin"
    extension = load("iou3d.iou3d_cuda", "iou3d_kernel.cu", text)
    # A bar through the origin, and two small squares that lie on either diagonal.
    rows = [[-4, -1, 4, 1, math.pi / 4], [1.5, -2, 2, -1.5, 0], [1.5, 1.5, 2, 2, 0]]
    boxes, out = torch.tensor(rows, device=device), torch.zeros(1, 2, device=device)
    is_covered = torch.tensor([[sign == "+", sign == "-"]], device=device)
    extension.boxes_overlap_bev_gpu(boxes[:1], boxes[1:], out)
    torch.testing.assert_close(out, is_covered / 4)
    extension.boxes_iou_bev_gpu(boxes[:1], boxes[1:], out)
    torch.testing.assert_close(out, is_covered / 64)
    keep = torch.zeros(3, dtype=torch.int64)
    assert extension.nms_gpu(boxes, keep, 0.01, 0) == 2
    assert keep[:2].tolist() == [0, 2 if sign == "+" else 1]
    assert extension.nms_normal_gpu(boxes, keep, 0.01, 0) == 3


@every_real_device
def test_a_box_has_its_length_along_minus_y(load, device):
    source = "roiaware_pool3d_kernel.cu", "float rot_angle = rz + M_PI / 2;"
    extension = load("roiaware_pool3d.roiaware_pool3d_ext", *source)
    boxes = torch.tensor([[0, 0, 0, 1, 6, 2, 0], [0, 0, 0, 1, 6, 2, math.pi / 4]], device=device)
    points = torch.tensor([[0, 2, 1], [0, -2, 1], [1.5, 1.5, 1], [2, 0, 1]], device=device)
    expected = [[1, 1, 0, 0], [0, 0, 1, 0]]
    first, every = (points.new_full(shape, -1).int() for shape in ((1, 4), (1, 4, 2)))
    extension.points_in_boxes_gpu(boxes[None], points[None], first)
    extension.points_in_boxes_batch(boxes[None], points[None], every)
    assert first.tolist() == [[0, 0, 1, -1]] and every[0].T.tolist() == expected
    extension.points_in_boxes_cpu(boxes.cpu(), points.cpu(), on_cpu := torch.zeros(2, 4).int())
    assert on_cpu.tolist() == expected

    features = torch.tensor([[1.0], [2], [3], [4]], device=device)
    pooled, grad = features.new_zeros(1, 2, 1, 1, 1), torch.zeros_like(features)
    argmax, members = pooled.int(), features.new_zeros(1, 2, 1, 1, 5).int()
    extension.forward(boxes[:1], points, features, argmax, members, pooled, 0)
    extension.backward(members, argmax, 10 * pooled, grad, 0)
    assert pooled.flatten().tolist() == [1, 2] and grad.flatten().tolist() == [10, 20, 0, 0]


@every_real_device
@pytest.mark.parametrize(("first", "cell"), [("z", [0, 1, 2]), ("x", [2, 1, 0])])
def test_voxels_are_numbered_as_the_source_says(load, device, first, cell):
    extension = load("voxel.voxel_layer", "voxelization_cuda.cu", f"coors_offset[0] = c_{first};")
    points = torch.tensor([[2.5, 1.5, 0.5, 7], [9, 0, 0, 8], [2.25, 1, 0, 9]], device=device)
    grid, cells = ([1, 1, 1], [0, 0, 0, 4, 3, 2]), points.new_zeros(3, 3).int()
    extension.dynamic_voxelize(points, cells, *grid, 3)
    assert cells.tolist() == [cell, [-1, -1, -1], cell]
    voxels, counts = points.new_zeros(3, 2, 4), cells.new_zeros(3)
    assert extension.hard_voxelize(points, voxels, cells.zero_(), counts, *grid, 2, 3, 3, True) == 1
    assert cells[0].tolist() == cell and counts.tolist() == [2, 0, 0]
    assert torch.equal(voxels[0], points[::2])


def test_an_unknown_convention_is_not_guessed(load):
    with pytest.raises(MissingKernel, match=r"voxelization_cuda\.cu is absent"):
        load("voxel.voxel_layer").dynamic_voxelize(
            torch.zeros(1, 3), torch.zeros(1, 3).int(), [1] * 3, [0, 0, 0, 1, 1, 1], 3
        )


@every_real_device
def test_searches(load, device):
    points = F.pad(torch.tensor([[[0.0], [1], [3], [7]]], device=device), (0, 2))
    centres, out = points[:, 1:2] + torch.eye(3, device=device)[0] / 4, points[:, :1].int()
    load("ball_query.ball_query_ext").ball_query_wrapper(1, 4, 1, 1.0, 2.0, 3, centres, points, out)
    assert out.tolist() == [[[0, 2, 0]]]
    squares = out.float()
    load("knn.knn_ext").knn_wrapper(1, 4, 1, 3, points, centres, out, squares)
    assert out.tolist() == [[[1, 0, 2]]] and squares.sqrt().tolist() == [[[0.25, 1.25, 1.75]]]
    sampling = load("furthest_point_sample.furthest_point_sample_ext")
    for function, input in (
        (sampling.furthest_point_sampling_wrapper, points),
        (sampling.furthest_point_sampling_with_dist_wrapper, torch.cdist(points, points)),
    ):
        function(1, 4, 3, input, None, out[0].zero_())
        assert out.tolist() == [[[0, 3, 2]]]


def test_grouping_is_shared_with_openpcdet(load):
    batch = import_module("pointnet2_batch_cuda")
    for name, theirs, ours in (
        ("group_points.group_points_ext", "forward", "group_points_wrapper"),
        ("group_points.group_points_ext", "backward", "group_points_grad_wrapper"),
        ("gather_points.gather_points_ext", *["gather_points_grad_wrapper"] * 2),
        ("interpolate.interpolate_ext", *["three_interpolate_grad_wrapper"] * 2),
    ):
        assert getattr(load(name), theirs).__wrapped__ is getattr(batch, ours).__wrapped__


@every_real_device
def test_assign_scores(load, device):
    extension = load("paconv.assign_score_withk_ext")
    shapes = (1, 5, 2, 3), (1, 5, 2, 3), (1, 4, 6, 2)
    points, centres, scores = inputs = [
        torch.randn(x, device=device).requires_grad_() for x in shapes
    ]
    indices, sizes = torch.randint(5, (1, 4, 6), device=device), (1, 5, 4, 2, 6, 3, 1)
    differences = points[0, indices] - centres[0, indices[..., :1]]
    expected = torch.einsum("bnkmc,bnkm->bcnk", differences, scores)
    out, grad = torch.zeros_like(expected), torch.randn_like(expected)
    gradients = [torch.zeros_like(each) for each in inputs]
    with torch.no_grad():
        extension.assign_score_withk_forward_wrapper(*sizes, *inputs, indices, out)
        extension.assign_score_withk_backward_wrapper(*sizes, grad, *inputs, indices, *gradients)
    torch.testing.assert_close(
        [out, *gradients], [expected, *torch.autograd.grad(expected, inputs, grad)]
    )


def scene(device):
    """Returns a dense (1, 2, 5, 6) map of positive numbers and zeros, its sites and their rows."""
    is_active = torch.arange(30, device=device).view(1, 5, 6) % 4 != 1
    dense = (torch.rand(1, 2, 5, 6, device=device) + 1) * is_active
    return dense, is_active.nonzero().int(), dense.permute(0, 2, 3, 1)[is_active]


def at_sites(dense, sites):
    return dense[0, :, sites[:, 1], sites[:, 2]].T


@every_real_device
@pytest.mark.parametrize("subm", [0, 1])
def test_lists_of_pairs_equal_dense_layers(load, device, subm):
    extension = load("spconv.sparse_conv_ext")
    (dense, sites, rows), stride = scene(device), 2 - subm
    geometry = [3, 3], [stride] * 2, [1, 1], [1, 1], [0, 0]
    outputs, *pairs = extension.get_indice_pairs_2d(
        sites, 1, [5, 6] if subm else [3, 3], [5, 6], *geometry, subm, 0
    )
    dense, rows = dense.double().requires_grad_(), rows.double()
    weight = torch.randn(3, 3, 2, 4, device=device).double().requires_grad_()
    expected = at_sites(F.conv2d(dense, weight.permute(3, 2, 0, 1), None, stride, 1), outputs)
    grad = torch.randn_like(expected)
    with torch.no_grad():
        actual = extension.indice_conv_fp32(rows, weight, *pairs, len(outputs), 0, subm)
        gradients = extension.indice_conv_backward_fp32(rows, weight, grad, *pairs, 0, subm)
    dense_grad, weight_grad = torch.autograd.grad(expected, (dense, weight), grad)
    torch.testing.assert_close(
        [actual, *gradients], [expected, at_sites(dense_grad, sites), weight_grad]
    )

    expected = at_sites(F.max_pool2d(dense, 3, stride, 1), outputs)
    actual = extension.indice_maxpool_fp32(rows, *pairs, len(outputs))
    gradient = extension.indice_maxpool_backward_fp32(rows, actual, grad[:, :2], *pairs)
    (dense_grad,) = torch.autograd.grad(expected, dense, grad[:, :2])
    torch.testing.assert_close([actual, gradient], [expected, at_sites(dense_grad, sites)])


@pytest.mark.parametrize("is_known", [True, False])
def test_only_a_known_sparse_layer_borrows_the_forward(project, is_known):
    path = project.write(
        "mmdet3d.ops.spconv.conv",
        """
        import torch

        class SparseConvolution(torch.nn.Module):
            ndim, kernel_size, dilation, subm, inverse = 2, [3, 3], [1, 1], True, False
            weight, bias, indice_key = torch.randn(3, 3, 2, 4), None, None

            def forward(self, input):
                return "its own"
        """,
    )
    if is_known:
        project.trust(mmdet3d._KNOWN_CONVOLUTIONS, path, ["SparseConvolution.forward"])
    layer, (dense, sites, rows) = (
        import_module("mmdet3d.ops.spconv.conv").SparseConvolution(),
        scene("cpu"),
    )
    with record_kernels() as calls:
        output = layer(cvops.SparseConvTensor(rows, sites, [5, 6], 1))
    assert bool(calls) == is_known
    if is_known:
        expected = F.conv2d(dense, layer.weight.permute(3, 2, 0, 1), padding=1)
        torch.testing.assert_close(output.features, at_sites(expected, sites))
    else:
        assert output == "its own"


def test_the_old_name_of_numbas_errors_lasts_for_one_import(project):
    if "numba" in sys.modules:
        pytest.skip("numba is imported")
    project.write("numba.core.errors", "class NumbaPerformanceWarning(Warning): ...")
    name = "mmdet3d.datasets.pipelines.data_augment_utils"
    project.write(name, "from numba.errors import NumbaPerformanceWarning")
    assert import_module(name).NumbaPerformanceWarning.__module__ == "numba.core.errors"
    assert "numba.errors" not in sys.modules
