"""Questions about a tensor that the registry and the backends must answer alike."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch._C import _functorch


def memory_format_of(tensor: Tensor) -> torch.memory_format:
    """The dense layout nearest to that of a feature map, which its gradient should have."""
    if tensor.dim() in (4, 5) and tensor.shape[1] > 1 and tensor.stride(1) == 1:
        return torch.channels_last if tensor.dim() == 4 else torch.channels_last_3d
    return torch.contiguous_format


def in_nearest_format(tensor: Tensor) -> Tensor:
    return tensor.contiguous(memory_format=memory_format_of(tensor))


def falling_order(scores: Tensor) -> Tensor:
    """Indices by falling score. Of equals the lower comes first; NaN counts as minus infinity."""
    keys = scores.detach().nan_to_num(-math.inf, math.inf, -math.inf)
    return keys.sort(stable=True, dim=0, descending=True)[1]


def _any_requires_grad(*args: object) -> bool:
    return any(isinstance(arg, Tensor) and arg.requires_grad for arg in args)


# Older torch lacks the quick one.
any_requires_grad = getattr(torch._C, "_any_requires_grad", _any_requires_grad)


def can_read(tensor: Tensor) -> bool:
    """Whether the host can read the values: not while a graph is traced, nor under vmap."""
    while _functorch.is_gradtrackingtensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return not (
        tensor.is_meta
        or torch._C._is_tracing()
        or _functorch.is_functorch_wrapped_tensor(tensor)
        or torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)
        or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None
    )
