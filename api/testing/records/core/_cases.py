"""A record whose samples all come from one function of a case."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from random import Random
from typing import Any, NamedTuple

from cvops.registry import operators
from cvops.testing.record import OpRecord
from cvops.testing.records.core._inputs import Args, Change, drawn, extremes, mistakes, samples


class Cases(NamedTuple):
    """As in `OpRecord`. Mistakes are made in the first smooth one."""

    every: Mapping[str, Any]
    smooth: Mapping[str, Any]
    empty: Mapping[str, Any]
    extreme: Mapping[str, Any]
    draw: Callable[[Random], Any]


def record_of(
    op: str,
    arguments: Callable[[Any], Args],
    cases: Cases,
    changes: Mapping[str, Change],
    bad_values: Mapping[str, Change] | None = None,
    **more: Any,
) -> OpRecord:
    """By default its first argument takes the dtype under test; with gradients, it exports."""
    operator, first = operators()[op], next(iter(cases.smooth.values()))
    defaults: dict[str, Any] = {
        "features": operator.argument_names[:1],
        "has_onnx_form": bool(operator.differentiable),
    }
    if bad_values:
        defaults["bad_values"] = lambda: mistakes(arguments(first), bad_values)
    return OpRecord(
        op,
        operator,
        samples(cases.every, arguments),
        samples(cases.smooth, arguments),
        samples(cases.empty, arguments),
        lambda: mistakes(arguments(first), changes),
        draw=drawn(cases.draw, arguments),
        extreme=extremes(cases.extreme, arguments),
        **defaults | more,
    )
