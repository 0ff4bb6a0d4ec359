"""For each primitive, the ops that do its work for all rows: those that a batch written by hand would use.

A row that does not run may hold anything. So it is clipped as an index, and zeroed ahead of a
product, whose gradient would carry its NaN to what the rows share.
"""

from __future__ import annotations

from functools import singledispatch
from math import prod

from mlgraph.core.errors import CompileError
from mlgraph.dialects.tensor import (
    ArgReduceOp,
    ArgsortOp,
    BroadcastOp,
    CastOp,
    ConcatenateOp,
    ContractOp,
    ConvolutionOp,
    GatherOp,
    IdentityOp,
    MapOp,
    PadOp,
    ReduceOp,
    ReshapeOp,
    Scan,
    ScatterOp,
    SliceOp,
    SparseProductOp,
    TransposeOp,
    UpdateOp,
    WindowOp,
)
from mlgraph.dialects.tensor.movement import Sliced
from mlgraph.dialects.tensor.ops import Indexing, Primitive
from mlgraph.dialects.tensor.padding import is_padding_mask
from mlgraph.dialects.types import Value
from mlgraph.transforms.derive.rows import Rows
from mlgraph.transforms.derive.varying import is_layer


@singledispatch
def batch(op: Primitive, rows: Rows) -> Value | None:
    """At least one operand varies. The result may lack its shape. None leaves it to a loop over the rows."""
    raise CompileError(f"vmap cannot map {op.name}")


@batch.register
def batch_map(op: MapOp, rows: Rows) -> Value:
    return rows.map(op.fn.data, *map(rows.stacked, op.inputs))


@batch.register
def batch_cast(op: CastOp, rows: Rows) -> Value:
    return rows.cast(rows.stacked(op.x), op.type.dtype)


@batch.register
def batch_identity(op: IdentityOp, rows: Rows) -> Value:
    x = rows.stacked(op.x)
    return (
        x if op.role.data == "anchor" else rows.add(IdentityOp(x, op.role.data))
    )  # an anchor's work is done


@batch.register
def batch_reshape(op: ReshapeOp, rows: Rows) -> Value:
    return rows.stacked(op.x)


@batch.register
def batch_broadcast(op: BroadcastOp, rows: Rows) -> Value:
    return rows.broadcast(rows.stacked(op.x), (rows.count, *op.type.shape))


@batch.register
def batch_transpose(op: TransposeOp, rows: Rows) -> Value:
    return rows.transpose(rows.stacked(op.x), [0, *(axis + 1 for axis in op.order.data)])


@batch.register
def batch_window(op: WindowOp, rows: Rows) -> Value:
    axis = op.axis.data + 1
    return rows.add(WindowOp(rows.stacked(op.x), axis, op.type.shape[axis], op.step.data, op.dilation.data))


@batch.register
def batch_pad(op: PadOp, rows: Rows) -> Value:
    starts, steps, shape = (0, *op.starts.data), (1, *op.steps.data), (rows.count, *op.type.shape)
    return rows.add(PadOp(rows.stacked(op.x), starts, steps, shape, op.fill.array[0]))


@batch.register
def batch_concatenate(op: ConcatenateOp, rows: Rows) -> Value:
    return rows.add(ConcatenateOp([rows.stacked(each) for each in op.inputs], op.axis.data + 1))


@batch.register
def batch_reduce(op: ReduceOp, rows: Rows) -> Value:
    return rows.reduce(rows.stacked(op.x), op.kind.data, [axis + 1 for axis in op.axes.data])


@batch.register
def batch_arg_reduce(op: ArgReduceOp, rows: Rows) -> Value:
    return rows.add(ArgReduceOp(rows.stacked(op.x), op.kind.data, op.axis.data + 1))


@batch.register
def batch_scan(op: Scan, rows: Rows) -> Value:
    return rows.scan(rows.stacked(op.x), op.reduction, op.axis.data + 1)


@batch.register
def batch_argsort(op: ArgsortOp, rows: Rows) -> Value:
    return rows.add(ArgsortOp(rows.stacked(op.x)))


@batch.register
def batch_contract(op: ContractOp, rows: Rows) -> Value:
    """With one side shared it is still one product, which reads that side once."""
    leading = list(range(len(op.type.shape) - 2))

    def labelled(x: Value, *axes: str) -> tuple[Value, list[object]]:
        if x in rows.varying:
            return rows.masked(rows.stacked(x)), ["row", *leading, *axes]
        return rows.copy_of(x), [*leading, *axes]

    left, right = labelled(op.left, "m", "k"), labelled(op.right, "k", "n")
    if op.left not in rows.varying and op.type.shape[-1] == 1:  # so that the rows stay first
        left, right = right, left
    return rows.einsum(*left, *right, ["row", *leading, "m", "n"])


@batch.register
def batch_convolution(op: ConvolutionOp, rows: Rows) -> Value:
    """The rows become more images, more outputs in each group, or more groups."""
    images, groups, _, outputs, axes = geometry = op.geometry

    def merged(x: Value, axis: int, blocks: int = 1) -> Value:
        shape = x.type.shape
        split = *shape[:axis], blocks, shape[axis] // blocks, *shape[axis + 1 :]
        stack = rows.move_axis(rows.reshape(rows.masked(rows.stacked(x)), (rows.count, *split)), 0, axis + 1)
        return rows.reshape(stack, (*shape[:axis], rows.count * shape[axis], *shape[axis + 1 :]))

    if op.filter not in rows.varying:
        return rows.add(op.on(merged(op.x, 0), rows.copy_of(op.filter)))
    if op.x not in rows.varying:
        result = rows.add(op.on(rows.copy_of(op.x), merged(op.filter, 0, groups)))
        shape = images * groups, rows.count, outputs * geometry.positions
    elif rows.count:
        result = rows.add(ConvolutionOp(merged(op.x, 1), merged(op.filter, 0), axes, rows.count * groups))
        shape = images, rows.count, groups * outputs * geometry.positions
    else:
        return rows.full(op.type.shaped((0, *op.type.shape)), 0)
    return rows.move_axis(rows.reshape(result, shape), 1, 0)


@batch.register
def batch_sparse_product(op: SparseProductOp, rows: Rows) -> Value | None:
    dense, *parts = op.inputs
    (height, width), depth = op.type.shape, dense.type.shape[0]
    if rows.varying.isdisjoint(parts):
        columns = rows.reshape(
            rows.move_axis(rows.masked(rows.stacked(dense)), 0, 1), (depth, rows.count * width)
        )
        product = rows.add(SparseProductOp(columns, [rows.copy_of(each) for each in parts]))
        return rows.move_axis(rows.reshape(product, (height, rows.count, width)), 1, 0)
    if not rows.varying.isdisjoint(parts[::3] + parts[1::3]) or rows.count * max(height, depth) >= 2**31:
        return None

    if is_padding_mask(parts[1].owner):  # the padding of a run-time count would join each last row
        return None

    def shifted(indices: Value, step: int) -> Value:
        stack = rows.broadcast(indices, (rows.count, indices.type.size))
        shifts = rows.cast(rows.positions(rows.count, step), indices.type.dtype)
        return rows.reshape(rows.map("add", stack, rows.spread(shifts, stack)), [stack.type.size])

    diagonal = []  # only the values vary, so the rows' matrices go along the diagonal of one
    for starts, columns, values, size in zip(parts[::3], parts[1::3], parts[2::3], (depth, height)):
        stored = rows.count * values.type.size
        firsts = shifted(rows.slice_axis(rows.copy_of(starts), 0, 0, starts.type.size - 1), values.type.size)
        diagonal += [
            rows.pad_axis(firsts, 0, 0, firsts.type.size + 1, fill=stored),
            shifted(rows.copy_of(columns), size),
            rows.reshape(rows.masked(rows.stacked(values)), [stored]),
        ]
    tall = rows.reshape(rows.masked(rows.stacked(dense)), (rows.count * depth, width))
    return rows.add(SparseProductOp(tall, diagonal))


@batch.register
def batch_gather(op: GatherOp, rows: Rows) -> Value:
    axis = op.axis.data
    if not op.x.type.size:  # no index is valid, so no row runs this
        return rows.full(op.type.shaped((rows.count, *op.type.shape)), 0)
    if op.x not in rows.varying:
        gathered = rows.add(GatherOp(rows.copy_of(op.x), _indices(op, rows)[0], axis))
        return rows.move_axis(gathered, axis, 0)
    return rows.add(GatherOp(*_gathered_from(op, rows)))


@batch.register
def batch_scatter(op: ScatterOp, rows: Rows) -> Value:
    if not op.type.size:
        return rows.stacked(op.x)
    return _scatter(op, rows, *_gathered_from(op, rows), op.kind.data)


def _gathered_from(op: GatherOp | ScatterOp, rows: Rows) -> tuple[Value, Value, int]:
    """The tensor, the indices and the axis of a gather that reads each row's own elements."""
    x, axis = rows.stacked(op.x), op.axis.data + 1
    if op.indices not in rows.varying:
        return x, rows.copy_of(op.indices), axis
    shape, count = x.type.shape, op.indices.type.size
    before = prod(shape[1:axis])
    indices = rows.reshape(_indices(op, rows)[0], (rows.count, 1, count))
    indices = rows.broadcast(indices, (rows.count, before, count))
    firsts = rows.reshape(rows.positions(rows.count * before, shape[axis]), (rows.count, before))
    return _flattened(rows, x, axis), rows.map("add", rows.spread(firsts, indices), indices), 0


def _flattened(rows: Rows, x: Value, last: int) -> Value:
    """With the axes up to the last that is indexed as one."""
    return rows.reshape(x, (prod(x.type.shape[: last + 1]), *x.type.shape[last + 1 :]))


def _scatter(op: ScatterOp | UpdateOp, rows: Rows, x: Value, indices: Value, axis: int, kind: str) -> Value:
    shape = x.type.shape
    updates = rows.reshape(rows.stacked(op.written), (*shape[:axis], *indices.type.shape, *shape[axis + 1 :]))
    if op in rows.masked_writes:
        updates = rows.masked(updates, -0.0 if kind == "sum" else rows.add(GatherOp(x, indices, axis)))
    return rows.add(ScatterOp(x, indices, updates, axis, kind))


@batch.register
def batch_slice(op: SliceOp, rows: Rows) -> Value:
    if not op.type.size:
        return rows.full(op.type.shaped((rows.count, *op.type.shape)), 0)
    if op.x in rows.tapes and is_layer(op):
        return _layer(op, rows, rows.stacked(op.x, 1))
    if rows.varying.isdisjoint(op.run_time_offsets.values()):
        return _slice(op, rows, rows.stacked(op.x))
    return rows.add(GatherOp(*_elements_of_part(op, rows, op.x in rows.varying), 0))


@batch.register
def batch_update(op: UpdateOp, rows: Rows) -> Value:
    if not op.part.type.size:
        return rows.shaped_like(op.x, op.value)
    if op.value in rows.tapes:
        return _with_layer(op, rows, rows.stacked(op.x, 1))
    if not rows.varying.isdisjoint(op.run_time_offsets.values()):
        return _scatter(op, rows, *_elements_of_part(op, rows, is_stacked=True), 0, "set")
    x, part = rows.stacked(op.x), rows.stacked(op.part)
    if op in rows.masked_writes:
        part = rows.masked(part, _slice(op, rows, x))
    return rows.add(UpdateOp(x, part, (0, *op.starts.data), (1, *op.steps.data), _shared_offsets(op, rows)))


def _layer(op: Sliced, rows: Rows, tape: Value) -> Value:
    if (index := op.run_time_offsets[0]) not in rows.varying:
        return rows.layer(tape, rows.copy_of(index))
    return rows.add(GatherOp(_flattened(rows, tape, 1), _places_in_tape(op, rows), 0))


def _with_layer(op: UpdateOp, rows: Rows, tape: Value) -> Value:
    if (index := op.run_time_offsets[0]) in rows.varying:
        return _scatter(op, rows, _flattened(rows, tape, 1), _places_in_tape(op, rows), 0, "set")
    layer = rows.reshape(rows.stacked(op.part), tape.type.shape[1:])
    if op in rows.masked_writes:
        layer = rows.masked(layer, _layer(op, rows, tape))
    return rows.with_layer(tape, rows.copy_of(index), layer)


def _places_in_tape(op: Sliced, rows: Rows) -> Value:
    return rows.map(
        "add", rows.map("multiply", _indices(op, rows)[0], rows.count), rows.positions(rows.count, 1)
    )


def _indices(op: Indexing, rows: Rows) -> list[Value]:
    """Each row's, for each operand that is one. Clipping them also lets later passes tell the rows apart."""
    return [rows.clipped(rows.stacked(op.inputs[operand]), size) for operand, size, _ in op.index_limits()]


def _shared_offsets(op: Sliced, rows: Rows) -> dict[int, Value]:
    return {axis + 1: rows.copy_of(offset) for axis, offset in op.run_time_offsets.items()}


def _slice(op: Sliced, rows: Rows, x: Value) -> Value:
    starts, steps, shape = (0, *op.starts.data), (1, *op.steps.data), (rows.count, *op.part_shape)
    return rows.add(SliceOp(x, starts, steps, shape, _shared_offsets(op, rows)))


def _elements_of_part(op: SliceOp | UpdateOp, rows: Rows, is_stacked: bool) -> tuple[Value, Value]:
    """A tensor, and the indices into its first axis that give each row's part. Whole last axes stay axes."""
    whole, part, offsets = op.x.type.shape, op.part_shape, dict(zip(op.axes.data, _indices(op, rows)))
    last = max(n for n, size in enumerate(whole) if n in offsets or (part[n], op.steps.data[n]) != (size, 1))
    indices = rows.positions(rows.count, int(is_stacked))
    for axis in range(last + 1):
        indices = rows.map("multiply", indices, whole[axis])
        if axis in offsets:
            indices = rows.map("add", indices, rows.spread(offsets[axis], indices))
        within = rows.map("add", rows.positions(part[axis], op.steps.data[axis]), op.starts.data[axis])
        within = rows.broadcast(within, (rows.count, *part[: axis + 1]))
        indices = rows.map("add", rows.spread(indices, within), within)
    x = rows.stacked(op.x) if is_stacked else rows.copy_of(op.x)
    return _flattened(rows, x, last + is_stacked), indices
