"""Importing this gives torch a "toy" device, as importing torch_npu gives it an NPU.

It is torch's PrivateUse1 device. Its memory is the host's, and its operators are the CPU's.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.utils import backend_registration
from torch.utils._pytree import tree_map

aten = torch.ops.aten
_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


class _DeviceModule(backend_registration._DummyBackendModule):
    """What `torch.toy` is."""

    def synchronize(self, device: object = None) -> None:
        pass

    def get_amp_supported_dtype(self) -> list[torch.dtype]:
        return [torch.float16, torch.bfloat16]


backend_registration._setup_privateuseone_for_python_backend("toy", _DeviceModule())
DEVICE = torch.device("toy", 0)


def bytes_of(dense: Tensor) -> numpy.ndarray:
    """The memory of a contiguous tensor on the device."""
    return _on_host(dense).as_strided([dense.numel()], [1]).view(torch.uint8).numpy()


def _on_host(arg: Any) -> Any:
    """A CPU tensor over the same memory."""
    if isinstance(arg, torch.device):
        return torch.device("cpu")
    if not isinstance(arg, Tensor) or arg.device != DEVICE:
        return arg
    storage: Any = arg.untyped_storage()
    alias = torch.empty(0, dtype=arg.dtype, device="cpu").set_(storage.host, *_layout(arg))
    return torch._neg_view(alias) if arg.is_neg() else alias


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.storage_offset(), tensor.shape, tensor.stride()


def _as_device_storage(memory: Any) -> Any:
    storage: Any = torch._C._construct_storage_from_data_pointer(
        memory.data_ptr(), DEVICE, memory.nbytes()
    )
    storage.host = memory  # which keeps it alive
    return storage


def _point_at(tensor: Tensor, host: Tensor) -> Tensor:
    storage = _as_device_storage(host.untyped_storage())
    set_storage = aten.set_.source_Storage_storage_offset
    return set_storage.redispatch(_CPU_KERNEL, tensor, storage, *_layout(host))


def _run_on_host(op: Any, *args: Any, **kwargs: Any) -> Any:
    if op.is_view or op.overloadpacket is aten.set_:  # no data moves, so all devices do it alike
        return op.redispatch(_CPU_KERNEL, *args, **kwargs)
    originals: dict[int, Any] = {}

    def to_host(arg: Any) -> Any:
        alias = _on_host(arg)
        originals[id(alias)] = arg
        return alias

    def to_device(result: Any) -> Any:
        if not isinstance(result, Tensor):
            return result
        if result._is_zerotensor():  # which has no memory
            result = torch.zeros(result.shape, dtype=result.dtype)
        if id(result) not in originals:
            return _point_at(torch._C._acc.create_empty_tensor((0,), result.dtype), result)
        written = originals[id(result)]
        was_resized = (written.data_ptr(), _layout(written)) != (result.data_ptr(), _layout(result))
        return _point_at(written, result) if was_resized else written

    args, kwargs = tree_map(to_host, (args, kwargs))
    return tree_map(to_device, op(*_with_tensors_for_numbers(op, args), **kwargs))


def _with_tensors_for_numbers(op: Any, args: tuple[Any, ...]) -> Iterator[Any]:
    """The 6 of `x % 6` arrives as a number, but few operators take one for a tensor."""
    takes_numbers = torch._C._should_allow_numbers_as_tensors(op.overloadpacket.__name__)
    for arg, declared in zip(args, op._schema.arguments):
        if isinstance(arg, (int, float)) and str(declared.type) == "Tensor" and not takes_numbers:
            arg = torch.tensor(arg, dtype=torch.float64 if isinstance(arg, float) else None)
        yield arg


_everything = torch.library.Library("_", "IMPL")
_everything.fallback(_run_on_host, "PrivateUse1")
_everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
# These have kernels for all devices, which would come before the fallback.
_aten = torch.library.Library("aten", "IMPL")
for _op in aten.copy_, aten.convolution, aten.convolution_backward:
    _aten.impl(_op.default, partial(_run_on_host, _op.default), "PrivateUse1")
# torch.load would ask for an allocator, which only C++ can register.
torch.serialization.register_package(
    1, lambda _: None, lambda memory, to: _as_device_storage(memory) if to == "toy:0" else None
)
