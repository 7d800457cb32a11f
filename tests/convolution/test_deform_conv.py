"""Deformable convolution against ordinary convolution, torchvision and worked examples."""

import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
import torchvision
from support import (
    assert_all_match,
    every_real_backend,
    map_tensors,
    on_threads,
    running_on,
)

import cvops
from cvops import deform_conv2d, deform_conv3d, modulated_deform_conv2d
from cvops.backends.common.core.native import planned
from cvops.compat.dcnv2 import _DeformConv2d, _DeformConv3d, _ModulatedDeformConv2d
from cvops.testing import (
    Sample,
    assert_matches,
    check_parity,
    op_records,
    requires_device,
    results_of,
)
from cvops.testing.records.convolution.deform_conv import VOLUME, Case, arguments

NATIVE = "cvops.backends.common.convolution.deform_conv"
RECORD = op_records()["deform_conv"]
UNEVEN = Case((2, 12, 7, 9), 6, (2, 3), (2, 1), (1, 3), (1, 2), groups=3, deform_groups=2)


def on_device(tensor, case, dtype=torch.float64):
    return map_tensors(lambda x: tensor(x, dtype), arguments(case))


def with_gradients(function, *tensors):
    leaves = [x.detach().requires_grad_() for x in tensors]
    result = function(*leaves)
    return [result, *torch.autograd.grad(result.square().sum(), leaves)]


@every_real_backend
@pytest.mark.parametrize("case", [Case(), UNEVEN])
def test_matches_torchvision(tensor, case):
    args = on_device(tensor, case)
    tensors, options = args[:5], args[5:]

    def theirs(input, offset, mask, weight, bias):
        return torchvision.ops.deform_conv2d(input, offset, weight, bias, *options[:3], mask)

    assert_all_match(
        with_gradients(lambda *x: modulated_deform_conv2d(*x, *options), *tensors),
        with_gradients(theirs, *(x.cpu() for x in tensors)),
    )


@every_real_backend
@pytest.mark.parametrize(
    ("case", "shift"),
    [(UNEVEN, (0, 0)), (UNEVEN, (2, -1)), (VOLUME, (0, 0, 0)), (VOLUME, (-1, 2, 1))],
)
def test_whole_offsets_are_a_convolution_of_the_shifted_input(tensor, case, shift):
    """Padding differs by axis, which the DCNv2 extension's input gradient gets wrong."""
    input, offset, _, weight, bias, stride, padding, dilation, *groups = on_device(tensor, case)
    rank = len(shift)
    offset = (
        tensor(shift, torch.float64)
        .repeat(offset.shape[1] // rank)
        .expand_as(offset.movedim(1, -1))
    )

    def ours(input, weight, bias):
        function = _DeformConv2d if rank == 2 else _DeformConv3d
        geometry = stride, padding, dilation, *groups
        return function(input, offset.movedim(-1, 1), weight, bias, *geometry, 64)

    def ordinary(input, weight, bias):
        margins = [n for p, s in zip(padding[::-1], shift[::-1]) for n in (p - s, p + s)]
        function = F.conv2d if rank == 2 else F.conv3d
        return function(F.pad(input, margins), weight, bias, stride, 0, dilation, groups[0])

    assert_all_match(*(with_gradients(f, input, weight, bias) for f in (ours, ordinary)))


@every_real_backend
def test_a_volume_matches_grid_sample(tensor):
    input, weight = (
        tensor(torch.randn(1, 2, 4, 5, 6), torch.float64),
        tensor([[1, -2]], torch.float64),
    )
    offset, mask = (tensor(torch.randn(1, n, 4, 5, 6), torch.float64) for n in (3, 1))

    def ours(input, offset, mask):
        return deform_conv3d(input, offset, weight.view(1, 2, 1, 1, 1), mask=mask)

    def sampled(input, offset, mask):
        places = torch.cartesian_prod(*map(torch.arange, (4, 5, 6))).view(4, 5, 6, 3).to(input)
        grid = (places + offset.movedim(1, -1)) / input.new_tensor([3, 4, 5]) * 2 - 1
        samples = F.grid_sample(input, grid.flip(-1), align_corners=True)
        return (samples * weight.view(2, 1, 1, 1)).sum(1, keepdim=True) * mask

    assert_all_match(*(with_gradients(f, input, offset, mask) for f in (ours, sampled)))


def sample_column(tensor, values, y, dtype):
    """The value and slope at y of a one-pixel-wide image."""
    input, offset = tensor(values, dtype).view(1, 1, -1, 1), tensor([y, 0], dtype).view(1, 2, 1, 1)
    result = deform_conv2d(input, offset.requires_grad_(), input.new_ones(1, 1, 1, 1), len(values))
    return result.item(), torch.autograd.grad(result, offset)[0][0, 0].item()


@every_real_backend
@pytest.mark.parametrize(
    ("y", "value", "slope"),
    [(-1, 0, 0), (-0.5, 1, 2), (0, 2, 3), (1, 5, 6), (2, 11, -11), (2.5, 5.5, -11), (3, 0, 0)],
)
def test_values_and_slopes_at_borders_and_integers(tensor, y, value, slope):
    assert sample_column(tensor, [2, 5, 11], y, torch.float32) == (value, slope)


@every_real_backend
def test_float64_is_floored_in_float64(tensor):
    assert sample_column(tensor, [2, 5, 8], 3 - 2**-30, torch.float64) == (2**-27, -8)


@every_real_backend
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_a_far_position_keeps_all_of_its_offset(tensor, dtype):
    input = tensor(torch.arange(70_000) % 2, dtype).view(1, 1, 1, -1)
    offset = tensor([0, 2**-10], dtype).view(1, 2, 1, 1).expand(1, 2, 1, 70_000)
    assert (deform_conv2d(input, offset, input.new_ones(1, 1, 1, 1))[..., ::2] == 2**-10).all()


@every_real_backend
@pytest.mark.parametrize("y", [math.nan, math.inf, -math.inf, 1e30, -7, 3])
def test_a_sample_that_is_outside_is_zero_whatever_it_meets(tensor, y):
    input, mask = tensor(torch.full((1, 4, 3, 3), math.nan)), tensor([[[[math.nan]]]])
    offset, weight = tensor([y, 0.5]).view(1, 2, 1, 1), tensor(torch.ones(1, 4, 1, 1))
    leaves = [x.requires_grad_() for x in (input, offset, mask, weight)]
    result = modulated_deform_conv2d(*leaves, stride=3)
    assert not any(x.any() for x in [result, *torch.autograd.grad(result, leaves)])


@every_real_backend
@pytest.mark.parametrize("side", [4, 40])
def test_an_infinite_bias_stays_infinite(tensor, side):
    input, weight = tensor(torch.ones(1, 3, side, side)), tensor(torch.ones(3, 3, 1, 1))
    offset, mask = tensor(torch.zeros(1, 2, side, side)), tensor(torch.ones(1, 1, side, side))
    result = modulated_deform_conv2d(input, offset, mask, weight, tensor([math.inf, -math.inf, 1]))
    assert (result.movedim(1, -1) == tensor([math.inf, -math.inf, 4])).all()


@every_real_backend
def test_nan_reaches_only_its_own_group_and_neighbours(tensor):
    input, weight = tensor(torch.ones(1, 6, 5, 5)), tensor(torch.ones(6, 2, 1, 1))
    input[0, 0, 0, 0] = math.nan
    spoiled = deform_conv2d(input, tensor(torch.full((1, 2, 5, 5), 0.5)), weight, groups=3).isnan()
    assert spoiled.nonzero().tolist() == [[0, 0, 0, 0], [0, 1, 0, 0]]


@every_real_backend
def test_a_batch_of_33_is_as_image_by_image(tensor):
    input, offset, _, weight, _, *options = on_device(tensor, Case((33, 4, 5, 5)), torch.float32)
    alone = [deform_conv2d(x[None], d[None], weight, *options) for x, d in zip(input, offset)]
    assert_matches(deform_conv2d(input, offset, weight, *options, False, 32), torch.cat(alone))


@every_real_backend
@pytest.mark.parametrize("case", [UNEVEN, VOLUME])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_channels_last_input_gets_a_channels_last_gradient(tensor, case, dtype):
    plain, last = (on_device(tensor, replace(case, channels_last=x), dtype) for x in (False, True))
    actual = results_of(RECORD, last)
    assert_all_match(actual, results_of(RECORD, plain), RECORD.slack(last))
    assert actual["input"].stride() == last[0].stride() != plain[0].stride()
    assert actual["result"].is_contiguous()


@every_real_backend
@pytest.mark.parametrize("narrow", ["offset", "input"])
def test_the_result_has_the_offsets_dtype(tensor, narrow):
    args = on_device(tensor, Case(), torch.float32)
    position = ["input", "offset"].index(narrow)
    args[position] = args[position].half()
    result, *gradients = with_gradients(
        lambda *x: modulated_deform_conv2d(*x, *args[5:]), *args[:5]
    )
    assert result.dtype == args[1].dtype
    assert [g.dtype for g in gradients] == [x.dtype for x in args[:5]]


@every_real_backend
@pytest.mark.parametrize(
    "case", [Case((1, 4, 4, 4), 2, groups=2), replace(VOLUME, map=(1, 2, 2, 3, 2))]
)
def test_gradcheck_of_the_dcnv2_forms(tensor, case):
    input, offset, _, weight, bias, *options = on_device(tensor, case)
    function = _DeformConv2d if input.dim() == 4 else _DeformConv3d
    leaves = [x.requires_grad_() for x in (input, offset, weight, bias)]
    assert torch.autograd.gradcheck(function, (*leaves, *options, 64))


@every_real_backend
@pytest.mark.filterwarnings("ignore:Input #.* is not a double")
def test_gradcheck_of_the_modulated_form_in_float32(tensor):
    input, *args = on_device(tensor, Case((2, 4, 4, 4), 2), torch.float32)
    leaves = [x.requires_grad_() for x in (input.abs() / 100, *args[:4])]
    limits = {"eps": 1e-3, "atol": 1e-3, "rtol": 1e-2}
    assert torch.autograd.gradcheck(_ModulatedDeformConv2d, (*leaves, *args[4:], 64), **limits)


chunked_cases = pytest.mark.parametrize(
    "case", [Case((5, 40, 6, 7), channels_last=True), UNEVEN, replace(VOLUME, map=(5, 8, 5, 5, 4))]
)


def columns_of_an_image(case, args):
    return case.map[1] * math.prod(case.kernel) * args[1].shape[2:].numel()


@chunked_cases
@pytest.mark.parametrize("images_a_chunk", [0.01, 0.4, 2.5])
def test_the_python_backends_chunks_do_not_show(monkeypatch, case, images_a_chunk):
    args = RECORD.arguments(Sample("", arguments(case)), "cpu", torch.float32)
    limit = int(columns_of_an_image(case, args) * images_a_chunk)
    with running_on("python"):
        expected = results_of(RECORD, args)
        monkeypatch.setattr("cvops.backends.python.convolution.deform_conv._CHUNK", limit)
        assert_all_match(results_of(RECORD, args), expected)


@requires_device("cuda")
@pytest.mark.parametrize("images_a_chunk", [0.01, 0.4, 2.5])
def test_tritons_chunks_do_not_show(monkeypatch, images_a_chunk):
    args = RECORD.arguments(Sample("", arguments(UNEVEN)), "cuda", torch.float32)
    limit = int(columns_of_an_image(UNEVEN, args) * images_a_chunk)
    monkeypatch.setattr("cvops.backends.triton.convolution.deform_conv._CHUNK", limit)
    check_parity(RECORD, args, "triton")


@requires_device("cuda")
@chunked_cases
@pytest.mark.parametrize("images_a_chunk", [0.01, 0.4, 2.5])
@pytest.mark.parametrize("small_up_to", [0, 10**6])
def test_cudas_chunks_do_not_show(monkeypatch, case, images_a_chunk, small_up_to):
    args = RECORD.arguments(Sample("", arguments(case)), "cuda", torch.float32)
    limit = int(columns_of_an_image(case, args) * images_a_chunk)
    with running_on("cuda"):
        expected = results_of(RECORD, args)
        monkeypatch.setattr(f"{NATIVE}._CHUNK", limit)
        monkeypatch.setattr(f"{NATIVE}._ALWAYS_SORTED", small_up_to)
        assert_all_match(results_of(RECORD, args), expected)
    assert_matches(
        planned("deform_conv_with_limits")(*args, limit, small_up_to), expected["result"]
    )


@requires_device("cuda")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    "case",
    [
        Case((2, 72, 37, 35)),
        Case((2, 80, 17, 19), deform_groups=2),
        Case((1, 272, 19, 21), groups=2, deform_groups=2, wild=True),
        Case((2, 128, 9, 30), 32, groups=32, mask=False),
        Case((1, 64, 20, 50), deform_groups=8, wild=True),
        Case((2, 48, 33, 18), 12, groups=12, deform_groups=2, channels_last=True),
        Case((2, 24, 41, 40), 6, (2, 3), (2, 1), (0, 3), (1, 2), groups=3, deform_groups=2),
        Case((1, 4, 9, 8), 2, (7, 7), padding=(3, 3), mask=False),
        Case((1, 8, 3, 4), 2, (46, 46), padding=(23, 23)),
        Case((3, 16, 1, 300)),
        Case((3, 16, 300, 1)),
        Case((1, 32, 70, 150), 4, (1, 1), padding=(0, 0)),
        replace(VOLUME, map=(1, 80, 5, 9, 7)),
    ],
)
def test_cuda_scatters_the_inputs_gradient(monkeypatch, case, dtype):
    monkeypatch.setattr(f"{NATIVE}._ALWAYS_SORTED", 0)
    check_parity(RECORD, RECORD.arguments(Sample("", arguments(case)), "cuda", dtype), "cuda")


@requires_device("cuda")
@pytest.mark.parametrize("channels", [8, 136])
@pytest.mark.parametrize("wanted", [(0,), (0, 2), (0, 3), (1, 3)])
def test_cuda_scatters_when_only_some_gradients_are_wanted(channels, wanted):
    args = RECORD.arguments(Sample("", arguments(Case((1, channels, 33, 35)))), "cuda")

    def gradients(indices):
        leaves = [x.detach().requires_grad_(i in indices) for i, x in enumerate(args[:5])]
        with running_on("cuda"):
            modulated_deform_conv2d(*leaves, *args[5:]).square().sum().backward()
        return [leaves[i].grad for i in wanted]

    assert_all_match(gradients(wanted), gradients(range(5)))


def test_the_python_backend_saves_no_columns(monkeypatch):
    monkeypatch.setattr("cvops.backends.python.convolution.deform_conv._CHUNK", 2**14)
    args = RECORD.arguments(Sample("", arguments(Case((4, 64, 12, 12)))))
    saved = {}

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with running_on("python"), torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        results_of(RECORD, args)
    assert 0 < sum(saved.values()) < 2 * args[0].nbytes


@pytest.mark.parametrize("threads", [1, 3, 16])
def test_any_number_of_threads(threads):
    args = RECORD.arguments(Sample("", arguments(Case((2, 24, 30, 31), 20))))
    with running_on("cpu"):
        expected = results_of(RECORD, args)
        with on_threads(threads):
            assert_all_match(results_of(RECORD, args), expected)


@requires_device("cuda")
def test_more_than_2_to_the_31_columns_in_bounded_memory():
    sizes = (32, 64, 352, 352), (32, 18, 352, 352), (64, 64, 3, 3)
    input, offset, weight = (torch.randn(size, device="cuda", dtype=torch.half) for size in sizes)
    weight /= 24

    def function(input, offset):
        return deform_conv2d(input, offset, weight, padding=1)

    with running_on("cuda"):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        function(input, offset)
        assert torch.cuda.max_memory_allocated() - before < input.nbytes + 2**28
        every, alone = (with_gradients(function, input[i:], offset[i:]) for i in (0, -1))
    assert_all_match([x[-1:] for x in every], alone, 2**-11)


@requires_device("cuda")
def test_tf32_only_if_allowed(monkeypatch):
    args = RECORD.arguments(Sample("", arguments(Case((2, 64, 16, 16), 64))), "cuda")
    exact = RECORD.function(*map_tensors(torch.Tensor.double, args))
    with running_on("cuda"):
        assert_matches(RECORD.function(*args), exact.float())
        monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
        assert 1e-4 < (RECORD.function(*args) - exact).abs().max() < 1e-2


def test_a_call_beyond_the_native_limits_runs_on_python():
    args = torch.ones(1, 1, 65, 65), torch.zeros(1, 2 * 65**2, 1, 1), torch.ones(1, 1, 65, 65)
    assert "4096 taps" in cvops.explain(deform_conv2d, *args).reasons["cpu"]
    assert deform_conv2d(*args).item() == 65**2


def test_the_rank_is_the_functions():
    input, offset, _, weight, *_ = arguments(VOLUME)
    with pytest.raises(ValueError, match=r"input has shape .*; expected \(N, C, H, W\)"):
        deform_conv2d(input, offset, weight)
    with pytest.raises(ValueError, match=r"stride is \(1, 2, 1\); expected 2 values"):
        deform_conv2d(input, offset, weight, VOLUME.stride, VOLUME.padding, VOLUME.dilation)
