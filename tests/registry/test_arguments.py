"""Checks, shape rules and kernels that take their arguments by name."""

from dataclasses import replace

import pytest
import torch
from support import running_on

from cvops.registry import Operator, backends

pytestmark = pytest.mark.usefixtures("fresh_compiler")


def check(*, power):
    if power < 1:
        raise ValueError(f"power is {power}; expected at least 1")


def forward(*, gain, power, x, shift=0):
    return gain * x**power + shift


def backward(*, needs, power, grad, gain, x):
    assert needs == [True]
    return [grad * gain * power * x ** (power - 1)]


def refuse(*, power):
    return "it takes powers up to 3" if power > 3 else None


raised = Operator(
    "test_raised",
    "Tensor x, int power, float gain",
    differentiable=("x",),
    check=check,
    output=lambda *, x: torch.empty_like(x),
    multiply_adds=lambda *, power, x: power * x.numel(),
)
backends()["python"].register("test_raised", forward)
backends()["cpu"].register("test_raised", forward, backward, refuse)


def test_each_function_gets_the_arguments_that_it_names_in_any_order():
    x = torch.tensor([2.0], requires_grad=True)
    with running_on("cpu") as calls:
        raised(x, 3, 0.5).backward()
    assert [call.phase for call in calls] == ["forward", "backward"]
    assert x.grad.tolist() == [6]
    assert raised(x, 4, 0.5).tolist() == [8]  # refused, so on the Python backend
    assert raised.multiply_adds(x, 3, 0.5) == 3
    assert torch.compile(raised, backend="aot_eager", fullgraph=True)(x, 3, 0.5).tolist() == [4]
    with pytest.raises(ValueError, match="test_raised: power is 0"):
        raised(x, 0, 0.5)


def test_a_misspelt_name_is_refused_when_the_op_is_declared():
    with pytest.raises(ValueError, match="output takes 'input'; expected one of x, power"):
        Operator(
            "test_misspelt",
            "Tensor x, int power",
            differentiable=(),
            check=check,
            output=lambda *, input: input,
        )


def test_a_misspelt_name_is_refused_when_the_kernel_is_registered():
    with pytest.raises(ValueError, match="test_raised's forward takes 'exponent'"):
        backends()["cuda"].register("test_raised", lambda *, x, exponent: x)
    assert "test_raised" not in backends()["cuda"].kernels


def test_a_backward_kernel_must_return_a_list(monkeypatch):
    kernels = backends()["cpu"].kernels
    bare = replace(kernels["test_raised"], backward=lambda grad, *_: grad)
    monkeypatch.setitem(kernels, "test_raised", bare)
    with pytest.raises(TypeError, match="test_raised: a backward kernel returned a tensor"):
        raised(torch.ones(1, 1, requires_grad=True), 2, 1.0).sum().backward()
