import pytest
import torch
import torch.nn.functional as F
from support import every_real_backend, only_if

from cvops import MaskedConv2d, masked_conv2d
from cvops.testing import assert_matches


def test_masked_convolution_is_convolution_where_the_mask_is_positive():
    layer, input, mask = (
        MaskedConv2d(3, 4, (3, 5), padding=(1, 2)),
        torch.randn(2, 3, 6, 7),
        torch.randn(2, 6, 7),
    )
    assert_matches(layer(input, mask), layer(input) * (mask[:, None] > 0))
    assert not layer(input * torch.nan, mask * 0).any()


@every_real_backend
@only_if(lambda device, backend: backend == device)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("trained", [(0, 1, 2), (0,), (1,), (2,)], ids=str)
def test_a_few_pixels_of_large_maps(tensor, deterministic, dtype, layout, trained):
    """In deterministic mode, the rows that no pixel was copied to hold NaN."""
    mask = torch.rand(2, 37, 41) < 0.02
    mask[0, :2, :2], mask[0, -1, -1], mask[1, 0, 0] = False, True, True
    sizes = (2, 69, 37, 41), (67, 69, 3, 3), (67,), (2, 67, 37, 41)
    *exact, upstream = [torch.randn(size).half().double() for size in sizes]
    expected = F.conv2d(*(x.requires_grad_() for x in exact), padding=1) * mask[:, None]
    expected.backward(upstream)

    given = [tensor(x.detach(), dtype) for x in exact]
    given[0] = given[0].contiguous(memory_format=layout)
    leaves = [given[i].requires_grad_() for i in trained]
    result = masked_conv2d(given[0], tensor(mask), *given[1:], 1)
    assert_matches(result, expected.to(dtype))
    spoilt = tensor(upstream.where(mask[:, None], torch.nan), dtype)
    gradients = torch.autograd.grad(result, leaves, spoilt.contiguous(memory_format=layout))
    for i, gradient in zip(trained, gradients):
        assert_matches(gradient, exact[i].grad.to(dtype))


@pytest.mark.parametrize("option", ["stride", "dilation", "groups"])
def test_options_that_a_mask_rules_out(option):
    with pytest.raises(ValueError, match="expected"):
        MaskedConv2d(2, 2, 1, **{option: 2})(torch.ones(1, 2, 4, 4), torch.ones(1, 4, 4))
