"""Proves that two accesses to a buffer never meet, as those of two channels or of a sweep's two colours."""

from __future__ import annotations

from itertools import accumulate
from math import gcd

from mlgraph.dialects.index import Index, Symbol


def are_disjoint(first: Index, second: Index) -> bool:
    """Whether no values of one index's variables give what any values of the other's do.

    The distance between the two is never 0 if, for some stride, the terms that it does not divide stay
    between two of its multiples.
    """
    distance = _on_own_axes(first) - _on_own_axes(second)
    low, high = distance.bounds
    if low > 0 or high < 0:
        return True
    for stride in accumulate(sorted(map(abs, distance.terms.values()), reverse=True), gcd):
        rest = {atom: factor for atom, factor in distance.terms.items() if factor % stride}
        low, high = Index(distance.constant, rest).bounds
        if (low - 1) // stride == high // stride:
            return True
    return False


def _on_own_axes(index: Index) -> Index:
    """Over new variables, with a flat position cut into coordinates, whose bounds are tight."""
    for numerator, divisor in index.quotients():
        for variable in numerator.terms:
            if not isinstance(variable, tuple) and numerator == Index.of(variable):
                outer, inner = Symbol(-(-variable.type.size // divisor)), Symbol(divisor)
                return _on_own_axes(index.substitute({variable: Index.of(outer) * divisor + Index.of(inner)}))
    sizes = {atom: Index(0, {atom: 1}).bounds[1] + 1 for atom in index.terms}
    return Index(index.constant, {Symbol(sizes[atom]): factor for atom, factor in index.terms.items()})
