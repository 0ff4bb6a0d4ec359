"""Finds matrix products that are written as a broadcast, a multiply and a sum.

    sum(a[:, :, None] * b[None] * c[None], 1)       =>      a @ (b * c)

1. The terms are taken apart into factors, each with the set of axes along which it varies.
2. The kept axes of the largest factor are the rows. Factors that vary along all of them go to the left, with
   the constants, and the others to the right.
3. It is a product if both sides vary along every summed axis, and the right does not along every row. Each
   side is then multiplied out at its own size, and not at that of the terms.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

from mlgraph.core.elements import is_float, is_half
from mlgraph.dialects.tensor import BroadcastOp, Builder, MapOp, ReduceOp
from mlgraph.dialects.tensor.builder import pin_of
from mlgraph.dialects.tensor.ops import uniform_value
from mlgraph.dialects.types import Value
from mlgraph.transforms.tensor.rewriter import Rewriter, Rule

MOST_FACTORS = 8
SHORTEST_SUM = 8  # below this, the sum is as quick inside the kernel that makes its terms


class _Factor(NamedTuple):
    value: Value  # before any broadcast
    axes: frozenset[int]  # along which it varies


class _Side(NamedTuple):
    factors: list[_Factor]

    @property
    def axes(self) -> frozenset[int]:
        return frozenset().union(*(each.axes for each in self.factors))


def find_contraction(rewriter: Rewriter, op: ReduceOp) -> Value | None:
    sides = _sides(op)
    return None if sides is None else _contract(rewriter, op, *sides)


def find_gradient_contraction(rewriter: Rewriter, op: ReduceOp) -> Value | None:
    """A sum of `chain(gradient, derivative)`."""
    terms = op.x.owner
    if not (_is_long_sum(op) and isinstance(terms, MapOp) and terms.fn.data == "chain"):
        return None
    gradient, derivative = map(_factor, terms.inputs)
    shared = gradient.axes & derivative.axes
    if not (_summed(op) <= shared < gradient.axes and shared < derivative.axes):
        return None  # with a vector on one side, the sum is as quick as it stands

    def contract(left: Value, right: Value) -> Value:
        sides = gradient._replace(value=left), derivative._replace(value=right)
        return _contract(rewriter, op, *(_Side([each]) for each in sides))

    return chain_product(rewriter, gradient.value, derivative.value, contract)


def chain_product(
    builder: Builder, gradient: Value, derivative: Value, contract: Callable[[Value, Value], Value]
) -> Value:
    """A product in which a zero gradient hides an infinity or a NaN.

    One takes the finite derivatives, and a second counts the others that a gradient meets.
    """
    is_finite = builder.map("less", builder.map("abs", derivative), math.inf)
    total = contract(gradient, builder.map("where", is_finite, derivative, 0))
    flags = builder.map("not_equal", gradient, 0), builder.map("xor", is_finite, True)
    spoilt = contract(*(builder.cast(each, gradient.type.dtype) for each in flags))
    return builder.map("where", builder.map("greater", spoilt, 0), math.nan, total)


def feeds_contraction(value: Value, depth: int = MOST_FACTORS) -> bool:
    for user in (use.operation for use in value.uses):
        if isinstance(user, ReduceOp) and _sides(user):
            return True
        is_product = isinstance(user, MapOp) and user.fn.data == "multiply"
        if is_product and depth and feeds_contraction(user.results[0], depth - 1):
            return True
    return False


def _is_long_sum(op: ReduceOp) -> bool:
    is_long = op.x.type.size >= max(1, SHORTEST_SUM * op.type.size)
    return op.kind.data == "sum" and is_float(op.type.dtype) and is_long


def _summed(op: ReduceOp) -> frozenset[int]:
    return frozenset(axis for axis in op.axes.data if op.x.type.shape[axis] > 1)


def _sides(op: ReduceOp) -> tuple[_Side, _Side] | None:
    """The factors of the terms, parted into the two operands of a product."""
    if not _is_long_sum(op) or is_half(op.type.dtype):  # a half's terms are rounded, and a product's are not
        return None
    summed, factors = _summed(op), _factors(op.x, pin_of(op))
    # The left side is what varies along the same kept axes as the largest factor.
    rows = max(factors, key=lambda each: each.value.type.size * bool(each.axes)).axes - summed
    left = _Side([each for each in factors if each.axes >= rows or not each.axes])
    right = _Side([each for each in factors if each not in left.factors])
    if not right.factors or not summed <= left.axes & right.axes or rows <= right.axes:
        return None
    if right.axes <= left.axes and right.axes != summed:
        return None  # a batch of matrix-vector products gains nothing from being one
    if right.axes == summed and op.x.has_more_than_one_use():
        return None  # nor does one whose terms are computed anyway, as a masked softmax's are
    return left, right


def _contract(rewriter: Rewriter, op: ReduceOp, left: _Side, right: _Side) -> Value:
    shape = op.x.type.shape

    def product(side: _Side) -> Value:
        sizes = [size if axis in side.axes else 1 for axis, size in enumerate(shape)]
        values = [
            rewriter.full(value.type.shaped(tuple(sizes)), number)
            if (number := uniform_value(value)) is not None
            else rewriter.broadcast(value, sizes)
            for value, _ in side.factors
        ]
        return rewriter.reshape(
            reduce(lambda a, b: rewriter.map("multiply", a, b), values), [shape[a] for a in sorted(side.axes)]
        )

    kept = sorted((left.axes | right.axes) - _summed(op))
    with rewriter.exactly(rewriter.run.options.precision != "exact"):
        result = rewriter.einsum(product(left), sorted(left.axes), product(right), sorted(right.axes), kept)
    sizes = [size if axis in kept else 1 for axis, size in enumerate(shape) if axis not in op.axes.data]
    return rewriter.broadcast(rewriter.reshape(result, sizes), op.type.shape)


def _factors(product: Value, pin: str | None) -> list[_Factor]:
    factors: list[_Factor] = []
    pending = [product]
    while pending:
        value = pending.pop()
        op = value.owner
        room = len(factors) + len(pending) + 2 <= MOST_FACTORS
        if isinstance(op, MapOp) and op.fn.data == "multiply" and room and pin_of(op) == pin:
            pending += reversed(op.inputs)
        else:
            factors.append(_factor(value))
    return factors


def _factor(value: Value) -> _Factor:
    value = value.owner.x if isinstance(value.owner, BroadcastOp) else value
    varying = [axis for axis, size in enumerate(value.type.shape) if size > 1]
    return _Factor(value, frozenset(varying if uniform_value(value) is None else ()))


RULES = (
    Rule("find-contractions", (ReduceOp,), find_contraction),
    Rule("find-contractions", (ReduceOp,), find_gradient_contraction),
)
