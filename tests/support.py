"""Parameters and helpers that the test modules share."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch

from cvops import use_backend
from cvops.backends import cpu
from cvops.testing import (
    DEVICE_TYPES,
    assert_matches,
    backend_params,
    device_params,
    record_kernels,
)
from cvops.testing.devices import float_dtypes

REAL_DEVICES = [each for each in DEVICE_TYPES if each != "lazy"]
ON_THE_HOST = "soft_nms", "nms_match"
PYTHON_ONLY = "carafe", "masked_conv2d"

needs_gradients, needs_native = pytest.mark.needs_gradients, pytest.mark.needs_native
every_backend = pytest.mark.parametrize(("device", "backend"), backend_params())
every_real_backend = pytest.mark.parametrize(("device", "backend"), backend_params(REAL_DEVICES))
every_real_device = pytest.mark.parametrize("device", device_params(REAL_DEVICES))
every_dtype = pytest.mark.parametrize("dtype", float_dtypes("cpu"), ids=str)


def needs_torch(version, reason):
    return pytest.mark.skipif(
        torch.__version__ < version, reason=f"needs torch {version}: in older releases {reason}"
    )


def skip_without(dtype, device):
    if dtype.is_floating_point and dtype not in float_dtypes(device):
        pytest.skip(f"{device} has no {dtype}")


@contextmanager
def running_on(backend):
    """Forces a backend, and proves that its kernels ran and no others."""
    with use_backend(backend), record_kernels() as calls:
        yield calls
    assert {call.backend for call in calls} == {backend}


def variants_of(backend):
    """Puts each instruction set of the CPU backend in use, in turn."""
    if backend != "cpu":
        yield backend
        return
    for isa in cpu.instruction_sets():
        with mock.patch.object(cpu, "_module", lambda isa=isa: cpu._module_for(isa)):
            assert cpu.backend.describe()["instruction set"].startswith(isa)
            yield isa


def map_tensors(function, args):
    return [function(arg) if isinstance(arg, torch.Tensor) else arg for arg in args]


def elements_in(args):
    return max(arg.numel() for arg in args if isinstance(arg, torch.Tensor))


def largest_sample(record):
    return max(record.samples(), key=lambda sample: elements_in(sample.args))


def split_inputs(record, args):
    """The op as a function of its differentiable arguments alone, and those as leaves."""
    graded = record.differentiable_in(args)

    def function(*inputs):
        replaced = dict(zip(graded, inputs))
        return record.function(*(replaced.get(i, arg) for i, arg in enumerate(args)))

    return function, tuple(args[i].detach().requires_grad_() for i in graded)


def smooth_problem(record, device, dtype=torch.float64):
    skip_without(dtype, device)
    return split_inputs(record, record.arguments(record.smooth()[0], device, dtype))


def assert_all_match(actual, expected, slack=0):
    if isinstance(actual, dict):
        actual, expected = actual.values(), expected.values()
    for got, wanted in zip(actual, expected, strict=True):
        assert_matches(got, wanted, slack=slack)


def reversed_axes(x):
    axes = list(reversed(range(x.dim())))
    return x.permute(axes).contiguous().permute(axes)


def every_other_element(x):
    return torch.stack([x, x + 1], -1)[..., 0]


def misaligned(x):
    return torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape)


def lazily_negated(x):
    return torch._neg_view(-x)


LAYOUTS = reversed_axes, every_other_element, misaligned, lazily_negated
