"""upfirdn2d in both its forms, against a loop written from the definition."""

import math
import warnings
from itertools import product

import pytest
import torch
from support import (
    every_real_backend,
    only_if,
    running_on,
)

import cvops
from cvops import downsample2d, filter2d, upfirdn2d, upsample2d
from cvops.backends.python.filters.upfirdn2d import forward as in_python
from cvops.compat import stylegan2
from cvops.testing import assert_matches, requires_device


def by_definition(input, filter, up, down, padding):
    (fh, fw), (height, width) = filter.shape, input.shape[2:]
    rows = (height * up[1] + padding[2] + padding[3] - fh) // down[1] + 1
    columns = (width * up[0] + padding[0] + padding[1] - fw) // down[0] + 1
    result = input.new_zeros(*input.shape[:2], rows, columns)
    for i, j, a, b in product(*map(range, (rows, columns, fh, fw))):
        y, x = i * down[1] + fh - 1 - a - padding[2], j * down[0] + fw - 1 - b - padding[0]
        if y % up[1] == x % up[0] == 0 and 0 <= y // up[1] < height and 0 <= x // up[0] < width:
            result[:, :, i, j] += filter[a, b] * input[:, :, y // up[1], x // up[0]]
    return result


@every_real_backend
@pytest.mark.parametrize("flip", [False, True])
@pytest.mark.parametrize(
    "geometry", [((2, 3), (3, 1), (2, -1, 0, 3)), ((1, 1), (2, 2), (1, 1, -1, 2))]
)
def test_matches_the_definition(tensor, geometry, flip):
    input, filter = torch.randn(2, 2, 5, 6).double(), torch.randn(3, 4).double()
    on_device = (tensor(x, torch.float64) for x in (input, filter))
    expected = by_definition(input, filter.flip(0, 1) if flip else filter, *geometry) * 1.1
    assert_matches(upfirdn2d(*on_device, *geometry, flip, 1.1), expected)


@every_real_backend
@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("shape", [(3, 3), (4, 4), (7,)])
@pytest.mark.parametrize(("up", "down"), [(1, 1), (2, 1), (1, 2)])
def test_a_non_finite_pixel_reaches_only_its_windows(tensor, poison, shape, up, down):
    input, filter = torch.ones(1, 1, 8, 13), torch.ones(shape)
    input[0, 0, 5, 3] = poison
    geometry = (up, up), (down, down), (3, 2, 3, 2)
    expected = by_definition(input, torch.ones(shape[0], shape[-1]), *geometry)
    actual = upfirdn2d(tensor(input), tensor(filter), *geometry)
    torch.testing.assert_close(actual.cpu(), expected, equal_nan=True)


@every_real_backend
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("up", "down"), [(1, 1), (2, 1), (1, 2)])
def test_long_rows_that_start_anywhere(tensor, dtype, up, down):
    """Small whole numbers, whose sums every dtype holds exactly."""
    for outputs, left, taps in (101, 2, 4), (106, -3, 3), (128, 7, 4), (353, 1, 3), (1411, 0, 4):
        input = torch.randint(-4, 5, (1, 3, 21, outputs * down // up)).double()
        input[0, 1, 9, -5] = input[0, 2, 0, 64 // up] = math.inf
        filter = torch.randint(1, 4, (taps, taps)).double()
        right = (outputs - 1) * down + taps - input.shape[3] * up - left
        geometry = (up, up), (down, down), (left, right, 1, 2)
        expected = in_python(input, filter, *geometry, False, 1.0)
        actual = upfirdn2d(tensor(input, dtype), tensor(filter), *geometry)
        assert actual.shape[3] == outputs
        assert torch.equal(actual.cpu().double(), expected)


@pytest.mark.parametrize("backend", ["python", "cpu"])
def test_a_trained_filters_gradient_survives_cancellation_on_the_cpu(backend):
    half = torch.randn(1, 3, 50, 90) * 100
    input, filter = torch.cat([half, -half.flip(2, 3)], 2), torch.ones(1, 1, requires_grad=True)
    with running_on(backend):
        upfirdn2d(input, filter).sum().backward()
    assert filter.grad.abs() < 1e-8


@every_real_backend
@pytest.mark.parametrize("shape", [(4, 4), (6,)], ids=["matrix", "separable"])
@pytest.mark.parametrize(("up", "down"), [(1, 1), (2, 1), (1, 2)])
def test_many_narrow_planes_stay_apart(tensor, shape, up, down):
    for width in 3, 33, 70:
        input = torch.randint(-4, 5, (1, 43, 19, width)).double()
        input[0, 9, :, -1] = input[0, 41, :, 0] = math.inf
        filter = torch.randint(1, 4, shape).double()
        geometry = (up, up), (down, down), (2, 3, 1, 2)
        expected = in_python(input, filter, *geometry, False, 1.0)
        actual = upfirdn2d(tensor(input), tensor(filter), *geometry)
        assert torch.equal(actual.cpu().double(), expected)


@every_real_backend
def test_a_1d_filter_is_its_outer_product_with_a_negative_gain_applied_once(tensor):
    input, taps = tensor(torch.randn(1, 2, 9, 9)), tensor(torch.rand(5))
    assert_matches(upfirdn2d(input, taps, 2, gain=-3), upfirdn2d(input, taps.outer(taps), 2) * -3)


@every_real_backend
def test_no_filter_is_one_tap(tensor):
    assert upfirdn2d(tensor([[[[1, 2]]]]), None, (2, 1)).tolist() == [[[[1, 0, 2, 0]]]]


@every_real_backend
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64], ids=str)
def test_float64_keeps_its_digits_with_a_filter_of_any_dtype(tensor, dtype):
    input = tensor(torch.full((1, 1, 4, 4), 1 + 2**-40, dtype=torch.float64), torch.float64)
    result = upfirdn2d(input, tensor(torch.ones(4, 4), dtype), gain=1 + 2**-45)
    assert result.item() == 16 * (1 + 2**-40 + 2**-45)


@every_real_backend
@pytest.mark.parametrize("shape", [(4, 3), (3,)])
def test_gradcheck_with_a_trained_filter(tensor, shape):
    input, filter = (
        tensor(torch.randn(x), torch.float64).requires_grad_() for x in ((1, 2, 3, 4), shape)
    )
    args = input, filter, 2, 1, (2, 1, 2, 1)
    assert torch.autograd.gradcheck(upfirdn2d, args, eps=1e-4, atol=1e-3)


@every_real_backend
@pytest.mark.parametrize("pad", [(2, 1), (1, 0, -1, 2)])
def test_gradcheck_and_gradgradcheck_as_users_run_them(tensor, pad):
    input, kernel = (tensor(torch.randn(x), torch.float64) for x in ((1, 2, 4, 4), (4, 4)))
    for check in torch.autograd.gradcheck, torch.autograd.gradgradcheck:
        assert check(
            stylegan2.upfirdn2d, (input.requires_grad_(), kernel, 2, 1, pad), eps=1e-4, atol=1e-3
        )


@every_real_backend
def test_channels_last_stays_so(tensor, backend):
    input = tensor(torch.randn(2, 3, 6, 6)).contiguous(memory_format=torch.channels_last)
    result = upfirdn2d(input.requires_grad_(), tensor(torch.ones(4, 4)), 2)
    assert result.is_contiguous(memory_format=torch.channels_last)
    if backend != "python":
        assert torch.autograd.grad(result.sum(), input)[0].stride() == input.stride()


def test_the_two_forms_read_a_padding_pair_differently():
    input, kernel = torch.ones(1, 1, 4, 4), torch.ones(4, 4)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert upfirdn2d(input, kernel, 2, 1, pad=(2, 1)).shape[2:] == (8, 8)
        assert upfirdn2d(input, kernel=kernel, up=2).shape[2:] == (5, 5)
        assert stylegan2.upfirdn2d(input, kernel, 2, 1, (2, 1)).shape[2:] == (8, 8)
        assert upfirdn2d(input, kernel, 2, 1, padding=(2, 1)).shape[2:] == (7, 9)
        assert upfirdn2d(input, kernel, 2, 1, (1, 1)).shape[2:] == (7, 7)
    with pytest.warns(UserWarning, match=r"read as \(x, y\)"):
        assert upfirdn2d(input, kernel, 2, 1, (2, 1)).shape[2:] == (7, 9)
    with pytest.raises(ValueError, match="pad is 1; expected two or four"):
        stylegan2.upfirdn2d(input, kernel, pad=1)
    with pytest.raises(ValueError, match=r"kernel has shape \(4,\)"):
        stylegan2.upfirdn2d(input, kernel[0])


@pytest.mark.parametrize("shape", [None, (1, 2), (4, 3), (5,)])
def test_the_wrappers_pad_as_in_mmcv(shape):
    input, filter = torch.randn(1, 2, 12, 18), None if shape is None else torch.randn(shape)
    lengths, factors = (1, 1) if shape is None else (shape[-1], shape[0]), (3, 2)

    def padding(before, after):
        return [n + 1 for f, k in zip(lengths, factors) for n in (before(f, k), after(f, k))]

    same = padding(lambda f, k: f // 2, lambda f, k: (f - 1) // 2)
    more = padding(lambda f, k: (f + k - 1) // 2, lambda f, k: (f - k) // 2)
    fewer = padding(lambda f, k: (f - k + 1) // 2, lambda f, k: (f - k) // 2)
    assert_matches(
        filter2d(input, filter, 1, True, 2), upfirdn2d(input, filter, 1, 1, same, True, 2)
    )
    assert_matches(
        upsample2d(input, filter, factors, 1), upfirdn2d(input, filter, factors, 1, more, gain=6)
    )
    assert_matches(
        downsample2d(input, filter, factors, 1), upfirdn2d(input, filter, 1, factors, fewer)
    )
    sizes = [f(input, filter).shape[2:] for f in (filter2d, upsample2d, downsample2d)]
    assert sizes == [(12, 18), (24, 36), (6, 9)]


@requires_device("cuda")
def test_more_than_2_to_the_31_elements():
    input, filter = (
        torch.randn(130, 256, 256, 256, device="cuda", dtype=torch.half),
        torch.rand(4, 4).cuda(),
    )
    assert input.numel() > 2**31
    with running_on("cuda"):
        assert_matches(filter2d(input, filter)[-1:], filter2d(input[-1:], filter))


@requires_device("cuda")
def test_a_backward_pass_holds_nothing_of_the_results_size():
    input = torch.randn(8, 16, 256, 256, device="cuda", requires_grad=True)
    with running_on("cuda"):
        result = upsample2d(input, torch.ones(4, 4, device="cuda"))
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        torch.autograd.grad(result, input, result)
    assert torch.cuda.max_memory_allocated() - before < 2 * input.nbytes


@every_real_backend
@only_if(lambda backend: backend != "python")  # which would pad the image to 16 GiB
@pytest.mark.parametrize(
    ("shape", "padding"),
    [
        ((2**16,), (2**15, 2**15 - 1) * 2),
        ((1, 2**16), (2**15, 2**15 - 1, 0, 0)),
        ((2**16, 1), (0, 0, 2**15, 2**15 - 1)),
        ((256, 256), (128, 127) * 2),
    ],
)
def test_the_most_taps(tensor, shape, padding):
    input = tensor([[[[1.0]]]]).requires_grad_()
    result = cvops.upfirdn2d(input, tensor(torch.ones(shape)), padding=padding)
    assert result.item() == torch.autograd.grad(result, input)[0].item() == 1


@every_real_backend
@pytest.mark.parametrize("strides", [(3, 1, 1, 1), (3, 1, 3, 3)])
def test_a_map_of_one_pixel_gives_a_contiguous_result(tensor, strides):
    input = tensor([1.0, 2, 3]).as_strided((1, 3, 1, 1), strides)
    assert cvops.upsample2d(input, tensor([0.5, 0.5])).stride() == (12, 4, 2, 1)


def test_stylegan_layers_hold_one_activation_each():
    x, blur, held = torch.randn(2, 8, 16, 16, requires_grad=True), torch.ones(4, 4), set()

    def note(tensor):
        if tensor.numel() >= x.numel():
            held.add(tensor.data_ptr())
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x), running_on("cpu"):
        for _ in range(8):
            x = cvops.filter2d(torch.nn.Conv2d(8, 8, 3, padding=1)(x), blur)
            x = cvops.FusedBiasLeakyReLU(8)(x)
    assert len(held) == 9
