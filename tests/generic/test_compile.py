"""Every op, on every backend: registration, torch.compile and CUDA graphs."""

from contextlib import ExitStack
from dataclasses import replace

import pytest
import torch
from support import (
    assert_all_match,
    every_gpu_kernel,
    every_real_backend,
    map_tensors,
    needs_gradients,
    needs_native,
    needs_torch,
    one_of_each_kind,
    only_if,
    running_on,
    runs_on,
    slow,
    smooth_problem,
    some,
)
from torch.autograd import forward_ad

from cvops import use_backend
from cvops.registry.declaration import as_tuple
from cvops.testing import assert_matches, record_kernels, results_of

pytestmark = pytest.mark.usefixtures("fresh_compiler")


def is_default(record, device, backend):
    return backend != "python" or not runs_on(record, "cpu")


OPCHECKS = (
    "test_schema",
    "test_autograd_registration",
    "test_faketensor",
    "test_aot_dispatch_dynamic",
)


@every_real_backend
@only_if(lambda device: device in ("cpu", "cuda", "xpu"))  # as does torch's opcheck
@only_if(lambda record, device, backend, slow: slow or is_default(record, device, backend))
def test_opcheck(record, device, backend, request):
    args = record.arguments(record.smooth()[0], device)
    is_thorough = request.config.option.slow
    # The public operator is the opaque forward one, or else the Python backend inline.
    calls = {record.op: (*args, backend)}
    if is_thorough and not (record.differentiable and backend == "python"):
        calls[f"_{record.op}_forward"] = (*args, backend)
    if record.differentiable and backend != "python":
        needs = [i > 0 and args[i] is not None for i in record.differentiable]
        upstream, copies = torch.randn_like(record.function(*args)), map_tensors(torch.clone, args)
        calls[f"_{record.op}_backward"] = (upstream, *copies, needs, backend)
    for i in record.differentiable_in(args):
        args[i].requires_grad_()
    for name, arguments in calls.items():
        # Compiling the backward operator's own gradient takes longer than all the rest.
        checks = OPCHECKS if is_thorough or name == record.op else OPCHECKS[:-1]
        operator = getattr(torch.ops.cvops, name).default
        report = torch.library.opcheck(operator, arguments, test_utils=checks)
        assert set(report.values()) == {"SUCCESS"}


@every_real_backend
@only_if(lambda record, device, backend, slow: slow or is_default(record, device, backend))
@one_of_each_kind
def test_one_whole_graph_serves_every_size(record, device, backend, request):
    compiler = (
        "inductor" if backend in ("cpu", "cuda") and request.config.option.slow else "aot_eager"
    )
    compiled = torch.compile(record.function, backend=compiler, fullgraph=True, dynamic=True)
    # Or sizes that are equal by chance in the first sample would be taken as one.
    with ExitStack() as settings:
        if hasattr(torch.fx.experimental._config, "use_duck_shape"):
            settings.enter_context(torch.fx.experimental._config.patch(use_duck_shape=False))
            settings.enter_context(torch._dynamo.config.patch(error_on_recompile=True))
        for sample in some(record.smooth()):
            args = record.arguments(sample, device)
            with use_backend(backend), record_kernels() as calls:
                actual = results_of(replace(record, function=compiled), args)
            assert_all_match(actual, results_of(record, args))
            if not record.differentiable:
                assert calls == [(record.op, backend, "forward")]
            elif backend != "python":
                assert calls == [(record.op, backend, "forward"), (record.op, backend, "backward")]


@needs_native
@one_of_each_kind
def test_a_compiled_function_follows_use_backend(record):
    args = record.arguments(record.smooth()[0])
    compiled = torch.compile(record.function, backend="aot_eager", fullgraph=True)
    for backend in "cpu", "python", "cpu":
        with running_on(backend):
            compiled(*args)


@needs_torch("2.7", "the compiler cannot enter a context manager written in Python")
@one_of_each_kind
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
@one_of_each_kind
@slow
def test_forward_mode_inside_a_compiled_function(record, derivative):
    function, inputs = smooth_problem(record, "cpu")
    inputs = tuple(x.detach() for x in inputs)
    compiled = torch.compile(derivative, backend="aot_eager", fullgraph=True)
    assert_matches(compiled(function, inputs), derivative(function, inputs))


@one_of_each_kind
def test_functionalize(record):
    args = record.arguments(record.smooth()[0])
    functional = replace(record, function=torch.func.functionalize(record.function))
    assert_all_match(results_of(functional, args, False), results_of(record, args, False))


@every_gpu_kernel
@only_if(lambda record: not record.sized_by_values)
def test_cuda_graph_replay(record, samples, backend):
    """Capture fails on any synchronisation, and misses work that goes to another stream."""
    for sample in samples:
        args = record.arguments(sample, "cuda")
        inputs = [args[i].requires_grad_() for i in record.differentiable_in(args)]

        def step(args=args, inputs=inputs):
            result = record.function(*args)
            gradients = torch.autograd.grad(result, inputs, result.detach()) if inputs else ()
            return [*(each.detach() for each in as_tuple(result)), *gradients]

        graph = torch.cuda.CUDAGraph()
        with running_on(backend):
            expected = step()
            with torch.cuda.graph(graph):
                replayed = step()
        for tensor in replayed:
            tensor.fill_(torch.nan if tensor.is_floating_point() else 77)
        graph.replay()
        assert_all_match(replayed, expected)
