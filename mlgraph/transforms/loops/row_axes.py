"""Follows one axis of a loop's carry through the body, to see where its rows meet."""

from __future__ import annotations

from math import prod
from typing import NamedTuple

from mlgraph.dialects.base import Op
from mlgraph.dialects.tensor import (
    ArgReduceOp,
    BroadcastOp,
    CastOp,
    CheckIndexOp,
    ConcatenateOp,
    ContractOp,
    GatherOp,
    MapOp,
    PadOp,
    ReduceOp,
    ReshapeOp,
    Scan,
    ScatterOp,
    TransposeOp,
    WindowOp,
    YieldOp,
)
from mlgraph.dialects.tensor.control import Loop
from mlgraph.dialects.tensor.movement import Sliced
from mlgraph.dialects.types import Value


class RowAxes(NamedTuple):
    axes: dict[Value, int]  # of each value that has the rows
    crossings: dict[Op, None]  # the ops that read the rows and give a result without them


def follow_rows(loop: Loop, carry: Value, axis: int) -> RowAxes | None:
    """None if some value has the rows twice, as a table of all pairs does."""
    found, pending = RowAxes({carry: axis}, {}), [carry]
    for value in pending:
        for use in value.uses:
            op, kept = use.operation, found.axes[value]
            assert isinstance(op, Op)
            names = op.outputs
            if isinstance(op, Loop | YieldOp):
                names = tuple(each for each in op.new_names(use.index) if each.owner is not loop)
            elif names and (kept := _kept_axis(op, use.index, kept)) < 0:
                found.crossings[op] = None
                continue
            pending += (each for each in names if each not in found.axes)
            if any(found.axes.setdefault(each, kept) != kept for each in names):
                return None
    return found


def _kept_axis(op: Op, operand: int, axis: int) -> int:
    """The result's axis that an operand's becomes, element for element, or -1."""
    old, new = op.inputs[operand].type.shape, op.value.type.shape
    if isinstance(op, MapOp | CastOp | CheckIndexOp | BroadcastOp):
        return axis
    if isinstance(op, TransposeOp):
        return op.order.data.index(axis)
    if isinstance(op, ReshapeOp):
        alike = (n for n, size in enumerate(new) if (size, prod(new[:n])) == (old[axis], prod(old[:axis])))
        return next(alike, -1)
    if isinstance(op, Sliced):
        is_whole = (op.part_shape[axis], op.steps.data[axis]) == (op.inputs[0].type.shape[axis], 1)
        return axis if is_whole else -1
    if isinstance(op, PadOp | ConcatenateOp):
        return axis if old[axis] == new[axis] else -1
    if isinstance(op, ContractOp):
        return -1 if axis == len(old) - 1 - operand else axis
    if isinstance(op, ReduceOp):
        return -1 if axis in op.axes.data else axis - sum(each < axis for each in op.axes.data)
    if isinstance(op, GatherOp) and operand == 1:
        return op.axis.data + axis
    if isinstance(op, ArgReduceOp | Scan | WindowOp | GatherOp) or (
        isinstance(op, ScatterOp) and operand != 1
    ):
        after = len(op.inputs[0].type.shape) - op.axis.data - 1  # axes that follow the one that it works on
        return axis if axis < op.axis.data else axis + len(new) - len(old) if axis >= len(old) - after else -1
    return -1
