"""Correlation and the filtered activation, against their definitions."""

from itertools import product

import pytest
import torch
import torch.nn.functional as F
from support import every_real_backend

import cvops
from cvops.testing import record_kernels

pytestmark = every_real_backend


def test_correlation_over_patches(tensor):
    first, second = (tensor(torch.randn(2, 3, 7, 9)) for _ in range(2))
    actual = cvops.Correlation((3, 2), 1, (2, 1), (1, 2), (1, 3), (2, 1))(first, second)
    padded = F.pad(second, (1, 1, 2, 2))
    for p, q in product(range(3), repeat=2):
        products = (first * padded[..., 2 * p : 2 * p + 7, q : q + 9]).cpu()
        expected = F.conv2d(products, torch.ones(1, 3, 3, 2), None, (2, 1), (1, 2), (1, 3))
        torch.testing.assert_close(actual[:, p, q].cpu(), expected[:, 0])
    with pytest.raises(ValueError, match="exceed the padded map"):
        cvops.Correlation(8, stride=4)(first, second)


@pytest.mark.parametrize(("size", "reach"), [(3, 1), (5, 4)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_an_infinite_pixel_reaches_only_the_windows_that_hold_it(tensor, dtype, size, reach):
    maps = torch.ones(1, 3, 9, 20)
    maps[0, 1, 4, 7] = torch.inf
    ones, maps = tensor(torch.ones_like(maps), dtype).requires_grad_(), tensor(maps, dtype)
    mixed = cvops.carafe(maps, tensor(torch.ones(1, size**2, 18, 40), dtype), size, 1, 2)
    matched = cvops.Correlation(max_displacement=reach)(ones, maps)
    (gradient,) = torch.autograd.grad(matched, ones, torch.ones_like(matched))
    for result, side in (mixed, 2 * size), (matched, 2 * reach + 1), (gradient, 2 * reach + 1):
        assert result.isinf().sum() == side**2 and not result.isnan().any()


@pytest.mark.parametrize(("up", "down_shape"), [(2, [12]), (4, [12]), (2, [12, 12])])
def test_the_fused_activation_is_the_composed_one(tensor, up, down_shape):
    inputs = [tensor(torch.randn(x)).requires_grad_() for x in ((2, 3, 14, 15), 3)]
    first, second, results = tensor(torch.rand(6 * up) / 6), tensor(torch.rand(down_shape) / 6), []
    for is_trained in False, True:
        with record_kernels() as calls:
            y = cvops.filtered_lrelu(
                inputs[0],
                first.requires_grad_(is_trained),
                second,
                inputs[1],
                up,
                2,
                [9, 8],
                clamp=1,
            )
        assert (calls[0].op == "filtered_lrelu") != is_trained
        results.append([y, *torch.autograd.grad(y.sin().sum(), inputs)])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_the_slope_is_one_at_zero_and_at_the_clamp(tensor):
    x = tensor([[[[0, 2, 3, -1]]]]).requires_grad_()
    y = cvops.filtered_lrelu(x, gain=1, slope=0.5, clamp=2)
    assert torch.autograd.grad(y.sum(), x)[0].flatten().tolist() == [1, 1, 0, 0.5]
