"""Every plan, with none of Python's checks in front of it, as C++ programs call it."""

import sys
from pathlib import Path

import pytest
import torch
from mistakes import (
    absurd,
    describe_change,
    reshaped,
    resized,
    retyped,
    small_changes,
    variations,
    with_wild_indices,
)
from models import PLANNED, has_a_plan
from support import running_on, some

from cvops.backends import cpu, cuda
from cvops.backends.common.core.native import planned
from cvops.registry import backends
from cvops.registry.declaration import as_tuple, declarations
from cvops.registry.schema import parse_arguments
from cvops.testing import requires_device

every_native_backend = pytest.mark.parametrize(
    ("device", "backend"),
    [("cpu", "cpu"), pytest.param("cuda", "cuda", marks=requires_device("cuda"))],
)


@every_native_backend
def test_the_public_plans_are_those_of_the_ops_and_have_their_schemas(device, backend):
    package = {"cpu": cpu, "cuda": cuda}[backend]
    plans = {op: plan for op, plan in package.library().ops.items() if not plan.is_private}
    assert plans.keys() == set(PLANNED) & backends()[backend].kernels.keys()
    assert backend != "cpu" or plans.keys() == set(PLANNED)
    spellings = {"Optional[Tensor]": "Tensor?", "Optional[float]": "float?"}
    spellings |= {"List[int]": "int[]", "List[float]": "float[]"}
    for op, plan in plans.items():
        declared = declarations[op]
        arguments = parse_arguments(declared.arguments)
        assert plan.parameters == [(x.name, spellings.get(x.kind, x.kind)) for x in arguments], op
        assert len(plan.outputs) == len(declared.result_names), op
        assert all(x in ("", y) for x, y in zip(declared.result_names, plan.outputs)), op


def error_of(function, *args):
    try:
        function(*args)
    except ValueError as error:
        return str(error)
    return None


def objection_to(op, args, backend):
    """Returns what Python has against the arguments' shapes, dtypes and options, or None."""
    refuse = backends()[backend].kernels[op].refuse
    return error_of(declarations[op].validate, args) or (refuse and refuse(*args))


def assert_refused(op, args, reason):
    message = error_of(planned(op), *args)
    assert message, f"the plan accepts what Python refuses: {reason}"
    assert message.startswith(f"{op}: "), f"the message does not name the op: {message}"


def assert_accepted(op, args, backend):
    outputs = as_tuple(planned(op)(*args))
    with running_on(backend):
        expected = as_tuple(getattr(torch.ops.cvops, op)(*args))
    torch.testing.assert_close(outputs, expected, equal_nan=True, check_stride=True)
    if declarations[op].sized_by_values:
        return
    for output, like in zip(outputs, as_tuple(declarations[op].output(*args)), strict=True):
        assert (output.shape, output.dtype) == (like.shape, like.dtype)
        strides = zip(output.shape, output.stride(), like.stride())
        assert output.numel() == 0 or all(size == 1 or a == b for size, a, b in strides)


def assert_agrees_with_python(op, args, backend):
    if reason := objection_to(op, args, backend):
        assert_refused(op, args, reason)
    elif not (reason := error_of(declarations[op].validate_values, args, True)):
        assert_accepted(op, args, backend)
    elif backend == "cpu":
        assert_refused(op, args, reason)
    else:  # A GPU's plan need not read values, but its kernels must survive them.
        error_of(planned(op), *args)
        torch.cuda.synchronize()


def check_each(op, good, cases, backend):
    """Reports all of the cases that fail, and not just the first."""
    failures = []
    for args in some(cases):
        change = describe_change(declarations[op].names, good, args)
        print(change)  # With -s, this names the case that crashes.
        try:
            assert_agrees_with_python(op, args, backend)
        except (AssertionError, ValueError, RuntimeError, MemoryError) as error:
            failures.append(f"{change}: {type(error).__name__}: {error}")
    assert not failures, "\n".join(failures)


@pytest.fixture
def capped_memory(backend):
    """A plan that trusts an absurd size then fails, and does not exhaust the machine."""
    if sys.platform != "linux" or backend != "cpu":
        yield
        return
    import resource

    limits = resource.getrlimit(resource.RLIMIT_AS)
    held = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (held + 2**31, limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_AS, limits)


@every_native_backend
@has_a_plan
def test_the_cases_on_record(record, device, backend, capped_memory):
    for case in record.invalid():
        assert_refused(record.op, record.arguments(case, device), case.name)
    for case in *record.smooth(), *record.empty(), *record.bad_values():
        assert_agrees_with_python(record.op, record.arguments(case, device), backend)


@every_native_backend
@has_a_plan
def test_one_changed_argument(record, device, backend, capped_memory):
    op, good = record.op, record.arguments(record.smooth()[0], device)
    numbers = int, float, tuple, list
    cases = [
        *variations(good, reshaped),
        *(args for args in variations(good, retyped) if args[0] is not None),
        *variations(good, with_wild_indices),
        *variations(good, resized, (tuple, list)),
        *variations(good, small_changes, (*numbers, str)),
        # test_guards.py runs the absurd options that are valid, in a process of their own.
        *(x for x in variations(good, absurd, numbers) if objection_to(op, x, backend)),
    ]
    check_each(op, good, cases, backend)
