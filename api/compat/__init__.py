"""Adapters, which let programs written for other libraries and extensions run on cvops unedited.

Importing them patches nothing, and needs none of those libraries.
"""

# Under `cvops run`, every Python loads this package as it starts, before `cvops` itself. So it and
# the adapters' declarations import neither torch nor anything of cvops outside this package.

from __future__ import annotations

import importlib
from collections.abc import Collection
from types import ModuleType
from typing import TYPE_CHECKING

from cvops.compat._adapter import Adapter
from cvops.compat._discovery import adapters
from cvops.compat._events import Declined, MissingKernel
from cvops.compat._events import observers as observers
from cvops.compat._fingerprint import fingerprint
from cvops.compat._import_hook import installed as _installed
from cvops.compat._stand_in import is_stand_in

__all__ = [
    "Adapter",
    "Declined",
    "MissingKernel",
    "adapters",
    "fingerprint",
    "install",
    "is_stand_in",
    "uninstall",
]

_SUBMODULES = "dcnv2", "flops", "mmcv", "spconv", "stylegan2", "torchvision", "transformers"

if not TYPE_CHECKING:

    def __getattr__(name: str) -> ModuleType:
        if name not in _SUBMODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return importlib.import_module(f"{__name__}.{name}")


def install(
    without: Collection[str] = (), replace: Collection[str] = (), add: Collection[str] = ()
) -> None:
    """Installs the adapters of `cvops run` in this process.

    Call it before you import a project whose extension is not built. It imports none of the
    projects that it serves.

    Args:
        without: the names of adapters to leave out.
        replace: adapters that are to stand in for their package even if it is installed. `cvops run
            --help` lists those that can, such as "spconv".
        add: optional adapters to install too, such as "mmcv-onnx", which exports mmcv's ops as
            mmcv's own ONNX nodes. Naming one such as "torch_scatter" supplies its package even to
            programs that have a fallback for it.

    Raises:
        ValueError: if a name is not one of those offered, or is both left out and asked for.
        RuntimeError: if a package to replace has been imported already.
    """
    known = adapters().values()
    _check_choice("without", without, [each.name for each in known if not each.optional])
    _check_choice("replace", replace, [each.name for each in known if each.replaceable])
    _check_choice("add", add, [each.name for each in known if each.can_be_added])
    for name, chosen in ("replace", replace), ("add", add):
        if both := sorted({*without} & {*chosen}):
            raise ValueError(f"install: {both} are in both without and {name}; expected only one")
    for adapter in known:
        if adapter.name in add if adapter.optional else adapter.name not in without:
            adapter.install(replace=adapter.name in replace, add=adapter.name in add)


def uninstall() -> None:
    """Undoes every installed adapter.

    Replaced functions and methods get their originals back, and stand-ins can no longer be
    imported. A module that has already imported a stand-in keeps it, as it has nothing else.
    """
    for adapter in _installed[::-1]:
        adapter.uninstall()


def _check_choice(name: str, chosen: Collection[str], offered: list[str]) -> None:
    if isinstance(chosen, str) or not set(chosen) <= set(offered):
        raise ValueError(f"install: {name} is {chosen!r}; expected a list from {offered}")
