"""Every op, on every backend: values, dtypes, layouts and sizes."""

from contextlib import closing
from dataclasses import replace

import pytest
import torch
from support import (
    LAYOUTS,
    ON_THE_HOST,
    assert_all_match,
    every_backend,
    every_dtype,
    every_real_backend,
    every_real_device,
    map_tensors,
    needs_gradients,
    needs_native,
    running_on,
    skip_without,
    split_inputs,
    variants_of,
)

from cvops import use_backend
from cvops.registry import backends, operators
from cvops.registry.tensors import memory_format_of
from cvops.testing import (
    assert_matches,
    check_parity,
    op_records,
    record_kernels,
    requires_device,
    results_of,
)
from cvops.testing.compare import _check_against, _reference

SIXTEEN_BITS = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)


def test_every_op_has_a_record_and_a_python_kernel():
    built_in = {name for name in operators() if not name.startswith("test_")}
    assert set(op_records()) == built_in
    assert built_in <= set(backends()["python"].kernels)


def skip_the_reference(device, backend):
    if (device, backend) == ("cpu", "python"):
        pytest.skip("it is the reference, which the other cases run")


def check_samples(record, samples, backend, *conversion):
    assert samples
    for sample in samples:
        args = record.arguments(sample, *conversion)
        expected = _reference(record, args)  # slow, so the variants share it
        with closing(variants_of(backend)) as variants:
            for variant in variants:
                try:
                    _check_against(expected, record, args, backend)
                except AssertionError as error:
                    raise AssertionError(f"sample {sample.name!r}, {variant}: {error}") from error


@every_backend
@every_dtype
def test_parity_with_the_python_backend(record, device, backend, dtype, request):
    skip_without(dtype, device)
    skip_the_reference(device, backend)
    # The lazy device compiles a graph for every shape, and its dtypes take the CPU's code.
    brief = device == "lazy" and dtype != torch.float32 and not request.config.getoption("--slow")
    check_samples(record, record.smooth() if brief else record.samples(), backend, device, dtype)


@every_real_backend
@SIXTEEN_BITS
def test_parity_with_float32_geometry(record, device, backend, dtype):
    skip_the_reference(device, backend)
    check_samples(record, record.samples(), backend, device, dtype, torch.float32)


@every_real_backend
@SIXTEEN_BITS
def test_16_bit_results_are_float32_results_rounded_once(record, device, backend, dtype):
    for sample in record.samples():
        args = record.arguments(sample, device, dtype, torch.float32)
        widened = map_tensors(lambda x: x.float() if x.is_floating_point() else x, args)
        with running_on(backend):
            actual, expected = (results_of(record, x, gradients=False) for x in (args, widened))
        for name, result in actual.items():
            assert_matches(result, expected[name].to(result.dtype), sample.name, record.slack(args))


@every_real_backend
@pytest.mark.parametrize(
    ("dtype", "geometry"),
    [(torch.float32, torch.float64), (torch.float32, torch.float16), (torch.half, torch.bfloat16)],
    ids=str,
)
@needs_gradients
def test_each_gradient_has_its_inputs_dtype(record, device, backend, dtype, geometry):
    skip_without(geometry, device)
    args = record.arguments(record.smooth()[0], device, dtype, geometry)
    with running_on(backend):
        result, *gradients = results_of(record, args).values()
    assert result.dtype == dtype
    assert [g.dtype for g in gradients] == [args[i].dtype for i in record.differentiable]
    with use_backend("python"):
        assert_matches(result, record.function(*args), slack=record.slack(args))


@pytest.mark.parametrize("device", [pytest.param("lazy", marks=requires_device("lazy")), "meta"])
def test_a_device_without_kernels_gets_the_python_backend(record, device):
    if device == "meta" and not record.differentiable:
        pytest.skip("an opaque kernel does not run without values")
    with record_kernels() as calls:
        results = results_of(record, record.arguments(record.smooth()[0], device))
    assert [call.backend for call in calls] == ["python"]
    assert {tensor.device.type for tensor in results.values()} == {device}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=requires_device("cuda"))])
@needs_native
def test_the_native_backend_is_the_default(record, device):
    with record_kernels() as calls:
        results_of(record, record.arguments(record.smooth()[0], device))
    backend = "python" if device == "cuda" and record.op in ON_THE_HOST else device
    phases = ["forward", "backward"] if record.differentiable else ["forward"]
    assert calls == [(record.op, backend, phase) for phase in phases]


@every_real_backend
@pytest.mark.parametrize("layout", LAYOUTS)
@needs_gradients
def test_any_strides(record, device, backend, layout):
    for sample in record.samples():
        args = record.arguments(sample, device)
        function, inputs = split_inputs(record, args)
        strided = map_tensors(layout, args)
        strided_function, strided_inputs = split_inputs(record, strided)
        with running_on(backend):
            expected, actual = function(*inputs), strided_function(*strided_inputs)
            upstream = torch.randn_like(expected)
            assert_all_match(
                [actual, *torch.autograd.grad(actual, strided_inputs, layout(upstream))],
                [expected, *torch.autograd.grad(expected, inputs, upstream)],
            )
        keeps_layout = record.op in ("bias_act", "upfirdn2d")
        promised = memory_format_of(strided[0]) if keeps_layout else torch.contiguous_format
        assert actual.is_contiguous(memory_format=promised)


@every_real_backend
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("op", [op for op, r in op_records().items() if not r.differentiable])
def test_any_strides_of_an_op_without_gradients(op, device, backend, layout):
    record = op_records()[op]
    if op not in backends()[backend].kernels:
        pytest.skip(f"{op} has no {backend} kernel")
    for sample in record.samples():
        args = record.arguments(sample, device)
        strided = map_tensors(lambda x: layout(x).requires_grad_(x.is_floating_point()), args)
        with running_on(backend):
            results = results_of(record, strided)
            assert_all_match(results, results_of(record, args))
        assert all(x.is_contiguous() and not x.requires_grad for x in results.values())


@every_real_backend
@needs_gradients
def test_an_expanded_gradient(record, device, backend):
    function, inputs = split_inputs(record, record.arguments(record.smooth()[0], device))
    with running_on(backend):
        result = function(*inputs)
        assert_all_match(
            torch.autograd.grad(function(*inputs).sum(), inputs),
            torch.autograd.grad(result, inputs, torch.ones_like(result)),
        )


@every_real_backend
def test_empty_inputs(record, device, backend):
    check_samples(record, record.empty(), backend, device)
    for sample in record.empty():
        with running_on(backend):
            results = results_of(record, record.arguments(sample, device))
        assert not any(tensor.any() for tensor in results.values())


@every_real_backend
def test_inputs_are_not_modified(record, device, backend):
    for sample in record.samples():
        args = record.arguments(sample, device)
        with running_on(backend):
            results_of(record, args)
        fresh = record.arguments(sample, device)
        for arg, original in zip(args, fresh):
            if isinstance(arg, torch.Tensor):
                torch.testing.assert_close(arg, original, rtol=0, atol=0, equal_nan=True)


@every_real_backend
def test_deterministic_mode_repeats_and_writes_every_element(
    record, device, backend, deterministic
):
    """In this mode torch also fills new tensors with NaN."""
    for sample in record.samples():
        args = record.arguments(sample, device)
        check_parity(record, args, backend)
        with running_on(backend):
            first, second = results_of(record, args), results_of(record, args)
        torch.testing.assert_close(first, second, rtol=0, atol=0)


@every_real_backend
def test_stale_memory_does_not_show(record, device, backend):
    for sample in record.samples():
        args = record.arguments(sample, device)
        with running_on(backend):
            expected = results_of(record, args)
            stale = [
                torch.full_like(x, torch.nan if x.is_floating_point() else -1)
                for x in expected.values()
                for _ in range(3)
            ]
            del stale
            assert_all_match(results_of(record, args), expected)


@every_real_backend
@SIXTEEN_BITS
@pytest.mark.parametrize("narrow_features", [False, True])
def test_autocast_rounds_nothing(record, device, backend, dtype, narrow_features):
    features = dtype if narrow_features else torch.float32
    args = record.arguments(record.smooth()[0], device, features, torch.float32)
    with running_on(backend):
        expected = results_of(record, args)
        autocast = torch.autocast(device, dtype)
        assert_all_match(
            results_of(replace(record, function=autocast(record.function)), args), expected
        )
        if backend != "python":  # torch lowers its own backward pass, if that runs under autocast
            assert_all_match(autocast(results_of)(record, args), expected)


@every_real_device
def test_inference_mode(record, device):
    def results():
        return results_of(record, record.arguments(record.smooth()[0], device), gradients=False)

    torch.testing.assert_close(torch.inference_mode()(results)(), results(), rtol=0, atol=0)
