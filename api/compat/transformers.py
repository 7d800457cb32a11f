"""Runs the deformable attention of Hugging Face transformers' models on cvops."""

from __future__ import annotations

from cvops.compat._adapters.libraries.transformers import adapter

__all__ = ["install", "uninstall"]


def install() -> list[str]:
    """Routes the deformable attention of every model through cvops.

    It covers models that are built already and those imported later, and imports nothing itself.
    Calling it again is harmless. Returns the full names of what is patched so far.
    """
    adapter.install()
    return sorted(adapter.originals)


def uninstall() -> None:
    """Gives every model transformers' own code back."""
    adapter.uninstall()
