"""Deformable attention's own semantics."""

from dataclasses import replace

import pytest
import torch
from support import (
    assert_all_match,
    every_dtype,
    every_gpu_kernel,
    every_real_backend,
    running_on,
    skip_without,
    split_inputs,
    variants_of,
)

from cvops import BackendError, explain, ms_deform_attn, use_backend
from cvops.multi_scale_deform_attn import (
    MultiScaleDeformableAttnFunction,
    multi_scale_deformable_attn_pytorch,
)
from cvops.testing import Sample, assert_matches, check_parity, requires_device, results_of
from cvops.testing.records.attention.multi_scale_deform_attn import PYRAMID, make_arguments, record


def reference(value, shapes, starts, locations, weights):
    return multi_scale_deformable_attn_pytorch(value, shapes, locations, weights)


def small_positive_arguments(levels, channels):
    """As the checks that mmcv's users run draw them."""
    shapes = torch.tensor(levels)
    starts = torch.tensor([0, levels[0][0] * levels[0][1]])
    torch.manual_seed(3)
    value = torch.rand(1, int(shapes.prod(1).sum()), 2, channels) * 0.01
    locations = torch.rand(1, 2, 2, 2, 2, 2)
    weights = torch.rand(1, 2, 2, 2, 2) + 1e-5
    weights /= weights.sum(-1, keepdim=True).sum(-2, keepdim=True)
    return Sample("", (value.double(), shapes, starts, locations.double(), weights.double()))


def sample_at(image, x, y, device, dtype=torch.float64, weight=1.0):
    """The result and gradients for one point, given in pixels, on a one-channel map."""
    skip_without(dtype, device)
    image = torch.tensor(image, dtype=torch.float64)
    height, width = image.shape
    location = image.new_tensor([(x + 0.5) / width, (y + 0.5) / height]).view(1, 1, 1, 1, 1, 2)
    levels = torch.tensor([[height, width]]), torch.tensor([0])
    args = image.view(1, -1, 1, 1), *levels, location, image.new_full((1, 1, 1, 1, 1), weight)
    function, inputs = split_inputs(record, record.arguments(Sample("", args), device, dtype))
    result = function(*inputs)
    return [x.flatten().tolist() for x in (result, *torch.autograd.grad(result.sum(), inputs))]


@every_real_backend
@pytest.mark.parametrize(
    ("dtype", "absolute", "relative"), [(torch.float64, 1e-18, 1e-15), (torch.float32, 1e-9, 1e-6)]
)
def test_within_rounding_of_the_reference(device, backend, dtype, absolute, relative):
    skip_without(dtype, device)
    sample = small_positive_arguments([(6, 4), (3, 2)], 2)
    args = record.arguments(sample, device, dtype)
    with running_on(backend):
        results = [MultiScaleDeformableAttnFunction.apply(*args, 2) for _ in variants_of(backend)]
    for reference_device in "cpu", device:
        expected = reference(*record.arguments(sample, reference_device, dtype)).cpu()
        error = (torch.stack(results).cpu() - expected).abs()
        assert error.max() < absolute
        assert (error / expected.abs()).max() < relative


@every_real_backend
@pytest.mark.parametrize("channels", [4, 30, 32, 64, 71, 1025])
def test_default_gradcheck(device, backend, channels):
    skip_without(torch.float64, device)
    sample = small_positive_arguments([(3, 2), (2, 1)], channels)
    function, inputs = split_inputs(record, record.arguments(sample, device, torch.float64))
    with running_on(backend):
        # The whole Jacobian of 1025 channels takes 33,000 calls; the fast mode checks projections.
        assert torch.autograd.gradcheck(function, inputs, fast_mode=channels > 100)


def test_the_python_backend_matches_the_reference():
    for sample in record.samples():
        if sample.name == "levels out of order":
            continue
        args = record.arguments(sample, dtype=torch.float64)
        with running_on("python"):
            actual = results_of(record, args)
        expected = results_of(replace(record, function=reference), args)
        assert_all_match(actual, expected)


@every_real_backend
def test_values_and_slopes_worked_by_hand(device, backend):
    image = [[1, 2], [4, 8]]
    with running_on(backend):
        # Result, then the gradients of the map, of (x, y) times the side of 2, and of the weight.
        assert sample_at(image, 0.5, 0.25, device, weight=2) == [
            [5.25],
            [0.75, 0.75, 0.25, 0.25],
            [7, 18],
            [2.625],
        ]
        # On a pixel's centre the slope is that of the higher cell, even where that is off the map.
        assert sample_at(image, 0, 0, device) == [[1], [1, 0, 0, 0], [2, 6], [1]]
        assert sample_at(image, 1, 1, device) == [[8], [0, 0, 0, 1], [-16, -16], [8]]
        assert sample_at(image, -0.5, 0, device) == [[0.5], [0.5, 0, 0, 0], [2, 3], [0.5]]


@every_real_backend
@pytest.mark.parametrize("x", [-1, 2, torch.nan, torch.inf, -torch.inf, 1e30])
def test_a_point_outside_is_exactly_nothing(device, backend, x):
    image = [[torch.nan, torch.inf], [torch.nan, torch.nan]]
    with running_on(backend):
        for point in (x, 0.5), (0.5, x):
            results = sample_at(image, *point, device, torch.float32, weight=torch.nan)
            assert results == [[0], [0, 0, 0, 0], [0, 0], [0]]


@every_real_backend
def test_float64_floors_in_float64(device, backend):
    with running_on(backend):
        result, gradient, *_ = sample_at([[1, 1], [1, 1]], 0, 2 - 1e-9, device)
    assert result == pytest.approx([1e-9], rel=1e-5)
    assert gradient == pytest.approx([0, 0, 1e-9, 0], rel=1e-5)


@every_real_backend
@pytest.mark.parametrize("queries", [40, None])
def test_nan_spreads_only_as_far_as_the_formula_takes_it(device, backend, queries):
    def nan_masks(device, backend):
        args = record.arguments(Sample("", make_arguments(1, PYRAMID, queries)), device)
        args[0][0, 0] = args[0][0, 300, 1, 2] = torch.nan
        function, inputs = split_inputs(record, args)
        with running_on(backend):
            result = function(*inputs)
            upstream = torch.ones_like(result)
            upstream[0, 7, 3] = torch.nan
            return [
                x.isnan().cpu() for x in (result, *torch.autograd.grad(result, inputs, upstream))
            ]

    torch.testing.assert_close(nan_masks(device, backend), nan_masks("cpu", "python"))


@every_real_backend
def test_level_starts_are_honoured(device, backend):
    value, shapes, starts, *points = record.arguments(Sample("", make_arguments()), device)
    with running_on(backend):
        swapped = ms_deform_attn(value.roll(6, 1), shapes, starts.new_tensor([6, 0]), *points)
        assert_matches(swapped, ms_deform_attn(value, shapes, starts, *points))


@every_real_backend
@every_dtype
def test_every_number_survives_the_kernels_conversions(device, backend, dtype):
    """Every finite 16-bit pattern, scaled so that ties, subnormals and overflow are rounded."""
    skip_without(dtype, device)
    narrow = dtype if dtype.itemsize == 2 else torch.float16
    numbers = torch.arange(-(2**15), 2**15).short().view(narrow).to(dtype)
    factors = torch.tensor([1, 1.5, 0.375, 2**-9])
    levels = torch.tensor([[1, 1]]), torch.tensor([0])
    args = (
        numbers.view(1, 1, 1, -1),
        *levels,
        torch.full((1, 4, 1, 1, 1, 2), 0.5),
        factors.view(1, 4, 1, 1, 1),
    )
    with running_on(backend):
        results = [ms_deform_attn(*(x.to(device) for x in args)) for _ in variants_of(backend)]
    expected = (factors[:, None] * numbers).to(dtype)
    for actual in results:
        torch.testing.assert_close(actual[0].cpu(), expected, rtol=0, atol=0, equal_nan=True)


def test_keywords_and_im2col_step():
    value, shapes, starts, locations, weights = args = make_arguments(batch=65)
    result = MultiScaleDeformableAttnFunction.apply(
        value=value,
        value_spatial_shapes=shapes,
        value_level_start_index=starts,
        sampling_locations=locations,
        attention_weights=weights,
        im2col_step=64,
    )
    assert torch.equal(result, ms_deform_attn(*args))
    assert_matches(result, reference(value, shapes.tolist(), None, locations, weights))


def test_cpu_results_do_not_depend_on_the_number_of_threads():
    levels = (24, 33), *PYRAMID  # enough queries for several batches
    args = record.arguments(Sample("", make_arguments(1, levels, None, heads=3, channels=32)))
    before, results = torch.get_num_threads(), []
    try:
        for threads in 1, 2, 5, 16:
            torch.set_num_threads(threads)
            with running_on("cpu"):
                results.append(results_of(record, args))
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(results[1:], results[:-1], rtol=0, atol=0)


@requires_device("cuda")
def test_cuda_with_bands_of_many_queries_and_images_binned_in_turns():
    levels = [(100, 167), (50, 84), (25, 42), (13, 21)]
    for batch, queries in (2, None), (70, 50):
        sample = Sample("", make_arguments(batch, levels, queries, heads=4, channels=4))
        check_parity(record, record.arguments(sample, "cuda"), "cuda")


@requires_device("cuda")
@pytest.mark.parametrize("queries", [1500, 5000])
def test_cuda_bins_levels_that_end_with_a_share_of_the_bins(queries):
    """The first sorts in shared memory, and the second in global memory."""
    levels = [(80, 96), (0, 3), (1, 7679), (240, 160), (2, 3)]
    sample = Sample("", make_arguments(2, levels, queries, heads=3, channels=4, points=4))
    check_parity(record, record.arguments(sample, "cuda"), "cuda")


@requires_device("cuda")
def test_cuda_takes_locations_that_do_not_start_on_a_pair():
    args = list(record.arguments(Sample("", make_arguments(queries=None, channels=32)), "cuda"))
    expected = ms_deform_attn(*args)
    args[3] = args[3].new_empty(args[3].numel() + 1)[1:].view_as(args[3]).copy_(args[3])
    assert args[3].data_ptr() % 8 == 4
    with running_on("cuda"):
        assert torch.equal(ms_deform_attn(*args), expected)


@requires_device("cuda")
def test_cuda_orders_queries_by_wild_locations():
    sample = Sample("", make_arguments(batch=20, queries=700, heads=8, channels=32))
    args = record.arguments(sample, "cuda")
    for first, wild in enumerate([torch.nan, torch.inf, -1e30]):
        args[3][:, first::5] = wild
    check_parity(record, args, "cuda")


@every_gpu_kernel
@pytest.mark.parametrize("queries", [5, None])
def test_cuda_with_a_bad_level_table_gives_nan_everywhere(queries, backend):
    args = record.arguments(Sample("", make_arguments(2, PYRAMID, queries)), "cuda")
    args[2][1] += 1
    with running_on(backend):
        assert all(tensor.isnan().all() for tensor in results_of(record, args).values())


@requires_device("cuda")
def test_cuda_leaves_what_it_refuses_to_the_next_backend():
    args = record.arguments(Sample("", make_arguments(levels=[(1, 2)] * 513)), "cuda")
    explanation = explain(ms_deform_attn, *args)
    assert explanation.backend == "triton"
    with use_backend("cuda"), pytest.raises(BackendError, match="up to 512 levels"):
        ms_deform_attn(*args)
    check_parity(
        record, record.arguments(Sample("", make_arguments(2, [(1, 2)] * 512)), "cuda"), "cuda"
    )


@requires_device("cuda")
@pytest.mark.parametrize("queries", [30, 3000])
def test_cuda_beyond_2_to_the_31_elements(queries):
    if torch.cuda.mem_get_info()[0] < 30 * 2**30:
        pytest.skip("needs 30 GiB of free GPU memory")
    sample = Sample("", make_arguments(1, [(64, 64)], queries, heads=2, channels=256))
    alone = record.arguments(sample, "cuda", torch.float16)
    batch = [x.expand(1030, *x.shape[1:]).contiguous() if x.dim() > 2 else x for x in alone]
    assert batch[0].numel() > 2**31

    def last_item(args):
        function, inputs = split_inputs(record, args)
        with running_on("cuda"):
            result = function(*inputs)
            return [x[-1].clone() for x in (result, *torch.autograd.grad(result, inputs, result))]

    assert_all_match(last_item(batch), last_item(alone))
