"""Every op, on every backend: registration, torch.compile and CUDA graphs."""

from contextlib import ExitStack
from dataclasses import replace

import pytest
import torch
from support import (
    ON_THE_HOST,
    assert_all_match,
    every_real_backend,
    map_tensors,
    needs_gradients,
    needs_native,
    needs_torch,
    running_on,
    smooth_problem,
)
from torch.autograd import forward_ad

from cvops import use_backend
from cvops.testing import assert_matches, record_kernels, requires_device, results_of

pytestmark = pytest.mark.usefixtures("fresh_compiler")


@every_real_backend
def test_opcheck(record, device, backend):
    if device not in ("cpu", "cuda", "xpu"):
        pytest.skip(f"torch's opcheck does not support {device}")
    args = record.arguments(record.smooth()[0], device)
    calls = {record.op: (*args, backend)}
    if not (record.differentiable and backend == "python"):  # which runs inline
        calls[f"_{record.op}_forward"] = (*args, backend)
    if record.differentiable and backend != "python":
        needs = [i > 0 for i in range(len(record.differentiable))]
        upstream, copies = torch.randn_like(record.function(*args)), map_tensors(torch.clone, args)
        calls[f"_{record.op}_backward"] = (upstream, *copies, needs, backend)
    for i in record.differentiable:
        args[i].requires_grad_()
    for name, arguments in calls.items():
        report = torch.library.opcheck(getattr(torch.ops.cvops, name).default, arguments)
        assert set(report.values()) == {"SUCCESS"}


@every_real_backend
def test_one_whole_graph_serves_every_size(record, device, backend):
    compiler = "inductor" if backend in ("cpu", "cuda") else "aot_eager"
    compiled = torch.compile(record.function, backend=compiler, fullgraph=True, dynamic=True)
    # Or sizes that are equal by chance in the first sample would be taken as one.
    with ExitStack() as settings:
        if hasattr(torch.fx.experimental._config, "use_duck_shape"):
            settings.enter_context(torch.fx.experimental._config.patch(use_duck_shape=False))
            settings.enter_context(torch._dynamo.config.patch(error_on_recompile=True))
        for sample in record.smooth():
            args = record.arguments(sample, device)
            with use_backend(backend), record_kernels() as calls:
                actual = results_of(replace(record, function=compiled), args)
            assert_all_match(actual, results_of(record, args))
            if not record.differentiable:
                assert calls == [(record.op, backend, "forward")]
            elif backend != "python":
                assert calls == [(record.op, backend, "forward"), (record.op, backend, "backward")]


@needs_native
def test_a_compiled_function_follows_use_backend(record):
    args = record.arguments(record.smooth()[0])
    compiled = torch.compile(record.function, backend="aot_eager", fullgraph=True)
    for backend in "cpu", "python", "cpu":
        with running_on(backend):
            compiled(*args)


@needs_torch("2.7", "the compiler cannot enter a context manager written in Python")
def test_use_backend_inside_a_compiled_function(record):
    args = record.arguments(record.smooth()[0])

    @torch.compile(backend="aot_eager", fullgraph=True)
    def forced(*args):
        with use_backend("python"):
            return record.function(*args)

    with record_kernels() as calls:
        result = results_of(replace(record, function=forced), args, gradients=False)
    assert {call.backend for call in calls} == {"python"}
    assert_all_match(result, results_of(record, args, gradients=False))


def by_jvp(function, inputs):
    return torch.func.jvp(function, inputs, inputs)[1]


def by_dual_level(function, inputs):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(
            function(*[forward_ad.make_dual(x, x) for x in inputs])
        ).tangent


@pytest.mark.parametrize("derivative", [by_jvp, by_dual_level])
@needs_gradients
def test_forward_mode_inside_a_compiled_function(record, derivative):
    function, inputs = smooth_problem(record, "cpu")
    inputs = tuple(x.detach() for x in inputs)
    compiled = torch.compile(derivative, backend="aot_eager", fullgraph=True)
    assert_matches(compiled(function, inputs), derivative(function, inputs))


def test_functionalize(record):
    args = record.arguments(record.smooth()[0])
    functional = replace(record, function=torch.func.functionalize(record.function))
    assert_all_match(results_of(functional, args, False), results_of(record, args, False))


@requires_device("cuda")
@needs_native
def test_cuda_graph_replay(record):
    """Capture fails on any synchronisation, and misses work that goes to another stream."""
    if record.sized_by_values or record.op in ON_THE_HOST:
        pytest.skip("it must synchronise")
    for sample in record.samples():
        args = record.arguments(sample, "cuda")
        inputs = [args[i].requires_grad_() for i in record.differentiable_in(args)]

        def step(args=args, inputs=inputs):
            result = record.function(*args)
            gradients = torch.autograd.grad(result, inputs, result.detach()) if inputs else ()
            return [result.detach(), *gradients]

        graph = torch.cuda.CUDAGraph()
        with running_on("cuda"):
            expected = step()
            with torch.cuda.graph(graph):
                replayed = step()
        for tensor in replayed:
            tensor.fill_(torch.nan)
        graph.replay()
        assert_all_match(replayed, expected)
