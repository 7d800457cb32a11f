"""When a call may skip torch's dispatcher, which is a quarter of the cost of a small one."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product
from typing import Any

import torch
from torch import _C, Tensor
from torch.autograd import _profiler_enabled

_TENSORS = (Tensor, torch.nn.Parameter)
_EXACT_TYPES: dict[str, tuple[type, ...]] = {
    "Tensor": _TENSORS,
    "Optional[Tensor]": (*_TENSORS, type(None)),
    "List[int]": (tuple,),
    "int": (int,),
    "float": (float,),
    "Optional[float]": (float, type(None)),
    "bool": (bool,),
    "str": (str,),
}


class Shortcut:
    def __init__(self, schema: Sequence[_C.Argument]) -> None:
        kinds = [str(argument.type) for argument in schema]
        self._signatures = set(product(*(_EXACT_TYPES.get(kind, ()) for kind in kinds)))
        self._lists = [i for i, kind in enumerate(kinds) if kind == "List[int]"]

    def applies(self, args: tuple[Any, ...]) -> bool:
        """Whether the dispatcher would have nothing to convert, and nobody to tell."""
        if tuple(map(type, args)) not in self._signatures or is_observed():
            return False
        if not (args[0].is_cuda or args[0].is_cpu):  # autocast on some others goes unreported
            return False
        for i in self._lists:
            for item in args[i]:
                if type(item) is not int:
                    return False
        return True


def is_observed() -> bool:
    """Whether a mode, transform, tracer or profiler expects to see each operator."""
    return (
        _C._len_torch_dispatch_stack() > 0
        or _C._is_torch_function_mode_enabled()
        or _C._are_functorch_transforms_active()
        or _C._is_any_autocast_enabled()
        or _C._is_tracing()
        or _profiler_enabled()
    )
