"""Hooks for other libraries. Importing them patches nothing, and needs none of those libraries."""

from __future__ import annotations

import sys
from collections.abc import Collection

from cvops.compat import _import_hook, _table
from cvops.compat._stand_in import is_stand_in

__all__ = ["install"]


def install(without: Collection[str] = (), replace: Collection[str] = ()) -> None:
    """Applies the hooks of `cvops run` to this process, but for those named in `without`.

    Call it before importing a project whose extension is not built. It imports none of them.
    With `replace=["spconv"]`, an installed spconv is passed over too.
    """
    if isinstance(without, str) or not set(without) <= set(_table.HOOKS):
        raise ValueError(f"install: without is {without!r}; expected a list from {_table.HOOKS}")
    if isinstance(replace, str) or not set(replace) <= set(_table.REPLACEABLE):
        raise ValueError(
            f"install: replace is {replace!r}; expected a list from {_table.REPLACEABLE}"
        )
    for name in set(replace) - _import_hook.replacing:
        if name in sys.modules and not is_stand_in(sys.modules[name]):
            raise RuntimeError(f"install: {name} is imported already; replace it before that")
    _import_hook.replacing.update(replace)
    _import_hook.install(*(hook for hook in _table.HOOKS if hook not in without))
