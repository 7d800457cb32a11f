"""Numbers of about 46 bits, as pairs of float32 tensors, for devices that have no float64.

A number is the sum of a high word and a low word, and the high word is that sum rounded. Sums and
products recover their rounding errors by the error-free transformations of Knuth and Dekker. Only
what the geometry needs is here. The range is float32's, and arithmetic on infinity gives NaN.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

# These are the first 180 bits of 1 / (2 pi), enough to reduce any float32 angle.
_TURNS_PER_RADIAN = "28BE60DB9391054A7F09D5F47D4D377036D8A5664F10E"
# A table has the cosines and sines of so many equal parts of a turn.
_PARTS = 1024
# These methods only move elements, so they apply to each word on its own.
_MOVES = {"detach", "expand", "flatten", "flip", "gather", "reshape", "roll"}


def _words(x: Any) -> tuple[Any, Any]:
    """Returns the words of a double word, a tensor or a number. A word may be a Python float."""
    if isinstance(x, DoubleWord):
        return x.high, x.low
    if isinstance(x, Tensor):
        return x.float(), 0.0
    high = float(np.float32(x))
    return high, 0.0 if high == x else float(np.float32(x - high))


def _halves(x: Tensor) -> tuple[Tensor, Tensor]:
    """Splits into two parts of 12 bits, whose products are exact."""
    # This is Veltkamp's splitting, scaled down so that it does not overflow.
    larger = x.add(x, alpha=2**-12)
    high = (larger - larger.sub(x, alpha=2**-12)) * 2**12
    return high, x - high


def _normalised(large: Tensor, small: Tensor) -> DoubleWord:
    high = large + small
    return DoubleWord(high, small - (high - large))


def _is_power_of_two(x: Any) -> bool:
    return isinstance(x, int | float) and abs(math.frexp(x)[0]) == 0.5


class DoubleWord:
    """It stands in for a float64 tensor."""

    dtype = torch.float32

    def __init__(self, high: Tensor, low: Tensor) -> None:
        self.high, self.low, self.shape, self.device = high, low, high.shape, high.device
        self.is_cpu = high.is_cpu

    def to(self, dtype: torch.dtype) -> Tensor:
        return self.high.to(dtype)

    def float(self) -> Tensor:
        return self.high

    # ---- Moving elements

    def __len__(self) -> int:
        return len(self.high)

    def __getitem__(self, index: Any) -> DoubleWord:
        return DoubleWord(self.high[index], self.low[index])

    def __getattr__(self, name: str) -> Callable[..., DoubleWord]:
        if name not in _MOVES:
            raise AttributeError(name)
        return lambda *args: DoubleWord(*(getattr(x, name)(*args) for x in (self.high, self.low)))

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if function is torch.where:
            return _where(*args)
        if function in (torch.minimum, torch.maximum):
            a, b = args
            return _where(a < b if function is torch.minimum else a > b, a, b)
        if function in (torch.cat, torch.stack):
            return _joined(function, *args)
        return NotImplemented  # Python then tries the reflected operator.

    # ---- Comparisons

    def __lt__(self, other: Any) -> Tensor:
        high, low = _words(other)
        return torch.where(self.high == high, self.low < low, self.high < high)

    def __gt__(self, other: Any) -> Tensor:
        high, low = _words(other)
        return torch.where(self.high == high, self.low > low, self.high > high)

    def __le__(self, other: Any) -> Tensor:
        high, low = _words(other)
        return torch.where(self.high == high, self.low <= low, self.high < high)

    def __ge__(self, other: Any) -> Tensor:
        high, low = _words(other)
        return torch.where(self.high == high, self.low >= low, self.high > high)

    def __eq__(self, other: object) -> Any:
        high, low = _words(other)
        return (self.high == high) & (self.low == low)

    def __ne__(self, other: object) -> Any:
        return ~(self == other)

    # ---- Arithmetic

    def __neg__(self) -> DoubleWord:
        return DoubleWord(-self.high, -self.low)

    def __add__(self, other: Any) -> DoubleWord:
        high, low = _words(other)
        total = self.high + high
        added = total - self.high
        error = (self.high - (total - added)) + (high - added)
        return _normalised(total, error + (self.low + low))

    def __sub__(self, other: Any) -> DoubleWord:
        return self + -other

    def __rsub__(self, other: Any) -> DoubleWord:
        return -self + other

    def __mul__(self, other: Any) -> DoubleWord:
        if _is_power_of_two(other):
            return DoubleWord(self.high * other, self.low * other)
        high, low = _words(other)
        high = high if isinstance(high, Tensor) else self.high.new_full((), high)
        (a, b), (c, d), product = _halves(self.high), _halves(high), self.high * high
        error = (a * c - product).addcmul(a, d).addcmul(b, c).addcmul(b, d)
        return _normalised(product, error + (self.high * low + self.low * high))

    __radd__, __rmul__ = __add__, __mul__

    def __truediv__(self, other: Any) -> DoubleWord:
        return self * (1 / other) if _is_power_of_two(other) else _divided(self, other)

    def __rtruediv__(self, other: Any) -> DoubleWord:
        return _divided(other, self)

    def abs(self) -> DoubleWord:
        return _where(self.high < 0, -self, self)

    def clamp(self, min: Any = None, max: Any = None) -> DoubleWord:
        raised = self if min is None else _where(self < min, min, self)
        return raised if max is None else _where(raised > max, max, raised)

    # ---- Reductions

    def sum(self, axis: int) -> DoubleWord:
        """Adds the two halves of the axis, until one element is left."""
        terms = DoubleWord(self.high.movedim(axis, 0), self.low.movedim(axis, 0))
        while half := len(terms) // 2:
            sums = terms[:half] + terms[half : 2 * half]
            terms = _joined(torch.cat, [sums, terms[-1:]]) if len(terms) % 2 else sums
        return terms[0]

    def amin(self, axis: int) -> DoubleWord:
        high = self.high.amin(axis)
        is_least = self.high == high.unsqueeze(axis)
        return DoubleWord(high, torch.where(is_least, self.low, math.inf).amin(axis))

    def amax(self, axis: int) -> DoubleWord:
        return -(-self).amin(axis)

    # ---- Trigonometry

    def cos_and_sin(self) -> tuple[DoubleWord, DoubleWord]:
        # The angle in turns is a sum of exact products, so each can drop its whole turns. The
        # factors are scaled, so that the last digits of the constant do not underflow.
        digits = [
            int(_TURNS_PER_RADIAN[i : i + 3], 16) * 2.0 ** (52 - 4 * i) for i in range(0, 45, 3)
        ]
        parts = torch.cat(_halves(torch.stack([self.high, self.low], -1) * 2.0**-64), -1)
        products = (parts[..., None] * self._constant(digits)).flatten(-2)
        turns = DoubleWord(products - products.detach().round(), torch.zeros_like(products)).sum(-1)

        # The nearest entry of the table is turned by the small angle that remains.
        nearest = (turns.high.detach() * _PARTS).round()
        entry = self._constant(_table())[nearest.long() % _PARTS]
        cos, sin = (
            DoubleWord(entry[..., 0], entry[..., 1]),
            DoubleWord(entry[..., 2], entry[..., 3]),
        )
        rest = (turns - nearest / _PARTS) * math.tau
        square = rest.high * rest.high
        rest_cos, rest_sin = (
            1 - (rest * rest / 2 - square * square / 24),
            rest - rest.high * square / 6,
        )
        return cos * rest_cos - sin * rest_sin, sin * rest_cos + cos * rest_sin

    def _constant(self, values: Any) -> Tensor:
        return torch.tensor(values, dtype=torch.float32, device=self.device)


@cache
def _table() -> list[list[float]]:
    angles = (math.tau * part / _PARTS for part in range(_PARTS))
    return [[*_words(math.cos(angle)), *_words(math.sin(angle))] for angle in angles]


def _where(condition: Tensor, a: Any, b: Any) -> DoubleWord:
    return DoubleWord(*(torch.where(condition, *words) for words in zip(_words(a), _words(b))))


def _joined(join: Callable[..., Tensor], items: Sequence[DoubleWord], axis: int = 0) -> DoubleWord:
    return DoubleWord(join([x.high for x in items], axis), join([x.low for x in items], axis))


def _divided(dividend: Any, divisor: Any) -> DoubleWord:
    """Corrects a float32 quotient by the quotient of its remainder."""
    high = _words(divisor)[0]
    quotient = _words(dividend)[0] / high
    remainder = dividend - DoubleWord(quotient, torch.zeros_like(quotient)) * divisor
    return _normalised(quotient, remainder.high / high)
