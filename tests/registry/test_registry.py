"""Choosing a backend, on an op and backends made up for the purpose."""

import threading
import warnings

import numpy as np
import pytest
import torch
from support import every_real_device

import cvops
from cvops import BackendError, BackendWarning, explain, use_backend
from cvops.registry import Backend, Operator, add_backend, backends
from cvops.testing import record_kernels


def check(x, bias, factor):
    if factor < 0:
        raise ValueError(f"factor is {factor}; expected at least 0")


def forward(x, bias, factor):
    return factor * x * x + (0 if bias is None else bias)


def backward(grad, x, bias, factor, needs):
    return 2 * factor * x * grad if needs[0] else None, grad.clone() if needs[1] else None


square = Operator(
    "test_square",
    "Tensor x, Tensor? bias, float factor",
    differentiable=("x", "bias"),
    check=check,
    output=lambda x, bias, factor: x.new_empty(x.shape),
    autocast=("x", "bias"),
)
backends()["python"].register("test_square", forward)


@pytest.fixture
def add(monkeypatch):
    """Adds a backend for this test alone."""
    monkeypatch.setattr("cvops.registry.backend._backends", dict(backends()))

    def add(name, forward=forward, backward=backward, refuse=None, devices=("cpu",), **options):
        backend = Backend(name, devices, **options)
        backend.register("test_square", forward, backward, refuse)
        add_backend(backend)

    return add


def backend_of(*args):
    with record_kernels() as calls:
        square(*args)
    (call,) = calls
    assert explain(square, *args).backend == call.backend
    return call.backend


def test_the_best_backend_that_accepts_the_call_runs(add):
    add("second", priority=20)
    add("first", priority=30, refuse=lambda x, *_: "it takes even sizes" if len(x) % 2 else None)
    add("elsewhere", priority=40, devices=("npu",))
    assert backend_of(torch.ones(2), None, 1.0) == "first"
    assert backend_of(torch.ones(3), None, 1.0) == "second"
    assert str(explain(square, torch.ones(3), None, 1.0)).splitlines() == [
        "test_square on cpu runs on the second backend",
        "  elsewhere: it serves npu tensors, not cpu",
        "  first: it takes even sizes",
        "  cpu: it has no kernel for test_square",
        "  cuda: it serves cuda tensors, not cpu",
        "  triton: it serves cuda and xpu tensors, not cpu",
        "  python: the second backend ranks higher",
    ]


def test_a_forced_backend_runs_or_raises(add):
    add("picky", refuse=lambda x, *_: "it takes even sizes" if len(x) % 2 else None)
    with use_backend("python"):
        assert backend_of(torch.ones(2), None, 1.0) == "python"
        with use_backend("auto"):
            assert backend_of(torch.ones(2), None, 1.0) == "picky"
    with use_backend("picky"):
        assert explain(square, torch.ones(3), None, 1.0).backend is None
        with pytest.raises(BackendError, match="picky backend was asked for, but it takes even"):
            square(torch.ones(3), None, 1.0)
    assert backend_of(torch.ones(3), None, 1.0) == "python"
    with pytest.raises(BackendError, match=r"no backend 'gpu'; .*cuda"), use_backend("gpu"):
        pass


def test_the_torch_operator_follows_use_backend_and_its_own_argument(add):
    add("fast")
    with use_backend("python"), record_kernels() as calls:
        torch.ops.cvops.test_square(torch.ones(2), None, 1.0)
        torch.ops.cvops.test_square(torch.ones(2), None, 1.0, backend="fast")
    assert [call.backend for call in calls] == ["python", "fast"]


def in_thread(function):
    results = []
    thread = threading.Thread(target=lambda: results.append(function()))
    thread.start()
    thread.join()
    return results[0]


def test_the_choice_is_the_threads_own_but_reaches_a_backward_pass_anywhere(add):
    add("usual", priority=30)
    add("forced", priority=20)
    x = torch.ones(2, requires_grad=True)
    with use_backend("forced"):
        loss = square(x, None, 1.0).sum()
        assert in_thread(lambda: backend_of(x, None, 1.0)) == "usual"
    with record_kernels() as calls:
        assert in_thread(lambda: torch.autograd.grad(loss, x)[0].tolist()) == [2, 2]
    assert calls == [("test_square", "forced", "backward")]


def test_only_needed_gradients_are_asked_for(add):
    asked = []
    add("fast", backward=lambda *args: asked.append(args[-1]) or backward(*args))
    square(torch.ones(2), torch.ones(2, requires_grad=True), 1.0).sum().backward()
    square(torch.ones(2, requires_grad=True), None, 1.0).sum().backward()
    assert asked == [[False, True], [True, False]]


@pytest.mark.parametrize("with_bias", [False, True])
def test_derivatives_with_an_optional_argument(add, with_bias):
    add("fast")
    x, bias = (torch.randn(3, dtype=torch.float64, requires_grad=True) for _ in range(2))
    with use_backend("fast"):
        assert torch.autograd.gradgradcheck(square, (x, bias if with_bias else None, 1.5))


def test_a_second_derivative_that_is_zero(add):
    add("fast")
    bias = torch.ones(2, requires_grad=True)
    (first,) = torch.autograd.grad(square(torch.ones(2), bias, 1.0).sum(), bias, create_graph=True)
    assert torch.autograd.grad(first.sum(), bias)[0].tolist() == [0, 0]


def test_a_backend_without_backward_serves_inference_alone(add):
    add("inference", backward=None)
    x = torch.ones(2, requires_grad=True)
    assert backend_of(x, None, 1.0) == "python"
    with torch.no_grad():
        assert backend_of(x, None, 1.0) == "inference"


def test_a_kernels_exception_is_not_hidden(add):
    add("faulty", forward=lambda *args: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        square(torch.ones(2), None, 1.0)


def test_a_backend_that_cannot_load_warns_once(add):
    def load(device):
        raise OSError("libacme.so is missing. Install it.")

    add("broken", load=load)
    with pytest.warns(BackendWarning, match="broken backend .*libacme.so is missing. Install it"):
        assert backend_of(torch.ones(2), None, 1.0) == "python"
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        square(torch.ones(2), None, 1.0)


@every_real_device
def test_autocast_lowers_the_declared_arguments(device):
    x = torch.ones(2, device=device, requires_grad=True)
    with torch.autocast(device, torch.bfloat16):
        result = square(x, None, 1.0)
        assert torch.vmap(lambda item: square(item, None, 1.0))(x).dtype == torch.bfloat16
    assert result.dtype == torch.bfloat16
    assert torch.autograd.grad(result.sum(), x)[0].dtype == torch.float32


def test_names_cannot_be_taken_twice():
    with pytest.raises(ValueError, match="already named 'cpu'"):
        add_backend(Backend("cpu", ("cpu",)))
    with pytest.raises(ValueError, match="already has a kernel"):
        backends()["python"].register("test_square", forward)


def test_explain_runs_no_kernel_and_needs_an_op():
    with record_kernels() as calls:
        explain(square, torch.ones(2), None, 1.0)
    assert calls == []
    with pytest.raises(ValueError, match="called no cvops operator"):
        explain(torch.sin, torch.ones(2))
    with pytest.raises(ValueError, match=r"test_square: factor is -1\.0"):
        explain(square, torch.ones(2), None, -1.0)


def test_a_plain_call_skips_the_dispatcher_but_no_observer(add):
    class Watcher(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **(kwargs or {}))

    add("native")
    args, seen = (torch.ones(2), None, 1.0), []
    assert square._can_skip_dispatcher(args)
    with torch.autocast("cpu"):
        assert square._can_skip_dispatcher(args)
    with Watcher():
        square(*args)
    assert seen == [torch.ops.cvops.test_square.default]
    with torch.profiler.profile() as profile:
        square(*args)
    assert "cvops::test_square" in {event.name for event in profile.events()}


def test_options_are_converted_and_checked_as_the_schema_says():
    input, rois = torch.randn(1, 1, 4, 4), torch.tensor([[0.0, 0, 0, 3, 3]])
    converted = cvops.roi_align(input, rois, (np.int64(2), 2), np.float32(1), np.int32(2))
    assert torch.equal(converted, cvops.roi_align(input, rois, 2, 1.0, 2))
    for size in 2.5, (2, "2"):
        with pytest.raises(RuntimeError, match="output_size"):
            cvops.roi_align(input, rois, size)
