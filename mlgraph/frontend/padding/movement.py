"""The padded form of each primitive that moves elements."""

from __future__ import annotations

from collections.abc import Mapping
from math import prod
from types import MappingProxyType

from mlgraph.core.sizes import Size, bound_of, is_static
from mlgraph.dialects.base import Op
from mlgraph.dialects.elementwise import IN_EXTENT, REDUCTIONS
from mlgraph.dialects.tensor import (
    BroadcastOp,
    ConcatenateOp,
    EmptyOp,
    GatherOp,
    IotaOp,
    PadOp,
    ReshapeOp,
    ScatterOp,
    SliceOp,
    TransposeOp,
    UpdateOp,
    WindowOp,
)
from mlgraph.dialects.tensor.movement import Sliced, resized
from mlgraph.dialects.types import Value
from mlgraph.frontend.padding.layouts import (
    Padded,
    joined,
    plain,
    plain_layout,
    regrouped,
    room_for,
)
from mlgraph.frontend.padding.padder import Padder, replaced
from mlgraph.frontend.padding.primitives import Rule


def _reshape(b: Padder, op: ReshapeOp) -> Padded:
    x = b.padded[op.x]
    if (layout := regrouped(x.layout, op.type.shape)) is not None:
        return b.copy(op, [x.value], layout)
    layout = plain_layout(op.type.shape)
    if isinstance(op.x.owner, IotaOp) and op.x.type.size == op.type.size:  # as for a random draw
        return b.trimmed(b.copy(op, [b.true_positions(joined(layout))], layout))
    flat = Padded(b.reshape(x.value, [x.value.type.size]), (joined(x.layout),))
    return b.copy(op, [b.relaid(flat, 0, joined(layout)).value], layout)


def _broadcast(b: Padder, op: BroadcastOp) -> Padded:
    axes = zip(b.padded[op.x].layout, op.type.shape)
    return b.repeated(op.x, tuple(own if prod(own) == size else plain(size) for own, size in axes))


def _transpose(b: Padder, op: TransposeOp) -> Padded:
    x = b.padded[op.x]
    return b.copy(op, [x.value], tuple(x.layout[axis] for axis in op.order.data))


def _cut_axes(op: Sliced) -> list[int]:
    axes = enumerate(zip(op.starts.data, op.steps.data, op.part_shape, op.inputs[0].type.shape))
    return [n for n, (*part, size) in axes if part != [0, 1, size] or n in op.run_time_offsets]


def _static_part(
    b: Padder, op: Sliced, x: Padded
) -> tuple[list[int], list[int], list[int], dict[int, Value]]:
    """The starts, steps, sizes and offsets of the slice along those axes where its length is static."""
    starts, steps, sizes = [0] * len(x.layout), [1] * len(x.layout), list(x.value.type.shape)
    offsets = {}
    for axis in _cut_axes(op):
        if not isinstance(size := op.part_shape[axis], Size):
            starts[axis], steps[axis], sizes[axis] = op.starts.data[axis], op.steps.data[axis], size
            if axis in op.run_time_offsets:
                offsets[axis] = b.padded[op.run_time_offsets[axis]].value
    return starts, steps, sizes, offsets


def _first_of(b: Padder, op: Sliced, axis: int, count: int) -> Value:
    """Where the part starts along an axis, so many times."""
    first = b.size(op.starts.data[axis])
    if axis in op.run_time_offsets:
        first = b.map("add", first, b.padded[op.run_time_offsets[axis]].value)
    return b.broadcast(first, [count])


def _slice(b: Padder, op: SliceOp) -> Padded:
    cut = _cut_axes(op)
    x = b.plainly(op.x, cut)
    layout = [
        plain(n) if axis in cut and is_static([n]) else x.layout[axis] for axis, n in enumerate(op.type.shape)
    ]
    x = Padded(b.add(SliceOp(x.value, *_static_part(b, op, x))), tuple(layout))
    for axis in (each for each in cut if isinstance(op.type.shape[each], Size)):
        start, step, factors = op.starts.data[axis], op.steps.data[axis], plain(op.type.shape[axis])
        room = room_for(factors)
        if axis in op.run_time_offsets or step < 0:
            positions = b.map("add", b.map("multiply", b.counting(room), step), _first_of(b, op, axis, room))
            x = b.taken(x, axis, positions, factors)
        else:
            count = min(room, len(range(start, x.value.type.shape[axis], step)))
            part = b.fitted(b.slice_axis(x.value, axis, start if count else 0, count, step), axis, room)
            x = b.spread(Padded(part, replaced(x.layout, axis, factors)), [axis])
    return x


def _update(b: Padder, op: UpdateOp) -> Padded:
    """Where the part's length is not static, all that it might cover is written again."""
    cut = _cut_axes(op)
    x = b.plainly(op.x, cut)
    starts, steps, sizes, offsets = _static_part(b, op, x)
    part = b.laid(op.part, tuple(plain(n) if k in cut else x.layout[k] for k, n in enumerate(op.part_shape)))
    value, masks = part.value, []
    for axis in (each for each in cut if isinstance(op.part_shape[each], Size)):
        start, step, size = op.starts.data[axis], op.steps.data[axis], op.part_shape[axis]
        if axis in op.run_time_offsets or step < 0:
            room = sizes[axis]
            distances = b.map("subtract", b.counting(room), _first_of(b, op, axis, room))
            positions = b.map("floor_divide", distances, step)
            covers = b.map("and", b.map("greater_equal", positions, 0), b.combined("less", positions, size))
            if abs(step) > 1:
                covers = b.map("and", covers, b.map("equal", b.map("remainder", distances, step), 0))
            positions = b.map("minimum", b.map("maximum", positions, 0), bound_of(size) - 1)
            value = b.add(GatherOp(value, positions, axis))
        else:
            sizes[axis] = min(bound_of(size), len(range(start, sizes[axis], step)))
            starts[axis], steps[axis] = start if sizes[axis] else 0, step
            value, covers = (
                b.fitted(value, axis, sizes[axis]),
                b.combined(IN_EXTENT, b.counting(sizes[axis]), size),
            )
        masks.append((axis, covers))
    old = b.add(SliceOp(x.value, starts, steps, sizes, offsets)) if masks else value
    for axis, covers in masks:
        value = b.map("where", b.along(covers, sizes, axis), value, old)
    return Padded(b.add(UpdateOp(x.value, value, starts, steps, offsets)), x.layout)


def _pad(b: Padder, op: PadOp) -> Padded:
    places = zip(op.starts.data, op.steps.data, op.x.type.shape, op.type.shape)
    changed = [axis for axis, (*place, size) in enumerate(places) if place != [0, 1, size]]
    x = b.cleared(b.plainly(op.x, changed), changed, op.fill.array[0])
    layout = tuple(plain(size) if n in changed else x.layout[n] for n, size in enumerate(op.type.shape))
    value = x.value
    for axis in changed:
        fitting = len(range(op.starts.data[axis], room_for(layout[axis]), op.steps.data[axis]))
        value = b.fitted(value, axis, min(fitting, value.type.shape[axis]))
    return b.copy(op, [value], layout)  # even if it adds nothing: past it, what was cleared is not padding


def _window(b: Padder, op: WindowOp) -> Padded:
    axis, (count, size) = op.axis.data, op.type.shape[op.axis.data :][:2]
    x = b.plainly(op.x, [axis])
    windows = b.add(WindowOp(x.value, axis, size, op.step.data, op.dilation.data))
    layout = replaced(x.layout, axis, plain(count), plain(size))
    return b.spread(Padded(b.fitted(windows, axis, room_for(plain(count))), layout), [axis])


def _concatenate(b: Padder, op: ConcatenateOp) -> Padded:
    axis, shape = op.axis.data, op.type.shape
    shared, sizes = b.shared_layout(op.inputs, shape), [each.type.shape[axis] for each in op.inputs]
    pieces = [b.laid(x, replaced(shared, axis, plain(size))).value for x, size in zip(op.inputs, sizes)]
    whole, factors = b.add(ConcatenateOp(pieces, axis)), plain(shape[axis])
    if is_static(sizes[:-1]):
        return Padded(b.fitted(whole, axis, room_for(factors)), replaced(shared, axis, factors))
    places = positions = b.counting(room_for(factors))
    for number, size in enumerate(sizes[:-1], 1):  # step over each piece's padding
        if isinstance(size, Size):
            is_after = b.combined("greater_equal", positions, sum(sizes[:number]))
            places = b.map("where", is_after, b.combined("add", places, bound_of(size) - size), places)
    return b.taken(Padded(whole, shared), axis, places, factors)


def _gather(b: Padder, op: GatherOp) -> Padded:
    axis, indices = op.axis.data, b.cleared(b.padded[op.indices])
    x = b.plainly(op.x, [axis])
    layout = replaced(x.layout, axis, *indices.layout)
    result = b.copy(op, [b.fitted(x.value, axis, max(1, x.value.type.shape[axis])), indices.value], layout)
    return b.spread(result, range(axis, axis + len(indices.layout)))


def _scatter(b: Padder, op: ScatterOp) -> Padded:
    axis, kind, indices = op.axis.data, op.kind.data, b.padded[op.indices]
    x, own = b.plainly(op.x, [axis]), range(axis, axis + len(indices.layout))
    updates, room = b.laid(op.updates, replaced(x.layout, axis, *indices.layout)), x.value.type.shape[axis]
    if kind != "set" and room:
        updates = b.cleared(updates, own, REDUCTIONS[kind].identity(op.type.dtype))
        return b.copy(op, [x.value, b.cleared(indices).value, updates.value], x.layout)
    if is_static(op.indices.type.shape):
        return b.copy(op, [x.value, indices.value, updates.value], x.layout)
    # No update changes nothing, so those of the padding go to one more element.
    is_empty, places = isinstance(op.x.owner, EmptyOp), b.cleared(indices, fill=room).value
    wider = (
        b.add(EmptyOp(resized(x.value.type, axis, [room + 1])))
        if is_empty
        else b.fitted(x.value, axis, room + 1)
    )
    updates = b.cleared(updates, own) if b.has_gradient(updates) else b.trimmed(updates, own)
    scatter = ScatterOp(wider, places, updates.value, axis, kind)
    scatter.attributes.update(op.attributes)
    return Padded(b.fitted(b.add(scatter), axis, room), x.layout)


RULES: Mapping[type[Op], Rule] = MappingProxyType(
    {
        ReshapeOp: _reshape,
        BroadcastOp: _broadcast,
        TransposeOp: _transpose,
        SliceOp: _slice,
        UpdateOp: _update,
        PadOp: _pad,
        WindowOp: _window,
        ConcatenateOp: _concatenate,
        GatherOp: _gather,
        ScatterOp: _scatter,
    }
)
