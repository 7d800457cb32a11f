"""Every private interface of torch that cvops uses, so that an upgrade has one file to check."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar

import torch
from torch import _C, Tensor
from torch._C import _functorch
from torch.autograd import _profiler_enabled, forward_ad

Function = TypeVar("Function", bound=Callable[..., Any])
Argument = _C.Argument

parse_schema = vars(_C)["parse_schema"]
dispatch_modes = _C._len_torch_dispatch_stack
is_transforming = _C._are_functorch_transforms_active
is_jit_tracing = _C._is_tracing
_has_function_mode = _C._is_torch_function_mode_enabled
below_autograd = _C._AutoDispatchBelowAutograd

# ---- Autocast

# It misses some devices, but never the CPU or CUDA.
is_autocast_on = _C._is_any_autocast_enabled
autocast_off: Callable[[], AbstractContextManager[object]] = vars(_C)["_DisableAutocast"]


def autocast_keys() -> list[str]:
    """Python's DispatchKey lists only some of those that the dispatcher has."""
    listed = {key for key in dir(_C.DispatchKey) if key.startswith("Autocast")}
    unlisted = (f"Autocast{device}" for device in ("XLA", "MTIA", "MAIA"))
    return sorted(listed | {key for key in unlisted if _C._parse_dispatch_key(key) is not None})


# ---- What is watching a call


def is_observed() -> bool:
    """Whether a mode, transform, tracer or profiler expects to see each operator."""
    return (
        dispatch_modes() > 0
        or _has_function_mode()
        or is_transforming()
        or is_jit_tracing()
        or _profiler_enabled()
    )


def inline_only_feature() -> str | None:
    """Names a feature in use that cannot see through an opaque operator, if there is one."""
    if forward_ad._current_level >= 0 or (dispatch_modes() > 0 and _in_dual_level()):
        return "forward-mode derivatives"
    if is_transforming():
        transforms = [each.key() for each in _functorch.get_interpreter_stack()]
        if _functorch.TransformType.Functionalize in transforms:
            return "torch.func.functionalize"
    return None


def _in_dual_level() -> bool:
    """A traced graph enters the level without telling forward_ad. Levels cannot nest."""
    try:
        level = _C._enter_dual_level()
    except RuntimeError:
        return True
    _C._exit_dual_level(level=level)
    return False


def is_making_graph() -> bool:
    return _C._get_dispatch_mode(_C._TorchDispatchModeKey.PROXY) is not None


def dynamo_may_be_exporting() -> bool:
    """Before torch 2.7 nothing tells an export from a compilation, and for some releases after,
    dynamo takes the public `is_exporting` to be always true."""
    return getattr(torch.compiler, "_is_exporting_flag", True)


def can_compile_again() -> bool:
    """Whether the graph being made is torch.compile's, which is guarded, and is never stored."""
    is_exported = getattr(torch.compiler, "is_exporting", bool)()
    return torch._guards.CompileContext.try_get() is not None and not is_exported


def flop_formulas_in_use() -> list[dict[Any, Any]]:
    """The table of each FlopCounterMode that is counting."""
    if "torch.utils.flop_counter" not in sys.modules:
        return []
    modes = (_C._get_dispatch_stack_at(i) for i in range(dispatch_modes()))
    counters: Iterator[Any] = (getattr(mode, "counter", mode) for mode in modes)
    return [each.flop_registry for each in counters if hasattr(each, "flop_registry")]


def hidden_from_compiler(function: Function) -> Function:
    """Keeps torch.compile out of a function that runs between its graphs, and out of its callees.

    `torch.compiler.disable` would import the compiler, which takes as long as importing torch.
    """
    frames: Any = _C._dynamo.eval_frame
    if not hasattr(frames, "set_code_exec_strategy"):
        return _disabled_once_imported(function)
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def _disabled_once_imported(function: Callable[..., Any]) -> Any:
    """For torch before 2.7."""
    disabled = torch._disable_dynamo(function)
    return lambda *args: (disabled if "torch._dynamo" in sys.modules else function)(*args)


@contextmanager
def untraced() -> Iterator[None]:
    """Pauses TorchScript's tracer, under which every size is a tensor."""
    tracer = _C._get_tracing_state()
    _C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        _C._set_tracing_state(tracer)  # type: ignore[attr-defined]


# ---- Tensors

_is_wrapped = _C._dispatch_isTensorSubclassLike


def is_plain(tensor: Tensor) -> bool:
    """Whether its memory holds its values, and nothing traces or wraps it."""
    return not (_is_wrapped(tensor) or tensor.is_neg() or tensor._is_zerotensor())


def are_plain(values: Sequence[Any], places: Iterable[int]) -> bool:
    """`is_plain` of the tensors at those places, where None is plain too."""
    for i in places:
        x = values[i]
        if x is not None and (_is_wrapped(x) or x.is_neg() or x._is_zerotensor()):
            return False
    return True


def has_values(tensor: Tensor) -> bool:
    """False while a graph is traced or a transform runs."""
    return not (tensor.is_meta or is_transforming() or _is_subclass(tensor))


def can_read(tensor: Tensor) -> bool:
    """Whether the host can read the values: not while a graph is traced, nor under vmap."""
    if torch.compiler.is_compiling():  # first, since dynamo cannot follow the rest
        return False
    while _functorch.is_gradtrackingtensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return not (
        tensor.is_meta
        or is_jit_tracing()
        or _functorch.is_functorch_wrapped_tensor(tensor)
        or _is_subclass(tensor)
        or is_making_graph()
    )


def _is_subclass(tensor: Tensor) -> bool:
    return _C._dispatch_keys(tensor).has(_C.DispatchKey.Python)


def reshaped(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """`view` of a new tensor that nothing else holds or has saved. To autograd it is no view.

    A project's own autograd Function may return it, and have it edited in place.
    """
    if torch.compiler.is_compiling() or type(tensor) is not Tensor or is_jit_tracing():
        return tensor.view(shape)
    return torch.ops.aten._unsafe_view.default(tensor, shape)


def unviewed(tensor: Tensor) -> Tensor:
    """A copy if it is a view, which behind a project's autograd Function cannot be edited."""
    return tensor.clone() if tensor._is_view() else tensor


def _any_requires_grad(*args: object) -> bool:
    return any(isinstance(arg, Tensor) and arg.requires_grad for arg in args)


# Older torch lacks the quick one.
any_requires_grad = getattr(_C, "_any_requires_grad", _any_requires_grad)


def apply_plainly(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without what only torch.func needs."""
    base: Any = super(torch.autograd.Function, function)
    return base.apply


# ---- Modules


def before_loading(module: torch.nn.Module, hook: Callable[..., None]) -> None:
    """Has `hook(module, state_dict, prefix, ...)` called once each time that the module loads."""
    if all(each.hook is not hook for each in module._load_state_dict_pre_hooks.values()):  # type: ignore[attr-defined]
        module._register_load_state_dict_pre_hook(hook, with_module=True)


def has_forward_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


# ---- Devices


def current_raw_stream(device: int) -> int:
    """`torch.cuda.current_stream` would build a Stream object, for several microseconds."""
    return _C._cuda_getCurrentRawStream(device)


def start_lazy_device() -> None:
    import torch._lazy.ts_backend

    try:
        torch.zeros(1, device="lazy")
    except RuntimeError:  # not started yet; starting it twice is an error too
        torch._lazy.ts_backend.init()


def version_of(tensor: Tensor) -> int | None:
    """It rises with each edit in place. A tensor made in inference mode has none."""
    return None if tensor.is_inference() else tensor._version


def is_known(condition: Any) -> bool:
    """Whether a condition on sizes holds in every run of the graph that is being made."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # slow to import

    return statically_known_true(condition)


def assume(condition: Any) -> None:
    """The graph may rely on it, and raises when it runs if it is false."""
    torch._check(condition)
