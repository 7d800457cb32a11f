"""`ps_roi_align` and `ps_roi_pool` against their definitions.

tests/compat/test_torchvision.py compares them with torchvision.
"""

import math
from itertools import product

import pytest
import torch
from support import every_real_backend

import cvops
from cvops import ps_roi_align, ps_roi_pool, roi_align
from cvops.testing import assert_matches


def random_rois(count):
    """Some are inverted, and some are partly or wholly off a map of 9 x 11."""
    corners = torch.rand(count, 2) * 18 - 5
    columns = torch.randint(2, (count, 1)), corners, corners + torch.rand(count, 2) * 12 - 2
    return torch.cat(columns, 1).double()


@every_real_backend
@pytest.mark.parametrize("ratio", [0, 2])
def test_align_is_roi_align_of_each_bins_own_channels(device, backend, ratio):
    maps, rois = torch.randn(2, 4 * 6, 9, 11).double().to(device), random_rois(60).to(device)
    with cvops.use_backend(backend):
        result = ps_roi_align(maps, rois, (2, 3), 0.9, ratio)
    every_channel = roi_align(maps, rois, (2, 3), 0.9, ratio).view(60, 4, 6, 6)
    assert_matches(result, every_channel.diagonal(0, 2, 3).reshape(60, 4, 2, 3))


@every_real_backend
@pytest.mark.parametrize("skip_last", [False, True])
def test_pool_is_the_mean_of_each_bins_pixels(device, backend, skip_last):
    maps, rois = torch.randn(2, 3 * 8, 9, 11).double(), random_rois(60)
    readable = maps[:, :, : 9 - skip_last, : 11 - skip_last].unflatten(1, (3, 2, 4))

    def pixels(start, end, bins, number):
        start, size = round(start), max(round(end) - round(start), 1) / bins
        first, after = start + math.floor(number * size), start + math.ceil((number + 1) * size)
        return slice(max(first, 0), max(after, 0))

    expected = maps.new_zeros(60, 3, 2, 4)
    for k, i, j in product(range(60), range(2), range(4)):
        image, x1, y1, x2, y2 = rois[k].tolist()
        window = readable[int(image), :, i, j, pixels(y1, y2, 2, i), pixels(x1, x2, 4, j)]
        if window.numel():
            expected[k, :, i, j] = window.mean((1, 2))
    with cvops.use_backend(backend):
        result = ps_roi_pool(maps.to(device), rois.to(device), (2, 4), 1.0, skip_last)
    assert_matches(result.cpu(), expected)


@every_real_backend
@pytest.mark.parametrize("side", [1, 2, 3, 15])
def test_pool_touches_no_pixel_outside_its_bin(device, backend, side):
    inside = torch.zeros(1, 2, 20, 40, dtype=torch.bool, device=device)
    inside[0, 0, 2 : 2 + side, 3 : 3 + side] = True
    inside[0, 1, 2 : 2 + side, 3 + side : 3 + 2 * side] = True
    maps = torch.where(inside, 5.0, math.nan).requires_grad_()
    rois = maps.new_tensor([[0, 3, 2, 3 + 2 * side, 2 + side]])
    with cvops.use_backend(backend):
        result = ps_roi_pool(maps, rois, (1, 2))
        result.backward(torch.full_like(result, math.nan))
    assert_matches(result, torch.full_like(result, 5))
    assert torch.equal(maps.grad.isnan(), inside)


@every_real_backend
@pytest.mark.parametrize("op", [ps_roi_align, ps_roi_pool])
@pytest.mark.parametrize("corner", [math.nan, math.inf, -math.inf, 2.0**23])
def test_a_wild_box_gives_zeros_and_no_gradient(device, backend, op, corner):
    maps = torch.ones(1, 4, 5, 5, device=device, requires_grad=True)
    with cvops.use_backend(backend):
        result = op(maps, maps.new_tensor([[0, 0, 0, corner, 3]]), 2)
        result.sum().backward()
    assert not result.any()
    assert not maps.grad.any()
