"""Every op, on every backend: bad input gets a clear error."""

import pytest
import torch
from support import (
    REAL_DEVICES,
    every_backend,
    map_tensors,
    needs_gradients,
    needs_native,
    only_if,
    slow,
    some,
)
from torch._subclasses import FakeTensorMode

from cvops import use_backend
from cvops.registry import operators
from cvops.testing import backend_params, check_parity, requires_device, results_of

has_bad_values = only_if(lambda record: record.bad_values is not tuple)


def raises(record, message):
    return pytest.raises(ValueError, match=f"^{record.op}: .*{message}")


@every_backend
def test_bad_arguments(record, device, backend):
    for case in some(record.invalid()):
        with use_backend(backend), raises(record, case.message):
            record.function(*record.arguments(case, device))


def test_bad_arguments_under_fake_tensors(record):
    for case in some(record.invalid()):
        mode = FakeTensorMode()
        args = map_tensors(mode.from_tensor, record.arguments(case))
        with mode, raises(record, case.message):
            record.function(*args)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@needs_gradients
@needs_native
def test_the_opaque_operators_check_in_any_mode(record, mode):
    forward, backward = (
        getattr(torch.ops.cvops, f"_{record.op}_{x}") for x in ("forward", "backward")
    )
    needs = [True] * len(record.differentiable)
    with mode():
        good = record.arguments(record.smooth()[0])
        upstream = record.function(*good)
        for case in some([*record.invalid(), *record.bad_values()]):
            with raises(record, case.message):
                forward(*record.arguments(case), "cpu")
            with raises(record, case.message):
                backward(upstream, *record.arguments(case), needs, "cpu")
        for bad in upstream[None], upstream.double():
            with raises(record, "grad is .*; expected"):
                backward(bad, *good, needs, "cpu")
        with raises(record, "needs has"):
            backward(upstream, *good, [*needs, True], "cpu")


def test_the_opaque_forward_operator_checks_too(record):
    for case in some([*record.invalid(), *record.bad_values()]):
        with raises(record, case.message):
            getattr(torch.ops.cvops, f"_{record.op}_forward")(*record.arguments(case), "cpu")


def test_an_op_that_checks_values_has_bad_ones_on_record(record):
    assert (operators()[record.op]._op.check_values is None) == (record.bad_values is tuple)


def test_mixed_devices_and_missing_tensors(record):
    args = record.arguments(record.smooth()[0])
    for i, arg in enumerate(args):
        if i and isinstance(arg, torch.Tensor):
            with raises(record, "is on meta; expected cpu"):
                record.function(*args[:i], arg.to("meta"), *args[i + 1 :])
    with raises(record, "is None; expected a tensor"):
        record.function(None, *args[1:])


@pytest.mark.parametrize("backend", ["cpu", "python"])
@has_bad_values
def test_bad_values_raise_on_the_cpu(record, backend):
    for case in some(record.bad_values()):
        with use_backend(backend), raises(record, case.message):
            record.function(*record.arguments(case))


@pytest.mark.parametrize(("device", "backend"), backend_params([*REAL_DEVICES[1:], "lazy"]))
@has_bad_values
# These two mark the rows in a rulebook, and their layers give the NaN.
@only_if(lambda record: record.op not in ("sparse_neighbour_map", "sparse_map_between"))
def test_bad_values_give_nan_on_an_accelerator(record, device, backend):
    """An op that synchronises anyway raises."""
    for case in some(record.bad_values()):
        if record.sized_by_values:
            with use_backend(backend), raises(record, case.message):
                record.function(*record.arguments(case, device))
            continue
        with use_backend(backend):
            result, *_ = results_of(record, record.arguments(case, device)).values()
        if result.is_floating_point():
            assert result.isnan().any()
        else:  # indices, which at least stay within the points
            assert -1 <= result.min() <= result.max() < len(case.args[0])
    check_parity(record, record.arguments(record.smooth()[0], device), backend)


@pytest.mark.parametrize(
    "device",
    [pytest.param("lazy", marks=slow), pytest.param("cuda", marks=requires_device("cuda"))],
)
def test_cvops_check_raises_on_an_accelerator(device, run_python):
    program = f"""
        import pytest
        from cvops.testing import op_records, why_unavailable
        assert why_unavailable("{device}") is None
        cases = [(record, case) for record in op_records().values() for case in record.bad_values()]
        assert cases
        for record, case in cases:
            with pytest.raises(ValueError, match=case.message):
                record.function(*record.arguments(case, "{device}"))
    """
    run_python(program, CVOPS_CHECK="1")
