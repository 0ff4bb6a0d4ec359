"""Turns writes to a view that is then put back into writes to the whole tensor.

`cache[layer][:, t] := k` slices, writes and puts the slice back. `cache[layer, :, positions] := k`
transposes, writes and transposes back. Either would move all of the view.

A slice of a slice is a slice, so such a write stays an update. Any other that is small becomes a scatter.
To find its places, the rows of the whole are numbered, and the numbers are read through the same view and
index, which fuses into arithmetic.
"""

from __future__ import annotations

from itertools import takewhile
from math import gcd, prod

from mlgraph.core.elements import Shape
from mlgraph.dialects.base import Op, captures
from mlgraph.dialects.tensor import (
    Builder,
    GatherOp,
    IotaOp,
    ScatterOp,
    SliceOp,
    TransposeOp,
    UpdateOp,
)
from mlgraph.dialects.tensor.movement import without_reshapes
from mlgraph.dialects.types import Value
from mlgraph.transforms.tensor.rewriter import Rule

SPARSEST_SHARE = 16  # at most one element in so many is scattered, since each may need an index

_View = SliceOp | TransposeOp
_Write = UpdateOp | ScatterOp


def is_sparse_in(part: Value, view: Value) -> bool:
    """Whether it pays to reach a part of a view in the tensor behind it, and never to make the view."""
    return bool(0 < part.type.size * SPARSEST_SHARE <= view.type.size)


def write_through_view(builder: Builder, op: UpdateOp | TransposeOp) -> Value | None:
    writes: list[_Write] = []
    view = without_reshapes(op.part if isinstance(op, UpdateOp) else op.x).owner
    while isinstance(view, _Write) and view.parent is op.parent:
        writes.insert(0, view)
        view = without_reshapes(view.x).owner
    if not (writes and isinstance(view, _View) and _puts_back(op, view)):
        return None
    if not all(_composes(view, each) or is_sparse_in(each.written, view.value) for each in writes):
        return None
    if _is_read_between(without_reshapes(view.x), writes[0], op):
        return None
    whole = view.x
    for write in writes:
        here = Builder.replacing(write)
        whole = _write_to_whole(here, write, view, whole)
        write.value.replace_all_uses_with(here.reshape(_read(here, view, whole), write.type.shape))
    return builder.reshape(whole, op.type.shape)


def _puts_back(op: UpdateOp | TransposeOp, view: _View) -> bool:
    if op.type != view.x.type:
        return False
    if isinstance(op, UpdateOp):
        is_same = without_reshapes(op.x) is without_reshapes(view.x)
        return isinstance(view, SliceOp) and is_same and op.same_part(view)
    if not isinstance(view, TransposeOp):
        return False
    return all(view.order.data[source] == axis for axis, source in enumerate(op.order.data))


def _is_read_between(whole: Value, first: Op, last: Op) -> bool:
    """If so, writing to it early would cost a copy of all of it."""
    op = first.next_op
    while isinstance(op, Op) and op is not last:
        if whole in map(without_reshapes, (*op.inputs, *captures(op.blocks))):
            return True
        op = op.next_op
    return False


def _write_to_whole(builder: Builder, write: _Write, view: _View, whole: Value) -> Value:
    if isinstance(write, UpdateOp) and isinstance(view, SliceOp) and _composes(view, write):
        update = _composed(builder, write, view, whole)
        builder.insert(update)
        return write_through_view(builder, update) or update.value  # it may put back a view in its turn
    length = gcd(_row_length(view), _row_length(write))
    rows, count = whole.type.size // length, write.written.type.size // length
    numbers = builder.reshape(builder.add(IotaOp(rows, whole.type.device)), (rows, 1))
    numbers = _read(builder, write, _read(builder, view, builder.broadcast(numbers, (rows, length))))
    firsts = builder.slice_axis(builder.reshape(numbers, (count, length)), 1, 0, 1)
    scatter = ScatterOp(
        builder.reshape(whole, (rows, length)),
        builder.reshape(firsts, (count,)),
        builder.reshape(write.written, (count, length)),
        0,
        write.kind.data if isinstance(write, ScatterOp) else "set",
    )
    return builder.reshape(builder.add(scatter), whole.type.shape)


def _composes(view: _View, write: _Write) -> bool:
    """Whether the write is to a slice of the whole. An offset is never negative, so it cannot be reversed."""
    if not (isinstance(view, SliceOp) and isinstance(write, UpdateOp)):
        return False
    if [size for size in view.type.shape if size > 1] != [size for size in write.type.shape if size > 1]:
        return False
    axes = zip(_long_axes(view.type.shape), _long_axes(write.type.shape))
    return all(view.steps.data[outer] > 0 for outer, inner in axes if inner in write.axes.data)


def _composed(builder: Builder, write: UpdateOp, view: SliceOp, whole: Value) -> UpdateOp:
    starts, steps, shape = list(view.starts.data), list(view.steps.data), list(view.type.shape)
    offsets = view.run_time_offsets
    for outer, inner in zip(_long_axes(view.type.shape), _long_axes(write.type.shape)):
        if offset := write.run_time_offsets.get(inner):
            offset = offset if steps[outer] == 1 else builder.map("multiply", offset, steps[outer])
            offsets[outer] = builder.map("add", offsets[outer], offset) if outer in offsets else offset
        starts[outer] += steps[outer] * write.starts.data[inner]
        steps[outer] *= write.steps.data[inner]
        shape[outer] = write.part_shape[inner]
    return UpdateOp(whole, builder.reshape(write.part, shape), starts, steps, dict(sorted(offsets.items())))


def _long_axes(shape: Shape) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size > 1]


def _row_length(op: _View | _Write) -> int:
    """The elements in the last axes, which the op takes whole and in order."""
    shape = op.x.type.shape
    if isinstance(op, ScatterOp):
        is_whole = [axis != op.axis.data for axis in range(len(shape))]
    elif isinstance(op, TransposeOp):
        is_whole = [source == axis for axis, source in enumerate(op.order.data)]
    else:
        is_whole = [(size, 1) == part for size, part in zip(shape, zip(op.part_shape, op.steps.data))]
    return prod(size for size, _ in takewhile(lambda each: each[1], zip(shape[::-1], is_whole[::-1])))


def _read(builder: Builder, op: _View | _Write, x: Value) -> Value:
    """The part of `x` that the op reads, or writes, of its own operand."""
    x = builder.reshape(x, op.x.type.shape)
    if isinstance(op, ScatterOp):
        return builder.add(GatherOp(x, op.indices, op.axis.data))
    if isinstance(op, TransposeOp):
        return builder.transpose(x, op.order.data)
    return builder.add(SliceOp(x, op.starts.data, op.steps.data, op.part_shape, op.run_time_offsets))


WRITE_THROUGH = Rule("write-through-views", (UpdateOp, TransposeOp), write_through_view)
