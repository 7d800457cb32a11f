"""Exports mmcv's ops as mmcv does: each Function's `symbolic` writes its ONNX node.

mmdeploy's runtimes implement those nodes. It also swaps the `symbolic` of Functions that it finds
by name, or as the `__self__` of an `apply`, so those names must hold real Functions.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import wraps
from types import ModuleType
from typing import Any

import torch.onnx
from torch.autograd import Function

from cvops.compat._adapters.libraries import mmcv
from cvops.compat._adapters.libraries.mmcv_onnx import adapter
from cvops.registry import onnx
from cvops.registry.torch_internals import is_jit_tracing, untraced

# These functions call a Function of their own module, and no other compiled code.
_CALLERS = ("rotated_feature_align", "soft_nms")


def make_exportable(module: ModuleType) -> None:
    _default_to_torchscript()
    ours = dict(vars(module))
    replaced = {name: mmcv.adapter.originals.get(f"{module.__name__}.{name}") for name in ours}
    originals = {name: original for name, original in replaced.items() if original is not None}
    for name, kind in originals.items():
        if not (isinstance(kind, type) and issubclass(kind, Function)):
            continue
        exportable = _exportable(kind, ours[name].apply)
        _set(module, name, exportable)
        for alias in (x for x, value in originals.items() if value == kind.apply):
            _set(module, alias, exportable.apply)
    for name in originals.keys() & _CALLERS:
        _set(module, name, _theirs_in_an_export(originals[name], ours[name]))


def _default_to_torchscript() -> None:
    """Makes TorchScript the default exporter, as before torch 2.9. Only it reads `symbolic`."""
    if (defaults := torch.onnx.export.__kwdefaults__ or {}).get("dynamo"):
        adapter.replace(defaults, "dynamo", False)


def _is_writing_symbols() -> bool:
    return onnx.is_exporting() and is_jit_tracing()


def _exportable(theirs: type[Function], ours: Callable[..., Any]) -> Any:
    class Exportable(theirs):  # type: ignore[misc, valid-type]
        @staticmethod
        def forward(ctx: Any, *args: Any) -> Any:
            with untraced():
                results = ours(*args)
            # The results are cloned, since the tracer must see an op create each of them.
            return tuple(map(torch.clone, results)) if type(results) is tuple else results.clone()

        @classmethod
        def apply(cls, *args: Any, **kwargs: Any) -> Any:
            if _is_writing_symbols() and getattr(cls, "symbolic", None):
                return super().apply(*args, **kwargs)
            return ours(*args, **kwargs)

    Exportable.__name__, Exportable.__module__ = theirs.__name__, theirs.__module__
    Exportable.__qualname__ = theirs.__qualname__
    return Exportable


def _theirs_in_an_export(theirs: Callable[..., Any], ours: Callable[..., Any]) -> Any:
    @wraps(theirs)
    def choosing(*args: Any, **kwargs: Any) -> Any:
        return (theirs if _is_writing_symbols() else ours)(*args, **kwargs)

    return choosing


def _set(module: ModuleType, name: str, value: Any) -> None:
    """Replaces a name in mmcv only. Other modules may hold the same function as cvops' own."""
    old = vars(module)[name]
    for holder in module, sys.modules["mmcv.ops"]:
        if vars(holder).get(name) is old:
            adapter.replace(holder, name, value, in_importers=False)
