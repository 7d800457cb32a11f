"""Parameters and helpers that the test modules share."""

from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from cvops import use_backend
from cvops.backends import cpu
from cvops.backends.triton.core.launch import dtype_refusal
from cvops.registry import backends
from cvops.testing import (
    DEVICE_TYPES,
    assert_matches,
    backend_params,
    device_params,
    op_records,
    record_kernels,
    requires_device,
    why_unavailable,
)
from cvops.testing.devices import float_dtypes

TESTS = Path(__file__).parent
ROOT = TESTS.parent

# CUDA's cases are generated even without a GPU, so that conftest.py can count those that did not
# run. Any other absent device shows only in core/test_devices.py, with the reason.
DEVICES = [each for each in DEVICE_TYPES if each == "cuda" or why_unavailable(each) is None]
REAL_DEVICES = [each for each in DEVICES if each != "lazy"]
RECORDS = {op: replace(x, samples=cache(x.samples)) for op, x in op_records().items()}
TRITON_FAMILIES = sorted({x.parent.name for x in ROOT.glob("backends/triton/*/*.py")} - {"core"})

slow = pytest.mark.slow
every_backend = pytest.mark.parametrize(("device", "backend"), backend_params(DEVICES))
every_real_backend = pytest.mark.parametrize(("device", "backend"), backend_params(REAL_DEVICES))
every_real_device = pytest.mark.parametrize("device", device_params(REAL_DEVICES))
every_dtype = pytest.mark.parametrize("dtype", float_dtypes("cpu"), ids=str)
# The registry's behaviour, which is tried on one op of each kind, and with --slow on all.
one_of_each_kind = pytest.mark.one_of_each_kind


def only_if(condition):
    """Keeps a test's cases for which `condition`, of some of its parameters or `slow`, holds."""
    return pytest.mark.only_if.with_args(condition)


def runs_on(record, backend):
    return record.op in backends()[backend].kernels


def is_not_the_reference(device, backend):
    return (device, backend) != ("cpu", "python")


needs_gradients = only_if(lambda record: record.differentiable)
needs_native = only_if(lambda record: runs_on(record, "cpu"))
every_gpu_kernel = pytest.mark.parametrize(
    "backend", [pytest.param(x, marks=requires_device("cuda")) for x in ("cuda", "triton")]
)


def dtypes_of(device, backend):
    """The float dtypes that the device has and the backend takes."""
    dtypes = float_dtypes(device)
    return [x for x in dtypes if backend != "triton" or not dtype_refusal(torch.empty(0, dtype=x))]


def triton_refuses(record, sample, backend):
    """Whether that is the backend, and the sample is beyond its limits, as a volume is."""
    refuse = backend == "triton" and backends()[backend].kernels[record.op].refuse
    return bool(refuse and refuse(*record.arguments(sample)))


def samples_for(record, backend):
    return some(x for x in record.samples() if not triton_refuses(record, x, backend))


def kind_of(record):
    """All that takes an op another way through the registry."""
    kernel = backends()["cpu"].kernels.get(record.op)
    traits = record.differentiable, record.sized_by_values, record.bad_values is not tuple
    return *map(bool, traits), bool(kernel), bool(kernel and kernel.double_backward)


def some(cases):
    """For a loop that must not pass by being empty."""
    cases = list(cases)
    assert cases
    return cases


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


def variants_of(backend, dtype=torch.float32):
    """Puts each instruction set of the CPU backend in use, in turn. float64 has only one."""
    if backend != "cpu" or dtype == torch.float64:
        yield backend
        return
    for isa in cpu.instruction_sets():
        chosen = partial(cpu.library_for, isa)
        with mock.patch.multiple(cpu, library=chosen, library_for_brief_calls=chosen):
            assert cpu.backend.describe()["instruction set"].startswith(isa)
            yield isa


@contextmanager
def on_threads(count):
    previous = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(previous)


class NoFloat64(TorchDispatchMode):
    """Plays a device without float64, by refusing every such tensor as MPS does."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        results = operator(*args, **kwargs or {})
        if any(getattr(x, "dtype", None) == torch.float64 for x in tree_leaves((args, results))):
            raise TypeError(f"{operator} needs float64")
        return results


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
    for got, wanted in some(zip(actual, expected, strict=True)):
        assert_matches(got, wanted, slack=slack)


def reversed_axes(x):
    axes = list(reversed(range(x.dim())))
    return x.permute(axes).contiguous().permute(axes)


def every_other_element(x):
    return torch.stack([x, x + 1], -1)[..., 0]


def misaligned(x):
    return torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape)


def lazily_negated(x):
    return x if x.dtype == torch.bool else torch._neg_view(-x)


LAYOUTS = reversed_axes, every_other_element, misaligned, lazily_negated
