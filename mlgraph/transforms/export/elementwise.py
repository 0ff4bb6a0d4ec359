"""The rows of the elementwise table, and casts.

A row becomes the first of these that applies:

1. a few ops in place, if it is in `_SHORT`. Most are StableHLO's op of the same meaning;
2. a call of a function, written once for each type, from `exact.py` or from a formula.

Halves are widened for it, and the result is rounded. No op of CHLO is used, since a consumer need not know
it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import partial
from operator import add, and_, eq, ge, gt, le, lt, mul, ne, or_, sub, truediv, xor
from types import MappingProxyType

import ml_dtypes

from mlgraph.core.elements import (
    NUMPY_TYPES,
    REAL_DTYPES,
    integer_range,
    is_float,
    is_half,
    is_integer,
    is_signed,
    unsigned_like,
)
from mlgraph.dialects.elementwise import FUNCTIONS, IN_EXTENT, IS_NEEDED
from mlgraph.dialects.formulas.arithmetic import Arithmetic, Real
from mlgraph.dialects.tensor.ops import MapOp, uniform_value
from mlgraph.transforms.export import exact
from mlgraph.transforms.export.formulas import STURDY_FORMULAS, leading_half
from mlgraph.transforms.export.writer import Operand, Tensor, Type, Writer

Spelling = Callable[..., Tensor]


def map_(op: MapOp, *operands: Tensor) -> Tensor:
    if op.fn.data == "add" and is_float(op.type.dtype):
        for x, number in zip(operands, map(uniform_value, reversed(op.inputs))):
            if number == 0 and math.copysign(1, number) > 0:
                return x + 0  # as a number, which `Tensor` knows to protect
    return apply(op.fn.data, *operands)


def apply(name: str, *operands: Tensor) -> Tensor:
    row, dtype = FUNCTIONS[name], operands[-1].dtype
    if is_half(dtype) and not (row.on_bits or row.is_exact):
        return apply(name, *(each.widened() for each in operands)).to(row.result_dtype(dtype))
    if name in _SHORT and (name, dtype) != ("log1p", "f64"):  # where XLA's own loses a digit
        return _SHORT[name](*operands)

    def body(writer: Writer, *arguments: Tensor) -> list[Tensor]:
        if is_float(dtype) and (formula := STURDY_FORMULAS.get(name, row.formula)):
            return [formula(_OnTensors(writer, arguments[0].type), *arguments)]
        return [exact.FUNCTIONS[name](*arguments)]

    return operands[0].writer.call(name, name, operands, body)[0]


def cast(x: Tensor, dtype: str) -> Tensor:
    """StableHLO leaves open what becomes of a float that an integer cannot hold."""
    if dtype == "bool":
        return x if x.dtype == dtype else x != 0
    if not (is_float(x.dtype) and is_integer(dtype)):
        return x.to(dtype)
    x, select, (low, high) = x.widened(), x.writer.select, integer_range(dtype)
    too_low, too_high = x <= float(low), x >= float(high + 1)
    inside = select(too_low | too_high | (x != x), 0, x).to(dtype)
    return select(too_high, high, select(too_low, low, inside))


class _OnTensors(Arithmetic):
    """What a formula computes with. Both sides of a choice are computed, as in a vector loop."""

    def __init__(self, writer: Writer, type_: Type) -> None:
        self._writer, self._type, self.dtype = writer, type_, type_.dtype
        # NumPy's own lacks bf16, whose `nextafter` is a formula.
        self.limits = ml_dtypes.finfo(NUMPY_TYPES[type_.dtype])  # type: ignore[no-untyped-call]

    def __getattr__(self, name: str) -> Callable[..., Real]:
        return lambda *operands: apply(name, *self._tensors(*operands))

    def where(self, condition: Real, then: Real, otherwise: Real) -> Real:
        return self._writer.select(condition, *self._tensors(then, otherwise))

    def choose(self, condition: Real, then: Callable[[], Real], otherwise: Callable[[], Real]) -> Real:
        first, second = then(), otherwise()
        if isinstance(first, tuple):
            return tuple(self.where(condition, *pair) for pair in zip(first, second))
        return self.where(condition, first, second)

    def exact_fma(self, x: Real, y: Real, z: Real) -> Real:
        """The halves of two numbers multiply without error, whether or not a compiler contracts them."""
        x, y, z = self._tensors(x, y, z)
        a, c = leading_half(self, x), leading_half(self, y)
        return a * c + z + a * (y - c) + (x - a) * c + (x - a) * (y - c)

    def plain_power(self, x: Real, y: Real) -> Real:
        return self._writer.map("power", x, y)

    def from_bits(self, bits: Real) -> Real:
        return bits.bits_as(self.dtype)

    def _tensors(self, *operands: Operand) -> list[Tensor]:
        return self._writer.alike(*operands, otherwise=self._type)


def _native(name: str, on_bool: str = "") -> Spelling:
    return lambda x, *others: x.writer.map(on_bool if x.dtype == "bool" else name, x, *others)


def _rounding(name: str) -> Spelling:
    return lambda x: x.writer.map(name, x) if is_float(x.dtype) else x


def _ordering(compare: Spelling) -> Spelling:
    """IREE takes a bool for a signed bit, which would put true first."""
    return lambda x, y: compare(x.to("i8"), y.to("i8")) if x.dtype == "bool" else compare(x, y)


def _abs(x: Tensor) -> Tensor:
    return x.writer.map("abs", x) if is_float(x.dtype) or is_signed(x.dtype) else x


def _sign(x: Tensor) -> Tensor:
    if is_float(x.dtype):  # StableHLO's keeps the sign of a zero
        return x.writer.select(x == 0, 0, x.writer.map("sign", x))
    return x.writer.map("sign", x) if is_signed(x.dtype) else (x != 0).to(x.dtype)


def _chain(gradient: Tensor, slope: Tensor) -> Tensor:
    return gradient.writer.select(gradient == 0, gradient, gradient * slope)


def _strong_multiply(x: Tensor, y: Tensor) -> Tensor:
    return x.writer.select(x == 0, x, _chain(y, x))


# fmt: off
_SHORT: Mapping[str, Spelling] = MappingProxyType({
    "add": add, "subtract": sub, "multiply": _native("multiply", "and"), "divide": truediv, "weigh": mul,
    "negative": lambda x: -x if is_float(x.dtype) else 0 - x, "abs": _abs, "sign": _sign,
    "maximum": _native("maximum", "or"), "minimum": _native("minimum", "and"),
    "floor": _rounding("floor"), "ceil": _rounding("ceil"), "round": _rounding("round_nearest_even"),
    "sqrt": _native("sqrt"), "exp": _native("exponential"), "expm1": _native("exponential_minus_one"),
    "log": _native("log"), "log1p": _native("log_plus_one"), "tanh": _native("tanh"),
    "sin": _native("sine"), "cos": _native("cosine"), "tan": _native("tan"),
    "sigmoid": lambda x: 1 / (1 + apply("exp", -x)),
    IN_EXTENT: lt, IS_NEEDED: lt,
    "equal": eq, "not_equal": ne, "less": _ordering(lt), "less_equal": _ordering(le),
    "greater": _ordering(gt), "greater_equal": _ordering(ge),
    "and": and_, "or": or_, "xor": xor, "popcount": _native("popcnt"),
    "left_shift": exact.left_shift, "right_shift": exact.right_shift, "copysign": exact.copysign,
    "float_bits": lambda x: x.bits_as(unsigned_like(x.dtype)),
    **{f"bits_as_{x}": partial(Tensor.bits_as, dtype=x) for x in REAL_DTYPES if is_float(x)},
    "where": lambda condition, x, y: x.writer.select(condition, x, y),
    "chain": _chain, "strong_multiply": _strong_multiply, "fma": lambda x, y, z: x * y + z,
})
# fmt: on
