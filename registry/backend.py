"""A backend is a named set of kernels for some device types. This module keeps the list of them."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from cvops.registry.arguments import by_name
from cvops.registry.declaration import declarations

PYTHON = "python"
ENTRY_POINT_GROUP = "cvops.backends"


class BackendError(RuntimeError):
    """Raised if the backend that was asked for does not exist, or cannot run the call.

    Example:
        >>> import cvops
        >>> try:
        ...     with cvops.use_backend("cuda"):
        ...         cvops.bias_act(torch.ones(3))
        ... except cvops.BackendError as error:
        ...     print(error)
        bias_act: the cuda backend was asked for, but it serves cuda tensors, not cpu
    """


class BackendWarning(RuntimeWarning):
    """Given once if a backend that should serve a device cannot load, so that a slower one runs.

    The message has the cause and the cure.

    Example:
        A program that must not run slowly can make the warning an error:

        >>> import cvops
        >>> with warnings.catch_warnings():
        ...     warnings.simplefilter("error", cvops.BackendWarning)
        ...     cvops.bias_act(torch.ones(2))
        tensor([1., 1.])
    """


@dataclass(frozen=True)
class Kernel:
    forward: Callable[..., Any]
    backward: Callable[..., Sequence[Tensor | None]] | None
    refuse: Callable[..., str | None] | None
    double_backward: Callable[..., Sequence[Tensor | None] | None] | None = None


@dataclass(eq=False)
class Backend:
    """Kernels for some device types.

    Args:
        name: what `use_backend` and `CVOPS_BACKEND` call it.
        device_types: such as `("npu",)`; None for all.
        priority: the highest one that accepts a call runs it. Python has 0, cpu and cuda have 10.
        load: prepares the backend on its first use with a device. It raises, with the cause and
            the cure, if the backend cannot work there. `NotImplementedError` says that it was never
            made for such a system, so that there is nothing to repair and no warning.
        describe: facts for `cvops info`.
    """

    name: str
    device_types: tuple[str, ...] | None
    priority: int = 20
    load: Callable[[torch.device], object] = lambda device: None
    describe: Callable[[], dict[str, str]] = dict
    kernels: dict[str, Kernel] = field(default_factory=dict, init=False, repr=False)
    _load_errors: dict[torch.device, str | None] = field(
        default_factory=dict, init=False, repr=False
    )
    working_on: set[torch.device] = field(default_factory=set, init=False, repr=False)
    not_made_for: set[torch.device] = field(default_factory=set, init=False, repr=False)
    _served: dict[torch.device, bool] = field(default_factory=dict, init=False, repr=False)

    def register(
        self,
        op: str,
        forward: Callable[..., Any],
        backward: Callable[..., Sequence[Tensor | None]] | None = None,
        refuse: Callable[..., str | None] | None = None,
        double_backward: Callable[..., Sequence[Tensor | None] | None] | None = None,
    ) -> None:
        """Adds the kernels of one op. They get arguments that passed its checks, of any strides.

        A function whose parameters are all keyword-only gets just the arguments that it names: the
        schema's, and `grad`, `needs` and `cotangents` as below. The op must then be declared first.

        Args:
            op: the op's name in `torch.ops.cvops`.
            forward: `forward(*args)` returns a new tensor.
            backward: `backward(grad, *args, needs)` returns a list with a new tensor for each
                differentiable argument, or None where its flag in `needs` is false. With several
                results there is a `grad` for each, and results that the op saves follow `args`. Of
                an argument that it does not save, only the shape, dtype and layout mean anything.
                Without `backward`, the backend declines calls that record a gradient.
            refuse: `refuse(*args)` returns a sentence for a call that the kernels cannot serve.
                It must read no tensor's values.
            double_backward: `double_backward(cotangents, grad, *args, needs)` differentiates
                `backward`, given a cotangent for each of its results (None for one not computed).
                `needs` and the result have an item for `grad`, and then one for each
                differentiable argument, where None is zero. Without it, or if it returns None,
                the Python backend is differentiated instead.
        """
        if op in self.kernels:
            raise ValueError(f"backend {self.name!r} already has a kernel for {op}")
        if declared := declarations.get(op):
            forward = by_name(forward, declared.names, f"{op}'s forward")
            refuse = by_name(refuse, declared.names, f"{op}'s refuse")
            backward = by_name(backward, declared.backward_names, f"{op}'s backward")
            names = ["cotangents", *declared.backward_names]
            double_backward = by_name(double_backward, names, f"{op}'s double_backward")
        self.kernels[op] = Kernel(forward, backward, refuse, double_backward)

    def serves(self, device_type: str) -> bool:
        return self.device_types is None or device_type in self.device_types

    def serves_device(self, device: torch.device) -> bool:
        """Like `serves`, but cached, because reading `device.type` is slow."""
        if (served := self._served.get(device)) is None:
            served = self._served[device] = self.serves(device.type)
        return served

    def load_error(self, device: torch.device) -> str | None:
        """Why the backend does not work on a device of a type that it serves, or None."""
        if device not in self._load_errors:
            try:
                self.load(device)
                self._load_errors[device] = None
                self.working_on.add(device)
            except Exception as error:
                if isinstance(error, NotImplementedError):
                    self.not_made_for.add(device)
                self._load_errors[device] = str(error) or repr(error)
        return self._load_errors[device]


_backends: dict[str, Backend] = {}
_plugin_lock = threading.RLock()
_plugins_started = _plugins_finished = False
# These functions register kernels. They run on first use, which keeps `import cvops` quick.
kernel_loaders: list[Callable[[], object]] = []
plugin_errors: dict[str, str] = {}


def add_backend(backend: Backend) -> None:
    """Makes a backend available. Packages that use the entry point need not call this."""
    global _backends
    if not isinstance(backend, Backend):
        raise TypeError(f"expected a cvops.registry.Backend, got {backend!r}")
    if _backends.get(backend.name, backend) is not backend:
        raise ValueError(f"another backend is already named {backend.name!r}")
    # The dictionary is replaced, because other threads may be iterating over the old one.
    ranked = sorted([*_backends.values(), backend], key=lambda each: -each.priority)
    _backends = {each.name: each for each in ranked}


def backends() -> dict[str, Backend]:
    """Every backend by name, best first."""
    if not _plugins_finished:
        _load_plugins()
    return _backends


def backend_named(name: str) -> Backend:
    known = _backends if _plugins_finished else backends()
    if name in known:
        return known[name]
    if name in plugin_errors:
        raise BackendError(f"backend {name!r} failed to import: {plugin_errors[name]}")
    raise BackendError(f"there is no backend {name!r}; the backends are {', '.join(known)}")


def _load_plugins() -> None:
    """Runs on first use, as reading every package's metadata would slow `import cvops`."""
    from importlib.metadata import entry_points

    global _plugins_started, _plugins_finished
    with _plugin_lock:
        if _plugins_started:  # Another thread has loaded them, or a plug-in has called back.
            return
        _plugins_started = True
        try:
            for load in kernel_loaders:
                load()
        except BaseException:
            _plugins_started = False  # Otherwise an interrupt would leave ops without kernels.
            raise
        for entry in entry_points(group=ENTRY_POINT_GROUP):
            try:
                add_backend(entry.load())
            except Exception as error:
                plugin_errors[entry.name] = f"{type(error).__name__}: {error}"
        _plugins_finished = True
    for name, cause in plugin_errors.items():
        warnings.warn(
            f"cvops: the plug-in backend {name!r} failed to import and is left out ({cause}). "
            "Reinstall or remove its package.",
            BackendWarning,
            stacklevel=2,
        )
