"""The private interfaces that have no public counterpart. No plain call of an op needs them.

Each is used on either route for as long as it exists. Without it, its function gives a cautious
answer or raises.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from cvops.registry.torch_internals.lookup import find, require, warn_if_any_is_missing

Function = TypeVar("Function", bound=Callable[..., Any])

# ---- Tracers and compilers

_get_tracer = require("torch._C._get_tracing_state")
_set_tracer = require("torch._C._set_tracing_state")


@contextmanager
def untraced() -> Iterator[None]:
    """Pauses TorchScript's tracer, under which every size is a tensor."""
    if not torch.jit.is_tracing():
        yield
        return
    if not (_get_tracer and _set_tracer):
        raise RuntimeError(
            f"cvops cannot pause TorchScript's tracer in torch {torch.__version__}. "
            "Export with torch.onnx.export(..., dynamo=True)."
        )
    tracer = _get_tracer()
    _set_tracer(None)
    try:
        yield
    finally:
        _set_tracer(tracer)


def constant_when_compiled(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without importing the compiler.

    If dynamo stops reading this mark, it traces the function, and at worst breaks the graph there.
    """
    vars(function)["_dynamo_marked_constant"] = True
    return function


@constant_when_compiled
def _can_reason_about_sizes() -> bool:
    """It is asked on first use, since that module takes long to import."""
    found = require("torch.fx.experimental.symbolic_shapes.statically_known_true")
    warn_if_any_is_missing()
    return found is not None


def is_known(condition: Any) -> bool:
    """Whether a condition on sizes is known to hold in every run of the graph being made."""
    if not _can_reason_about_sizes():
        return False
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)


_can_assume = require("torch._check") is not None


def assume(condition: Any) -> None:
    """The graph may rely on it, and raises when it runs if it is false."""
    if _can_assume:
        torch._check(condition)
    elif not condition:  # The compiler raises here if the sizes depend on the data.
        raise RuntimeError("cvops: a condition on sizes that the graph relies on is false")


def register_flop_formulas(formulas: Mapping[Any, Callable[..., int]]) -> None:
    """For each FlopCounterMode that is made later. The keys are operators' overload packets."""
    from torch.utils import flop_counter  # It is slow to import.

    for operator, formula in formulas.items():
        flop_counter.register_flop_formula(operator, get_raw=True)(formula)
    # torch 2.4 files them under the overloads, and then looks them up by their packets.
    getattr(flop_counter, "flop_registry", {}).update(formulas)


# ---- Tensors

_has_versions = require("torch.Tensor._version") is not None
_unique_numbers = itertools.count()


def version_of(tensor: Tensor) -> int | None:
    """It rises with each edit in place. A tensor made in inference mode has none."""
    if tensor.is_inference():
        return None
    # Without the counter, the tensor may have been edited at any time.
    return tensor._version if _has_versions else next(_unique_numbers)


_bag_weights_backward = find("torch.ops.aten._embedding_bag_per_sample_weights_backward")


def embedding_bag_dots(table: Tensor, index: Tensor, vectors: Tensor) -> Tensor:
    """The dot products (B * K) of each vector (B, C) with the rows that its indices (B, K) name.

    This is the gradient of `embedding_bag`'s weights, for which autograd would run the sums first.
    """
    if _bag_weights_backward is None:
        raise NotImplementedError(f"torch {torch.__version__} has no such operator")
    bags = torch.arange(len(index), dtype=index.dtype, device=index.device)
    offsets, bag_of_entry = bags * index.shape[1], bags[:, None].expand_as(index).contiguous()
    return _bag_weights_backward(
        vectors, table, index.flatten(), offsets, bag_of_entry.flatten(), 0
    )


# ---- Modules

_lists_children = require("torch.nn.Module()._modules") is not None


def children_of(module: nn.Module) -> Mapping[str, Any]:
    """Its submodules by name. Unlike `named_children`, it repeats one that was added twice."""
    if _lists_children:
        return module._modules
    descendants = module.named_modules(remove_duplicate=False)
    return {name: each for name, each in descendants if name and "." not in name}


_HOOK_TABLES = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks"
_lists_hooks = None not in [require(f"torch.nn.Module().{name}") for name in _HOOK_TABLES]


def may_have_forward_hooks(module: nn.Module) -> bool:
    return not _lists_hooks or bool(module._forward_hooks or module._forward_pre_hooks)


_global_hook_tables = [
    require(f"torch.nn.modules.module._global_forward_{name}") for name in ("hooks", "pre_hooks")
]


def may_have_global_hooks() -> bool:
    """Whether a forward hook is registered for all modules."""
    return None in _global_hook_tables or any(_global_hook_tables)


def may_have_hooks(module: nn.Module) -> bool:
    return may_have_forward_hooks(module) or bool(module._backward_hooks)


# Layers override this method to read old checkpoints, as torch's documentation invites them to.
# If torch stopped calling it, those checkpoints would fail to load for their missing keys.
require("torch.nn.Module._load_from_state_dict")

_has_public_load_hook = hasattr(nn.Module, "register_load_state_dict_pre_hook")  # from torch 2.5


def before_loading(module: nn.Module, hook: Callable[..., None]) -> None:
    """Has `hook(module, state_dict, prefix, ...)` called each time that the module loads.

    A hook is added only once where torch shows which ones a module has, so it must be idempotent.
    """
    added = getattr(module, "_load_state_dict_pre_hooks", {}).values()
    if any(getattr(each, "hook", None) is hook for each in added):
        return
    if _has_public_load_hook:
        module.register_load_state_dict_pre_hook(hook)
    else:
        module._register_load_state_dict_pre_hook(hook, with_module=True)


def stored_versions(state_dict: Mapping[str, Any]) -> Mapping[str, Any]:
    """What `state_dict()` noted of each module, such as `{"version": 2}`, by the module's name."""
    return getattr(state_dict, "_metadata", {})


def copy_stored_versions(source: Mapping[str, Any], target: Any) -> None:
    target._metadata = stored_versions(source)


# ---- Devices


def start_lazy_device() -> bool:
    """Returns whether torch has that device, which only tests use."""
    if (start := find("torch._lazy.ts_backend.init")) is None:
        return False
    try:
        torch.zeros(1, device="lazy")
    except RuntimeError:  # not started yet; starting it twice is an error too
        start()
    return True


# ---- Redirecting CUDA to another device

# The method of DistributedDataParallel that refuses a model on the CPU if it has a SyncBatchNorm.
SYNC_BATCH_NORM_CHECK = "_passing_sync_batchnorm_handle"


def default_device_context() -> Any:
    """The class behind `with torch.device(...)` and `torch.set_default_device`, or None."""
    return find("torch.utils._device.DeviceContext")


def script_like(wrapper: object, builtin: object) -> None:
    """Has TorchScript compile a call of the wrapper as one of torch's own function."""
    lookup = find("torch.jit._builtins._find_builtin")
    register = find("torch.jit._builtins._register_builtin")
    if lookup and register and (operator := lookup(builtin)):
        register(wrapper, operator)
        _scripted_wrappers.append(wrapper)


# TorchScript knows them by their id, which another object must therefore never get.
_scripted_wrappers: list[object] = []
