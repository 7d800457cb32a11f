"""The RoI ops against worked examples, loops written from the definition, and torchvision."""

import math
from itertools import product

import pytest
import torch
import torchvision
from support import (
    assert_all_match,
    every_real_backend,
    every_real_device,
    running_on,
)

import cvops
from cvops import deform_roi_pool, roi_align, roi_align_rotated, roi_pool
from cvops.backends.python.roi._roi import Planes
from cvops.compat.dcnv2 import _DeformRoIPooling
from cvops.testing import assert_matches, requires_device

NAN, INF = math.nan, math.inf


def centred(rois):
    corner, other = rois[:, 1:3], rois[:, 3:]
    return torch.cat([rois[:, :1], (corner + other) / 2, other - corner, rois[:, :1].mul(0)], 1)


def no_offset(rois, side):
    return rois.new_zeros(len(rois), 2, side, side)


# Each as a function of (input, upright boxes, bins a side, scale, samples a side).
ALIGNERS = {
    "avg": roi_align,
    "max": lambda *args: roi_align(*args, pool_mode="max"),
    "rotated": lambda x, r, *options: roi_align_rotated(x, centred(r), *options),
    "deformable": lambda x, r, side, *rest: deform_roi_pool(x, r, no_offset(r, side), side, *rest),
}
OPS = ALIGNERS | {
    "pool": lambda x, r, side, scale, ratio: roi_pool(x, r, side, scale),
    "position_sensitive": lambda x, r, side, scale, ratio: _DeformRoIPooling(
        x, r, no_offset(r, side), scale, side, x.shape[1], False, sample_per_part=ratio or 2
    ),
}
every_aligner = pytest.mark.parametrize("op", ALIGNERS.values(), ids=ALIGNERS.keys())
every_op = pytest.mark.parametrize("op", OPS.values(), ids=OPS.keys())


def with_gradient(function, input, *args, **options):
    input = input.detach().requires_grad_()
    result = function(input, *args, **options)
    return result.detach(), torch.autograd.grad(result.sum(), input)[0]


def random_boxes(count, images, side):
    corner = (torch.rand(count, 2) * 1.4 - 0.3) * side
    extent = torch.rand(count, 2) ** 2 * side
    return torch.cat([torch.randint(images, (count, 1)), corner, corner + extent], 1)


def bilinear(plane, y, x):
    height, width = plane.shape[-2:]
    y, x = min(max(y, 0), height - 1), min(max(x, 0), width - 1)
    return sum(
        plane[..., i, j] * (1 - abs(y - i)) * (1 - abs(x - j))
        for i in {math.floor(y), math.ceil(y)}
        for j in {math.floor(x), math.ceil(x)}
    )


@every_real_backend
@pytest.mark.parametrize("ratio", [0, 1, 3])
@pytest.mark.parametrize("aligned", [True, False])
def test_align_matches_torchvision(tensor, ratio, aligned):
    input, rois = torch.randn(3, 37, 19, 26).double(), random_boxes(120, 3, 50).double()
    expected = with_gradient(torchvision.ops.roi_align, input, rois, (4, 3), 0.43, ratio, aligned)
    input, rois = tensor(input, torch.float64), tensor(rois, torch.float64)
    actual = with_gradient(roi_align, input, rois, (4, 3), 0.43, ratio, aligned=aligned)
    for got, wanted in zip(actual, expected):
        assert_matches(got, wanted)


@every_real_backend
def test_position_sensitive_pooling_matches_its_definition(tensor):
    side, groups, parts, samples, classes, dim, scale, gain = 5, 2, 3, 2, 2, 4, 0.5, 0.2
    input, rois = torch.randn(2, dim * groups**2, 7, 9).double(), random_boxes(4, 2, 16).double()
    rois[0, 1:] = torch.tensor([-2.5, 0.5, 6.5, 8.5])  # which torch.round would take to even
    offset = torch.randn(4, 2 * classes, parts, parts).double()
    expected = input.new_zeros(4, dim, side, side)
    for k, c, i, j in product(*map(range, expected.shape)):
        x1, y1, x2, y2 = (math.copysign(math.floor(abs(v) + 0.5), v) for v in rois[k, 1:].tolist())
        w, h = (max((b + 1 - a) * scale, 0.1) for a, b in ((x1, x2), (y1, y2)))
        q, part = c // (dim // classes), (i * parts // side, j * parts // side)
        dx, dy = offset[k, 2 * q : 2 * q + 2, part[0], part[1]].tolist()
        plane = input[
            int(rois[k, 0]), (c * groups + i * groups // side) * groups + j * groups // side
        ]
        ys = [
            y1 * scale - 0.5 + (i + a / samples) * h / side + gain * h * dy for a in range(samples)
        ]
        xs = [
            x1 * scale - 0.5 + (j + a / samples) * w / side + gain * w * dx for a in range(samples)
        ]
        kept = [
            bilinear(plane, y, x) for y in ys for x in xs if abs(y - 3) <= 3.5 and abs(x - 4) <= 4.5
        ]
        expected[k, c, i, j] = sum(kept) / max(len(kept), 1)
    tensors = (tensor(each, torch.float64) for each in (input, rois, offset))
    actual = _DeformRoIPooling(*tensors, scale, side, dim, False, groups, parts, samples, gain)
    assert_matches(actual, expected)


@every_real_backend
@every_op
def test_channels_last_input_and_an_expanded_gradient(tensor, op):
    input, rois = tensor(torch.randn(2, 48, 9, 11)), tensor(random_boxes(9, 2, 10))
    other = input.contiguous(memory_format=torch.channels_last)
    result, gradient = with_gradient(op, other, rois, 3, 1.0, 2)
    expected = op(input.requires_grad_(), rois, 3, 1.0, 2)
    assert result.is_contiguous()
    assert_matches(result, expected)
    assert_matches(gradient, torch.autograd.grad(expected, input, torch.ones_like(expected))[0])
    assert gradient.is_contiguous(memory_format=torch.channels_last)


@every_real_backend
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("y", "slope_across", "slope_along"),
    [
        (-1, 0, 1),
        (-0.5, 0, 1),
        (0, 11, 1),
        (1, 33, 3),
        (2, 0, 9),
        (2.5, 0, 9),
        (3, 0, 9),
        (3.5, 0, 0),
    ],
)
def test_offset_slopes_at_borders_and_integers(tensor, y, slope_across, slope_along, transposed):
    """One sample at x = 0.5. Along y the map is flat where it is clamped."""
    input, box = tensor([[[[0, 1], [10, 13], [40, 49]]]]), tensor([[0, 0.5, y, 1.5, y + 1]])
    if transposed:
        input, box = input.mT, box[:, [0, 2, 1, 4, 3]]
    offset = no_offset(box, 1).requires_grad_()
    (slopes,) = torch.autograd.grad(deform_roi_pool(input, box, offset, 1, 1.0, 1, 1.0), offset)
    expected = [slope_along, slope_across]
    assert slopes.flatten().tolist() == (expected[::-1] if transposed else expected)


@every_real_backend
@pytest.mark.parametrize(("y", "slope"), [(-0.5, 0), (0, 10), (1, 30), (2, 0), (2.5, 0)])
def test_position_sensitive_slopes_at_borders_and_integers(tensor, y, slope):
    input, box = tensor([[[[0], [10], [40]]]]), tensor([[0, 0, 0, 0, 0]])
    offset = tensor([0, y + 0.5]).view(1, 2, 1, 1).requires_grad_()
    result = _DeformRoIPooling(input, box, offset, 1.0, 1, 1, False, 1, 1, 1, 1.0)
    assert torch.autograd.grad(result, offset)[0].flatten().tolist() == [0, slope]


@every_real_backend
def test_offsets_with_no_gain_get_zeros(tensor):
    rois, offset = tensor(random_boxes(3, 1, 5)), tensor(torch.randn(3, 2, 2, 2)).requires_grad_()
    result = _DeformRoIPooling(tensor(torch.randn(1, 2, 6, 6)), rois, offset, 1.0, 2, 2, False)
    assert torch.equal(torch.autograd.grad(result.sum(), offset)[0], torch.zeros_like(offset))


@every_real_backend
def test_parts_are_found_in_integers(tensor):
    """In float32, 13 / 22 * 22 is less than 13."""
    input, box = tensor(torch.randn(1, 1, 30, 30)), tensor([[0, 2, 2, 25, 25]])
    offset = no_offset(box, 22).requires_grad_()
    result = _DeformRoIPooling(input, box, offset, 1.0, 22, 1, False, trans_std=0.1)
    (gradient,) = torch.autograd.grad(result[0, 0, 13, 13], offset)
    assert gradient.nonzero()[:, 2:].tolist() == [[13, 13], [13, 13]]


@every_real_backend
def test_pooling_a_box_with_no_extent_gives_no_gradient(tensor):
    rois = tensor([[0, 2, 1, 1, 3], [0, 1, 3, 3, 0], [0, 9, 9, 12, 12]])
    result, gradient = with_gradient(roi_pool, tensor(torch.rand(1, 2, 4, 4) + 1), rois, 2)
    assert not result.any()
    assert not gradient.any()


@every_real_backend
@pytest.mark.parametrize("op", [OPS["max"], OPS["pool"]], ids=["align", "pool"])
@pytest.mark.parametrize("value", [-(2.0**20), -(2.0**127)])
def test_the_maximum_of_very_negative_values(tensor, op, value):
    input = tensor(torch.full((1, 1, 4, 4), value))
    assert op(input, tensor([[0, 1, 1, 3, 3]]), 1, 1.0, 2).item() == value


@every_real_backend
@pytest.mark.parametrize("op", [OPS["max"], OPS["pool"]], ids=["align", "pool"])
def test_the_first_of_equals_gets_the_gradient(tensor, op):
    _, gradient = with_gradient(
        op, tensor(torch.ones(1, 1, 4, 4)), tensor([[0, 1, 1, 3, 3]]), 1, 1.0, 2
    )
    assert gradient.nonzero().tolist() == [[0, 0, 1, 1]]


@every_real_backend
def test_the_first_nan_wins(tensor):
    input = tensor([[[[-3, NAN, NAN, NAN, -INF, -INF]]]])
    result, gradient = with_gradient(roi_pool, input, tensor([[0, 0, 0, 5, 0]]), (1, 3))
    assert result.nan_to_num(7, INF, -INF).flatten().tolist() == [7, 7, -INF]
    assert gradient.flatten().tolist() == [0, 1, 1, 0, 1, 0]


@every_real_backend
@every_aligner
def test_a_bin_with_no_samples_is_zero(tensor, op):
    input = tensor(torch.full((1, 1, 4, 4), -2.0))
    result, gradient = with_gradient(
        op, input, tensor([[0, 1, 1, 1, 3], [0, 3, 3, 1, 1]]), 2, 1.0, 0
    )
    assert not result.any()
    assert not gradient.any()


@every_real_backend
@every_aligner
@pytest.mark.parametrize(("y", "row"), [(-1, 0), (2, 1)])
def test_a_sample_on_the_limit_is_inside(tensor, op, y, row):
    input = tensor([[[[5], [7]]]])
    result, gradient = with_gradient(op, input, tensor([[0, 0, y, 1, y + 1]]), 1, 1.0, 1)
    assert result.item() == input[0, 0, row].item()
    assert gradient.flatten().tolist() == [1 - row, row]


@every_real_backend
@every_aligner
def test_a_box_with_negative_extents_is_mirrored(tensor, op):
    input = tensor(torch.randn(1, 3, 8, 8))
    forwards, backwards = op(input, tensor([[0, 1, 2, 5, 6], [0, 5, 6, 1, 2]]), 2, 1.0, 2)
    assert_matches(backwards, forwards.flip(1, 2))


@every_real_backend
@every_op
def test_nan_in_the_map_reaches_only_the_bins_that_sample_it(tensor, op):
    input = torch.ones(1, 17, 8, 8)
    input[:, :, :2, :2] = NAN
    result = op(tensor(input), tensor([[0, 4, 4, 20, 20], [0, -9, -9, -4, -4]]), 4, 1.0, 2)
    assert result.isfinite().all()
    assert result[0, :, 0, 0].all()
    assert not result[0, :, 2:].any()
    assert not result[1].any()


@every_real_backend
@every_op
@pytest.mark.parametrize("channels", [2, 12, 72])
def test_an_infinite_gradient_reaches_only_its_own_box(tensor, op, channels):
    input = tensor(torch.rand(1, channels, 4, 16)).requires_grad_()
    result = op(input, tensor([[0, 1, 1, 3, 3], [0, 9, 1, 11, 3]]), 1, 1.0, 2)
    upstream = torch.ones_like(result)
    upstream[0, 0] = INF
    (gradient,) = torch.autograd.grad(result, input, upstream)
    assert not gradient[0, 0, :, :6].isfinite().all()
    assert_matches(gradient[0, 0, :, 6:].sum(), torch.tensor(1.0))
    assert_matches(gradient[0, 1].sum(), torch.tensor(2.0))


@every_real_backend
@every_op
@pytest.mark.parametrize("ratio", [0, 2])
def test_a_box_that_is_not_finite_or_absurdly_far_is_ignored(tensor, op, ratio):
    rois = torch.tensor([0.0, 1, 1, 3, 3]).repeat(20, 1)
    for box, (column, value) in zip(rois, product(range(1, 5), (NAN, INF, -INF, 1e30, -1e30))):
        box[column] = value
    result, gradient = with_gradient(
        op, tensor(torch.ones(1, 2, 4, 4)), tensor(rois), 2, 1.0, ratio
    )
    assert not result.any()
    assert not gradient.any()


@every_real_backend
@pytest.mark.parametrize("op", [OPS["avg"], OPS["rotated"]], ids=["upright", "rotated"])
def test_work_on_a_huge_box_is_bounded_by_the_map(tensor, op):
    """It has 2^42 samples, one on each pixel, of which 6 x 7 are within reach of the map."""
    box = tensor([[0, -(2**20), -(2**20), 2**20, 2**20]], torch.float64)
    input = tensor(torch.ones(1, 1, 4, 5), torch.float64)
    result, gradient = with_gradient(op, input, box, 1, 1.0, 0)
    assert result.item() == gradient.sum().item() == 42 / 2**42


@every_real_backend
def test_the_image_index_is_truncated(tensor):
    input = tensor([1, 2]).view(2, 1, 1, 1)
    rois = tensor([[index, 0, 0, 1, 1] for index in (-0.9, 0.9, 1, 1.9)])
    assert roi_align(input, rois, 1).flatten().tolist() == [1, 1, 2, 2]


@every_op
@pytest.mark.parametrize("index", [1, -1])
def test_an_index_beyond_the_only_image(op, index):
    with pytest.raises(ValueError, match=f"image index {index}; expected .* N=1"):
        op(torch.ones(1, 1, 4, 4), torch.tensor([[index, 0.0, 0, 2, 2]]), 2, 1.0, 2)


@requires_device("cuda")
@every_op
def test_a_bad_index_on_cuda_spoils_its_own_box_alone(op):
    input, rois = torch.rand(1, 40, 6, 6).cuda(), random_boxes(4, 1, 5).cuda()
    rois[1, 0], rois[2, 0] = 1, -1
    with running_on("cuda"):
        result, gradient = with_gradient(op, input, rois, 2, 1.0, 2)
        expected = with_gradient(op, input, rois[::3], 2, 1.0, 2)
    assert result[1:3].isnan().all()
    assert torch.equal(result[::3], expected[0])
    assert torch.equal(gradient, expected[1])


@every_real_backend
def test_float64_is_not_rounded_through_float32(tensor):
    ramp = tensor(torch.arange(8.0).view(1, 1, 1, 8), torch.float64)
    box, offset = tensor([[0, 20, 0, 40, 10]], torch.float64), ramp.new_ones(1, 2, 1, 1)
    assert deform_roi_pool(ramp, box, offset, 1, 0.1, 1, 0.1).item() == pytest.approx(
        2.7, abs=1e-14
    )
    # A bin that reaches 1e-9 into the next pixel.
    assert roi_pool(ramp, tensor([[0, 0, 0, 2 + 1e-9, 0]], torch.float64), 1).item() == 3
    # And one that is 1e-9 wider than a pixel, so has two samples.
    peak, box = (ramp == 3).double(), tensor([[0, 3, 0, 4 + 1e-9, 1]], torch.float64)
    assert roi_align(peak, box, 1).item() == pytest.approx(0.75)


@every_real_backend
@every_aligner
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_16_bit_maps_keep_float32_coordinates(tensor, op, dtype):
    input = tensor(torch.arange(4100) == 4098, dtype).view(1, 1, 1, -1)
    assert op(input, tensor([[0, 4097.25, 0, 4098.25, 1]]), 1, 1.0, 1).item() == 0.25


@every_real_backend
@pytest.mark.parametrize("offset", [None, []])
def test_no_offset_is_roi_align(tensor, backend, offset, request):
    if backend == "python":  # The order of PyTorch's own scatter is not fixed on a GPU.
        request.getfixturevalue("deterministic")
    input, rois = tensor(torch.randn(1, 3, 8, 8)), tensor(random_boxes(5, 1, 8))
    offset = offset if offset is None else tensor(offset)
    actual = with_gradient(deform_roi_pool, input, rois, offset, 2)
    torch.testing.assert_close(actual, with_gradient(roi_align, input, rois, 2), rtol=0, atol=0)


@every_op
@pytest.mark.parametrize("ratio", [0, 2])
def test_the_python_backend_without_sight_of_the_boxes(op, ratio):
    """Under vmap, as in a compiled graph, it pads every bin to the longest that the map allows."""
    input, rois = torch.randn(2, 3, 6, 9), random_boxes(24, 2, 30).view(2, 12, 5)
    with running_on("python"):
        actual = torch.vmap(lambda boxes: op(input, boxes, 2, 1.0, ratio))(rois)
    assert_matches(actual.flatten(0, 1), op(input, rois.flatten(0, 1), 2, 1.0, ratio))


@every_op
@pytest.mark.parametrize("channels", [6, 40])
def test_threads_do_not_change_the_bits(op, channels):
    input, rois = torch.randn(2, channels, 30, 30), random_boxes(200, 2, 30)
    before, results = torch.get_num_threads(), []
    try:
        for threads in 1, 2, 7:
            torch.set_num_threads(threads)
            with running_on("cpu"):
                results.append(with_gradient(op, input, rois, 5, 1.0, 0))
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(results[1:], results[:-1], rtol=0, atol=0)


@pytest.mark.parametrize("boxes", [1, 400], ids=["by lines", "by quads"])
@pytest.mark.parametrize("op", ["avg", "rotated", "deformable"])
def test_the_mean_of_a_large_bin_does_not_drift_on_the_cpu(op, boxes):
    input, rois = torch.full((1, 1, 300, 300), 0.7), torch.tensor([[0, 0.3, 0.4, 298.1, 297.2]])
    with running_on("cpu"):
        result = OPS[op](input, rois.expand(boxes, 5), 2, 1.0, 0)
    assert (result - 0.7).abs().max() < 1e-5


@every_real_backend
@every_op
def test_500_equal_boxes_give_equal_bits_twice(tensor, op, deterministic):
    input = tensor(torch.randn(1, 8, 12, 12)).requires_grad_()
    result = op(input, tensor([[0, 1.3, 2.1, 9.4, 8.8]] * 500), 3, 1.0, 2)
    upstream = torch.randn_like(result)
    first, second = (torch.autograd.grad(result, input, upstream, True)[0] for _ in range(2))
    assert torch.equal(first, second)


@every_real_device
@every_op
@pytest.mark.parametrize(
    ("shape", "boxes", "side", "ratio"),
    [
        pytest.param((3, 3, 20, 24), 700, 3, 0, id="many boxes on a small map"),
        pytest.param((1, 7, 6, 6), 1500, 7, 1, id="more bins than one look at the index covers"),
        pytest.param((2, 2, 300, 520), 12, 3, 2, id="few samples far apart"),
        pytest.param((2, 12, 290, 250), 12, 3, 2, id="and deeper"),
        pytest.param((1, 72, 40, 72), 3, 2, 2, id="mostly untouched"),
        pytest.param((2, 5, 9, 150), 9, 19, 0, id="more bins than a run"),
        pytest.param((2, 21, 90, 80), 9, 2, 0, id="more samples than a batch"),
    ],
)
def test_crowded_and_sparse_maps(device, op, shape, boxes, side, ratio):
    input, rois = torch.randn(shape), random_boxes(boxes, shape[0], max(shape[2:]))
    upstream = torch.rand(boxes, shape[1], side, side)

    def weighted(input, rois):
        return op(input, rois, side, 1.0, ratio) * upstream.to(input.device)

    with cvops.use_backend("python"):
        expected = with_gradient(weighted, input, rois)
    with running_on(device):
        assert_all_match(with_gradient(weighted, input.to(device), rois.to(device)), expected)


@requires_device("cuda")
@every_op
def test_more_than_2_to_the_31_elements(op):
    if torch.cuda.mem_get_info()[0] < 24 * 2**30:
        pytest.skip("needs 24 GiB of GPU memory")
    input = torch.randn(2, 256, 200, 336, device="cuda").half().requires_grad_()
    rois = random_boxes(172_000, 2, 300).cuda()
    rois[:, 3:] = rois[:, 1:3] + 9
    rois[-1] = torch.tensor([1, 20.3, 30.1, 51.7, 44.2])
    with running_on("cuda"):
        result = op(input, rois, 7, 1.0, 2)
        upstream = torch.zeros_like(result)
        upstream[-1] = 1
        (gradient,) = torch.autograd.grad(result, input, upstream)
        alone = with_gradient(op, input, rois[-1:], 7, 1.0, 2)
    assert result.numel() > 2**31
    assert_matches(result[-1:], alone[0])
    assert_matches(gradient, alone[1])


def test_a_call_beyond_the_native_limits_runs_on_python():
    input, rois = torch.ones(1, 2**18, 1, 1), torch.tensor([[0.0, 0, 0, 1, 1]])
    explanation = cvops.explain(roi_align, input, rois, 1)
    assert explanation.backend == "python"
    assert "2^18 channels" in explanation.reasons["cpu"]
    assert roi_align(input, rois, 1).eq(1).all()


@pytest.mark.parametrize(
    "pool",
    [
        lambda x, rois: cvops.roi_align(x, rois, 7),
        lambda x, rois: cvops.roi_pool(x, rois, 7),
        lambda x, rois: cvops.roi_align_rotated(x, centred(rois), 7, 1.0),
    ],
)
def test_in_python_one_large_box_costs_the_small_ones_nothing(pool, monkeypatch):
    input, corners = torch.randn(1, 2, 140, 140), torch.rand(100, 2) * 120
    small = torch.cat([torch.zeros(100, 1), corners, corners + 9], 1)
    large, index, counts = torch.tensor([[0.0, 0, 0, 139, 139]]), Planes.index, []

    def counted(*args):
        pixels = index(*args)
        counts[-1] += pixels.numel()
        return pixels

    def pooled(rois):
        counts.append(0)
        return pool(input, rois)

    monkeypatch.setattr(Planes, "index", counted)
    with running_on("python"):
        together, *apart = map(pooled, (torch.cat([small[:40], large, small[40:]]), small, large))
    assert counts[0] <= 2 * (counts[1] + counts[2])
    assert_all_match([together], [torch.cat([apart[0][:40], apart[1], apart[0][40:]])])
