"""Every op, on every backend: values, dtypes, layouts and sizes."""

from contextlib import closing

import pytest
import torch
from support import (
    LAYOUTS,
    assert_all_match,
    every_dtype,
    every_real_backend,
    every_real_device,
    is_not_the_reference,
    map_tensors,
    needs_gradients,
    needs_native,
    one_of_each_kind,
    only_if,
    running_on,
    runs_on,
    skip_without,
    slow,
    some,
    split_inputs,
    variants_of,
)

from cvops import use_backend
from cvops.registry import backends, operators
from cvops.registry.declaration import as_tuple
from cvops.registry.tensors import memory_format_of
from cvops.testing import (
    assert_matches,
    op_records,
    record_kernels,
    requires_device,
    results_of,
)
from cvops.testing.compare import _check_against, _reference

OTHER_DTYPES = torch.float64, torch.float16, torch.bfloat16
SIXTEEN_BITS = pytest.mark.parametrize(
    "dtype", [pytest.param(torch.float16, marks=slow), torch.bfloat16], ids=str
)


def has_geometry(record):
    narrow, mixed = (
        record.arguments(record.smooth()[0], "cpu", torch.half, x) for x in (None, torch.float32)
    )
    return any(isinstance(a, torch.Tensor) and a.dtype != b.dtype for a, b in zip(narrow, mixed))


def test_every_op_has_a_record_and_a_python_kernel():
    built_in = {name for name in operators() if not name.startswith("test_")}
    assert set(op_records()) == built_in
    assert built_in <= set(backends()["python"].kernels)


def significant_strides(tensor):
    return [stride for size, stride in zip(tensor.shape, tensor.stride()) if size > 1]


def check_samples(record, samples, backend, *conversion):
    for sample in some(samples):
        args = record.arguments(sample, *conversion)
        expected = _reference(record, args)  # slow, so the variants share it
        with closing(variants_of(backend, args[0].dtype)) as variants:
            for variant in variants:
                try:
                    _check_against(expected, record, args, backend)
                except AssertionError as error:
                    raise AssertionError(f"sample {sample.name!r}, {variant}: {error}") from error


@every_real_backend
@every_dtype
@only_if(is_not_the_reference)
def test_parity_with_the_python_backend(record, samples, device, backend, dtype):
    skip_without(dtype, device)
    check_samples(record, samples, backend, device, dtype)


@requires_device("lazy")
@pytest.mark.parametrize(
    "dtype", [torch.float32, *(pytest.param(x, marks=slow) for x in OTHER_DTYPES)], ids=str
)
def test_parity_on_a_device_without_kernels(record, dtype, request):
    """The lazy device compiles a graph for every shape."""
    every = request.config.option.slow and dtype == torch.float32
    check_samples(
        record, record.samples() if every else record.smooth()[:1], "python", "lazy", dtype
    )


@every_real_backend
@SIXTEEN_BITS
@only_if(is_not_the_reference)
@only_if(has_geometry)
def test_parity_with_float32_geometry(record, samples, device, backend, dtype):
    check_samples(record, samples, backend, device, dtype, torch.float32)


@every_real_backend
@SIXTEEN_BITS
def test_16_bit_results_are_float32_results_rounded_once(record, samples, device, backend, dtype):
    for sample in samples:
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
        results = results_of(record, args)
    result = results["result"]
    assert result.dtype == dtype
    # Autograd would cast any gradient, so the dtypes are read where compilers read them, and the
    # values show whether one was rounded on the way.
    if backend != "python":
        needs = [args[i] is not None for i in record.differentiable]
        backward = getattr(torch.ops.cvops, f"_{record.op}_backward")
        gradients = as_tuple(backward(result.detach(), *args, needs, backend))
        dtypes = [x.dtype for x, need in zip(gradients, needs) if need]
        assert dtypes == [args[i].dtype for i in record.differentiable_in(args)]
    for name, expected in _reference(record, args).items():
        narrowed = [x.float() if x.dtype == torch.float64 else x for x in (results[name], expected)]
        assert_matches(*narrowed, name, record.slack(args))
    with use_backend("python"):
        assert_matches(result, record.function(*args), slack=record.slack(args))


@pytest.mark.parametrize("device", [pytest.param("lazy", marks=requires_device("lazy")), "meta"])
@only_if(lambda record, device: record.differentiable or device != "meta")
@one_of_each_kind
def test_a_device_without_kernels_gets_the_python_backend(record, device):
    with record_kernels() as calls:
        results = results_of(record, record.arguments(record.smooth()[0], device))
    assert [call.backend for call in calls] == ["python"]
    assert {tensor.device.type for tensor in results.values()} == {device}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=requires_device("cuda"))])
@needs_native
def test_the_native_backend_is_the_default(record, device):
    with record_kernels() as calls:
        results_of(record, record.arguments(record.smooth()[0], device))
    backend = device if runs_on(record, device) else "python"
    phases = ["forward", "backward"] if record.differentiable else ["forward"]
    assert calls == [(record.op, backend, phase) for phase in phases]


@every_real_backend
@pytest.mark.parametrize("layout", LAYOUTS)
@needs_gradients
def test_any_strides(record, samples, device, backend, layout):
    for sample in samples:
        args = record.arguments(sample, device)
        function, inputs = split_inputs(record, args)
        strided = map_tensors(layout, args)
        strided_function, strided_inputs = split_inputs(record, strided)
        with running_on(backend):
            expected, actual = function(*inputs), strided_function(*strided_inputs)
            upstream = torch.randn_like(expected)
            gradients = torch.autograd.grad(actual, strided_inputs, layout(upstream))
            assert_all_match(
                [actual, *gradients], [expected, *torch.autograd.grad(expected, inputs, upstream)]
            )
        for i, gradient in zip(record.differentiable_in(args), gradients):
            is_map = i in operators()[record.op]._op.feature_maps
            wanted = memory_format_of(strided[i]) if is_map else torch.contiguous_format
            assert gradient.is_contiguous(memory_format=wanted), sample.name
        assert not actual._is_view()
        twin = operators()[record.op]._op.output(*strided)
        assert significant_strides(actual) == significant_strides(twin)


@every_real_backend
@pytest.mark.parametrize("layout", LAYOUTS)
@only_if(lambda record: not record.differentiable)
def test_any_strides_of_an_op_without_gradients(record, samples, device, backend, layout):
    for sample in samples:
        args = record.arguments(sample, device)
        strided = map_tensors(lambda x: layout(x).requires_grad_(x.is_floating_point()), args)
        with running_on(backend):
            results = results_of(record, strided)
            assert_all_match(results, results_of(record, args))
        assert all(x.is_contiguous() and not x.requires_grad for x in results.values())
        assert not any(x._is_view() for x in results.values())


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
def test_inputs_are_not_modified(record, samples, device, backend):
    for sample in samples:
        args = record.arguments(sample, device)
        with running_on(backend):
            results_of(record, args)
        fresh = record.arguments(sample, device)
        for arg, original in zip(args, fresh):
            if isinstance(arg, torch.Tensor):
                torch.testing.assert_close(arg, original, rtol=0, atol=0, equal_nan=True)


@every_real_backend
def test_deterministic_mode_repeats_and_writes_every_element(
    record, samples, device, backend, deterministic
):
    """In this mode torch also fills new tensors with NaN."""
    for sample in samples:
        args = record.arguments(sample, device)
        with running_on(backend):
            first, second = results_of(record, args), results_of(record, args)
            torch.use_deterministic_algorithms(False)
            assert_all_match(first, results_of(record, args), record.slack(args))
            torch.use_deterministic_algorithms(True)
        torch.testing.assert_close(first, second, rtol=0, atol=0)


@every_real_backend
def test_stale_memory_does_not_show(record, samples, device, backend):
    for sample in samples:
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
@needs_gradients
def test_nan_reaches_the_same_results_on_every_backend(record, device, backend):
    """A finite gradient beside a NaN loss would make GradScaler take the step."""
    args = record.arguments(record.smooth()[0], device)
    args[0].fill_(torch.nan)
    with running_on(backend):
        results = results_of(record, args)
    assert results["result"].isnan().any()
    expected = {name: x.isnan() for name, x in _reference(record, args).items()}
    assert torch.equal(results["result"].isnan().cpu(), expected["result"])
    for name, is_nan in expected.items():
        # Where a slope is zero, a kernel may multiply by it and another select.
        assert results[name].cpu()[is_nan].isnan().all(), name
        assert results[name].isnan().any() == is_nan.any(), name


@every_real_backend
@only_if(lambda record: record.differentiable or record.op == "convex_giou")
def test_a_nan_among_numbers_is_not_hidden(record, device, backend):
    """Any element that has a slope must show in the result, and in a loss's gradient, as NaN."""
    args = record.arguments(record.smooth()[0], device)
    with running_on(backend):
        slopes = list(results_of(record, args).values())[1]
        args[0].view(-1)[slopes.abs().flatten().argmax()] = torch.nan
        function, inputs = split_inputs(record, args)
        result = as_tuple(function(*inputs))
        assert result[0].isnan().any()
        gradients = torch.autograd.grad(result[0].square().sum(), inputs) if inputs else result[1:]
    assert gradients[0].isnan().any()


@one_of_each_kind
@every_real_device
def test_inference_mode(record, device):
    def results():
        return results_of(record, record.arguments(record.smooth()[0], device), gradients=False)

    torch.testing.assert_close(torch.inference_mode()(results)(), results(), rtol=0, atol=0)
