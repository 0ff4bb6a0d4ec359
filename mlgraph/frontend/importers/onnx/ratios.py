"""Follows a size through the floats and truth values of shape arithmetic, as in `floor(float(T) / 2)`.

A size with a bound stays a size only under arithmetic on integers. So a symbol that is no integer keeps its
exact value as a ratio of integers, for as long as it has one, and is made an integer again from that.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from math import isfinite
from typing import Any

from mlgraph.frontend.importers.onnx.symbols import Size, Symbol, larger, rounded_up, smaller

Ratio = tuple[Size, int]

_MOST_EXACT = 1 << 10  # a size times a larger numerator might be rounded in `f32`


def ratio_of(item: Any, is_integer: bool = False) -> Ratio | None:
    if is_integer or isinstance(item, bool):
        return int(item) if isinstance(item, bool) else item, 1
    if isinstance(item, Symbol):
        return item.ratio
    if isfinite(item) and max(map(abs, ratio := item.as_integer_ratio())) <= _MOST_EXACT:
        return ratio  # type: ignore[no-any-return]
    return None


def ratio_after(operator: str, *operands: Ratio | None) -> Ratio | None:
    """A float holds a ratio exactly if its divisor is a power of two. Any other may only be rounded."""
    ratios = [each for each in operands if each]
    if len(ratios) < len(operands):
        return None
    if operator in _ROUNDINGS:
        return _ROUNDINGS[operator](*ratios[0])
    if len(ratios) != 2 or any(divisor.bit_count() > 1 for _, divisor in ratios):
        return None
    (a, p), (b, q) = ratios
    if operator == "Div":
        return (a * q, p * b) if isinstance(b, int) and b > 0 else None
    if operator == "Mul":
        return a * b, p * q
    if operator not in _OPERATORS:
        return None
    result = _OPERATORS[operator](a * q, b * p)
    return result, p * q if operator in ("Add", "Sub", "Max", "Min") else 1


def _less(a: Size, b: Size) -> Size:
    return Symbol(f"one_if_less({a}, {b})")


_ROUNDINGS: Mapping[str, Callable[[Size, int], Ratio]] = {
    "Ceil": lambda a, p: (rounded_up(a, p), 1),
    "Floor": lambda a, p: (a // p, 1),
    "Not": lambda a, p: (1 - a, 1),
}
_OPERATORS: Mapping[str, Callable[[Size, Size], Size]] = {
    "Add": lambda a, b: a + b,
    "And": smaller,
    "Equal": lambda a, b: Symbol(f"one_if_equal({a}, {b})"),
    "Greater": lambda a, b: _less(b, a),
    "GreaterOrEqual": lambda a, b: _less(b, a + 1),
    "Less": _less,
    "LessOrEqual": lambda a, b: _less(a, b + 1),
    "Max": larger,
    "Min": smaller,
    "Or": larger,
    "Sub": lambda a, b: a - b,
}
