"""Hooks for other libraries. Importing them patches nothing, and needs none of those libraries."""

from __future__ import annotations

import sys
from collections.abc import Collection
from typing import TYPE_CHECKING

from cvops._paths import lazy_submodules
from cvops.compat import _import_hook, _table
from cvops.compat._stand_in import is_stand_in

__all__ = ["install"]

if not TYPE_CHECKING:
    __getattr__ = lazy_submodules(
        __name__, "dcnv2", "flops", "mmcv", "spconv", "stylegan2", "torchvision", "transformers"
    )


def install(
    without: Collection[str] = (), replace: Collection[str] = (), add: Collection[str] = ()
) -> None:
    """Applies the hooks of `cvops run` to this process.

    Call it before you import a project whose extension is not built. It imports none of the
    projects that it hooks.

    Args:
        without: the names of hooks to leave out.
        replace: packages to stand in for even if they are installed. Only "spconv" is allowed.
        add: optional hooks to apply too. The only one is "mmcv-onnx", which exports mmcv's ops as
            mmcv's own ONNX nodes.

    Raises:
        ValueError: if a name is not one of those offered.
        RuntimeError: if a package to replace has been imported already.
    """
    _check_choice("without", without, _table.HOOKS)
    _check_choice("replace", replace, _table.REPLACEABLE)
    _check_choice("add", add, _table.OPTIONAL)
    for name in set(replace) - _import_hook.replacing:
        if name in sys.modules and not is_stand_in(sys.modules[name]):
            raise RuntimeError(f"install: {name} is imported already; replace it before that")
    _import_hook.replacing.update(replace)
    _import_hook.install(*(hook for hook in _table.HOOKS if hook not in without), *add)


def _check_choice(name: str, chosen: Collection[str], offered: tuple[str, ...]) -> None:
    if isinstance(chosen, str) or not set(chosen) <= set(offered):
        raise ValueError(f"install: {name} is {chosen!r}; expected a list from {offered}")
