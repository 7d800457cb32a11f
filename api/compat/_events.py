"""What adapters tell the program and the closing report of `cvops run`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal

Event = Literal["applied", "declined", "lacking"]

# Each is called as `observer(event, adapter, subject, reason)`, once for each distinct event.
observers: list[Callable[[Event, str, str, str], None]] = []
_sent: set[tuple[Callable[..., None], Event, str, str, str]] = set()


class Declined(Exception):
    """Raised by an adapter that leaves a call, or a module, to the original code.

    It is the only exception that cvops catches from an adapter.

    Args:
        reason: a clause for the closing report, such as "its activation is 'gelu'".

    Example:
        >>> Declined("its activation is 'gelu'").reason
        "its activation is 'gelu'"
    """

    def __init__(self, reason: str) -> None:
        self.reason = reason


class MissingKernel(AttributeError, NotImplementedError):
    """Raised when a program needs a function of an extension that cvops' stand-in lacks.

    Its `name` is the module's and the function's. As it is also an `AttributeError`, a program that
    looks for an optional function finds it absent.

    Example:
        >>> issubclass(MissingKernel, NotImplementedError)
        True
    """


def missing_kernel(name: str, why: str = "") -> MissingKernel:
    return MissingKernel(
        f"cvops has no kernel behind {name}{f' when {why}' if why else ''}; that needs a compiled "
        f"{name.partition('.')[0]}. See docs/migrating.md for what cvops covers.",
        name=name,
    )


def notify(event: Event, adapter: str, subject: str, reason: str = "") -> None:
    for observer in observers:
        if (key := (observer, event, adapter, subject, reason)) not in _sent:
            _sent.add(key)
            observer(event, adapter, subject, reason)
