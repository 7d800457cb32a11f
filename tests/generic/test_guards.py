"""Every op, through torch.ops: a mistake that no record foresaw stops short of the kernels."""

import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from mistakes import absurd, malformed, reshaped, resized, variations
from support import (
    TESTS,
    every_real_backend,
    map_tensors,
    one_of_each_kind,
    only_if,
    running_on,
    runs_on,
)

from cvops.registry import backends, operators
from cvops.testing import check_parity, op_records, record_kernels, results_of


def entrances(record, backend, upstream):
    """The op's three operators, as functions of its arguments."""
    ops, given = torch.ops.cvops, record.smooth()[0].args
    needs = [given[i] is not None for i in record.differentiable]
    yield lambda *args: getattr(ops, record.op)(*args, backend)
    if backend != "python" or not needs:
        yield lambda *args: getattr(ops, f"_{record.op}_forward")(*args, backend)
    if backend != "python" and needs:
        yield lambda *args: getattr(ops, f"_{record.op}_backward")(upstream, *args, needs, backend)


def is_refused(record, function, args):
    with record_kernels() as calls:
        try:
            function(*args)
        except ValueError as error:
            assert str(error).startswith(f"{record.op}: ")
            assert not calls
            return True
    return False


@every_real_backend
@one_of_each_kind
def test_malformed_tensors_are_refused(record, device, backend):
    good = record.arguments(record.smooth()[0], device)
    upstream = record.function(*good)
    several = sum(isinstance(arg, torch.Tensor) for arg in good) > 1
    for function in entrances(record, backend, upstream):
        assert not is_refused(record, function, good)
        for args in variations(good, malformed):
            if several or args[0].device == good[0].device:
                assert is_refused(record, function, args)
    if record.differentiable and backend != "python":
        for bad in *malformed(upstream), *reshaped(upstream):
            *_, backward = entrances(record, backend, bad)
            assert is_refused(record, backward, good)


@every_real_backend
@only_if(lambda record, backend, slow: slow or backend != "python" or not runs_on(record, "cpu"))
def test_a_changed_shape_is_refused_or_computed_rightly(record, device, backend):
    good = record.arguments(record.smooth()[0], device)
    public, *opaque = entrances(record, backend, record.function(*good))
    refusals = 0
    for args in *variations(good, reshaped), *variations(good, resized, tuple):
        if is_refused(record, public, args):
            refusals += 1
            assert all(is_refused(record, function, args) for function in opaque)
        elif not is_refused(record, public_on_the_cpu(record), args):  # for a bad value
            check_parity(record, args, backend)
    assert refusals


def public_on_the_cpu(record):
    return lambda *args: record.function(*map_tensors(torch.Tensor.cpu, args))


def try_absurd_options():
    """Some are harmless, such as a limit on the boxes kept. The rest must be refused by name."""
    import resource

    held = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (held + 2**30, held + 2**30))
    resource.setrlimit(resource.RLIMIT_CPU, (120, 120))
    for op, record in op_records().items():
        good = record.arguments(record.smooth()[0])
        direct = replace(record, function=getattr(torch.ops.cvops, op))
        for args in variations(good, absurd, (int, float, tuple)):
            (changed,) = (i for i, (a, b) in enumerate(zip(args, good)) if a is not b)
            name = operators()[op].argument_names[changed]
            print(op, name, args[changed], flush=True)
            for backend in (each for each in ("cpu", "python") if op in backends()[each].kernels):
                try:
                    with running_on(backend):
                        results_of(direct, args)
                except ValueError as error:
                    assert name in str(error)
                except RuntimeError as error:  # a dense grid may truly be that large
                    assert op == "sparse_to_dense" and "allocate" in str(error)


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits on memory")
def test_absurd_options_under_a_cap_on_memory_and_time(run_python):
    program = f"import {__name__}; {__name__}.try_absurd_options()"
    report = run_python(
        program, path=[TESTS, Path(__file__).parent], CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1"
    )
    assert "roi_align sampling_ratio 1000000000" in report.stdout
