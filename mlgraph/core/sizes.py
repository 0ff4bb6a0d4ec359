"""Sizes that are known only at run time, and arithmetic on them that knows their bounds.

A size is a polynomial in atoms. An atom is a size that the caller or the data gives, or a quotient, a minimum
or a maximum of sizes. Two sizes are equal if they are written alike, so `B * T` needs no check against
`T * B`. Whatever turns out to be constant is a plain `int`.

A `Size` stands in shapes where an `int` would, but is none. So code that needs a number gets an error that
names the size, and never the bound by mistake.
"""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, lru_cache
from math import gcd, prod
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, TypeAlias

from mlgraph.core.errors import CompileError

MOST_SPLIT_ATOMS = 4  # minima and maxima in one size, each of which doubles the work of bounding it
LONGEST_FORMULA = 30_000  # characters. Each level of a recursion may double it

# What a derived atom does, under the name that the elementwise table has for it.
_DERIVED: Mapping[str, Callable[[int, int], int]] = MappingProxyType(
    {"floor_divide": lambda a, b: a // b if b else 0, "minimum": min, "maximum": max}
)


class Atom(NamedTuple):
    name: str
    low: int
    high: int
    fn: str = ""  # of the operands, if it is derived
    operands: tuple[int, ...] = ()


Monomial: TypeAlias = tuple[Atom, ...]

if TYPE_CHECKING:
    _InShapes = int
else:
    _InShapes = object


class RunTimeSizeError(CompileError):
    """Something needs a number at compile time, and has a run-time size."""


class Size(_InShapes):
    terms: tuple[tuple[Monomial, int], ...]  # the highest degree first

    @staticmethod
    def given(name: str, bound: int) -> int:
        return _of_atom(Atom(name, 0, bound))

    @cached_property
    def atom(self) -> Atom | None:
        """The atom that it is, if it is no more than one."""
        (monomial, factor), *rest = self.terms
        return monomial[0] if not rest and factor == len(monomial) == 1 else None

    @cached_property
    def roots(self) -> tuple[Atom, ...]:
        """The atoms behind it that are not derived."""
        atoms = (atom for monomial, _ in self.terms for atom in monomial)
        return tuple(dict.fromkeys(x for atom in atoms for x in (roots_of(atom.operands) or [atom])))

    @cached_property
    def interval(self) -> tuple[int, int]:
        """Both ends included."""
        low = high = 0
        for monomial, factor in self.terms:
            ends = factor, factor
            for atom in monomial:
                corners = [end * own for end in ends for own in (atom.low, atom.high)]
                ends = min(corners), max(corners)
            low, high = low + ends[0], high + ends[1]
        extrema = [(x[0], factor) for x, factor in self.terms if len(x) == 1 and x[0].fn.endswith("imum")]
        if 0 < len(extrema) <= MOST_SPLIT_ATOMS:  # `T - min(T, 3)` is the larger of `T - T` and `T - 3`
            atom, factor = extrema[0]
            cases = [interval_of(self + (each - _of_atom(atom)) * factor) for each in atom.operands]
            pick = max if (atom.fn == "maximum") == (factor > 0) else min
            low, high = max(low, pick(x[0] for x in cases)), min(high, pick(x[1] for x in cases))
        quotients = [(x[0], factor) for x, factor in self.terms if len(x) == 1 and _divides_by_number(x[0])]
        if 0 < len(quotients) <= MOST_SPLIT_ATOMS and len(self.terms) > 1:  # `2 * (N // 2)` is `N` or `N - 1`
            (atom, factor), (numerator, divisor) = quotients[0], quotients[0][0].operands
            least, most = interval_of((self - _of_atom(atom) * factor) * divisor + numerator * factor)
            slack = -factor * (divisor - 1)
            low, high = (
                max(low, -(-(least + min(slack, 0)) // divisor)),
                min(high, (most + max(slack, 0)) // divisor),
            )
        return low, high

    def at(self, values: Mapping[str, int]) -> int:
        """Its value, given those of its roots."""

        def value_of(atom: Atom) -> int:
            operands = (x.at(values) if isinstance(x, Size) else x for x in atom.operands)
            return _DERIVED[atom.fn](*operands) if atom.fn else values[atom.name]

        return sum(factor * prod(map(value_of, monomial)) for monomial, factor in self.terms)

    def __add__(self, other: int) -> int:
        return _sum([*self.terms, *_terms_of(other)])

    def __mul__(self, other: int) -> int:
        return _sum((_sorted(x + y), a * b) for x, a in self.terms for y, b in _terms_of(other))

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> int:
        return self * -1

    def __sub__(self, other: int) -> int:
        return self + -other

    def __rsub__(self, other: int) -> int:
        return -self + other

    def __floordiv__(self, other: int) -> int:
        return _floor_divide(self, other)

    def __rfloordiv__(self, other: int) -> int:
        return _floor_divide(other, self)

    def __mod__(self, other: int) -> int:
        return self - self // other * other

    def __rmod__(self, other: int) -> int:
        return other - other // self * self

    def __pow__(self, exponent: Any) -> Any:  # type: ignore[override]
        return prod([self] * exponent)

    def __lt__(self, other: int) -> bool:
        return self._compared("<", other)

    def __le__(self, other: int) -> bool:
        return self._compared("<=", other)

    def __gt__(self, other: int) -> bool:
        return self._compared(">", other)

    def __ge__(self, other: int) -> bool:
        return self._compared(">=", other)

    def __bool__(self) -> bool:
        return self._compared("!=", 0)

    def _compared(self, symbol: str, other: int) -> bool:
        outcome = decided(self, symbol, other)
        return self.refuse() if outcome is None else outcome

    def refuse(self, what: str = "it") -> NoReturn:
        raise RunTimeSizeError(
            f"the size {self} is known only at run time, but {what} must be known at compile time",
            hint="leave out its bound, and the graph is compiled once for each size",
        )

    def __index__(self) -> int:
        return self.refuse()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Size) and self.terms == other.terms

    def __hash__(self) -> int:
        return hash(self.terms)

    def __str__(self) -> str:
        def spelt(monomial: Monomial, factor: int) -> str:
            scale = [str(abs(factor))] * (abs(factor) != 1 or not monomial)
            return f" {'-' if factor < 0 else '+'} " + " * ".join([*scale, *(x.name for x in monomial)])

        text = "".join(spelt(*term) for term in self.terms)
        return text[3:] if text[1] == "+" else "-" + text[3:]

    def __repr__(self) -> str:
        return f"<{self} with {', '.join(f'{atom.name} <= {atom.high}' for atom in self.roots)}>"


def _divides_by_number(atom: Atom) -> bool:
    return atom.fn == "floor_divide" and not isinstance(atom.operands[1], Size)


def _terms_of(size: int) -> Iterable[tuple[Monomial, int]]:
    return size.terms if isinstance(size, Size) else [((), operator.index(size))]


def _sorted(atoms: Iterable[Atom]) -> Monomial:
    return tuple(sorted(atoms, key=operator.attrgetter("name")))


def _sum(terms: Iterable[tuple[Monomial, int]]) -> int:
    totals: dict[Monomial, int] = {(): 0}
    for monomial, factor in terms:
        totals[monomial] = totals.get(monomial, 0) + factor
    kept = [term for term in totals.items() if term[1]]
    if not any(monomial for monomial, _ in kept):
        return totals[()]
    size = Size()
    size.terms = tuple(sorted(kept, key=lambda term: (-len(term[0]), [atom.name for atom in term[0]])))
    return size


def _of_atom(atom: Atom) -> int:
    return atom.low if atom.low == atom.high else _sum([((atom,), 1)])


def is_static(sizes: Iterable[int]) -> bool:
    return not any(isinstance(size, Size) for size in sizes)


def static_shape(shape: Iterable[int], what: str) -> tuple[int, ...]:
    return tuple(size.refuse(what) if isinstance(size, Size) else size for size in shape)


def roots_of(sizes: Iterable[int]) -> list[Atom]:
    return list(dict.fromkeys(atom for size in sizes if isinstance(size, Size) for atom in size.roots))


def interval_of(size: int) -> tuple[int, int]:
    return size.interval if isinstance(size, Size) else (size, size)


def bound_of(size: int) -> int:
    return max(0, size.interval[1]) if isinstance(size, Size) else size


def content_of(size: int) -> int:
    """The largest number that divides it whatever its atoms are."""
    return gcd(*(factor for _, factor in _terms_of(size)))


def decided(left: int, symbol: str, right: int) -> bool | None:
    """The outcome of a comparison, unless that depends on the call."""
    low, high = interval_of(left - right)
    holds, fails = {
        "<": (high < 0, low >= 0),
        "<=": (high <= 0, low > 0),
        ">": (low > 0, high <= 0),
        ">=": (low >= 0, high < 0),
        "==": (low == high == 0, low > 0 or high < 0),
        "!=": (low > 0 or high < 0, low == high == 0),
    }[symbol]
    return holds if holds or fails else None


def may_equal(first: int, second: int) -> bool:
    return first == second or (not is_static((first, second)) and decided(first, "==", second) is not False)


def may_be_alike(first: Iterable[int], second: Iterable[int]) -> bool:
    """Whether two shapes are equal in some call."""
    first, second = tuple(first), tuple(second)
    return first == second or (len(first) == len(second) and all(map(may_equal, first, second)))


def better_known(first: int, second: int) -> int:
    """Of two sizes that must be equal, the one to go on with."""
    return min(first, second, key=lambda size: (isinstance(size, Size), bound_of(size)))


@lru_cache(maxsize=1024)  # each layer of a network asks the same
def exact_quotient(numerator: int, divisor: int) -> int | None:
    """By long division of the polynomials, if that leaves nothing."""
    (leading, scale), *_ = _terms_of(divisor)
    quotient = 0
    while numerator != 0:
        (monomial, factor), *_ = _terms_of(numerator)
        if not scale or factor % scale or Counter(leading) - Counter(monomial):
            return None
        term = _sum([(_sorted((Counter(monomial) - Counter(leading)).elements()), factor // scale)])
        quotient, numerator = quotient + term, numerator - term * divisor
    return quotient


def _floor_divide(numerator: int, divisor: int) -> int:
    if divisor == 0:
        raise ZeroDivisionError
    if (quotient := exact_quotient(numerator, divisor)) is not None:
        return quotient
    low, high = interval_of(numerator)
    if isinstance(divisor, Size):
        most = max(-low, high)
        ends = (0, high) if low >= 0 and divisor.interval[0] >= 0 else (-most, most)
        return _derived("floor_divide", numerator, divisor, *ends)
    if divisor < 0:
        return -numerator // -divisor
    whole = _sum((x, n // divisor) for x, n in _terms_of(numerator) if n % divisor == 0 or not x)
    rest = numerator - whole * divisor
    low, high = interval_of(rest)
    return whole + _derived("floor_divide", rest, divisor, low // divisor, high // divisor)


def smaller(first: int, second: int) -> int:
    return _extremum("minimum", "<=", first, second)


def larger(first: int, second: int) -> int:
    return _extremum("maximum", ">=", first, second)


def _extremum(fn: str, symbol: str, first: int, second: int) -> int:
    for one, other in ((first, second), (second, first)):
        if decided(one, symbol, other):
            return one
    ends = map(_DERIVED[fn], interval_of(first), interval_of(second))
    return _derived(fn, *sorted((first, second), key=str, reverse=True), *ends)


def _derived(fn: str, *facts: int) -> int:
    first, second, low, high = facts
    left, right = (f"({each})" if " " in str(each) else str(each) for each in (first, second))
    name = f"({left} // {right})" if fn == "floor_divide" else f"{fn[:3]}({first}, {second})"
    if len(name) > LONGEST_FORMULA:
        sizes = ", ".join(atom.name for atom in roots_of((first, second)))
        raise RunTimeSizeError(
            f"a size that comes from {sizes} has too long a formula",
            hint="recursion cannot follow a run-time size: write a loop, or leave out the bound",
        )
    return _of_atom(Atom(name, low, high, fn, (first, second)))
