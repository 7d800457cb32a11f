"""Telling torch's FlopCounterMode what an op's operators cost."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from cvops.registry.declaration import Declaration
from cvops.registry.gradients import BackwardCall
from cvops.registry.torch_internals import (
    ON_PUBLIC_ROUTE,
    flop_formulas_in_use,
    register_flop_formulas,
)


class FlopFormulas:
    """The formulas of one op's three operators, if it declares `multiply_adds`.

    A counter sees either the public operator or the opaque ones, never both. It sees the public one
    in inference mode, where older releases of torch do not decompose it.
    """

    def __init__(self, op: Declaration, public: Any, forward: Any, backward: Any) -> None:
        self._op = op
        self._formulas: dict[Any, Callable[..., int]] = {}
        if op.multiply_adds is None:
            return
        self._formulas = {each.overloadpacket: self._forward_flops for each in (public, forward)}
        if backward is not None:
            self._formulas[backward.overloadpacket] = self._backward_flops
        if ON_PUBLIC_ROUTE:
            register_flop_formulas(self._formulas)

    def offer(self) -> None:
        """Gives the formulas to the counters that are running.

        Registering them would import torch's counter, which takes longer than importing cvops.
        """
        for table in flop_formulas_in_use() if self._formulas else ():
            for operator, formula in self._formulas.items():
                table.setdefault(operator, formula)

    def _forward_flops(self, *flat: Any, **_: Any) -> int:
        return 2 * self._op.multiply_adds(*flat[: len(self._op.names)])  # type: ignore[misc]

    def _backward_flops(self, *flat: Any, **_: Any) -> int:
        """As for a convolution: one pass for the first argument's gradient, one for the rest."""
        call = BackwardCall.parse(self._op, flat)
        return (call.needs[0] + any(call.needs[1:])) * self._forward_flops(*call.args)
