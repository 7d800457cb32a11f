"""Every op: from several threads, in worker processes, and on a side stream."""

import ctypes
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier

import pytest
import torch
from support import (
    TESTS,
    assert_all_match,
    every_gpu_kernel,
    every_real_backend,
    largest_sample,
    map_tensors,
    one_of_each_kind,
    running_on,
    slow,
)
from torch.utils.data import DataLoader

from cvops import use_backend
from cvops.testing import op_records, record_kernels, results_of

THREADS = 4


@every_real_backend
@one_of_each_kind
def test_several_threads_at_once(record, samples, device, backend):
    calls = [record.arguments(sample, device) for sample in samples]
    start = Barrier(THREADS)

    def results(thread):
        """Each thread is at another sample, so that shared scratch would show."""
        order = [(thread + i) % len(calls) for i in range(len(calls))]
        start.wait()
        with use_backend(backend):
            return {i: results_of(record, calls[i]) for i in order}

    with running_on(backend), ThreadPoolExecutor(THREADS) as pool:
        expected = [results_of(record, args) for args in calls]
        for by_sample in pool.map(results, range(THREADS)):
            for i, actual in by_sample.items():
                assert_all_match(actual, expected[i])


class EveryOp:
    """A data set whose items are the ops' results, large enough to be shared among threads."""

    def __len__(self):
        return len(op_records())

    def __getitem__(self, index):
        record = list(op_records().values())[index]
        with record_kernels() as calls:
            results = results_of(record, record.arguments(largest_sample(record)))
        return {name: each.detach() for name, each in results.items()}, calls[0].backend


def use_two_threads(worker=None):
    torch.set_num_threads(2)


def compare_workers_with_their_parent(method, settings):
    use_two_threads()
    data = EveryOp()
    expected = [data[i] for i in range(len(data))]
    assert "cpu" in [backend for _, backend in expected]
    for prepare in [None, use_two_threads][:settings]:
        options = {"multiprocessing_context": method, "worker_init_fn": prepare, "timeout": 90}
        loader = DataLoader(data, batch_size=None, num_workers=1, **options)
        for (results, backend), (wanted, wanted_backend) in zip(loader, expected, strict=True):
            assert backend == wanted_backend
            assert_all_match(results, wanted)


# Windows cannot fork, and macOS' own libraries do not survive a fork.
START_METHODS = (
    ["fork", pytest.param("spawn", marks=slow)] if sys.platform == "linux" else ["spawn"]
)


def can_pause_openmp():
    """With older OpenMP, as in torch 2.4's wheel, torch's own ops hang on a fork's threads."""
    return hasattr(ctypes.CDLL(torch._C.__file__), "omp_pause_resource_all")


@pytest.mark.parametrize("method", START_METHODS)
def test_data_loader_workers(method, run_python):
    """In a child with a time limit: OpenMP hangs in a fork whose parent still has its threads."""
    arguments = method, 2 if method == "spawn" or can_pause_openmp() else 1
    program = f"import {__name__}; {__name__}.compare_workers_with_their_parent{arguments}"
    # torch refuses a backward pass in the fork of a process that has threads for a GPU's.
    run_python(program, path=[TESTS, Path(__file__).parent], CUDA_VISIBLE_DEVICES="")


@every_gpu_kernel
def test_input_produced_late_on_a_side_stream_of_cuda(record, backend):
    args = record.arguments(record.smooth()[0], "cuda")
    graded = record.differentiable_in(args)

    def step(args):
        inputs = [args[i].requires_grad_() for i in graded]
        result = record.function(*args)
        if not graded:
            return result if isinstance(result, tuple) else [result]
        return [result, *torch.autograd.grad(result, inputs, result.detach())]

    late = map_tensors(torch.zeros_like, args)
    with running_on(backend):
        expected = step(args)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(50_000_000)
            for target, source in zip(late, args):
                if isinstance(source, torch.Tensor):
                    target.copy_(source.detach())
            actual = step(late)
    torch.cuda.synchronize()
    assert_all_match(actual, expected)
