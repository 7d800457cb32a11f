"""Every op, with each axis in turn the long one, and at each limit: results, and scratch."""

import pytest
import torch
from support import (
    every_real_backend,
    is_not_the_reference,
    on_threads,
    only_if,
    running_on,
    runs_on,
    skip_without,
    slow,
    triton_refuses,
)

from cvops import BackendError, explain, use_backend
from cvops.testing import Beyond, assert_matches, results_of
from cvops.testing.compare import _reference
from cvops.tools.timing import peak_mib

# Rounding errors of a sum grow as the root of its terms, of which these have up to 2^20.
SLACK_IN_ULPS = 2**10
# Scratch may be so many times all the tensors of a step, plus so much for pages and threads.
TIMES_THE_TENSORS, SPARE_MIB = 4, 24


def is_declined(record, args, backend):
    with use_backend(backend):
        return explain(record.function, *args).backend is None


def test_it_has_extreme_samples(record):
    assert next(iter(record.extreme()))


@every_real_backend
@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.float64, marks=slow)], ids=str)
@only_if(
    lambda record, device, backend: (
        is_not_the_reference(device, backend) and runs_on(record, device) == (backend != "python")
    )
)
def test_results(record, device, backend, dtype):
    skip_without(dtype, device)
    for sample in record.extreme():
        if triton_refuses(record, sample, backend):
            continue
        args = record.arguments(sample, device, dtype)
        if isinstance(sample, Beyond) and is_declined(record, args, backend):
            with use_backend(backend), pytest.raises(BackendError, match="it takes"):
                record.function(*args)
            assert explain(record.function, *args).backend in ("triton", "python")
            continue
        with running_on(backend):
            results = results_of(record, args)
        for name, expected in _reference(record, args).items():
            slack = SLACK_IN_ULPS * torch.finfo(dtype).eps
            terms = 1 if name == "offset" else 0  # its gradient sums slopes, which cancel
            assert_matches(results[name], expected, f"{sample.name}, {name}", slack, terms)


@every_real_backend
@only_if(lambda device, backend: backend in (device, "triton"))
def test_scratch_follows_the_tensors_and_not_the_threads(record, device, backend):
    excess = {}
    for sample in record.extreme():
        if isinstance(sample, Beyond) or triton_refuses(record, sample, backend):
            continue
        args = record.arguments(sample, device)
        with running_on(backend), on_threads(8):
            tensors = [*args, *results_of(record, args).values()]
            peak = peak_mib(lambda args=args: results_of(record, args), torch.device(device))
        if peak is None:
            pytest.skip("memory is measured on CUDA, and with glibc on Linux")
        size = sum(x.nbytes for x in tensors if isinstance(x, torch.Tensor)) / 2**20
        if peak > TIMES_THE_TENSORS * size + SPARE_MIB:
            excess[sample.name] = f"{peak:.0f} MiB for {size:.1f}"
    assert not excess
