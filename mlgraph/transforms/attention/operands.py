"""Of the tensors that meet the scores, which to store and which to compute again for each score."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache

from mlgraph.core.elements import Shape, is_float
from mlgraph.dialects.tensor import CastOp, CheckIndexOp, GatherOp, IotaOp, MapOp
from mlgraph.dialects.tensor.movement import View
from mlgraph.dialects.tensor.ops import uniform_value
from mlgraph.dialects.types import Value

_RECOMPUTABLE = MapOp | CastOp | View | GatherOp


def is_large(value: Value, frame: Shape) -> bool:
    batches, queries, keys = frame
    return value.type.size > batches * (queries + keys)


def sources_of(values: Iterable[Value]) -> list[Value]:
    """These tensors, after all from which they are made element by element."""
    found: dict[Value, None] = {}

    def visit(value: Value) -> None:
        if value not in found:
            for operand in (
                value.owner.inputs if isinstance(value.owner, _RECOMPUTABLE | CheckIndexOp) else ()
            ):
                visit(operand)
            found[value] = None

    for value in values:
        visit(value)
    return list(found)


def operands_of(values: Iterable[Value], frame: Shape) -> list[Value]:
    """The tensors to store for these: those that cannot be recomputed, and those that are small.

    Positions are recomputed at any size, so that the blocks that they mask can be told without a search.
    """
    found: dict[Value, None] = {}

    @cache
    def has_positions(value: Value) -> bool:
        op = value.owner
        return isinstance(op, IotaOp) or (
            isinstance(op, _RECOMPUTABLE) and any(map(has_positions, op.inputs))
        )

    @cache
    def visit(value: Value) -> None:
        op, is_exact = value.owner, not is_float(value.type.dtype)
        if isinstance(op, _RECOMPUTABLE) and (
            is_large(value, frame) or isinstance(op, View) or (is_exact and has_positions(value))
        ):
            for operand in op.inputs:
                visit(operand)
        elif not isinstance(op, IotaOp) and uniform_value(value) is None:
            found[value] = None

    for value in values:
        visit(value)
    return list(found)
