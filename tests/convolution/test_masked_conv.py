import pytest
import torch
import torch.nn.functional as F
from support import every_real_backend, only_if

from cvops import MaskedConv2d, masked_conv2d
from cvops.registry.checks import FLOAT_DTYPES, INTEGER_DTYPES
from cvops.testing import assert_matches
from cvops.tools.timing import peak_mib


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


@every_real_backend
@pytest.mark.parametrize("dtype", [*FLOAT_DTYPES, *INTEGER_DTYPES], ids=str)
def test_only_values_above_zero_select(tensor, dtype):
    if dtype.is_floating_point:
        tiny = torch.finfo(dtype).tiny
        values = [-torch.inf, -tiny, -0.0, 0, torch.nan, -torch.nan, tiny, 1, torch.inf]
    else:
        values = [torch.iinfo(dtype).min, 0, 1, torch.iinfo(dtype).max]
    features, weight = tensor(torch.ones(1, 1, 1, len(values))), tensor(torch.ones(1, 1, 1, 1))
    mask = torch.tensor([[values]], dtype=dtype, device=features.device)
    found = masked_conv2d(features, mask, weight, None)
    assert found.flatten().tolist() == [x > 0 for x in values]


@pytest.mark.parametrize("option", ["stride", "dilation", "groups"])
def test_options_that_a_mask_rules_out(option):
    with pytest.raises(ValueError, match="expected"):
        MaskedConv2d(2, 2, 1, **{option: 2})(torch.ones(1, 2, 4, 4), torch.ones(1, 4, 4))


@every_real_backend
@only_if(lambda device, backend: backend == device)
def test_a_large_table_is_made_in_pieces(tensor):
    """Even the half of the pixels that the mask keeps need more than 2^22 entries."""
    sizes = (2, 1, 359, 363), (2, 1, 7, 5), (2,)
    inputs, mask = (
        [tensor(torch.randn(x)).requires_grad_() for x in sizes],
        tensor(torch.randn(2, 357, 361)),
    )
    found = masked_conv2d(inputs[0], mask, *inputs[1:], (2, 1))
    expected = F.conv2d(*(x.double() for x in inputs), padding=(2, 1)).float() * (mask[:, None] > 0)
    for pair in zip(*([y, *torch.autograd.grad(y.sin().sum(), inputs)] for y in (found, expected))):
        assert_matches(*pair)


@every_real_backend
@only_if(lambda device, backend: backend == device)
def test_scratch_does_not_grow_with_the_taps_of_unwanted_pixels(tensor, device):
    image, weight = (
        tensor(torch.rand(1, 1, 1500, 1500)).requires_grad_(),
        tensor(torch.rand(1, 1, 9, 9)),
    )
    mask, weight = tensor(torch.rand(1, 1500, 1500) < 1e-4, torch.bool), weight.requires_grad_()
    peak = peak_mib(
        lambda: masked_conv2d(image, mask, weight, None, 4).sum().backward(), image.device
    )
    if peak is None:
        pytest.skip("memory is measured on CUDA, and with glibc on Linux")
    assert peak * 2**20 < 24 * image.nbytes
