"""Runs a program that hard-codes CUDA on another device. This is `cvops run --device`.

The program is told that it has a GPU, and whatever it sends there goes to the other device. torch
and cvops are still told the truth, and so is whoever asks a tensor where it is.
"""

# Python loads this file as it starts, so it does not import torch. The others do:
#
#   _target.py        the other device, and which arguments name CUDA
#   _tensors.py       making, moving and loading tensors
#   _cuda_module.py   what the program finds in `torch.cuda`
#   _amp.py           autocast and GradScaler
#   _parallel.py      DataParallel, DistributedDataParallel and process groups

from __future__ import annotations

import re
from importlib import import_module
from types import ModuleType

from cvops.compat import Adapter

__all__ = ["check", "install", "uninstall"]

_adapter = Adapter("device", "Another device in place of CUDA.")
_device_type = "cpu"


def check(device: str) -> None:
    """Raises ValueError unless `device` has the form of a device type. It does not import torch.

    Example:
        >>> check("xpu:1")
        Traceback (most recent call last):
        ValueError: the device must be a type without an index, such as cpu, mps or xpu, not 'xpu:1'
    """
    if not re.fullmatch("[a-z][a-z_]*", device):
        raise ValueError(
            f"the device must be a type without an index, such as cpu, mps or xpu, not {device!r}"
        )


def install(device: str) -> None:
    """Sends to `device` all that this process asks of CUDA, from when torch has been imported.

    Call it before the program's imports, which may keep what they find in torch.

    Args:
        device: a device type, such as "cpu", "mps" or "xpu". With "cuda", nothing is redirected.

    Raises:
        RuntimeError: torch has no such device. It comes from `import torch` if that is yet to run.
    """
    global _device_type
    check(device)
    uninstall()
    _device_type = device
    _adapter.install()


def uninstall() -> None:
    """Undoes `install`, as `cvops.compat.uninstall` also does. Tensors stay where they are."""
    _adapter.uninstall()


@_adapter.patch("torch")
def _redirect_cuda(torch: ModuleType) -> None:
    target = import_module(f"{__name__}._target").Target(_device_type)
    if target.type != "cuda":
        for part in "_tensors", "_cuda_module", "_amp", "_parallel":
            import_module(f"{__name__}.{part}").install(_adapter, target)
