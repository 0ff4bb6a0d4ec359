"""Keeps the two halves of a pair apart, where a call or a mask has come between the work on them.

Complex numbers cross calls and loops as pairs along a last axis. Work that is done on the pairs runs over
twice as many points as that on the halves, so it could not share their kernel.
"""

from __future__ import annotations

from collections.abc import Sequence

from mlgraph.dialects.tensor import BroadcastOp, ConcatenateOp, MapOp, SliceOp
from mlgraph.dialects.types import Value
from mlgraph.transforms.tensor.rewriter import Rewriter, Rule


def _halves(value: Value) -> Sequence[Value]:
    op = value.owner
    is_pair = isinstance(op, ConcatenateOp) and [x.type.shape[-1] for x in (*op.inputs, value)] == [1, 1, 2]
    return op.inputs if isinstance(op, ConcatenateOp) and is_pair else ()


def take_half(rewriter: Rewriter, op: SliceOp) -> Value | None:
    halves = _halves(op.x)
    is_whole = halves and halves[0].type == op.type and set(op.steps.data) == {1} and not op.axes.data
    return halves[op.starts.data[-1]] if is_whole else None


def choose_by_halves(rewriter: Rewriter, op: MapOp) -> Value | None:
    mask = op.inputs[0].owner
    if op.fn.data != "where" or not any(map(_halves, op.inputs[1:])):
        return None
    if not (isinstance(mask, BroadcastOp) and mask.x.type.shape[-1] == 1):
        return None
    axis, shared = len(op.type.shape) - 1, rewriter.broadcast(mask.x, (*op.type.shape[:-1], 1))
    sides = [[rewriter.slice_axis(each, axis, half, 1) for each in op.inputs[1:]] for half in range(2)]
    return rewriter.add(ConcatenateOp([rewriter.map("where", shared, *each) for each in sides], axis))


RULES = (Rule("compose-views", (SliceOp,), take_half), Rule("compose-views", (MapOp,), choose_by_halves))
