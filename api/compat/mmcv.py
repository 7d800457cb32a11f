"""Runs programs written for mmcv on cvops. It needs the pure-Python package mmcv-lite."""

from __future__ import annotations

from cvops.compat._adapters._shared.deform_conv import modulated_deform_conv2d
from cvops.compat._adapters.libraries import flops, mmcv

__all__ = ["install"]

# Pickles of release c222840 know `mmcv.ops.modulated_deform_conv2d` by this name.
_modulated_deform_conv2d = modulated_deform_conv2d


def install() -> list[str]:
    """Supplies `mmcv._ext` if it is missing, and routes every mmcv op that cvops has to cvops.

    It may be called before or after mmcv is imported. A second call does nothing.

    Returns:
        The full names of what has been replaced so far.
    """
    mmcv.adapter.install()
    flops.adapter.install()
    return sorted(mmcv.adapter.originals)
