"""Hooks for other libraries. Importing them patches nothing, and needs none of those libraries."""

from __future__ import annotations

from collections.abc import Collection

from cvops.compat import _import_hook, _table

__all__ = ["install"]


def install(without: Collection[str] = ()) -> None:
    """Applies the hooks of `cvops run` to this process, but for those named in `without`.

    Call it before importing a project whose extension is not built. It imports none of them.
    """
    if isinstance(without, str) or not set(without) <= set(_table.HOOKS):
        raise ValueError(f"install: without is {without!r}; expected a list from {_table.HOOKS}")
    _import_hook.install(*(hook for hook in _table.HOOKS if hook not in without))
