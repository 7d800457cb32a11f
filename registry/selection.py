"""Choosing the backend of a call, and saying why."""

from __future__ import annotations

import os
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cvops import _usage
from cvops.registry.backend import (
    PYTHON,
    Backend,
    BackendError,
    BackendWarning,
    backend_named,
    backends,
)
from cvops.registry.torch_internals import can_compile_again, dispatch_modes

AUTO = "auto"
_DEFAULT = os.environ.get("CVOPS_BACKEND") or AUTO


class _ThreadState(threading.local):
    """The thread's choice of backend. torch.compile could neither set nor guard on a ContextVar."""

    __slots__ = ()  # Without this, torch 2.4's compiler misses the thread's own attributes.

    def __init__(self) -> None:
        self.backend = _DEFAULT
        self.explaining = False


state = _ThreadState()
_warned: set[str] = set()


# What the choice of a backend depends on: the op's name, its arguments and their device, whether a
# gradient is recorded, and the feature in use that only the Python backend supports, if any.
Call = tuple[str, Sequence[Any], torch.device, bool, str | None]


@dataclass(frozen=True)
class Explanation:
    """What `explain` returns. Printing it gives a line for each backend.

    Attributes:
        op: the op's name.
        device: the device of the call's tensors.
        backend: the name of the backend that would run the call, or None if the call would raise.
        reasons: for each other backend, why it would not run the call.

    Example:
        >>> import cvops
        >>> explanation = cvops.explain(cvops.bias_act, torch.ones(3))
        >>> explanation.op, explanation.reasons["cuda"]
        ('bias_act', 'it serves cuda tensors, not cpu')
    """

    op: str
    device: torch.device
    backend: str | None
    reasons: dict[str, str]

    def __str__(self) -> str:
        verdict = f"runs on the {self.backend} backend" if self.backend else "cannot run"
        reasons = [f"  {name}: {reason}" for name, reason in self.reasons.items()]
        return "\n".join([f"{self.op} on {self.device} {verdict}", *reasons])


class _Explained(BaseException):
    """Carries an explanation out through the caller's code, past any `except Exception`."""


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Runs this thread's ops on one backend, which serves each call or raises `BackendError`.

    The choice also holds for the backward pass of those calls, wherever it runs later.
    "auto" restores the automatic choice.

    Example:
        >>> import cvops
        >>> with cvops.use_backend("python"):
        ...     cvops.explain(cvops.bias_act, torch.ones(3)).backend
        'python'
    """
    if name != AUTO and not torch.compiler.is_compiling():
        backend_named(name)
    previous, state.backend = state.backend, name
    try:
        yield
    finally:
        state.backend = previous


def explain(function: Callable[..., object], /, *args: Any, **kwargs: Any) -> Explanation:
    """Says which backend would run the first op in `function(*args, **kwargs)`.

    The function, which may be a module, is stopped before that op's kernel runs.

    Example:
        >>> import cvops
        >>> cvops.explain(cvops.bias_act, torch.ones(3)).reasons["cuda"]
        'it serves cuda tensors, not cpu'
    """
    state.explaining = True
    try:
        function(*args, **kwargs)
    except _Explained as explained:
        return explained.args[0]
    finally:
        state.explaining = False
    raise ValueError(f"explain: {function!r} called no cvops operator")


def choose(call: Call, wanted: str) -> Backend:
    """The wanted backend, or for "auto" the best one that accepts the call."""
    if state.explaining:
        raise _Explained(_explanation(call, wanted))
    if wanted != AUTO:
        backend = backend_named(wanted)
        if reason := _objection(backend, call):
            raise BackendError(f"{call[0]}: the {wanted} backend was asked for, but {reason}")
        if _usage.FOLDERS:
            _usage.record("ran", call[0], wanted)
        return backend
    op, device = call[0], call[2]
    passed_over = None
    for backend in backends().values():
        if device in backend.working_on or backend.serves_device(device):
            if not (objection := _objection(backend, call)):
                if _usage.FOLDERS:
                    _record_choice(op, device, backend.name, passed_over)
                return backend
            if op in backend.kernels or not passed_over:
                passed_over = backend.name, objection
            if op in backend.kernels:
                _warn_if_broken(backend, device)
    raise BackendError(str(_explanation(call, wanted)))


def _record_choice(
    op: str, device: torch.device, chosen: str, passed_over: tuple[str, str] | None
) -> None:
    """Tells `cvops run` what ran. `passed_over` is a better backend's name, and its objection."""
    _usage.record("ran", op, chosen)
    if chosen == PYTHON and passed_over:
        name, objection = passed_over
        _usage.record("fell", op, f"the {name} backend was passed over: {objection}")
    elif chosen == PYTHON and device.type != "meta":
        _usage.record("fell", op, f"no other backend serves {device.type} tensors")


def _objection(backend: Backend, call: Call) -> str | None:
    """Returns why the backend cannot run the call, or None.

    The automatic choice, a forced backend's error and `explain` all use this, so they agree.
    """
    op, args, device, records_gradient, inline_only_feature = call
    kernel = backend.kernels.get(op)
    if kernel is None or device not in backend.working_on:
        if not backend.serves_device(device):
            return f"it serves {' and '.join(backend.device_types or ())} tensors, not {device}"
        if kernel is None:
            return f"it has no kernel for {op}"
        if error := backend.load_error(device):
            return error if device in backend.not_made_for else f"it failed to load: {error}"
    if inline_only_feature and backend.name != PYTHON:
        return f"only the python backend supports {inline_only_feature}"
    if records_gradient and kernel.backward is None and backend.name != PYTHON:
        return "it has no backward kernel, and the call records a gradient"
    if kernel.refuse is None:
        return None
    if type(args[0]) is Tensor and not dispatch_modes():
        return kernel.refuse(*args)
    return refusal_while_tracing(kernel.refuse, args)


def refusal_while_tracing(refuse: Callable[..., str | None], args: Sequence[Any]) -> str | None:
    """A kernel's limits must not restrict the sizes of a graph. It is asked again at run time."""
    lists = (
        x.shape if isinstance(x, torch.Tensor) else x if isinstance(x, (list, tuple)) else [x]
        for x in args
    )
    sizes = (size for each in lists for size in each)
    if not any(isinstance(size, torch.SymInt) for size in sizes):
        return refuse(*args)
    if not can_compile_again():  # Asking would tie a stored graph to one side of each limit.
        return None
    try:
        return refuse(*args)
    except RuntimeError:  # A size depends on the data. Any other error recurs at run time.
        return None


def _explanation(call: Call, wanted: str) -> Explanation:
    if wanted != AUTO:
        backend_named(wanted)
    chosen, reasons = None, {}
    for name, backend in backends().items():
        if reason := _objection(backend, call):
            reasons[name] = reason
        elif wanted not in (AUTO, name):
            reasons[name] = f"the {wanted} backend was asked for"
        elif chosen:
            reasons[name] = f"the {chosen} backend ranks higher"
        else:
            chosen = name
    return Explanation(call[0], call[2], chosen, reasons)


def _warn_if_broken(backend: Backend, device: torch.device) -> None:
    error = backend.load_error(device)
    if error and backend.name not in _warned and device not in backend.not_made_for:
        _warned.add(backend.name)
        warnings.warn(
            f"cvops: the {backend.name} backend failed to load, so a slower one runs: {error}",
            BackendWarning,
            stacklevel=2,
        )
