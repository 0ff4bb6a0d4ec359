"""Index arithmetic that simplifies itself, using the bounds that index variables carry in their types.

An index is a constant plus integer multiples of atoms. An atom is a variable, or a floored quotient of
an index. A remainder is written `x - d * (x // d)`, so splitting a position and joining it again
cancels with no rule of its own. Atoms and numerators are never negative, so C's `/` computes them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from math import gcd
from typing import Any, NamedTuple, TypeAlias

from mlgraph.dialects.types import IndexType

Variable: TypeAlias = Any  # a value or a Symbol, whose type is an IndexType
Frozen: TypeAlias = tuple[int, tuple[tuple[int, Any], ...]]  # an index with its variables numbered


class Symbol:
    """An index variable that is not in the IR, for analysis."""

    def __init__(self, size: int) -> None:
        self.type = IndexType(size)


class Quotient(NamedTuple):
    numerator: Index
    divisor: int


class Index:
    __slots__ = ("_bounds", "_hash", "constant", "terms")

    def __init__(self, constant: int = 0, terms: dict[Any, int] | None = None) -> None:
        self.constant = constant
        self.terms = terms or {}
        self._hash: int | None = None
        self._bounds: tuple[int, int] | None = None

    @staticmethod
    def of(variable: Variable) -> Index:
        return Index(0, {variable: 1}) if variable.type.data > 1 else Index()

    def __add__(self, other: Index | int) -> Index:
        if isinstance(other, int):
            return Index(self.constant + other, self.terms)
        terms = dict(self.terms)
        for atom, factor in other.terms.items():
            if total := terms.get(atom, 0) + factor:
                terms[atom] = total
            else:
                del terms[atom]
        return Index(self.constant + other.constant, terms)

    def __mul__(self, factor: int) -> Index:
        if factor in (0, 1):
            return self if factor else Index()
        return Index(self.constant * factor, {atom: each * factor for atom, each in self.terms.items()})

    def __sub__(self, other: Index | int) -> Index:
        return self + other * -1

    def __mod__(self, divisor: int) -> Index:
        return self - self // divisor * divisor

    def __floordiv__(self, divisor: int) -> Index:
        if divisor == 1:
            return self
        # If what the divisor does not divide stays within one multiple of it, no division remains.
        whole = {atom: factor // divisor for atom, factor in self.terms.items() if factor % divisor == 0}
        rest = Index(
            self.constant, {atom: factor for atom, factor in self.terms.items() if atom not in whole}
        )
        low, high = rest.bounds
        if low // divisor == high // divisor:
            return Index(low // divisor, whole)
        if falling := {atom: 1 for atom, factor in rest.terms.items() if divisor < 2 * factor < 2 * divisor}:
            low, high = (rest - Index(0, falling) * divisor).bounds  # as a reversed axis leaves it
            if low // divisor == high // divisor:
                return Index(low // divisor, whole | falling)
        if coarser := rest._in_coarser_steps(divisor):
            return Index(0, whole) + coarser
        taken = Index(
            rest.constant // divisor, {a: f // divisor for a, f in rest.terms.items() if f // divisor}
        )
        if taken.terms or taken.constant:
            return Index(0, whole) + taken + (rest - taken * divisor) // divisor
        for atom, factor in rest.terms.items():
            if isinstance(atom, Quotient) and factor == 1:  # (a // p + b) // q is (a + p b) // (p q)
                others = rest - Index(0, {atom: 1})
                if not others.terms:
                    return Index(0, whole) + (atom.numerator + others * atom.divisor) // (
                        atom.divisor * divisor
                    )
        return Index(
            0, whole | {Quotient(rest, divisor): whole.get(Quotient(rest, divisor), 0) + 1}
        )._pruned()

    def _in_coarser_steps(self, divisor: int) -> Index | None:
        """`(g a + b) // (g d)` is `a // d` when `b` stays below `g`."""
        for step in sorted({gcd(factor, divisor) for factor in self.terms.values()} - {1}, reverse=True):
            coarse = {atom: factor // step for atom, factor in self.terms.items() if factor % step == 0}
            low, high = Index(self.constant, {a: f for a, f in self.terms.items() if a not in coarse}).bounds
            if low // step == high // step:
                return Index(low // step, coarse) // (divisor // step)
        return None

    def _pruned(self) -> Index:
        return Index(self.constant, {atom: factor for atom, factor in self.terms.items() if factor})

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Index) and self.constant == other.constant and self.terms == other.terms

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash((self.constant, frozenset(self.terms.items())))
        return self._hash

    @property
    def bounds(self) -> tuple[int, int]:
        """Limits, both inclusive, that the value stays within."""
        if self._bounds is not None:
            return self._bounds
        low = high = self.constant
        for atom, factor in self.terms.items():
            most = atom.numerator.bounds[1] // atom.divisor if type(atom) is Quotient else atom.type.data - 1
            if factor > 0:
                high += factor * most
            else:
                low += factor * most
        self._bounds = low, high
        return low, high

    def quotients(self) -> Iterator[Quotient]:
        for atom in self.terms:
            if type(atom) is Quotient:
                yield atom
                yield from atom.numerator.quotients()

    def undivided(self) -> tuple[Index, int]:
        """A numerator and a divisor that give it, with one division fewer if it has one to spare."""
        for atom, factor in self.terms.items():
            if type(atom) is Quotient and factor == 1:
                return atom.numerator + (self - Index(0, {atom: 1})) * atom.divisor, atom.divisor
        return self, 1

    def mentions(self, variable: Variable) -> bool:
        return variable in self.terms or any(variable in each.numerator.terms for each in self.quotients())

    def stride(self, variable: Variable) -> int | None:
        """How far one step of the variable moves the index, or None if that varies."""
        if any(variable in each.numerator.terms for each in self.quotients()):
            return None
        return self.terms.get(variable, 0)

    def substitute(self, values: Mapping[Variable, Index]) -> Index:
        total = Index(self.constant)
        for atom, factor in self.terms.items():
            if type(atom) is Quotient:
                total += atom.numerator.substitute(values) // atom.divisor * factor
            else:
                total += values[atom] * factor if atom in values else Index(0, {atom: factor})
        return total

    def freeze(self, variables: list[Variable]) -> Frozen:
        """The index with each variable replaced by its position in `variables`, which grows as needed."""

        def frozen(atom: Any) -> Any:
            if type(atom) is Quotient:
                return atom.numerator.freeze(variables), atom.divisor
            if atom not in variables:
                variables.append(atom)
            return variables.index(atom)

        terms = sorted(self.terms.items(), key=lambda term: -term[1])
        return self.constant, tuple((factor, frozen(atom)) for atom, factor in terms)

    @staticmethod
    def thaw(frozen: Frozen, variables: Sequence[Variable]) -> Index:
        def atom(each: Any) -> Any:
            return (
                variables[each]
                if isinstance(each, int)
                else Quotient(Index.thaw(each[0], variables), each[1])
            )

        return Index(frozen[0], {atom(each): factor for factor, each in frozen[1]})


def spell(frozen: Frozen, name: Callable[[int], str], divide: str) -> str:
    """A frozen index as text, given how to name a variable and how to write a division."""
    constant, terms = frozen
    parts = []
    for factor, atom in terms:
        if isinstance(atom, int):
            text = name(atom)
        else:
            numerator = spell(atom[0], name, divide)
            text = (
                f"(({numerator}) {divide} {atom[1]})"
                if " " in numerator
                else f"({numerator} {divide} {atom[1]})"
            )
        parts.append((factor, text if abs(factor) == 1 else f"{abs(factor)} * {text}"))
    if constant or not parts:
        parts.append((constant, str(abs(constant))))
    text = "".join(f" {'-' if sign < 0 else '+'} {part}" for sign, part in parts)
    return text[3:] if parts[0][0] >= 0 else "0" + text


def unflatten(position: Index, shape: Sequence[int]) -> list[Index]:
    """The coordinates of a row-major position."""
    coordinates = []
    for axis in reversed(range(len(shape))):
        outer = position // shape[axis] if axis else Index()
        coordinates.append(position - outer * shape[axis] if shape[axis] > 1 else Index())
        position = outer
    return coordinates[::-1]


def flatten(coordinates: Sequence[Index], shape: Sequence[int]) -> Index:
    position = Index()
    for coordinate, size in zip(coordinates, shape):
        position = position * size + coordinate
    return position
