"""Quick answers about torch's state, from its private interfaces.

public_api.py has a slower counterpart of each public name. This module is always imported, to learn
what is missing, but nothing in it is called unless every interface was found.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.overrides import has_torch_function

from cvops.registry.torch_internals import public_api
from cvops.registry.torch_internals.lookup import find, require
from cvops.registry.torch_internals.public_api import has_dispatch_override, is_dual_level_taken
from cvops.registry.torch_internals.traced_view import traced_view

Function = TypeVar("Function", bound=Callable[..., Any])
Guard = Callable[[], AbstractContextManager[object]]

# ---- The dispatcher

below_autograd: Guard = require("torch._C._AutoDispatchBelowAutograd")
_DispatchKey = find("torch._C.DispatchKey")
_parse_dispatch_key = require("torch._C._parse_dispatch_key")
_transform_key = require("torch._C.DispatchKey.FuncTorchDynamicLayerFrontMode")


def transform_keys() -> list[str]:
    """The dispatch keys at which an operator is reached before torch.func has handled the call."""
    return [_transform_key.name]


def autocast_keys() -> list[str]:
    """Python's DispatchKey lists only some of those that the dispatcher has."""
    listed = {key for key in dir(_DispatchKey) if key.startswith("Autocast")}
    unlisted = (f"Autocast{device}" for device in ("XLA", "MTIA", "MAIA"))
    return sorted(listed | {key for key in unlisted if _parse_dispatch_key(key) is not None})


require("torch._C._FunctionBase.apply")


def apply_plainly(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without what only torch.func needs."""
    base: Any = super(torch.autograd.Function, function)
    return base.apply


# ---- Autocast

# It misses some devices, but never the CPU or CUDA.
is_autocast_on: Callable[[], bool] = require("torch._C._is_any_autocast_enabled")
autocast_off: Guard = require("torch._C._DisableAutocast")

# ---- What is watching a call

dispatch_modes: Callable[[], int] = require("torch._C._len_torch_dispatch_stack")
is_transforming: Callable[[], bool] = require("torch._C._are_functorch_transforms_active")
is_jit_tracing: Callable[[], bool] = require("torch._C._is_tracing")
_is_profiling = require("torch.autograd._profiler_enabled")


def is_observed() -> bool:
    """Whether a mode, transform, tracer or profiler expects to see each operator."""
    return (
        dispatch_modes() > 0
        or has_torch_function((None,))  # which is true of anything under a function mode
        or is_transforming()
        or is_jit_tracing()
        or _is_profiling()
    )


require("torch.autograd.forward_ad._current_level")
_active_transforms = require("torch._C._functorch.get_interpreter_stack")
_transform_type = require("torch._C._functorch.CInterpreter.key")
_FUNCTIONALIZE = require("torch._C._functorch.TransformType.Functionalize")


def inline_only_feature() -> str | None:
    """Names a feature in use that cannot see through an opaque operator, if there is one."""
    if forward_ad._current_level >= 0 or (dispatch_modes() > 0 and is_dual_level_taken()):
        return "forward-mode derivatives"
    if is_transforming() and _FUNCTIONALIZE in map(_transform_type, _active_transforms()):
        return "torch.func.functionalize"
    return None


_dispatch_mode_of = require("torch._C._get_dispatch_mode")
_PROXY_MODE = require("torch._C._TorchDispatchModeKey.PROXY")


def is_making_graph() -> bool:
    """Whether make_fx records the operators, as it does for torch.compile and torch.export."""
    return _dispatch_mode_of(_PROXY_MODE) is not None


_dispatch_mode_at = require("torch._C._get_dispatch_stack_at")


def flop_formulas_in_use() -> list[dict[Any, Any]]:
    """The table of each FlopCounterMode that is counting."""
    if "torch.utils.flop_counter" not in sys.modules:
        return []
    modes = (_dispatch_mode_at(i) for i in range(dispatch_modes()))
    counters: Iterator[Any] = (getattr(mode, "counter", mode) for mode in modes)
    return [each.flop_registry for each in counters if hasattr(each, "flop_registry")]


# ---- The compiler

if hasattr(torch.compiler, "is_exporting"):
    require("torch.compiler._is_exporting_flag")


def dynamo_may_be_exporting() -> bool:
    """Before torch 2.7 nothing tells an export from a compilation, and for some releases after,
    dynamo takes the public `is_exporting` to be always true."""
    return getattr(torch.compiler, "_is_exporting_flag", True)


_current_compilation = require("torch._guards.CompileContext.try_get")


def can_compile_again() -> bool:
    """Whether the graph being made is torch.compile's, which is guarded, and is never stored."""
    is_exported = getattr(torch.compiler, "is_exporting", bool)()
    return _current_compilation() is not None and not is_exported


_FRAMES = "torch._C._dynamo.eval_frame"
# Before torch 2.7, dynamo can be told to skip a function, but not the functions that it calls.
_skips_callees = find(f"{_FRAMES}.set_code_exec_strategy") or torch.__version__ >= "2.7"
if _skips_callees:
    _set_strategy = require(f"{_FRAMES}.set_code_exec_strategy")
    _Strategy = require(f"{_FRAMES}._FrameExecStrategy")
    _SKIP = require(f"{_FRAMES}._FrameAction.SKIP")
else:
    _skip_code = require(f"{_FRAMES}.skip_code")


def hidden_from_compiler(function: Function) -> Function:
    """Keeps torch.compile out of a function that runs between its graphs, and out of its callees.

    `torch.compiler.disable` would import the compiler, which takes as long as importing torch.
    """
    if _skips_callees:
        _set_strategy(function.__code__, _Strategy(_SKIP, _SKIP))
        return function
    wrapper = public_api.hidden_from_compiler(function)
    _skip_code(wrapper.__code__)
    return wrapper


# ---- Tensors

_is_wrapped = require("torch._C._dispatch_isTensorSubclassLike")
_is_zero_tensor = require("torch.Tensor._is_zerotensor")


def is_plain(tensor: Tensor) -> bool:
    """Whether its memory holds its values, and nothing traces or wraps it."""
    return not (_is_wrapped(tensor) or tensor.is_neg() or _is_zero_tensor(tensor))


def are_plain(values: Sequence[Any], places: Iterable[int]) -> bool:
    """Whether a kernel may get the tensors at those places directly. None is plain too."""
    for i in places:
        x = values[i]
        if x is not None and (_is_wrapped(x) or x.is_neg() or _is_zero_tensor(x)):
            return False
    return True


def has_values(tensor: Tensor) -> bool:
    """False while a graph is traced or a transform runs."""
    return not (tensor.is_meta or is_transforming() or has_dispatch_override(tensor))


_tracks_gradient = require("torch._C._functorch.is_gradtrackingtensor")
_unwrapped = require("torch._C._functorch.get_unwrapped")
_is_transformed = require("torch._C._functorch.is_functorch_wrapped_tensor")


def can_read(tensor: Tensor) -> bool:
    """Whether the host can read the values: not while a graph is traced, nor under vmap."""
    if torch.compiler.is_compiling():  # first, since dynamo cannot follow the rest
        return False
    while _tracks_gradient(tensor):
        tensor = _unwrapped(tensor)
    return not (
        tensor.is_meta
        or is_jit_tracing()
        or _is_transformed(tensor)
        or has_dispatch_override(tensor)
        or is_making_graph()
    )


_untracked_view = require("torch.ops.aten._unsafe_view.default")


def reshaped(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """`view` of a new tensor that nothing else holds or has saved. To autograd it is no view.

    A project's own autograd Function may return it, and have it edited in place.
    """
    if torch.compiler.is_compiling():
        return tensor.view(shape)
    if is_jit_tracing():
        return traced_view(tensor, shape)
    if type(tensor) is not Tensor:
        return tensor.view(shape)
    return _untracked_view(tensor, shape)


_is_view = require("torch.Tensor._is_view")


def unviewed(tensor: Tensor) -> Tensor:
    """A copy if it is a view, which behind a project's autograd Function cannot be edited."""
    return tensor.clone() if _is_view(tensor) else tensor


# ---- Devices

# `torch.cuda.current_stream` would build a Stream object, for several microseconds. A build of
# torch without CUDA has no need of the quick one, and lacks it.
current_raw_stream: Callable[[int], int] = (
    require("torch._C._cuda_getCurrentRawStream")
    if torch.backends.cuda.is_built()
    else public_api.current_raw_stream
)
