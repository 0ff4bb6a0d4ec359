"""What a formula may use, and its meaning in NumPy."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from mlgraph.core.elements import NUMPY_TYPES, Array

Real = Any  # an array or a term, with Python's operators. A number takes the type of what it meets.
Formula = Callable[..., Real]


class Fit(NamedTuple):
    """A polynomial in `x - origin`, lowest power first, as long as each type needs."""

    origin: float
    f32: tuple[float, ...]
    f64: tuple[float, ...]


class Arithmetic(ABC):
    """Any other attribute is a row of the elementwise table, as in `f.log(x)`."""

    def __init__(self, dtype: str) -> None:
        self.dtype, self.limits = dtype, np.finfo(NUMPY_TYPES[dtype])

    @abstractmethod
    def __getattr__(self, name: str) -> Callable[..., Real]: ...

    @abstractmethod
    def choose(self, condition: Real, then: Callable[[], Real], otherwise: Callable[[], Real]) -> Real:
        """Like `where`, for a value or a tuple. Scalar code computes one side, and a vector both."""

    @abstractmethod
    def exact_fma(self, x: Real, y: Real, z: Real) -> Real:
        """`x * y + z` without rounding the product. A plain `fma` rounds it where that is faster."""

    def split(self, value: float, rest: float = 0.0) -> tuple[float, float]:
        """The constant `value + rest` as the nearest number of the type, and what that lacks."""
        high = float(self.limits.dtype.type(value))
        return high, value - high + rest

    def fitted(self, fit: Fit, x: Real, in_turn: int = 0) -> Real:
        return self.polynomial(getattr(fit, self.dtype), x - fit.origin if fit.origin else x, in_turn)

    def polynomial(self, coefficients: Sequence[float], x: Real, in_turn: int = 0) -> Real:
        """By Estrin's scheme, whose chain is short. Horner's rounds less, and takes `in_turn` terms."""
        terms, power = list(coefficients[in_turn:]), x
        while len(terms) > 1:
            pairs = [self.fma(power, high, low) for low, high in zip(terms[::2], terms[1::2])]
            terms = pairs + terms[2 * len(pairs) :]
            power = power * power if len(terms) > 1 else power
        total = terms[0]
        for coefficient in reversed(coefficients[:in_turn]):
            total = self.fma(x, total, coefficient)
        return total


class _OnArrays(Arithmetic):
    def __getattr__(self, name: str) -> Callable[..., Real]:
        function: Callable[..., Real] = getattr(np, name)
        return function

    def choose(self, condition: Real, then: Callable[[], Real], otherwise: Callable[[], Real]) -> Real:
        first, second = then(), otherwise()
        if isinstance(first, tuple):
            return tuple(np.where(condition, *pair) for pair in zip(first, second))
        return np.where(condition, first, second)

    def fma(self, x: Real, y: Real, z: Real) -> Real:
        return x * y + z

    def exact_fma(self, x: Real, y: Real, z: Real) -> Real:
        """Dekker's product: the halves of two numbers multiply without error."""
        (a, b), (c, d), product = _halves(x), _halves(y), x * y
        return (product + z) + (a * c - product + a * d + b * c + b * d)


def _halves(x: Real) -> tuple[Real, Real]:
    scaled = x * (2.0**27 + 1)
    high = scaled - (scaled - x)
    return high, x - high


def on_arrays(formula: Formula) -> Callable[..., Array]:
    """The formula as a NumPy function, which computes in f64."""

    def meaning(*operands: Array) -> Array:
        with np.errstate(all="ignore"):
            result = formula(_OnArrays("f64"), *(np.asarray(each, np.float64) for each in operands))
            return np.asarray(result, operands[0].dtype)

    return meaning
