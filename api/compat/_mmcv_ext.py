"""A stand-in for `mmcv._ext`, the compiled module that mmcv-lite lacks."""

from __future__ import annotations

import importlib
import sys
import warnings
from collections.abc import Callable
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import ModuleType
from typing import Any, NoReturn

import cvops

_NAME = "mmcv._ext"


class _StandInLoader(Loader):
    """mmengine recognises DCN layers only if the module has a loader."""

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(
            get_compiler_version=lambda: f"cvops {cvops.__version__}",
            get_compiling_cuda_version=_cuda_version,
            __getattr__=_missing,
        )


def _cuda_version() -> str:
    try:
        return cvops.registry.backends()["cuda"].describe()["toolkit"]
    except ImportError:
        return "not available"


def _missing(name: str) -> Callable[..., NoReturn]:
    """mmcv asks at import for every name that it will ever call."""
    if name.startswith("__"):
        raise AttributeError(name)

    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError(
            f"cvops has no kernel behind {_NAME}.{name}; that needs a compiled mmcv. "
            "See docs/migrating.md for the ops that cvops covers."
        )

    return refuse


def provide(mmcv: ModuleType) -> None:
    """Leaves a compiled module that works in place."""
    try:
        importlib.import_module(_NAME)
    except ImportError as error:
        if error.name != _NAME or not isinstance(error, ModuleNotFoundError):
            warnings.warn(
                f"cvops stands in for {_NAME}, which fails to load: {error}", stacklevel=2
            )
        loader = _StandInLoader()
        sys.modules[_NAME] = vars(mmcv)["_ext"] = module_from_spec(ModuleSpec(_NAME, loader))
        loader.exec_module(sys.modules[_NAME])
