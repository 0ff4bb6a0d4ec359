"""Numbers that are known at compile time but not while translating, such as a batch size."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Any

_ATOM = re.compile(r"[\w.]+(\[\d+\])*")


@dataclass(frozen=True, repr=False)
class Symbol:
    """Arithmetic on it builds text, so one piece of code serves fixed and symbolic sizes alike."""

    text: str
    natural: bool = True  # an integer that cannot be negative
    # What a float or a truth value is exactly, in integers. Only those can become a run-time size again.
    ratio: tuple[Size, int] | None = field(default=None, compare=False)

    def __repr__(self) -> str:
        return self.text if _ATOM.fullmatch(self.text) else f"({self.text})"

    def __add__(self, other: Size) -> Size:
        if isinstance(other, int) and other <= 0:
            return self - -other
        return _joined(self, "+", other)

    def __sub__(self, other: Size) -> Size:
        return self if other == 0 else 0 if other == self else Symbol(f"{self} - {other}", natural=False)

    def __mul__(self, other: Size) -> Size:
        return self if other == 1 else 0 if other == 0 else _joined(self, "*", other)

    def __floordiv__(self, other: Size) -> Size:
        return self if other == 1 else _joined(self, "//", other)

    def __mod__(self, other: Size) -> Size:
        return 0 if other == 1 else _joined(self, "%", other)

    def __neg__(self) -> Size:
        return Symbol(f"-{self}", natural=False)

    def __radd__(self, other: int) -> Size:
        return self + other

    def __rsub__(self, other: int) -> Size:
        return -self if other == 0 else Symbol(f"{other} - {self}", natural=False)

    def __rmul__(self, other: int) -> Size:
        return self * other

    def __rfloordiv__(self, other: int) -> Size:
        return _joined(other, "//", self)

    def __rmod__(self, other: int) -> Size:
        return _joined(other, "%", self)


Size = int | Symbol


def is_natural(number: Any) -> bool:
    return number.natural if isinstance(number, Symbol) else isinstance(number, int) and number >= 0


def _joined(left: Size, operator: str, right: Size) -> Symbol:
    return Symbol(f"{left} {operator} {right}", is_natural(left) and is_natural(right))


def at_least_zero(size: Size) -> Size:
    if isinstance(size, int):
        return max(size, 0)
    return size if size.natural else Symbol(f"max({size}, 0)")


def larger(a: Size, b: Size) -> Size:
    if isinstance(a, int) and isinstance(b, int):
        return max(a, b)
    return a if a == b else Symbol(f"maximum({a}, {b})", is_natural(a) or is_natural(b))


def smaller(a: Size, b: Size) -> Size:
    if isinstance(a, int) and isinstance(b, int):
        return min(a, b)
    return a if a == b else Symbol(f"minimum({a}, {b})", is_natural(a) and is_natural(b))


def towards_zero(numerator: Size, divisor: Size) -> Size:
    """The quotient by a natural number."""
    if is_natural(numerator) or divisor == 1:
        return numerator // divisor
    return at_least_zero(numerator) // divisor - at_least_zero(-numerator) // divisor


def rounded_up(size: Size, step: Size) -> Size:
    """The quotient, rounded up."""
    return (size + (step - 1)) // step


def product(sizes: Any) -> Size:
    result: Size = 1
    for size in sorted(sizes, key=lambda each: isinstance(each, Symbol)):
        result = result * size
    return result
