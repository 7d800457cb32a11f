import pytest
import torch

from cvops.backends.common.core.memory import new_output

SHAPES = pytest.mark.parametrize("shape", [(2, 3, 4, 5), (2, 8, 512, 513)], ids=["small", "large"])


@SHAPES
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_an_output_is_as_torch_would_make_it(shape, layout):
    output = new_output(torch.ones(1, dtype=torch.half), shape, layout)
    expected = torch.empty(shape, dtype=torch.half, memory_format=layout)
    assert (output.shape, output.stride()) == (expected.shape, expected.stride())
    assert (output.dtype, output.data_ptr() % 64, output._base) == (torch.half, 0, None)
    assert output.resize_(2 * output.numel()).numel() == 2 * expected.numel()


@SHAPES
def test_deterministic_mode_fills_it_with_nan(shape, deterministic):
    assert new_output(torch.ones(1), shape).isnan().all()
