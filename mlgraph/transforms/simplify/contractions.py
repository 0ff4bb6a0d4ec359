"""Finds matrix products that are written as a broadcast, a multiply and a sum."""

from __future__ import annotations

from functools import reduce
from typing import NamedTuple

from mlgraph.dialects.tensor import BroadcastOp, MapOp, ReduceOp
from mlgraph.dialects.tensor.builder import pin_of
from mlgraph.dialects.tensor.ops import uniform_value
from mlgraph.dialects.types import Value
from mlgraph.elements import is_float
from mlgraph.transforms.rewriter import Rewriter, Rule

MOST_FACTORS = 8
SHORTEST_SUM = 8  # below this, the sum is as quick inside the kernel that makes its terms


class _Factor(NamedTuple):
    value: Value  # before any broadcast
    axes: frozenset[int]  # along which it varies


def find_contraction(rewriter: Rewriter, op: ReduceOp) -> Value | None:
    shape = op.x.type.shape
    if (
        op.kind.data != "sum"
        or not is_float(op.type.dtype)
        or op.x.type.size < max(1, SHORTEST_SUM * op.type.size)
    ):
        return None
    summed = {axis for axis in op.axes.data if shape[axis] > 1}
    factors = _factors(op.x, pin_of(op))
    # The left side is what varies along the same kept axes as the largest factor.
    rows = max(factors, key=lambda each: each.value.type.size * bool(each.axes)).axes - summed
    left = [each for each in factors if each.axes >= rows or not each.axes]
    right = [each for each in factors if each not in left]
    left_axes, right_axes = (
        sorted(frozenset().union(*(each.axes for each in side))) for side in (left, right)
    )
    if not right or not summed <= set(left_axes) & set(right_axes) or rows <= set(right_axes):
        return None
    if set(right_axes) <= set(left_axes) and set(right_axes) != summed:
        return None  # a batch of matrix-vector products gains nothing from being one

    def product(side: list[_Factor], axes: list[int]) -> Value:
        sizes = [size if axis in axes else 1 for axis, size in enumerate(shape)]
        values = [
            rewriter.full(value.type.shaped(tuple(sizes)), number)
            if (number := uniform_value(value)) is not None
            else rewriter.broadcast(value, sizes)
            for value, _ in side
        ]
        return rewriter.reshape(
            reduce(lambda a, b: rewriter.map("multiply", a, b), values), [shape[a] for a in axes]
        )

    kept = [axis for axis in sorted({*left_axes, *right_axes}) if axis not in summed]
    result = rewriter.einsum(
        product(left, left_axes), left_axes, product(right, right_axes), right_axes, kept
    )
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
            value = op.x if isinstance(op, BroadcastOp) else value
            varying = [axis for axis, size in enumerate(value.type.shape) if size > 1]
            factors.append(_Factor(value, frozenset(varying if uniform_value(value) is None else ())))
    return factors


RULES = (Rule("find-contractions", (ReduceOp,), find_contraction),)
