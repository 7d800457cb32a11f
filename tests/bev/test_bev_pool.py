"""Bird's-eye pooling against the dense product that it avoids."""

import pytest
import torch
from support import assert_all_match, every_real_backend, running_on

from cvops import bev_pool
from cvops.tools.timing import peak_mib


def frustums(images, depths, pixels, channels, cells, device):
    """Returns the op's arguments for every pixel at every depth, a fifth of them off the grid."""
    seeded = torch.Generator().manual_seed(0)
    features = torch.randn(images, pixels, channels, generator=seeded)
    depth = torch.rand(images, depths, pixels, generator=seeded)
    rows = torch.arange(images * pixels).view(images, 1, pixels).expand_as(depth).flatten()
    targets = torch.randint(-cells // 4, cells, (depth.numel(),), generator=seeded)
    floats = (each.to(device).requires_grad_() for each in (features, depth))
    return *floats, *(x.to(device) for x in (rows, torch.arange(depth.numel()), targets)), cells


@every_real_backend
@pytest.mark.parametrize("is_deterministic", [False, True])  # CUDA has a kernel for each.
@pytest.mark.parametrize(("channels", "cells"), [(12, 20), (3, 1)])
def test_it_equals_lifting_and_splatting(
    device, backend, is_deterministic, channels, cells, request
):
    if is_deterministic:
        request.getfixturevalue("deterministic")
    features, depth, _, _, targets, _ = args = frustums(2, 11, 30, channels, cells, device)
    lifted = (depth[..., None] * features[:, None]).flatten(0, 2)
    membership = torch.arange(cells, device=device)[:, None] == targets
    expected = (membership[..., None] * lifted).sum(1)
    with running_on(backend):
        actual = bev_pool(*args)
        upstream = torch.randn_like(actual)
        gradients = torch.autograd.grad(actual, (features, depth), upstream)
    assert_all_match(
        [actual, *gradients],
        [expected, *torch.autograd.grad(expected, (features, depth), upstream)],
    )


@every_real_backend
def test_a_dropped_point_may_have_nan_or_any_indices(device, backend):
    features = torch.tensor([[2.0], [torch.nan]], device=device, requires_grad=True)
    depth = torch.tensor([3.0, torch.inf], device=device, requires_grad=True)
    indices = torch.tensor([[0, 1, 0, -1], [0, 0, 1, 2**40], [1, -1, 2, -1]], device=device)
    with running_on(backend):
        pooled = bev_pool(features, depth, *indices, 2)
        pooled.sum().backward()
    assert pooled.tolist() == [[0], [6]]
    assert features.grad.tolist() == [[3], [0]] and depth.grad.tolist() == [2, 0]


@every_real_backend
def test_the_products_are_never_stored(device, backend):
    if backend == "python":
        pytest.skip("the readable definition stores them")
    args = frustums(1, 64, 1024, 256, 512, device)  # The products would take 64 MiB.
    with running_on(backend):
        peak = peak_mib(lambda: bev_pool(*args).sum().backward(), torch.device(device))
    if peak is None:
        pytest.skip("memory is measured on CUDA, and with glibc on Linux")
    assert peak < 16
