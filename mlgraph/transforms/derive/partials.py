"""Builds the partial derivatives that the elementwise table gives. Both modes multiply by these."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from mlgraph.core.elements import is_half
from mlgraph.core.errors import CompileError
from mlgraph.dialects.locations import place_of
from mlgraph.dialects.tensor import Builder, MapOp
from mlgraph.dialects.types import Value


def partial_derivatives(builder: Builder, op: MapOp) -> dict[int, Callable[[Value], Value]]:
    """For each operand that has one, what multiplies a gradient or a tangent by it."""
    # A half's slope is computed in f32, where `1 / x` does not overflow. A mask is exact as it is.
    dtype = "f32" if is_half(op.type.dtype) and not op.function.masks else op.type.dtype
    *operands, result = (_Formula(builder, each, dtype) for each in (*op.inputs, op.value))
    try:
        derivatives = op.function.derivatives(result, *operands, result) if op.function.derivatives else ()
    except CompileError as refusal:
        raise CompileError(refusal.message, place_of(op)) from None
    return {
        number: partial(_times, builder, derivative, number in op.function.masks)
        for number, derivative in enumerate(derivatives)
        if derivative is not None
    }


def _times(builder: Builder, derivative: _Formula | float, is_mask: bool, g: Value) -> Value:
    """The chain rule. A zero gradient stays zero, and a zero mask stops even an infinite gradient."""
    if isinstance(derivative, _Formula):
        slope, fn = derivative.value, "strong_multiply" if is_mask else "chain"
        return builder.cast(builder.map(fn, builder.cast(g, slope.type.dtype), slope), g.type.dtype)
    return g if derivative == 1 else builder.map("multiply", g, derivative)


class _Formula:
    """A value with Python's operators, in which the elementwise table writes its derivatives."""

    def __init__(self, builder: Builder, value: Value, dtype: str) -> None:
        """`dtype` is that of its arithmetic."""
        self._builder, self.value, self._dtype = builder, value, dtype

    def _operand(self) -> Value:
        return self._builder.cast(self.value, self._dtype) if is_half(self.value.type.dtype) else self.value

    def _apply(self, fn: str, *operands: Any) -> _Formula:
        values = [each._operand() if isinstance(each, _Formula) else each for each in operands]
        if fn == "where":
            type_ = self.value.type.typed(self._dtype)
            values[1:] = [self._builder.full(type_, x) if isinstance(x, float) else x for x in values[1:]]
        return _Formula(self._builder, self._builder.map(fn, *values), self._dtype)

    def __getattr__(self, fn: str) -> Callable[..., _Formula]:
        return partial(self._apply, fn)

    def __neg__(self) -> _Formula:
        return self._apply("negative", self)

    def __add__(self, other: Any) -> _Formula:
        return self._apply("add", self, other)

    def __sub__(self, other: Any) -> _Formula:
        return self._apply("subtract", self, other)

    def __rsub__(self, other: Any) -> _Formula:
        return self._apply("subtract", other, self)

    def __mul__(self, other: Any) -> _Formula:
        return self._apply("multiply", self, other)

    def __truediv__(self, other: Any) -> _Formula:
        return self._apply("divide", self, other)

    def __rtruediv__(self, other: Any) -> _Formula:
        return self._apply("divide", other, self)

    def __or__(self, other: Any) -> _Formula:
        return self._apply("or", self, other)

    __radd__, __rmul__ = __add__, __mul__
