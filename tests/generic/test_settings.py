"""Every op, under each of torch's global switches and under autocast."""

from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import pytest
import torch
from support import (
    assert_all_match,
    dtypes_of,
    every_real_backend,
    needs_gradients,
    only_if,
    running_on,
    smooth_problem,
)

from cvops import use_backend
from cvops.registry import operators
from cvops.registry.torch_internals import autocast_keys
from cvops.testing import results_of

TF32_ROUNDING = 2**-9
matmul = torch.backends.cuda.matmul
keeps_its_dtypes = only_if(lambda record: not operators()[record.op]._op.lowered)


@contextmanager
def setting(owner, name, value):
    previous = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, previous)


@contextmanager
def calling(function, value, previous):
    function(value)
    try:
        yield
    finally:
        function(previous)


def attribute(owner, name, value):
    return partial(setting, owner, name, value) if hasattr(owner, name) else None


# By name: what sets it, and the error that it lets a matrix product have.
SWITCHES = {
    "fp32_precision": (attribute(torch.backends, "fp32_precision", "tf32"), TF32_ROUNDING),
    "matmul.fp32_precision": (attribute(matmul, "fp32_precision", "tf32"), TF32_ROUNDING),
    "fp16_accumulation": (attribute(matmul, "allow_fp16_accumulation", True), 2**-7),
    "fp16_reduction": (attribute(matmul, "allow_fp16_reduced_precision_reduction", False), 0),
    "bf16_reduction": (attribute(matmul, "allow_bf16_reduced_precision_reduction", False), 0),
    "no cudnn": (attribute(torch.backends.cudnn, "enabled", False), 0),
    "no mkldnn": (attribute(torch.backends.mkldnn, "enabled", False), 0),
    "float64 by default": (
        partial(calling, torch.set_default_dtype, torch.float64, torch.float32),
        0,
    ),
    "float16 by default": (
        partial(calling, torch.set_default_dtype, torch.float16, torch.float32),
        0,
    ),
    "meta by default": (partial(torch.device, "meta"), 0),
    "flush_denormal": (partial(calling, torch.set_flush_denormal, True, False), 0),
    "anomalies": (partial(torch.autograd.set_detect_anomaly, True), 0),
}


def step(record, args):
    """Like `results_of`, but it draws nothing, which the default dtype and device would change."""
    graded = record.differentiable_in(args)
    args = [x.detach().requires_grad_() if i in graded else x for i, x in enumerate(args)]
    result = record.function(*args)
    if not graded:
        return [result] if isinstance(result, torch.Tensor) else result
    upstream = torch.ones_like(result).flatten().cumsum(0).sin().view(result.shape)
    return [result, *torch.autograd.grad(result, [args[i] for i in graded], upstream)]


@every_real_backend
def test_global_switches(record, device, backend):
    for dtype in dtypes_of(device, backend):
        args = record.arguments(record.smooth()[1], device, dtype)
        with running_on(backend):
            expected = step(record, args)
            for name, (switch, slack) in SWITCHES.items():
                if switch is None:
                    continue
                with switch():
                    actual = step(record, args)
                try:
                    assert_all_match(actual, expected, slack + record.slack(args))
                except AssertionError as error:
                    raise AssertionError(f"{name}, {dtype}: {error}") from error


@every_real_backend
@pytest.mark.parametrize("lowest", [torch.float16, torch.bfloat16], ids=str)
@keeps_its_dtypes
def test_autocast_rounds_nothing(record, device, backend, lowest):
    autocast = torch.autocast(device, lowest)
    for dtype in dtypes_of(device, backend):
        for geometry in {dtype, torch.promote_types(dtype, torch.float32)}:
            args = record.arguments(record.smooth()[0], device, dtype, geometry)
            with running_on(backend):
                expected = results_of(record, args)
                assert_all_match(
                    results_of(replace(record, function=autocast(record.function)), args), expected
                )
                if (
                    backend != "python"
                ):  # torch lowers its own backward pass, if that runs under autocast
                    assert_all_match(autocast(results_of)(record, args), expected)


@every_real_backend
@needs_gradients
@only_if(lambda backend: backend != "python")
@keeps_its_dtypes
def test_autocast_rounds_no_second_derivative(record, device, backend):
    function, inputs = smooth_problem(record, device, torch.float32)

    def penalty_gradients():
        first = torch.autograd.grad(function(*inputs).sin().sum(), inputs, create_graph=True)
        return torch.autograd.grad(sum(x.square().sum() for x in first), inputs)

    with use_backend(backend):
        assert_all_match(
            torch.autocast(device, torch.bfloat16)(penalty_gradients)(), penalty_gradients()
        )


def test_every_autocast_key_has_a_kernel(record):
    assert "AutocastXLA" in autocast_keys()
    table = torch._C._dispatch_dump(f"cvops::{record.op}")
    assert all(f"{key}: registered" in table for key in autocast_keys())
