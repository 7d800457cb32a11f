"""Under the hook, mmcv's ops keep what checkpoints can depend on, and lose the other faults."""

import copy
from importlib import import_module
from importlib.util import find_spec

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import cvops

pytestmark = pytest.mark.skipif(not find_spec("mmcv"), reason='needs the "mmdet" extra')


@pytest.fixture
def ops():
    cvops.compat.mmcv.install()
    return import_module("mmcv.ops")


def scene(ops, side=6):
    indices = (torch.rand(1, side, side, side) < 0.4).nonzero().int()
    return ops.SparseConvTensor(torch.randn(len(indices), 3), indices, [side] * 3, 1)


def own(x):
    return cvops.SparseConvTensor(x.features, x.indices.clone(), x.spatial_shape, x.batch_size)


# ---- Kept


def test_a_branch_meets_the_key_of_the_branch_beside_it(ops):
    """Cylinder3D's blocks give one key to two kernels, on one input."""
    x, first, second = (
        scene(ops),
        *(ops.SubMConv3d(3, 4, k, indice_key="a") for k in [(1, 3, 3), (3, 1, 3)]),
    )
    like_first = cvops.SubMConv3d(3, 4, (1, 3, 3))
    like_first.load_state_dict({"weight": second.weight.view(1, 3, 3, 3, 4), "bias": second.bias})
    for _ in range(2):
        first(x)
        assert_close(second(x).features, like_first(own(x)).features)
        x.indices.numpy()[:, 3] = 5 - x.indices.numpy()[:, 3]  # as for a test-time flip
    assert not x.indice_dict


def test_an_inverse_layer_finds_the_key_of_another_branch(ops):
    x, up = scene(ops), ops.SparseInverseConv3d(3, 2, 3, "a")
    keyed, pooled = ops.SparseConv3d(3, 3, 3, 2, indice_key="a")(x), ops.SparseMaxPool3d(3, 2)(x)
    keyed.features = pooled.features
    assert_close(up(pooled).features, up(keyed).features)


def test_sparse_geometry_that_mmcv_gets_wrong(ops):
    x = scene(ops)
    assert ops.SparseConv3d(3, 4, 1, 2)(x).indices is x.indices
    assert ops.SparseConvTranspose3d(3, 4, 3, dilation=2)(x).spatial_shape == [8] * 3


def test_a_dilated_submanifold_layer_is_off_centre(ops):
    x, layer = scene(ops), ops.SubMConv3d(3, 4, 3, dilation=2, bias=False)
    sites = x.indices.long().unbind(1)

    def taps_of(grid):
        padded = F.pad(grid, [0, 0, *[1, 3] * 3])
        cells = torch.cartesian_prod(*[torch.arange(0, 5, 2)] * 3).tolist()
        return torch.stack([padded[:, a : a + 6, b : b + 6, c : c + 6][sites] for a, b, c in cells])

    taps = taps_of(x.dense(False))
    taps[taps_of(x.dense(False).ne(0).float()).sum((1, 2)).argmax()] = x.features
    assert_close(layer(x).features, (taps @ layer.weight.flatten(0, 2)).sum(0))


def test_searches_read_wide_rows_as_triples(ops):
    wide = torch.randn(2, 30, 8)
    triples = wide.flatten()[:180].view(2, 30, 3)
    assert torch.equal(ops.knn(4, wide), cvops.knn(4, triples))
    assert torch.equal(ops.knn(4, wide.mT, None, True), cvops.knn(4, triples))
    assert torch.equal(
        ops.ball_query(0, 1, 4, wide, wide), cvops.ball_query(0, 1, 4, triples, triples)
    )
    assert torch.equal(ops.furthest_point_sample(wide, 5), cvops.furthest_point_sample(triples, 5))
    assert_close(ops.three_nn(wide, wide), cvops.three_nn(triples, triples))


def test_a_stacked_ball_has_no_inner_radius(ops):
    points, counts = torch.tensor([[0.1, 0, 0], [0.9, 0, 0]]), torch.tensor([[2], [1]])
    assert ops.ball_query(0.5, 1, 2, points, torch.zeros(1, 3), *counts).tolist() == [[0, 1]]


def test_every_negative_cell_is_outside(ops):
    cells = torch.tensor([[-3, 0, 0], [0, -1, 0], [1, 1, 1]], dtype=torch.int32)
    assert ops.dynamic_scatter(torch.ones(3, 1), cells)[1].tolist() == [[1, 1, 1]]


def test_boxes_may_have_more_columns(ops):
    box = torch.tensor([[10.0, 10, 8, 4, 0.3]])
    corners = cvops.diff_iou_rotated.box2corners(box[None])[0].flatten(1)
    for overlap, suppress, row in (
        (ops.box_iou_rotated, ops.nms_rotated, box),
        (ops.box_iou_quadri, ops.nms_quadri, corners),
    ):
        scored = F.pad(row, (0, 1), value=0.5)
        assert overlap(scored, row).item() == overlap(row, scored).item() == 1
        detections, _ = suppress(scored.repeat(2, 1), torch.tensor([0.25, 1]), 0.5)
        assert detections.tolist() == [[*scored[0].tolist(), 1]]


def test_attention_takes_any_keyword_and_stays_fused(ops):
    layer = ops.MultiScaleDeformableAttention(8, 2, 1, 2, batch_first=True)
    levels = {"spatial_shapes": torch.tensor([[2, 3]]), "level_start_index": torch.tensor([0])}
    with cvops.testing.record_kernels() as calls:
        layer(torch.randn(1, 6, 8), reference_points=torch.rand(1, 6, 1, 2), bev_h=2, **levels)
    assert [call.op for call in calls] == ["fused_ms_deform_attn"]


# ---- Mended


@pytest.mark.parametrize("name", ["DeformRoIPoolPack", "ModulatedDeformRoIPoolPack"])
def test_a_pack_takes_no_boxes(ops, name):
    assert getattr(ops, name)(2, 4, 8)(torch.randn(1, 4, 6, 6), torch.zeros(0, 5)).shape == (
        0,
        4,
        2,
        2,
    )


@pytest.mark.parametrize("mode", ["avg", "max"])
def test_roi_align_heeds_its_mode_with_use_torchvision(ops, mode):
    inputs = torch.rand(1, 1, 8, 8), torch.tensor([[0.0, 0, 0, 7, 7]])
    found = ops.RoIAlign(2, pool_mode=mode, use_torchvision=True)(*inputs)
    assert_close(found, cvops.roi_align(*inputs, 2, pool_mode=mode))


def test_a_strided_deformable_layer_takes_an_input_smaller_than_its_kernel(ops):
    layer, x = ops.DeformConv2d(2, 3, 3, stride=2, padding=1), torch.randn(1, 2, 1, 2)
    assert_close(layer(x, torch.zeros(1, 18, 1, 1)), F.conv2d(x, layer.weight, None, 2, 1))


def test_dynamic_scatter_keeps_clouds_that_are_out_of_order(ops):
    cells = F.pad(torch.tensor([[1], [2], [0]], dtype=torch.int32), (0, 3))
    pooled, _ = ops.DynamicScatter([1] * 3, [0] * 6, True)(torch.tensor([[1.0], [2], [0]]), cells)
    assert pooled.tolist() == [[0], [1], [2]]


def test_feature_sampling_far_from_the_origin(ops):
    inputs = torch.rand(1, 500, 3) * 10 + 5000, torch.rand(1, 4, 500)
    theirs, ours = (form.PointsSampler([64], ["FS"], [-1])(*inputs) for form in (ops, cvops))
    assert torch.equal(theirs, ours)


def test_a_dilated_masked_layer_is_refused(ops):
    with pytest.raises(ValueError, match="no dilation"):
        ops.MaskedConv2d(2, 2, 3, padding=1, dilation=2)(
            torch.rand(1, 2, 8, 8), torch.ones(1, 8, 8)
        )


@pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")
def test_sync_batch_norm_is_copied_within_its_group(ops, tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        for layer in (
            ops.SyncBatchNorm(3),
            cvops.SyncBatchNorm(3, group=torch.distributed.new_group()),
        ):
            twin, x = copy.deepcopy(layer), torch.randn(5, 3)
            assert twin.group is layer.group and twin.weight is not layer.weight
            assert_close(twin(x), layer(x))
        torch.save(ops.SyncBatchNorm(3), tmp_path / "layer.pt")
    finally:
        torch.distributed.destroy_process_group()
