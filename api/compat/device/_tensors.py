"""Making, moving and loading tensors that are meant for a GPU, and what only a GPU accepts.

The functions are wrapped one by one. A TorchFunctionMode would miss other threads and the backward
pass, slow every op, and turn off torch's fused transformer layers.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial, update_wrapper, wraps
from types import MethodType
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn

from cvops.compat import Adapter
from cvops.compat.device._target import Target, names_cuda, rewrite_arguments
from cvops.registry.torch_internals import default_device_context, script_like

FACTORIES = (
    *("tensor", "as_tensor", "asarray", "scalar_tensor", "from_file"),
    *("empty", "empty_like", "empty_permuted", "empty_quantized", "empty_strided"),
    *("zeros", "zeros_like", "ones", "ones_like", "full", "full_like", "eye"),
    *("arange", "range", "linspace", "logspace", "tril_indices", "triu_indices"),
    *("rand", "rand_like", "randn", "randn_like", "randint", "randint_like", "randperm", "normal"),
    *(f"{kind}_window" for kind in ("bartlett", "blackman", "hamming", "hann", "kaiser")),
    *(f"sparse_{kind}_tensor" for kind in ("coo", "csr", "csc", "bsr", "bsc", "compressed")),
)
FACTORY_METHODS = (
    *("new", "new_tensor", "new_empty", "new_empty_strided"),
    *("new_zeros", "new_ones", "new_full"),
)
LEGACY_DTYPES = {
    "BFloat16Tensor": torch.bfloat16,
    "BoolTensor": torch.bool,
    "ByteTensor": torch.uint8,
    "CharTensor": torch.int8,
    "DoubleTensor": torch.float64,
    "FloatTensor": torch.float32,
    "HalfTensor": torch.float16,
    "IntTensor": torch.int32,
    "LongTensor": torch.int64,
    "ShortTensor": torch.int16,
}

# The storages of the CPU tensors that the program has made on "the GPU" or has moved there.
_on_the_gpu: WeakSet[Any] = WeakSet()
# The same for those that it has put on the host by name. The place of any other tensor is unknown.
_on_the_host: WeakSet[Any] = WeakSet()


def install(adapter: Adapter, target: Target) -> None:
    _redirect_factories(adapter, target)
    _redirect_moves(adapter, target)
    _redirect_legacy_types(adapter, target)
    _redirect_generators(adapter, target)
    _redirect_loading(adapter, target)
    _accept_integer_histograms(adapter)


# ---- Wrappers that torch's own tables cannot tell from the originals


class _Function:
    """Wraps a built-in function, and equals it.

    `__torch_function__` is handed the original, and tensor subclasses look that up in tables that
    they may have filled with the wrapper.
    """

    def __init__(self, original: Any, call: Callable[..., Any], module: str) -> None:
        update_wrapper(self, original)
        self.original, self.call, self.__module__ = original, call, module

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.call(*args, **kwargs)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self.original

    def __hash__(self) -> int:
        return hash(self.original)

    def __reduce__(self) -> Any:
        return self.original.__reduce__()


class _Method:
    """Replaces a method for tensors, while `Tensor.name` stays what such tables hold."""

    def __init__(self, original: Any, call: Callable[..., Any]) -> None:
        self.original, self.call, self.__name__ = original, call, original.__name__

    def __get__(self, tensor: Tensor | None, owner: type | None = None) -> Any:
        return self.original if tensor is None else MethodType(self, tensor)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.call(*args, **kwargs)


def wrap_builtin(adapter: Adapter, module: Any, name: str, call: Callable[..., Any]) -> None:
    """Sends the calls of one of torch's built-in functions to `call(original, ...)`."""
    original = getattr(module, name)
    wrapper = _Function(original, partial(call, original), module.__name__)
    script_like(wrapper, original)
    adapter.replace(module, name, wrapper, in_importers=False)


def _replace_method(adapter: Adapter, name: str, call: Callable[..., Any]) -> None:
    adapter.replace(Tensor, name, _Method(getattr(Tensor, name), call))


# ---- A move between the host and a GPU is a copy


def _storage_on_the_cpu(tensor: Tensor) -> Any:
    """Returns None for the tensors whose memory is not an ordinary block of the host's."""
    if not torch.compiler.is_compiling() and type(tensor) in (Tensor, nn.Parameter):
        with suppress(NotImplementedError):  # Sparse tensors and those of vmap have no storage.
            return tensor.untyped_storage() if tensor.is_cpu else None
    return None


def _arrived(source: object, result: Tensor, on_the_gpu: bool) -> Tensor:
    """Returns the result of a move, with memory of its own as it would have with a real GPU.

    Otherwise `batch = data[:8].cuda(); batch -= mean` would edit the data. No copy is made of a
    tensor that is known to be there already. Nor is one made if autograd tracks a tensor whose
    place is unknown, since the copy of a leaf would not receive its gradient.
    """
    storage, place = _storage_on_the_cpu(result), _on_the_gpu if on_the_gpu else _on_the_host
    if storage is None or storage in place:
        return result
    if result is source or not storage.resizable():  # The latter may be a numpy array's memory.
        if result.requires_grad and torch.is_grad_enabled() and storage not in _on_the_gpu:
            return result
        result = result.clone()
    place.add(result.untyped_storage())
    return result


def _is_the_host(device: object) -> bool:
    """A `torch.device` of the CPU may be `other.device`, of a tensor on "the GPU"."""
    return isinstance(device, str) and device == "cpu"


# ---- The replacements


def _redirect_factories(adapter: Adapter, target: Target) -> None:
    def make(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not target.is_like_cuda:
            kwargs.pop("pin_memory", None)
        if not names_cuda(kwargs.get("device")):
            result = original(*args, **kwargs)
            storage = _storage_on_the_cpu(result) if _is_the_host(kwargs.get("device")) else None
            if storage is not None and storage not in _on_the_gpu:
                _on_the_host.add(storage)
            return result
        result = original(*args, **kwargs | {"device": target.translate(kwargs["device"])})
        if kwargs.get("out") is not None or kwargs.get("copy") is False:
            return result
        return _arrived(args[0] if args else None, result, on_the_gpu=True)

    for module, names in (torch, FACTORIES), (torch.fft, ("fftfreq", "rfftfreq")):
        for name in names:
            wrap_builtin(adapter, module, name, make)
    for name in FACTORY_METHODS:
        _replace_method(adapter, name, partial(make, getattr(Tensor, name)))

    def translate(arguments: dict[str, Any]) -> None:
        arguments["device"] = target.translate(arguments["device"])

    if context := default_device_context():
        rewrite_arguments(adapter, context, "__init__", translate)


def _redirect_moves(adapter: Adapter, target: Target) -> None:
    tensor_to, tensor_cpu, module_to = Tensor.to, Tensor.cpu, nn.Module.to

    def with_device(change: Callable[[Any], Any], args: Any, kwargs: Any) -> tuple[Any, Any]:
        if "device" in kwargs:
            return args, kwargs | {"device": change(kwargs["device"])}
        return [*map(change, args[:1]), *args[1:]], kwargs

    def to(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        device = kwargs.get("device", args[0] if args else None)
        if names_cuda(device):
            args, kwargs = with_device(target.translate, args, kwargs)
            return _arrived(tensor, tensor_to(tensor, *args, **kwargs), on_the_gpu=True)
        result = tensor_to(tensor, *args, **kwargs)
        is_leaving = target.is_cpu and _is_the_host(device)
        return _arrived(tensor, result, on_the_gpu=False) if is_leaving else result

    def cuda(
        tensor: Tensor,
        device: Any = None,
        non_blocking: bool = False,
        memory_format: torch.memory_format = torch.preserve_format,
    ) -> Tensor:
        # The program may pass the device of a tensor that it takes to be on a GPU.
        is_target = isinstance(device, torch.device) and device.type == target.type
        device = device if names_cuda(device) or (is_target and not target.is_cpu) else "cuda"
        return to(tensor, device, non_blocking=non_blocking, memory_format=memory_format)

    def cpu(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return _arrived(tensor, tensor_cpu(tensor, *args, **kwargs), on_the_gpu=False)

    @wraps(module_to)
    def move_module(module: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
        def spell_out(device: Any) -> Any:
            # A build of torch without CUDA does not know what a bare index means.
            return f"cuda:{max(device, 0)}" if type(device) is int else device

        args, kwargs = with_device(spell_out, args, kwargs)
        return module_to(module, *args, **kwargs)

    _replace_method(adapter, "to", to)
    adapter.replace(Tensor, "cuda", cuda)
    for subclass in Tensor.__subclasses__():  # torch.compile's has a `cuda` that starts the driver.
        if subclass.__module__.startswith("torch.") and "cuda" in vars(subclass):
            adapter.replace(subclass, "cuda", cuda)
    adapter.replace(nn.Module, "to", move_module)
    if target.is_cpu:
        _replace_method(adapter, "cpu", cpu)
    if not target.is_like_cuda:
        _replace_method(adapter, "pin_memory", lambda tensor, device=None: tensor.clone())
        _replace_method(adapter, "record_stream", lambda tensor, stream: None)
        rewrite_arguments(
            adapter,
            torch.utils.data.DataLoader,
            "__init__",
            lambda arguments: arguments.update(pin_memory=False),
        )


class LegacyType(type):
    """The class of the substitutes for `torch.cuda.FloatTensor` and its kin."""

    dtype: torch.dtype
    device_type: str

    def __call__(cls, *args: Any, device: Any = None, **kwargs: Any) -> Tensor:
        if len(args) == 1 and isinstance(args[0], cls):
            return args[0].view_as(args[0])
        return getattr(torch, cls.__name__)(*args, **kwargs).cuda(device)

    def __instancecheck__(cls, value: object) -> bool:
        is_there = isinstance(value, Tensor) and value.device.type == cls.device_type
        return is_there and getattr(value, "dtype", None) is cls.dtype


def legacy_types(target: Target) -> dict[str, LegacyType]:
    shared = {"__module__": "torch.cuda", "device_type": target.type, "is_cuda": True}
    return {
        name: LegacyType(name, (), shared | {"dtype": dtype})
        for name, dtype in LEGACY_DTYPES.items()
    }


def _dtype_of_cuda_type(legacy_type: Any) -> torch.dtype | None:
    """Returns None unless it is a class such as `torch.cuda.FloatTensor`, or the name of one."""
    if isinstance(legacy_type, type) and getattr(legacy_type, "is_cuda", None) is True:
        return LEGACY_DTYPES.get(legacy_type.__name__)
    if isinstance(legacy_type, str) and legacy_type.startswith("torch.cuda."):
        return LEGACY_DTYPES.get(legacy_type.removeprefix("torch.cuda."))
    return None


def _redirect_legacy_types(adapter: Adapter, target: Target) -> None:
    tensor_type: Any = Tensor.type
    set_default = torch.set_default_tensor_type

    def convert(tensor: Tensor, dtype: Any = None, non_blocking: bool = False, **more: Any) -> Any:
        if cuda_dtype := _dtype_of_cuda_type(dtype):
            return tensor.to("cuda", cuda_dtype, non_blocking)
        if dtype is None:
            return tensor_type(tensor)
        return tensor_type(tensor, dtype, non_blocking, **more)

    @wraps(set_default)
    def set_default_tensor_type(legacy_type: Any, /) -> None:
        cuda_dtype = _dtype_of_cuda_type(legacy_type)
        if cuda_dtype:
            torch.set_default_dtype(cuda_dtype)
        else:
            set_default(legacy_type)
        if not target.is_cpu:
            torch.set_default_device(target.type if cuda_dtype else None)

    _replace_method(adapter, "type", convert)
    adapter.replace(torch, "set_default_tensor_type", set_default_tensor_type, in_importers=False)


def _redirect_generators(adapter: Adapter, target: Target) -> None:
    original: Any = torch.Generator

    class GeneratorType(type(original)):  # type: ignore[misc]
        def __instancecheck__(cls, value: object) -> bool:
            return type.__instancecheck__(original if cls is Generator else cls, value)

    class Generator(original, metaclass=GeneratorType):
        def __new__(cls, device: Any = "cpu") -> Any:
            # A generator of torch's own class can be pickled, and outlives `uninstall`.
            return original.__new__(original if cls is Generator else cls, target.translate(device))

    adapter.replace(torch, "Generator", Generator, in_importers=False)


def _redirect_loading(adapter: Adapter, target: Target) -> None:
    # Whatever form `map_location` has, torch.load puts a storage in place with this function.
    restore = torch.serialization.default_restore_location

    def restore_location(storage: Any, location: str) -> Any:
        return restore(storage, str(target.translate(location)))

    def storage_to_cuda(storage: Any, device: Any = None, non_blocking: bool = False) -> Any:
        return restore(storage, str(target.translate(device if names_cuda(device) else "cuda")))

    def translate(arguments: dict[str, Any]) -> None:
        location = arguments["map_location"]
        is_all_on_the_cpu = location is None and target.is_cpu
        arguments["map_location"] = "cpu" if is_all_on_the_cpu else target.translate(location)

    adapter.replace(
        torch.serialization, "default_restore_location", restore_location, in_importers=False
    )
    adapter.replace(torch.UntypedStorage, "cuda", storage_to_cuda)
    rewrite_arguments(adapter, torch.jit, "load", translate)


def _accept_integer_histograms(adapter: Adapter) -> None:
    """Only CUDA's `histc` takes integers, and segmentation code counts its classes with it."""
    original = torch.histc

    def histc(input: Tensor, *args: Any, out: Tensor | None = None, **kwargs: Any) -> Tensor:
        if input.is_floating_point() or input.is_complex():
            return original(input, *args, out=out, **kwargs)
        counts = original(input.to("cpu", torch.float64), *args, **kwargs).to(input)
        return counts if out is None else out.resize_(counts.shape).copy_(counts)

    wrapper = _Function(original, histc, "torch")
    script_like(wrapper, original)
    adapter.replace(torch, "histc", wrapper, in_importers=False)
    _replace_method(adapter, "histc", histc)
