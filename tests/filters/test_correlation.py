import random
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from support import assert_all_match, every_real_backend, only_if

from cvops import Correlation, filtered_lrelu
from cvops.tools.timing import peak_mib


def by_definition(a, b, kernel, reach, stride, padding, dilation, step):
    (height, width), moved = a.shape[2:], F.pad(b, [reach * step[1]] * 2 + [reach * step[0]] * 2)
    starts = product(*(range(0, (2 * reach + 1) * each, each) for each in step))
    costs = [(a * moved[..., y : y + height, x : x + width]).sum(1) for y, x in starts]
    ones = a.new_ones(len(costs), 1, *kernel)
    sums = F.conv2d(torch.stack(costs, 1), ones, None, stride, padding, dilation, len(costs))
    return sums.unflatten(1, (2 * reach + 1,) * 2)


@every_real_backend
def test_any_geometry_agrees_with_the_definition(tensor):
    draw = random.Random(0)
    for _ in range(40):
        kernel, stride, padding, dilation, step = (
            (draw.randint(*limits), draw.randint(*limits))
            for limits in [(1, 2), (1, 7), (0, 4), (1, 3), (1, 4)]
        )
        options = kernel, draw.randint(0, 4), stride, padding, dilation, step
        maps = [x.requires_grad_() for x in tensor(torch.randn(2, 2, 1, 13, 17), torch.float64)]
        results = Correlation(*options)(*maps), by_definition(*maps, *options)
        assert_all_match(*([y, *torch.autograd.grad(y.sin().sum(), maps)] for y in results))


@every_real_backend
@only_if(lambda device, backend: backend == device)
def test_a_stride_takes_no_scratch_for_the_pixels_between(tensor):
    a, b = tensor(torch.randn(2, 1, 2, 512, 512))
    peak = peak_mib(lambda: Correlation(1, 10, 16)(a, b), a.device)
    if peak is None:
        pytest.skip("memory is measured on CUDA, and with glibc on Linux")
    assert peak < 40  # the costs of every pixel take 441 MiB


@every_real_backend
def test_strides_paddings_and_dilations_up_to_their_limit(tensor):
    a, b = tensor(torch.randn(2, 1, 3, 4, 5))
    corner = Correlation(1, 1)(a, b)[..., :1, :1]
    assert_all_match([Correlation(1, 1, 2**28)(a, b)], [corner])
    assert_all_match([Correlation(1, 1, 2**28, 2**28)(a, b)], [F.pad(corner, [1] * 4)])
    assert_all_match([Correlation(3, 1, 1, 2**28, 2**28)(a, b)], [Correlation(1, 1)(a, b)])
    with pytest.raises(ValueError, match="correlation: stride is"):
        Correlation(1, 1, 2**28 + 1)(a, b)


@every_real_backend
def test_filtered_lrelu_takes_a_padding_beyond_its_fused_kernels(tensor):
    maps, taps = tensor(torch.randn(1, 2, 8, 8)), tensor(torch.rand(12))
    narrow, wide = (filtered_lrelu(maps, taps, taps, None, 2, 2, (9, x, 9, 9)) for x in (30, 5000))
    assert_all_match([wide[..., : narrow.shape[3]]], [narrow])
