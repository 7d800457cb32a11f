"""Geometry at map coordinates, at small scales, and in float64 beside float32."""

import pytest
import torch
from support import every_real_backend, only_if

import cvops
from cvops.diff_iou_rotated import box2corners
from cvops.registry import operators
from cvops.testing import results_of

UTM = [500000.1, 5400000.2, 100.3]
FLOAT64 = torch.float64


@every_real_backend
@only_if(lambda record: record.differentiable)
def test_a_float64_call_rounds_no_option_or_tensor_to_float32(record, device, backend):
    """A change that float32 cannot tell must move the result in proportion."""
    args, tried = record.arguments(record.smooth()[0], device, FLOAT64), 0
    for i, arg in enumerate(args):
        is_tensor = isinstance(arg, torch.Tensor) and arg.is_floating_point()
        if not (is_tensor or isinstance(arg, float)):
            continue
        shifts = []
        for size in 2**-30, 2**-20:
            changed = [*args[:i], arg * (1 + size), *args[i + 1 :]]
            with cvops.use_backend(backend):
                moved, still = (results_of(record, x, False)["result"] for x in (changed, args))
            shifts.append((moved - still).abs().max().item())
        name = operators()[record.op].argument_names[i]
        assert shifts[0] == pytest.approx(shifts[1] / 2**10, rel=0.01, abs=1e-14), name
        tried += 1
    assert tried


@every_real_backend
def test_float64_map_coordinates_land_in_their_voxels(tensor):
    low, cells = tensor(UTM, FLOAT64), tensor(torch.randint(100, (1000, 3)), torch.int32)
    points, limits = low + (cells + 0.5).double() * 0.1, [*UTM, *(x + 10 for x in UTM)]
    assert torch.equal(cvops.voxelization(points, 0.1, limits, -1, -1).flip(1), cells)
    layer = cvops.Voxelization(0.1, limits, 5)
    assert layer.grid_size.tolist() == [100] * 3
    assert torch.equal(layer(points)[1].unique(dim=0), cells.flip(1).unique(dim=0))


@every_real_backend
@pytest.mark.parametrize("count", [1000, 100_000])
def test_a_float32_mean_is_rounded_once(tensor, count):
    northings = tensor(5.4e6 + torch.rand(count, 1) * 4)
    cells = tensor(torch.zeros(count, 1), torch.int32)
    for kind, exact in ("mean", northings.double().mean()), ("sum", northings.double().sum()):
        assert cvops.dynamic_scatter(northings, cells, kind)[0].item() == exact.float().item()


@every_real_backend
def test_a_float64_radius(tensor):
    points, centre = (
        tensor([[[5], [0.1 + 1e-10], [0.1 - 1e-10]]], FLOAT64),
        tensor([[[0]]], FLOAT64),
    )
    assert cvops.ball_query(0, 0.1, 2, points, centre).tolist() == [[[2, 2]]]
    assert cvops.ball_query(0.1, 1, 2, points, centre).tolist() == [[[1, 1]]]
    assert cvops.ball_query(-2, 1, 2, points, centre).tolist() == [[[1, 2]]]
    with pytest.raises(ValueError, match="max_radius is -1"):
        cvops.ball_query(-2, -1, 2, points, centre)


@every_real_backend
def test_float64_is_not_rounded_to_the_float32_beside_it(tensor):
    cloud, query = (
        tensor([[[5.4e6, 0, 0], [5.4e6 + 0.5, 0, 0]]]),
        tensor([[[5.4e6 + 0.2, 0, 0]]], FLOAT64),
    )
    assert cvops.three_nn(query, cloud)[0].flatten()[:2].tolist() == pytest.approx([0.2, 0.3])
    assert cvops.ball_query(0, 0.35, 2, cloud, query).tolist() == [[[0, 1]]]
    there, back, _, _ = cvops.chamfer_distance(cloud, query)
    assert [*there[0].tolist(), back.item()] == pytest.approx([0.04, 0.09, 0.04])
    box = torch.cat([query, tensor([[[0.2, 1, 1, 0]]], FLOAT64)], 2)
    assert cvops.points_in_boxes_part(cloud, box).tolist() == [[-1, -1]]
    pooled, _ = cvops.RoIPointPool3d(1)(query, tensor([[[1]]], torch.float16), box)
    assert pooled.flatten().tolist() == [5.4e6 + 0.2, 0, 0, 1]
    maps, offset = tensor([[[[1 + 2**-40]]]], FLOAT64), tensor(torch.zeros(1, 2, 1, 1))
    assert cvops.deform_conv2d(maps, offset, torch.ones_like(maps)).item() == 1 + 2**-40


@every_real_backend
def test_a_boxs_bottom_and_top_are_inside(tensor):
    boxes = torch.zeros(1000, 1, 7)
    boxes[:, 0, 2], boxes[:, 0, 3:6] = torch.randn(1000), 0.1 + 3 * torch.rand(1000, 3)
    for z, direction in (boxes[..., 2], -1), (boxes[..., 2] + boxes[..., 5], 1):
        for height, expected in (z, 0), (z.nextafter(z + direction), -1):
            points = torch.nn.functional.pad(height[..., None], (2, 0))
            assert (cvops.points_in_boxes_part(tensor(points), tensor(boxes)) == expected).all()


def overlaps(solids):
    """Of every op, between two boxes (2, 7)."""
    flat = solids[:, [0, 1, 3, 4, 6]]
    corners = box2corners(flat[None].double())[0].flatten(1)
    return [
        cvops.boxes_iou3d(solids[:1], solids[1:]),
        cvops.diff_iou_rotated_3d(solids[None, :1], solids[None, 1:]),
        cvops.diff_iou_rotated_2d(flat[None, :1], flat[None, 1:]),
        cvops.box_iou_rotated(flat[:1], flat[1:]),
        cvops.box_iou_quadri(corners[:1], corners[1:]),
        cvops.convex_iou(corners[:1].repeat(1, 3)[:, :18], corners[1:]),
        cvops.convex_giou(corners[:1].repeat(1, 3)[:, :18], corners[1:])[0],
    ]


@every_real_backend
@pytest.mark.parametrize("scale", [2.0**-50, 2.0**-30, 2.0**-10, 2.0**40])
def test_an_iou_does_not_depend_on_the_unit(tensor, scale):
    solids = tensor([[0, 0, 0, 4, 2, 2, 0.25], [1, 0.5, 0.5, 3, 2, 1.5, 1]])
    scaled = torch.cat([solids[:, :6] * scale, solids[:, 6:]], 1)
    torch.testing.assert_close(overlaps(scaled), overlaps(solids))
    for suppress in cvops.nms3d, cvops.nms3d_normal:
        assert suppress(scaled, tensor([1, 0]), 0.1).tolist() == [0]


@every_real_backend
def test_small_float32_boxes_at_map_coordinates(tensor):
    near = tensor([[0, 0, 0, 0.4, 0.4, 0.3, 0], [0, 0, 0, 0.4, 0.3, 0.2, 0]])
    far = near + tensor([5e5, 5.4e6, 5.4e6, 0, 0, 0, 0])
    torch.testing.assert_close(overlaps(far), overlaps(near))
    for suppress in cvops.nms3d, cvops.nms3d_normal:
        assert suppress(far, tensor([1, 0]), 0.5).tolist() == [0]


@every_real_backend
def test_a_flat_shape_overlaps_nothing_despite_rounding(tensor):
    line = (torch.arange(4, dtype=FLOAT64)[:, None] * torch.tensor([0.1, 0.7], dtype=FLOAT64)).view(
        1, 8
    )
    assert cvops.box_iou_quadri(tensor(line, FLOAT64), tensor(line, FLOAT64), "iof").item() == 0


@every_real_backend
@pytest.mark.parametrize("wild", [torch.nan, torch.inf])
def test_a_loss_shows_a_prediction_that_is_not_finite(tensor, wild):
    """Even one that is far from its target, and under a plain sum. The other rows are unharmed."""
    losses = {
        3: lambda x, y: cvops.chamfer_distance(x, y)[0],
        5: cvops.diff_iou_rotated_2d,
        7: cvops.diff_iou_rotated_3d,
    }
    for columns, loss in losses.items():
        predicted, target = tensor(torch.rand(2, 1, 4, columns) + 1)
        predicted[0, 1, 0] = wild
        values = loss(predicted.requires_grad_(), target)
        (gradient,) = torch.autograd.grad(values.sum(), predicted)
        assert values.isfinite().tolist() == [[True, False, True, True]]
        assert gradient.isnan().any(2).tolist() == [[False, True, False, False]]
