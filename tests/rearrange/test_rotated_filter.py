import pytest
import torch
from support import every_real_backend, variants_of

from cvops import active_rotated_filter


@every_real_backend
@pytest.mark.parametrize("taps", [1, 2, 7, 8, 9, 15, 16, 17])
def test_each_tap_goes_to_its_place_and_nowhere_else(tensor, backend, taps):
    places = torch.rand(taps, 5).argsort(0)
    filters = torch.randint(-9, 9, (3, 21, 1, 1, taps)).float()
    upstream = torch.randint(-9, 9, (3, 5, 21, taps)).float()
    upstream[1, 2, 3, 0] = filters[2, 4, 0, 0, -1] = torch.inf
    index = places.T[:, None].expand_as(upstream)
    turned = torch.empty_like(upstream).scatter(
        3, index, filters.view(3, 1, 21, taps).expand_as(index)
    )
    for _ in variants_of(backend):
        leaf = tensor(filters).requires_grad_()
        result = active_rotated_filter(leaf, tensor(places.view(1, 1, taps, 5) + 1, torch.int32))
        result.backward(tensor(upstream).view_as(result))
        assert torch.equal(result.cpu().view_as(turned), turned)
        assert torch.equal(leaf.grad.cpu().view(3, 21, taps), upstream.gather(3, index).sum(1))
