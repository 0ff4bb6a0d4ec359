"""Kernels for sparse products. Long rows are cut into chunks by the data alone, so the bits never vary."""

from __future__ import annotations

from math import isqrt

from xdsl.ir import Block

from mlgraph.dialects.base import add_argument
from mlgraph.dialects.index import Index
from mlgraph.dialects.kernel import (
    FusedOp,
    ReductionOp,
    RoutineOp,
    YieldOp,
    yielded,
)
from mlgraph.dialects.tensor import (
    SparseProductOp,
)
from mlgraph.dialects.types import BufferType, Scalar, ScalarType, TensorType, Value
from mlgraph.transforms.base import insert_like
from mlgraph.transforms.fuse.body import Body
from mlgraph.transforms.fuse.groups import Group
from mlgraph.transforms.fuse.roots import Roots
from mlgraph.transforms.kernel.combiners import reduction_by, region_of

MOST_STORED_VALUES = 2**40  # bounds positions in a sparse matrix whose count is known only at run time
CPU_CHUNKS = 128  # for any number of threads, so that the bits do not depend on it
CHUNKS_PER_GPU_BLOCK = 32
SHORTEST_CHUNK = 128
LONG_ROW = 8 * SHORTEST_CHUNK  # stored values. No shorter row is worth cutting


def write_sparse_product(body: Body, op: SparseProductOp, splits_rows: bool) -> None:
    """A row adds up its stored values, but takes any whole chunks of them from a kernel that runs first."""
    chunk_sums = _chunk_sums(op, body.group, body.roots) if splits_rows else None
    width = op.type.shape[1]
    (position,) = body.point(op.type.size)
    column = position % width
    start, end = (body.element(op.inputs[1], position // width + side) for side in (0, 1))
    if chunk_sums is None:
        total = _sparse_sum(body, op, start, end, column, _mean_row(body, op))
    else:
        chunks = chunk_sums.type.shape[0]
        length, zero = _chunk_length(body, op, chunks), body.literal(0, "i64")

        def whole_chunks() -> list[Scalar]:
            first = body.apply("negative", body.apply("floor_divide", body.apply("negative", start), length))
            last = body.apply("floor_divide", end, length)
            return [first, last, *(body.apply("multiply", each, length) for each in (first, last))]

        is_long = body.apply("greater_equal", body.apply("subtract", end, start), length)
        first, last, head_end, tail_start = body.either(is_long, whole_chunks, lambda: [zero, zero, end, end])
        with body.nested(chunks) as block:
            body.insert(YieldOp(body.load(body.input(chunk_sums), Index.of(block.args[0]) * width + column)))
        total = _sum(body, block, first, last, 0)  # most rows have none
        for limits in ((start, head_end), (tail_start, end)):
            total = body.apply(
                "add", total, _sparse_sum(body, op, *limits, column, -(-_mean_row(body, op) // 2))
            )
    body.known[op.value] = total
    body.write_members(body.group.roots, position)


def _write_chunk_sums(body: Body, op: SparseProductOp, chunks: int) -> TensorType:
    """Cut the stored values into equal chunks, and sum each that lies inside one row."""
    rows, width = op.type.shape
    (position,) = body.point(chunks * width)
    length = _chunk_length(body, op, chunks)
    start = body.apply("multiply", body.evaluate(position // width), length)
    end = body.apply("add", start, length)
    arguments = [body.input(op.inputs[1]), body.literal(rows, "i64"), start, end]
    inside = body.add(RoutineOp("mlg_is_in_one_row", arguments, [ScalarType("bool")]))
    expected = SHORTEST_CHUNK + rows * _mean_row(body, op) // chunks
    total = _sparse_sum(body, op, start, body.apply("where", inside, end, start), position % width, expected)
    type_ = op.type.shaped((chunks, width))
    body.store(total, add_argument(body.entry, BufferType.holding(type_), len(body.inputs)), position)
    return type_


def _chunk_length(body: Body, op: SparseProductOp, chunks: int) -> Scalar:
    stored = body.element(op.inputs[1], Index(op.type.shape[0]))
    share = body.apply("floor_divide", stored, body.literal(chunks, "i64"))
    return body.apply("add", share, body.literal(SHORTEST_CHUNK, "i64"))


def _sparse_sum(
    body: Body, op: SparseProductOp, start: Scalar, end: Scalar, column: Index, expected: int
) -> Scalar:
    dense, _, columns, values = op.inputs
    depth, width = dense.type.shape
    with body.nested(values.type.size if values.type.size > 1 else MOST_STORED_VALUES) as block:
        entry = Index.of(block.args[0])
        factor = body.element(dense, body.as_index(body.element(columns, entry), depth) * width + column)
        body.insert(YieldOp(body.apply("multiply", body.element(values, entry), factor)))
    return _sum(body, block, start, end, expected)


def _sum(body: Body, block: Block, start: Scalar, end: Scalar, expected: int) -> Scalar:
    region = region_of(reduction_by("sum", yielded(block)[0].type.dtype))
    return body.add(ReductionOp(block, *region, [start, end], expected=expected))


def _mean_row(body: Body, op: SparseProductOp) -> int:
    """The stored values in a row, on average.

    An argument is compiled once for any count. Its rows are then taken to have the geometric mean of the
    shortest and the longest uncut row, which is wrong by the smallest factor at worst.
    """
    stored, rows, depth = op.inputs[2].type.size, op.type.shape[0], op.dense.type.shape[0]
    return (
        -(-stored // rows)
        if stored >= 0 and not body.roots.reach.of(op.inputs[2])
        else isqrt(min(depth, LONG_ROW))
    )


def _chunk_sums(op: SparseProductOp, group: Group, roots: Roots) -> Value | None:
    """Insert the kernel that does the bulk of any long rows, unless no row can be long enough to matter."""
    stored, (depth, width) = op.inputs[2].type.size, op.dense.type.shape
    longest = depth if stored < 0 else stored
    most = op.type.shape[0] * depth if stored < 0 else stored
    enough = CHUNKS_PER_GPU_BLOCK * roots.target.busy_blocks if op.type.device == "gpu" else CPU_CHUNKS
    chunks = min(enough, most // SHORTEST_CHUNK)
    if longest < LONG_ROW or chunks < 2 or width > 4096:
        return None
    body = Body(group, roots)
    type_ = _write_chunk_sums(body, op, chunks)
    return insert_like(FusedOp(list(body.inputs), [type_], [-1], body.entry), op)[0]
