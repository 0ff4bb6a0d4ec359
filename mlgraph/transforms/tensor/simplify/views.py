"""Merges views, and moves broadcasts towards their users so that work is done on the smaller tensor."""

from __future__ import annotations

from math import prod

from mlgraph.core.elements import Shape
from mlgraph.dialects.tensor import (
    BroadcastOp,
    CastOp,
    ConcatenateOp,
    ConvolutionOp,
    MapOp,
    PadOp,
    ReduceOp,
    ReshapeOp,
    SliceOp,
    TransposeOp,
    UpdateOp,
)
from mlgraph.dialects.tensor.ops import uniform_value
from mlgraph.dialects.types import Value
from mlgraph.transforms.tensor.convolutions import absorb_padding
from mlgraph.transforms.tensor.rewriter import Rewriter, Rule


def compose_reshape(rewriter: Rewriter, op: ReshapeOp) -> Value | None:
    inner = op.x.owner
    if op.x.type == op.type:
        return op.x
    return rewriter.reshape(inner.x, op.type.shape) if isinstance(inner, ReshapeOp) else None


def compose_broadcast(rewriter: Rewriter, op: BroadcastOp) -> Value | None:
    inner = op.x.owner
    if op.x.type == op.type:
        return op.x
    return rewriter.broadcast(inner.x, op.type.shape) if isinstance(inner, BroadcastOp) else None


def compose_transpose(rewriter: Rewriter, op: TransposeOp) -> Value | None:
    order, inner = op.order.data, op.x.owner
    moved = [axis for axis in order if op.x.type.shape[axis] != 1]
    if moved == sorted(moved):
        return rewriter.reshape(op.x, op.type.shape)
    if isinstance(inner, TransposeOp):
        return rewriter.transpose(inner.x, [inner.order.data[axis] for axis in order])
    return None


def compose_slice(rewriter: Rewriter, op: SliceOp) -> Value | None:
    inner = op.x.owner
    if _is_whole(op):
        return op.x
    if isinstance(inner, UpdateOp) and inner.same_part(op):
        return inner.part
    offsets = op.run_time_offsets
    known = {
        axis: number for axis, offset in offsets.items() if (number := uniform_value(offset)) is not None
    }
    starts = [start + known.get(axis, 0) for axis, start in enumerate(op.starts.data)]
    if known:
        offsets = {axis: offset for axis, offset in offsets.items() if axis not in known}
        return rewriter.add(SliceOp(op.x, starts, op.steps.data, op.type.shape, offsets))
    if isinstance(inner, SliceOp) and not offsets:
        starts = [
            first + start * step for first, start, step in zip(inner.starts.data, starts, inner.steps.data)
        ]
        steps = [a * b for a, b in zip(inner.steps.data, op.steps.data)]
        return rewriter.add(SliceOp(inner.x, starts, steps, op.type.shape, inner.run_time_offsets))
    return None


def compose_update(rewriter: Rewriter, op: UpdateOp) -> Value | None:
    return op.part if _is_whole(op) else None


def _is_whole(op: SliceOp | UpdateOp) -> bool:
    return op.part_shape == op.x.type.shape and all(step == 1 for step in op.steps.data)


def drop_trivial(rewriter: Rewriter, op: PadOp | ConcatenateOp | ReduceOp) -> Value | None:
    """Padding with nothing, joining nothing on, or reducing axes of size 1."""
    x = max(op.inputs, key=lambda each: each.type.size)
    return rewriter.reshape(x, op.type.shape) if x.type.size == op.type.size > 0 else None


def delay_past_map(rewriter: Rewriter, op: MapOp | CastOp) -> Value | None:
    small: list[Value | None] = []
    for operand in op.inputs:
        if isinstance(operand.owner, BroadcastOp):
            small.append(operand.owner.x)
        elif uniform_value(operand) is not None:
            small.append(None)
        else:
            return None
    shapes = [each.type.shape for each in small if each]
    shape = tuple(max(sizes) for sizes in zip(*shapes))
    if not shapes or shape == op.type.shape or not op.type.size:
        return None
    operands = [
        rewriter.broadcast(each, shape) if each else rewriter.full(old.type.shaped(shape), uniform_value(old))
        for each, old in zip(small, op.inputs)
    ]
    result = (
        rewriter.map(op.fn.data, *operands)
        if isinstance(op, MapOp)
        else rewriter.cast(operands[0], op.type.dtype)
    )
    return rewriter.broadcast(result, op.type.shape)


def delay_past_view(rewriter: Rewriter, op: TransposeOp | ReshapeOp) -> Value | None:
    inner = op.x.owner
    if not isinstance(inner, BroadcastOp) or not op.type.size:
        return None
    if isinstance(op, TransposeOp):
        return rewriter.broadcast(rewriter.transpose(inner.x, op.order.data), op.type.shape)
    shape = _reshaped_source(inner.x.type.shape, inner.type.shape, op.type.shape)
    return None if shape is None else rewriter.broadcast(rewriter.reshape(inner.x, shape), op.type.shape)


def _reshaped_source(source: Shape, expanded: Shape, target: Shape) -> Shape | None:
    """The shape that broadcasts to `target`, if no axis of it mixes repeated and real elements."""
    runs: list[tuple[bool, int]] = []
    for real, size in zip(source, expanded):
        if size > 1:
            joins = runs and runs[-1][0] == (real > 1)
            runs.append((real > 1, size * (runs.pop()[1] if joins else 1)))
    shape = []
    for size in target:
        if size > 1 and runs[0][1] % size:
            return None
        shape.append(size if size > 1 and runs[0][0] else 1)
        if size > 1:
            runs[:1] = [(runs[0][0], runs[0][1] // size)] if runs[0][1] > size else []
    return tuple(shape) if prod(shape) == prod(source) else None


COMPOSING_RULES = (
    Rule("compose-views", (ReshapeOp,), compose_reshape),
    Rule("compose-views", (BroadcastOp,), compose_broadcast),
    Rule("compose-views", (TransposeOp,), compose_transpose),
    Rule("compose-views", (SliceOp,), compose_slice),
    Rule("compose-views", (UpdateOp,), compose_update),
    Rule("compose-views", (PadOp, ConcatenateOp, ReduceOp), drop_trivial),
)
RULES = (
    *COMPOSING_RULES,
    Rule("compose-views", (ConvolutionOp,), absorb_padding),
    Rule("delay-broadcasts", (MapOp, CastOp), delay_past_map),
    Rule("delay-broadcasts", (TransposeOp, ReshapeOp), delay_past_view),
)
