"""Keeps the parts of complex numbers apart, where a call, a mask or a gradient has paired them.

Work on pairs runs over twice as many points as that on the parts, so it could not share their kernel.
"""

from __future__ import annotations

from mlgraph.dialects.base import Op
from mlgraph.dialects.tensor import BroadcastOp, ConcatenateOp, MapOp, PadOp, SliceOp
from mlgraph.dialects.types import Value
from mlgraph.transforms.tensor.rewriter import Rewriter, Rule


def _is_assembled(pairs: Value) -> bool:
    """From two halves, or as the gradient of a part is, from one half and padding."""
    op, shape = pairs.owner, pairs.type.shape
    if not isinstance(op, ConcatenateOp | PadOp):
        return False
    return shape[-1:] == (2,) and all(each.type.shape == (*shape[:-1], 1) for each in op.inputs)


def take_half(rewriter: Rewriter, op: SliceOp) -> Value | None:
    source, half = op.x.owner, op.starts.data[-1:]
    if not (isinstance(source, Op) and _is_assembled(op.x) and source.inputs[0].type == op.type):
        return None
    if op.axes.data or set(op.steps.data) != {1}:
        return None
    if isinstance(source, PadOp):
        return source.x if source.starts.data[-1:] == half else rewriter.full(op.type, source.fill.array)
    return source.inputs[half[0]]


def map_by_halves(rewriter: Rewriter, op: MapOp) -> Value | None:
    fn, axis = op.fn.data, len(op.type.shape) - 1
    if fn == "where" and any(map(_is_assembled, op.inputs[1:])):
        mask = op.inputs[0].owner
        if not (isinstance(mask, BroadcastOp) and mask.x.type.shape[-1] == 1):
            return None
        shared, paired = [rewriter.broadcast(mask.x, (*op.type.shape[:-1], 1))], op.inputs[1:]
    elif fn == "add" and any(map(_is_assembled, op.inputs)):
        shared, paired = [], op.inputs
    else:
        return None
    halves = [[rewriter.slice_axis(each, axis, half, 1) for each in paired] for half in range(2)]
    return rewriter.add(ConcatenateOp([rewriter.map(fn, *shared, *each) for each in halves], axis))


RULES = (Rule("compose-views", (SliceOp,), take_half), Rule("compose-views", (MapOp,), map_by_halves))
