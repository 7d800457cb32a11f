"""The Python backend on a device that has no float64, as MPS and NPUs are.

polygons/test_double_words.py has the shapes that are hard for float32.
"""

import math
from unittest import mock

import pytest
import torch
from support import NoFloat64, every_real_device, running_on, skip_without

import cvops
from cvops.backends.python.core import _fused, _wide
from cvops.testing import assert_matches, results_of

pytestmark = every_real_device


def test_the_mode_refuses_float64(device):
    with NoFloat64(), pytest.raises(TypeError, match="needs float64"):
        torch.ones(1, device=device).double()


def test_every_op(record, device, request):
    """Under a mode a backward pass takes the definition, so the eager form is asked for too."""
    samples = record.samples() if request.config.option.slow else record.smooth()[:1]
    for sample in samples:
        args = record.arguments(sample, device)
        with running_on("python"):
            expected = results_of(record, args)
            for is_plain in [False, True] if record.differentiable else [False]:
                with NoFloat64(), mock.patch.object(_fused, "is_plain", return_value=is_plain):
                    actual = results_of(record, args)
                for name, result in actual.items():
                    assert_matches(result, expected[name], f"{sample.name}, {name}")


def test_sines_of_any_angle_are_as_accurate(device):
    skip_without(torch.float64, device)
    angles = torch.randn(2000, device=device) * 2 ** torch.linspace(-40, 125, 2000, device=device)
    angles[:9] = torch.arange(-4, 5) * (math.pi / 2)
    with NoFloat64():
        results = _wide.cos_and_sin(_wide.wide(angles))
    for result, expected in zip(results, _wide.cos_and_sin(angles.double())):
        assert (result.high.double() + result.low - expected).abs().max() < 2**-42


@pytest.mark.parametrize("count", [1000, 100_000])
def test_a_sum_is_rounded_once(device, count):
    values = torch.stack([5.4e6 + torch.rand(count) * 4, torch.randn(count), torch.ones(count)], 1)
    values[0, 2] = math.inf
    cells = torch.zeros(count, 1, dtype=torch.int32, device=device)
    for kind, exact in ("mean", values.double().mean(0)), ("sum", values.double().sum(0)):
        with running_on("python"), NoFloat64():
            result = cvops.dynamic_scatter(values.to(device), cells, kind)[0]
        assert result[0].tolist() == exact.float().tolist()
