"""Real and complex tensors with Python's operators, in which the formulas are written.

A part that is known to be zero drops out of a product. So a real factor costs two multiplications, and
`exp(1j * t)` is a cosine and a sine.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from mlgraph.core.elements import NUMPY_TYPES, convert
from mlgraph.dialects.elementwise import FUNCTIONS
from mlgraph.dialects.tensor import Builder, ConcatenateOp
from mlgraph.dialects.tensor.movement import View
from mlgraph.dialects.tensor.ops import uniform_value
from mlgraph.dialects.types import Value


class Real:
    """Each function of the elementwise table is a method. One of known numbers gives a known number."""

    def __init__(self, builder: Builder, value: Value) -> None:
        self.builder, self.value = builder, value
        while isinstance(value.owner, View):
            value = value.owner.source
        self.number: float | None = uniform_value(value)

    def full(self, number: Any, dtype: str | None = None) -> Real:
        type_ = self.value.type
        return Real(self.builder, self.builder.full(type_.typed(dtype or type_.dtype), number))

    def apply(self, fn: str, *operands: Real | float) -> Real:
        """A number among the operands takes this tensor's type."""
        reals = [each if isinstance(each, Real) else self.full(each) for each in operands]
        if any(each.number is None for each in reals):
            return Real(self.builder, self.builder.map(fn, *(each.value for each in reals)))
        with np.errstate(all="ignore"):
            result = FUNCTIONS[fn].numpy(*(each._array() for each in reals))
        return self.full(result, FUNCTIONS[fn].result_dtype(reals[-1].value.type.dtype))

    def _array(self) -> Any:
        return np.array(self.number, NUMPY_TYPES[self.value.type.dtype])

    def cast(self, dtype: str) -> Real:
        if self.number is None:
            return Real(self.builder, self.builder.cast(self.value, dtype))
        return self.full(convert(self._array(), dtype), dtype)

    def __getattr__(self, fn: str) -> Callable[..., Real]:
        return partial(self.apply, fn, self)

    def __neg__(self) -> Real:
        return self.negative()

    def __invert__(self) -> Real:
        return self.xor(True)

    def __add__(self, other: Real | float) -> Real:
        return self.add(other)

    def __sub__(self, other: Real | float) -> Real:
        return self.subtract(other)

    def __rsub__(self, other: float) -> Real:
        return self.apply("subtract", other, self)

    def __mul__(self, other: Real | float) -> Real:
        return self.multiply(other)

    def __truediv__(self, other: Real | float) -> Real:
        return self.divide(other)

    def __lt__(self, other: Real | float) -> Real:
        return self.less(other)

    def __and__(self, other: Real) -> Real:
        return self.apply("and", self, other)

    def __or__(self, other: Real) -> Real:
        return self.apply("or", self, other)

    __radd__, __rmul__ = __add__, __mul__


class Complex(NamedTuple):
    re: Real
    im: Real

    @staticmethod
    def of(builder: Builder, re: Value, im: Value | None = None) -> Complex:
        return Complex(Real(builder, re), Real(builder, im or builder.full(re.type, 0)))

    @staticmethod
    def from_pairs(builder: Builder, pairs: Value) -> Complex:
        *shape, _ = pairs.type.shape
        parts = (builder.slice_axis(pairs, len(shape), number, 1) for number in range(2))
        return Complex.of(builder, *(builder.reshape(each, shape) for each in parts))

    def pairs(self) -> Value:
        builder, shape = self.re.builder, self.re.value.type.shape
        return builder.add(ConcatenateOp([builder.reshape(x.value, (*shape, 1)) for x in self], len(shape)))

    def each(self, function: Callable[[Real], Real]) -> Complex:
        return Complex(function(self.re), function(self.im))

    def moved(self, move: Callable[[Value], Value]) -> Complex:
        return self.each(lambda part: Real(part.builder, move(part.value)))

    def full(self, number: float) -> Complex:
        return Complex(self.re.full(number), self.re.full(0))

    def equals_real(self, number: float) -> Real:
        return self.re.equal(number) & self.im.equal(0)


T = TypeVar("T", Real, Complex)


def where(condition: Real, x: T, y: T) -> T:
    if isinstance(x, Complex):
        return Complex(where(condition, x.re, y.re), where(condition, x.im, y.im))
    return x.apply("where", condition, x, y)


def multiply(z: Complex, w: Complex, times: Callable[[Real, Real], Real] = Real.__mul__) -> Complex:
    """`times` is the product of two parts."""
    (a, b), (c, d) = z, w
    terms = ((a, c), (b, d), (a, d), (b, c))
    ac, bd, ad, bc = (None if 0 in (x.number, y.number) else times(x, y) for x, y in terms)
    if not (some := ac or bd or ad or bc):  # one factor is zero, and the other may be NaN
        return Complex(times(a, c) - times(b, d), times(a, d) + times(b, c))
    re = ac - bd if ac and bd else ac or (0 - bd if bd else some.full(0))
    return Complex(re, ad + bc if ad and bc else ad or bc or some.full(0))
