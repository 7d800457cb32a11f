"""The CPU's vector code on every instruction set: conversions, and each shape of block and tile.

Small integers make every sum exact, so the results must equal the Python backend's.
"""

import pytest
import torch
from support import running_on, variants_of

import cvops

SIXTEEN_BITS = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
# With four lanes, these give every partial vector, and blocks of 1, 2, 3, 4, 8 and 16 vectors.
WIDTHS = 1, 2, 3, 4, 6, 8, 13, 16, 23, 32, 61, 100


def every_value(dtype):
    return torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)


def integers(*shape, dtype=torch.float32):
    return torch.randint(-2, 3, shape).to(dtype)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def assert_exact(function, *inputs):
    """Compares the result and the gradients of all inputs with the Python backend's."""

    def results(backend, dtype):
        leaves = [each.to(dtype, copy=True).requires_grad_() for each in inputs]
        with running_on(backend):
            result = function(*leaves)
            grad = (torch.arange(result.numel()) % 3 - 1).to(dtype).view(result.shape)
            return [result, *torch.autograd.grad(result, leaves, grad)]

    expected = [each.to(inputs[0].dtype) for each in results("python", torch.float32)]
    for _ in variants_of("cpu"):
        assert_equal(results("cpu", inputs[0].dtype), expected)


@SIXTEEN_BITS
def test_every_16_bit_value_and_every_tie_converts_as_in_torch(dtype):
    """The input is decoded, and the sum with a float32 bias is encoded."""
    values = every_value(dtype)
    ties = ((values[:-1].double() + values[1:].double()) / 2).float()
    beside = [(ties.view(torch.int32) + ulps).view(torch.float32) for ulps in (-1, 1)]
    bias = torch.cat([ties, *beside, torch.tensor([65519.996, 65520, 3.4e38, -3.4e38, 1e-45])])
    for _ in variants_of("cpu"):
        with running_on("cpu"):
            assert_equal(cvops.bias_act(values[None]), values[None])
            rounded = cvops.bias_act(torch.zeros(1, len(bias), dtype=dtype), bias)
        assert_equal(rounded[0], bias.to(dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_rows_of_any_width(dtype):
    taps = torch.tensor([[1.0, 2], [-1, 1]])
    for width in WIDTHS:
        maps = integers(1, 2, 3, width + 1, dtype=dtype)
        assert_exact(lambda x: cvops.upfirdn2d(x, taps), maps)


def test_attention_with_any_number_of_channels():
    shapes, starts = torch.tensor([[4, 4]]), torch.tensor([0])

    def attend(value, locations, weights):
        return cvops.ms_deform_attn(value, shapes, starts, locations, weights)

    for channels in WIDTHS:
        locations = torch.randint(8, (1, 9, 1, 1, 2, 2)) / 8 + 1 / 16
        assert_exact(attend, integers(1, 16, 1, channels), locations, integers(1, 9, 1, 1, 2))


def test_matrix_tiles_of_every_shape():
    for pixels, (inputs, outputs) in enumerate(zip(WIDTHS, reversed(WIDTHS)), 1):
        offset, weight = integers(1, 2, 1, pixels) / 2 + 0.25, integers(outputs, inputs, 1, 1)
        assert_exact(cvops.deform_conv2d, integers(1, inputs, 1, pixels), offset, weight)
