"""The answers of private_api.py, from torch's public API alone.

Where that has no way to ask about torch's state, a function tries something that behaves
differently in that state. Failing that, it gives the answer that is safe in every state.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

from cvops.registry.torch_internals.traced_view import traced_view

Function = TypeVar("Function", bound=Callable[..., Any])

# ---- The dispatcher


def below_autograd() -> AbstractContextManager[object]:
    """No guard is needed: `torch.library.register_autograd` takes the opaque operators there."""
    return nullcontext()


def transform_keys() -> list[str]:
    return []


def autocast_keys() -> list[str]:
    """On other devices, the operator's own kernel deals with autocast."""
    return ["AutocastCPU", "AutocastCUDA"]


def apply_plainly(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    return function.apply


# ---- Autocast


@cache
def _autocast_device_types() -> list[str]:
    def has_autocast(device_type: str) -> bool:
        try:
            return torch.amp.is_autocast_available(device_type)
        except RuntimeError:  # This release of torch does not know the device.
            return False

    known = "cpu", "cuda", "xpu", "mps", "hpu", "ipu", "xla", "mtia", "maia", "privateuseone"
    return list(filter(has_autocast, known))


def is_autocast_on() -> bool:
    return any(map(torch.is_autocast_enabled, _autocast_device_types()))


@contextmanager
def autocast_off() -> Iterator[None]:
    enabled = list(filter(torch.is_autocast_enabled, _autocast_device_types()))
    for device_type in enabled:
        torch.set_autocast_enabled(device_type, False)
    try:
        yield
    finally:
        for device_type in enabled:
            torch.set_autocast_enabled(device_type, True)


# ---- What is watching a call


def dispatch_modes() -> int:
    """Only the modes that make a graph can be detected. The others leave the values readable."""
    return int(is_making_graph())


class _WithoutSetupContext(torch.autograd.Function):
    """torch.func refuses a Function that has no `setup_context`."""

    @staticmethod
    def forward(ctx: Any) -> None:
        return None


def is_transforming() -> bool:
    if is_jit_tracing():  # The tracer would record the probe.
        return False
    try:
        _WithoutSetupContext.apply()
    except RuntimeError:
        return True
    return False


def is_jit_tracing() -> bool:
    return torch.jit.is_tracing()


def is_observed() -> bool:
    """A profiler or a mode may be watching at any time."""
    return True


def inline_only_feature() -> str | None:
    """Without a kernel ahead of torch.func in the dispatcher, every transform is such a feature."""
    if is_in_forward_mode():
        return "forward-mode derivatives"
    return "torch.func while cvops is on the public route" if is_transforming() else None


def is_in_forward_mode() -> bool:
    if is_jit_tracing():
        return False
    if is_making_graph():
        return is_dual_level_taken()
    # Outside a dual level, `unpack_dual` returns its argument itself.
    probe = torch.empty(0, device="cpu")
    try:
        return forward_ad.unpack_dual(probe).primal is not probe
    except RuntimeError:  # It tried to unpack, which is impossible below autograd.
        return True


def is_dual_level_taken() -> bool:
    """A traced graph enters the level without telling forward_ad. Levels cannot nest."""
    try:
        level = forward_ad.enter_dual_level()
    except RuntimeError:
        return True
    forward_ad.exit_dual_level(level=level)
    return False


def is_making_graph() -> bool:
    """While a graph is made, even a new tensor is fake, or refuses to give its value."""
    if is_jit_tracing():
        return False
    return not _gives_its_value(torch.zeros((), dtype=torch.bool, device="cpu"))


def _gives_its_value(scalar: Tensor) -> bool:
    if has_dispatch_override(scalar):
        return False
    try:
        torch.equal(scalar, scalar)  # `item` of a fake tensor would leave a symbol in the graph.
    except RuntimeError:
        return False
    return True


def flop_formulas_in_use() -> list[dict[Any, Any]]:
    """The counters cannot be found, so each op registers its formulas when it is declared."""
    return []


# ---- The compiler


def dynamo_may_be_exporting() -> bool:
    return not hasattr(torch.compiler, "is_exporting") or torch.compiler.is_exporting()


def can_compile_again() -> bool:
    """Any graph may be stored, so its operators choose their backend when they run."""
    return False


def hidden_from_compiler(function: Function) -> Function:
    """`torch.compiler.disable` imports the compiler, so it waits until somebody else has."""
    disabled: Any = None

    def hidden(*args: Any) -> Any:
        nonlocal disabled
        if disabled is None:
            if "torch._dynamo" not in sys.modules:
                return function(*args)
            disabled = torch.compiler.disable(function)
        return disabled(*args)

    return hidden  # type: ignore[return-value]


# ---- Tensors


def has_dispatch_override(tensor: Tensor) -> bool:
    """Whether it is of a subclass that handles operators itself, as a fake tensor is."""
    kind = type(tensor)
    return kind is not Tensor and kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


def is_plain(tensor: Tensor) -> bool:
    if not has_values(tensor) or tensor.is_neg() or is_making_graph():
        return False
    try:
        return tensor.data_ptr() != 0 or tensor.numel() == 0
    except RuntimeError:  # A wrapper has no memory of its own.
        return False


def are_plain(values: Sequence[Any], places: Iterable[int]) -> bool:
    """A mode may be waiting for the operator, so only the dispatcher may call a kernel."""
    return False


def has_values(tensor: Tensor) -> bool:
    return not (tensor.is_meta or has_dispatch_override(tensor) or is_transforming())


def can_read(tensor: Tensor) -> bool:
    if torch.compiler.is_compiling():  # first, since dynamo cannot follow the rest
        return False
    if tensor.is_meta or is_jit_tracing() or has_dispatch_override(tensor):
        return False
    # Under vmap, `new_zeros` of a batched tensor is batched too.
    return _gives_its_value(tensor.new_zeros((), dtype=torch.bool, device="cpu"))


def reshaped(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    if torch.compiler.is_compiling():
        return tensor.view(shape)
    if is_jit_tracing():
        return traced_view(tensor, shape)
    if type(tensor) is not Tensor:
        return tensor.view(shape)
    return tensor.view(shape).clone()


def unviewed(tensor: Tensor) -> Tensor:
    return tensor.clone()


# ---- Devices


def current_raw_stream(device: int) -> int:
    return torch.cuda.current_stream(device).cuda_stream
