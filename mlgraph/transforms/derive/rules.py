"""For each primitive, how the gradient `g` of its result reaches its operands.

A rule builds ordinary ops, so what it builds can be differentiated again.
"""

from __future__ import annotations

from functools import singledispatch
from math import gcd, prod

from mlgraph.core.errors import CompileError
from mlgraph.dialects.tensor import (
    BroadcastOp,
    Builder,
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
from mlgraph.dialects.tensor.ops import Primitive
from mlgraph.dialects.tensor.transposed_convolution import filter_transpose, input_transpose
from mlgraph.dialects.types import TensorType, Value
from mlgraph.transforms.derive.adjoints import Adjoints
from mlgraph.transforms.derive.partials import partial_derivatives
from mlgraph.transforms.derive.reductions import REDUCE_GRADIENTS, SCAN_GRADIENTS
from mlgraph.transforms.tensor.affine import are_distinct
from mlgraph.transforms.tensor.repeats import last_repeats
from mlgraph.transforms.tensor.simplify.contractions import chain_product


@singledispatch
def pull_back(op: Primitive, g: Value, adjoints: Adjoints) -> None:
    raise CompileError(f"{op.name} has no gradient")


@pull_back.register
def pull_back_map(op: MapOp, g: Value, adjoints: Adjoints) -> None:
    if op.fn.data == "where":
        condition, first, second = op.inputs
        adjoints.accumulate(first, adjoints.map("where", condition, g, 0))
        adjoints.accumulate(second, adjoints.map("where", condition, 0, g))
    else:
        for number, scale in partial_derivatives(adjoints, op).items():
            if op.inputs[number] in adjoints.active:
                adjoints.accumulate(op.inputs[number], scale(g))


@pull_back.register
def pull_back_cast(op: CastOp, g: Value, adjoints: Adjoints) -> None:
    adjoints.accumulate(op.x, adjoints.cast(g, op.x.type.dtype))


@pull_back.register
def pull_back_identity(op: IdentityOp, g: Value, adjoints: Adjoints) -> None:
    if op.role.data != "stop_gradient":
        adjoints.accumulate(op.x, g)


@pull_back.register
def pull_back_reshape(op: ReshapeOp, g: Value, adjoints: Adjoints) -> None:
    adjoints.accumulate(op.x, adjoints.reshape(g, op.x.type.shape))


@pull_back.register
def pull_back_broadcast(op: BroadcastOp, g: Value, adjoints: Adjoints) -> None:
    axes = [axis for axis, (old, new) in enumerate(zip(op.x.type.shape, op.type.shape)) if old != new]
    adjoints.accumulate(op.x, adjoints.reshape(adjoints.reduce(g, "sum", axes), op.x.type.shape))


@pull_back.register
def pull_back_transpose(op: TransposeOp, g: Value, adjoints: Adjoints) -> None:
    order = op.order.data
    adjoints.accumulate(op.x, adjoints.transpose(g, [order.index(axis) for axis in range(len(order))]))


@pull_back.register
def pull_back_slice(op: SliceOp, g: Value, adjoints: Adjoints) -> None:
    starts, steps, offsets = op.starts.data, op.steps.data, op.run_time_offsets
    if not op.type.size:
        return
    # Padding fuses with its neighbours, but costs the whole tensor, so a small part is added in place.
    if not offsets and min(steps, default=1) > 0 and 4 * _size_read(op) >= op.x.type.size:
        adjoints.accumulate(op.x, adjoints.add(PadOp(g, starts, steps, op.x.type.shape)))
        return

    def add_to_part(whole: Value, g: Value) -> Value:
        part = adjoints.add(SliceOp(whole, starts, steps, op.type.shape, offsets))
        return adjoints.add(UpdateOp(whole, adjoints.map("add", part, g), starts, steps, offsets))

    adjoints.modify(op.x, g, add_to_part)


def _size_read(op: SliceOp) -> int:
    """The edge that a `roll` wraps round counts with the rest, since the whole has a gradient anyway."""
    users = (use.operation for use in op.value.uses)
    joined = (x for x in users if isinstance(x, ConcatenateOp) and len(x.inputs) <= 3)
    pieces = (piece.owner for each in joined for piece in each.inputs)
    return max((x.type.size for x in pieces if isinstance(x, SliceOp) and x.x is op.x), default=op.type.size)


@pull_back.register
def pull_back_update(op: UpdateOp, g: Value, adjoints: Adjoints) -> None:
    starts, steps, offsets = op.starts.data, op.steps.data, op.run_time_offsets
    adjoints.accumulate(op.part, adjoints.add(SliceOp(g, starts, steps, op.part_shape, offsets)))
    adjoints.accumulate(
        op.x, adjoints.add(UpdateOp(g, adjoints.full(op.part.type, 0), starts, steps, offsets))
    )


@pull_back.register
def pull_back_pad(op: PadOp, g: Value, adjoints: Adjoints) -> None:
    adjoints.accumulate(op.x, adjoints.add(SliceOp(g, op.starts.data, op.steps.data, op.x.type.shape)))


@pull_back.register
def pull_back_concatenate(op: ConcatenateOp, g: Value, adjoints: Adjoints) -> None:
    axis = op.axis.data
    for piece, start in zip(op.inputs, op.starts):
        if piece.type.size:
            adjoints.accumulate(piece, adjoints.slice_axis(g, axis, start, piece.type.shape[axis]))


@pull_back.register
def pull_back_window(op: WindowOp, g: Value, adjoints: Adjoints) -> None:
    """Element [i, j] came from `i * step + j * dilation`, so the gradient sums along diagonals.

    Cut `j` into `t * period + phase`, where a period moves as far as `lag` steps of `i`. Each row `t` is
    shifted by `t * lag`, and the rows are summed. No two phases meet.
    """
    if not op.type.size:
        return
    axis, shape, step, dilation = op.axis.data, op.x.type.shape, op.step.data, op.dilation.data
    before, after = prod(shape[:axis]), prod(shape[axis + 1 :])
    count, size = op.type.shape[axis : axis + 2]
    period, lag = step // gcd(step, dilation), dilation // gcd(step, dilation)
    rows = -(-size // period)
    g = adjoints.pad_axis(adjoints.reshape(g, (before, count, size, after)), 2, 0, rows * period)
    g = adjoints.transpose(adjoints.reshape(g, (before, count, rows, period * after)), (0, 2, 1, 3))
    sums = adjoints.reduce(_sheared(adjoints, g, lag), "sum", [1])
    sums = adjoints.reshape(sums, (before, sums.type.shape[1], period, after))
    runs = [sums] if lag == 1 else [adjoints.slice_axis(sums, 2, n, 1) for n in range(min(period, size))]
    for phase, run in enumerate(runs):
        start, spacing = phase * dilation, dilation if lag == 1 else step
        run = adjoints.reshape(run, (before, run.type.size // (before * after), after))
        run = adjoints.slice_axis(run, 1, 0, min(run.type.shape[1], len(range(start, shape[axis], spacing))))
        adjoints.accumulate(
            op.x, adjoints.reshape(adjoints.pad_axis(run, 1, start, shape[axis], spacing), shape)
        )


def _sheared(builder: Builder, x: Value, lag: int) -> Value:
    """Of `[:, t, i, :]`, row `t` shifted by `t * lag`: padded rows, read as if each were `lag` shorter."""
    before, rows, count, after = x.type.shape
    reach = (rows - 1) * lag
    if not reach:
        return x
    width = count + 2 * reach + lag
    flat = builder.reshape(builder.pad_axis(x, 2, reach, width), (before, rows * width, after))
    flat = builder.slice_axis(flat, 1, reach, rows * (width - lag))
    return builder.slice_axis(builder.reshape(flat, (before, rows, width - lag, after)), 2, 0, count + reach)


@pull_back.register
def pull_back_gather(op: GatherOp, g: Value, adjoints: Adjoints) -> None:
    axis = op.axis.data
    adjoints.modify(op.x, g, lambda whole, g: adjoints.add(ScatterOp(whole, op.indices, g, axis, "sum")))


@pull_back.register
def pull_back_scatter(op: ScatterOp, g: Value, adjoints: Adjoints) -> None:
    axis, indices = op.axis.data, op.indices
    gathered = adjoints.add(GatherOp(g, indices, axis))
    if op.kind.data == "max":
        raise CompileError("a scatter of maxima has no gradient")
    if op.kind.data == "set":
        g = adjoints.add(ScatterOp(g, indices, adjoints.full(op.updates.type, 0), axis, "set"))
        if not are_distinct(indices, op.type.shape[axis]):
            positions, last = last_repeats(adjoints, indices, op.type.shape[axis])
            trailing = (1,) * (len(op.type.shape) - axis - 1)
            survives = adjoints.reshape(adjoints.map("equal", positions, last), indices.type.shape + trailing)
            gathered = adjoints.map("where", adjoints.broadcast(survives, gathered.type.shape), gathered, 0)
    adjoints.accumulate(op.updates, gathered)
    adjoints.accumulate(op.x, g)


@pull_back.register
def pull_back_reduce(op: ReduceOp, g: Value, adjoints: Adjoints) -> None:
    kind = op.kind.data if op.x.type.size else "sum"
    adjoints.accumulate(op.x, REDUCE_GRADIENTS[kind](adjoints, op, g))


@pull_back.register
def pull_back_scan(op: Scan, g: Value, adjoints: Adjoints) -> None:
    kind = op.reduction if op.x.type.size else "sum"
    adjoints.accumulate(op.x, SCAN_GRADIENTS[kind](adjoints, op, g))


@pull_back.register
def pull_back_contract(op: ContractOp, g: Value, adjoints: Adjoints) -> None:
    def times(other: Value, is_left: bool) -> Value:
        def product(g: Value, other: Value) -> Value:
            return adjoints.add(ContractOp(other, g) if is_left else ContractOp(g, other))

        other = adjoints.swap_last(other)
        return chain_product(adjoints, g, other, product) if _is_speculated(op.value) else product(g, other)

    # The weight's gradient comes last, so that its update can follow at once and be made in place.
    if op.left in adjoints.active:
        adjoints.accumulate(op.left, times(op.right, is_left=False))
    if op.right in adjoints.active:
        adjoints.accumulate(op.right, times(op.left, is_left=True))


@pull_back.register
def pull_back_convolution(op: ConvolutionOp, g: Value, adjoints: Adjoints) -> None:
    def for_input(g: Value, filter_: Value) -> Value:
        return input_transpose(adjoints, g, filter_, op.geometry)

    def for_filter(g: Value, x: Value) -> Value:
        return filter_transpose(adjoints, x, g, op.geometry)

    for operand, other, product in ((op.x, op.filter, for_input), (op.filter, op.x, for_filter)):
        if operand in adjoints.active:
            is_guarded = _is_speculated(op.value)
            adjoints.accumulate(
                operand, chain_product(adjoints, g, other, product) if is_guarded else product(g, other)
            )


def _is_speculated(value: Value) -> bool:
    return any(
        _is_speculated(op.value) if isinstance(op, ReshapeOp | TransposeOp) else op.role.data == "speculated"
        for use in value.uses
        if isinstance(op := use.operation, ReshapeOp | TransposeOp | IdentityOp)
    )


@pull_back.register
def pull_back_sparse_product(op: SparseProductOp, g: Value, adjoints: Adjoints) -> None:
    dense, starts, columns, values, *transposed = op.inputs
    if dense in adjoints.active:
        if not transposed:
            raise CompileError("the gradient of a sparse product needs the arrays of the transposed matrix")
        gradient = adjoints.add(SparseProductOp(g, [*transposed, starts, columns, values]))
        if _is_speculated(op.value):
            is_reached = adjoints.reduce(adjoints.map("not_equal", g, 0), "max", [0, 1])
            gradient = adjoints.map("where", adjoints.broadcast(is_reached, dense.type.shape), gradient, 0)
        adjoints.accumulate(dense, gradient)
    if values in adjoints.active:
        # A value's row is the number of rows that end at or before it. Any padding counts as the last one's.
        count, row_count = values.type.size, op.type.shape[0]
        ends = adjoints.slice_axis(starts, 0, 1, max(0, row_count - 1))
        marks = adjoints.full(TensorType.of("i64", (count + 1,)), 0)
        marks = adjoints.add(ScatterOp(marks, ends, adjoints.full(ends.type, 1), 0, "sum"))
        rows = adjoints.slice_axis(adjoints.scan(marks, "sum", 0), 0, 0, count)
        sides = (
            adjoints.add(GatherOp(g, rows, 0)),
            adjoints.add(GatherOp(dense, adjoints.cast(columns, "i64"), 0)),
        )
        fn = "chain" if _is_speculated(op.value) else "multiply"
        terms = adjoints.map(fn, *map(adjoints.widened, sides))  # a product of halves rounds only its sum
        adjoints.accumulate(values, adjoints.cast(adjoints.reduce(terms, "sum", [1]), values.type.dtype))
