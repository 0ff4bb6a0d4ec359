"""Looks through the ops that only move elements, and applies them again to other values."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from mlgraph.core.elements import is_half
from mlgraph.dialects.base import Op
from mlgraph.dialects.elementwise import IN_EXTENT, IS_NEEDED
from mlgraph.dialects.tensor import Builder, CastOp, ConcatenateOp, GatherOp, IdentityOp, MapOp
from mlgraph.dialects.tensor.movement import View, without_reshapes
from mlgraph.dialects.tensor.ops import uniform_value
from mlgraph.dialects.types import Value


def moved_by(op: object) -> list[Value]:
    """The operands that each element of the result is taken from, if the op does no more than that.

    A cast between f32 and a half counts, since the library makes them round each of its functions.
    """
    if isinstance(op, View | GatherOp) or (isinstance(op, IdentityOp) and op.role.data == "stop_gradient"):
        return [op.inputs[0]]
    if isinstance(op, CastOp) and _working_dtype(op.x) == _working_dtype(op.value):
        return [op.x]
    if isinstance(op, MapOp) and op.fn.data == "where":
        return list(op.inputs[1:])
    return list(op.inputs) if isinstance(op, ConcatenateOp) else []


def moving(builder: Builder, op: Op, values: Sequence[Value]) -> Value:
    """The same op, on other values in place of those that it moves. Those are never halves."""
    if isinstance(op, CastOp):
        return values[0]
    moved = dict(zip(moved_by(op), values))
    return builder.retyped(op, [moved.get(each, each) for each in op.inputs], values[0].type.dtype)


def _working_dtype(value: Value) -> str:
    return "f32" if is_half(value.type.dtype) else value.type.dtype


def _before_mask(value: Value) -> list[Value]:
    """The operand, if the value is that with its padding cleared or trimmed."""
    if not (choice := operands_of(value, "where")):
        return []
    test = choice[0]
    while isinstance(test.owner, View):
        test = test.owner.inputs[0]
    return [choice[1]] if operands_of(test, IN_EXTENT) or operands_of(test, IS_NEEDED) else []


def bare(value: Value) -> Value:
    """Without the reshapes and the masks of padding that it has been through."""
    while inner := _before_mask(value := without_reshapes(value)):
        value = inner[0]
    return value


class Moved(NamedTuple):
    """A value as the one that its elements are taken from, and the ops in between, masks included."""

    source: Value
    moves: tuple[Op, ...]

    @staticmethod
    def of(value: Value) -> Moved:
        moves: list[Any] = []
        while len(sources := _before_mask(value) or moved_by(value.owner)) == 1:
            moves.append(value.owner)
            value = sources[0]
        return Moved(value, tuple(reversed(moves)))

    def applied_to(self, builder: Builder, value: Value) -> Value:
        """To a logarithm. So padding is cleared to that of 0, and stays out of a sum of exponentials."""
        for op in self.moves:
            if _before_mask(op.value):
                value = builder.map("where", op.inputs[0], value, -math.inf)
            else:
                value = moving(builder, op, [value])
        return value


def operands_of(value: Value, fn: str) -> Sequence[Value]:
    """Empty unless the value is a result of that function."""
    return value.owner.inputs if isinstance(value.owner, MapOp) and value.owner.fn.data == fn else ()


def number_in(value: Value) -> Any:
    """The number at every position, or None. Nothing has folded the constants yet."""
    source = Moved.of(value).source
    if isinstance(source.owner, CastOp) and number_in(source.owner.x) == 1:
        return 1
    return uniform_value(source)
