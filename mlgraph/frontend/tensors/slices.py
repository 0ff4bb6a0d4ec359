"""Slices whose length is known only at run time. As in NumPy, their ends are clamped to the axis."""

from __future__ import annotations

from typing import Any

from mlgraph.core.sizes import Size, bound_of, decided, larger, smaller
from mlgraph.dialects.types import Value
from mlgraph.frontend.tensors.conversion import as_index
from mlgraph.frontend.tensors.function import Function
from mlgraph.frontend.tensors.sizes import new_size, size_value
from mlgraph.frontend.tensors.values import Tensor


def clamped_part(function: Function, size: int, start: Any, stop: Any, step: int) -> tuple[int | Value, int]:
    """Where a slice starts, and its length. Each end is None, an integer, a run-time size or a tensor."""
    if any(isinstance(each, Tensor) or _has_either_sign(each) for each in (start, stop)):
        return _from_data(function, size, start, stop, step)
    lowest, highest = (0, size) if step > 0 else (-1, size - 1)

    def clamped(end: int | None, default: int) -> int:
        if end is None:
            return default
        return larger(end + size, lowest) if end < 0 else smaller(end, highest)

    last = clamped(stop, highest if step > 0 else lowest)
    # A start past the end leaves nothing anyway, so it can stay the number that it is.
    is_plain = step > 0 and start is not None and start >= 0
    first = start if is_plain else clamped(start, lowest if step > 0 else highest)
    if is_plain and stop is not None and stop < 0:
        last = size + stop
    length = larger(0, -((first - last) // step))
    if length == 0:
        return 0, 0
    return size_value(function, first) if isinstance(first, Size) else first, length


def _has_either_sign(end: Any) -> bool:
    return isinstance(end, Size) and decided(end, "<", 0) is None


def _from_data(function: Function, size: int, start: Any, stop: Any, step: int) -> tuple[int | Value, int]:
    lowest, highest = (size_value(function, each) for each in ((0, size) if step > 0 else (-1, size - 1)))

    def clamped(end: Any, default: Value) -> Value:
        if end is None:
            return default
        if not isinstance(end, Tensor | Size):
            end = max(-bound_of(size) - 1, min(end, bound_of(size)))  # so that it fits an i64
        value = as_index(function, end) if isinstance(end, Tensor) else size_value(function, end)
        from_end = function.map("add", value, size_value(function, size))
        wrapped = function.map("where", function.map("less", value, 0), from_end, value)
        return function.map("minimum", function.map("maximum", wrapped, lowest), highest)

    first, last = (
        clamped(start, lowest if step > 0 else highest),
        clamped(stop, highest if step > 0 else lowest),
    )
    distance = function.map("subtract", *((last, first) if step > 0 else (first, last)))
    stride = min(abs(step), bound_of(size) + 1)
    count = function.map("floor_divide", function.map("add", distance, stride - 1), stride)
    is_fixed = step > 0 and (start is None or (isinstance(start, int) and start >= 0))
    skipped = min(start or 0, bound_of(size)) if is_fixed else 0
    length = new_size(
        function, "length", function.map("maximum", count, 0), -((skipped - bound_of(size)) // stride)
    )
    return 0 if length == 0 else skipped if is_fixed else first, length
