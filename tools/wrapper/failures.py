"""Finds the exception that ended a process, and asks `causes` what lies behind it."""

from __future__ import annotations

import dis
import re
from collections.abc import Iterator
from traceback import format_exception_only, walk_tb

from cvops.tools.wrapper import causes

# A data loader and torch.multiprocessing quote a worker's traceback in their own message.
_QUOTED_TRACEBACK = re.compile(r"Traceback \(most recent call last\):\n(?: .*\n)+")
_MODULE_OF_THE_TYPE = re.compile(r"^(\w+\.)+")


def diagnose(error: BaseException) -> causes.Diagnosis | None:
    """Returns the cause and the cure, or None unless the cause is certain."""
    for each in _chain(error):
        if diagnosis := causes.of_message(_message(each)) or _of_build(each):
            return diagnosis
    return None


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    """Yields the exception, and those that it only restates.

    One that was merely being handled is left out. A missing optional import, say, is not why the
    fallback in its `except` block has failed.
    """
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or (error.__context__ if _restates_its_context(error) else None)


def _restates_its_context(error: BaseException) -> bool:
    """Whether a `raise` statement in the frame that caught the context has raised it."""
    ours, caught = error.__traceback__, error.__context__ and error.__context__.__traceback__
    if not (ours and caught):
        return False
    while ours.tb_next:
        ours = ours.tb_next
    instruction = dis.opname[ours.tb_frame.f_code.co_code[ours.tb_lasti]]
    return ours.tb_frame is caught.tb_frame and instruction == "RAISE_VARARGS"


def _message(error: BaseException) -> str:
    """Returns "TYPE: TEXT", of the worker's exception if this one quotes it."""
    text = "".join(format_exception_only(error))
    return _MODULE_OF_THE_TYPE.sub("", _QUOTED_TRACEBACK.split(text)[-1])


def _of_build(error: BaseException) -> causes.Diagnosis | None:
    """A build fails in too many ways to be known by its message."""
    for frame, _ in walk_tb(error.__traceback__):
        is_in_builder = frame.f_globals.get("__name__") == "torch.utils.cpp_extension"
        if is_in_builder and frame.f_code.co_name in ("load", "load_inline"):
            return causes.of_failed_build(frame.f_locals["name"])
    return None
