"""Handing a call's arguments to a check, a shape rule or a kernel by name."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from inspect import Parameter, signature
from typing import Any


def by_name(function: Any, names: Sequence[str], role: str) -> Any:
    """Returns a function that takes all of a call's arguments by position, in the order of `names`.

    If all of `function`'s parameters are keyword-only, it receives just those that it names. One
    with a default need not be among `names`, so that ops with different schemas can share a
    function. Any other function, and None, is returned as it is.
    """
    parameters = _keyword_only_parameters(function)
    if not parameters:
        return function
    for each in parameters:
        if each.name not in names and each.default is Parameter.empty:
            raise ValueError(f"{role} takes {each.name!r}; expected one of {', '.join(names)}")
    # Generated, as a namedtuple's constructor is: a dictionary for each call would cost more than
    # most shape rules do.
    places = ", ".join(f"_{i}" for i in range(len(names)))
    keywords = (f"{x.name}=_{names.index(x.name)}" for x in parameters if x.name in names)
    return eval(f"lambda {places}: function({', '.join(keywords)})", {"function": function})


def _keyword_only_parameters(function: Callable[..., Any] | None) -> list[Parameter]:
    """All of its parameters if each is keyword-only, and otherwise none."""
    try:
        parameters = list(signature(function).parameters.values()) if function else []
    except ValueError:  # a compiled function may have no signature
        return []
    return parameters if all(x.kind is Parameter.KEYWORD_ONLY for x in parameters) else []
