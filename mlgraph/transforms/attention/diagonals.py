"""A table that is read by the distance from the query to the key, as T5's bias is, has one entry a diagonal.

    table[bucket(j - i)]    =>    line = table[bucket(distances)]
                                  line[j - i + queries - 1]

The second step is a view. So neither the indices nor the bias is as large as the scores, a bucket is found
once for each distance, and the gradient by the line is the sum of each diagonal.
"""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from functools import cache

from mlgraph.core.elements import Shape
from mlgraph.dialects.base import replace
from mlgraph.dialects.index import Index, Symbol, flatten
from mlgraph.dialects.tensor import (
    Builder,
    CastOp,
    CheckIndexOp,
    ConcatenateOp,
    GatherOp,
    IotaOp,
    MapOp,
    TensorType,
    WindowOp,
)
from mlgraph.dialects.tensor.movement import View
from mlgraph.dialects.tensor.ops import uniform_value
from mlgraph.dialects.types import Value
from mlgraph.transforms.attention.operands import sources_of
from mlgraph.transforms.kernel.views import in_source

_SIGNS = {"add": (1, 1), "subtract": (1, -1), "negative": (-1,)}


class _Varies(Exception):
    """A tensor is not known to be the same along each diagonal."""


def read_by_diagonals(values: Iterable[Value], frame: Shape) -> bool:
    """Rewrite the lookups behind some tensors. Says if there were any."""
    ops = (each.owner for each in sources_of(values))
    lookups = [
        op for op in ops if isinstance(op, GatherOp | CheckIndexOp) and op.indices.type.size > frame[2]
    ]
    for op in lookups:
        with suppress(_Varies):
            _rewrite(op)
    return any(op.parent is None for op in lookups)


def _rewrite(op: GatherOp | CheckIndexOp) -> None:
    sizes = [size for size in op.indices.type.shape if size > 1]
    if len(sizes) != 2:
        raise _Varies
    builder = Builder.replacing(op)
    line = _line_of(builder, op.indices, *sizes)
    if isinstance(op, GatherOp):
        axis, line = op.axis.data, builder.add(GatherOp(op.x, line, op.axis.data))
    else:
        axis, line = 0, builder.add(CheckIndexOp(line, op.low.data, op.size.data, op.message.data))
    matrix = builder.flip(builder.add(WindowOp(line, axis, sizes[1])), axis)
    replace(op, [builder.reshape(matrix, op.value.type.shape)])


def _line_of(builder: Builder, matrix: Value, rows: int, columns: int) -> Value:
    """Its diagonals from the lower left, computed as its last row would be if that went on to the right."""
    row, column, count = Symbol(rows), Symbol(columns), rows + columns - 1
    diagonal = Index.of(column) - Index.of(row) + (rows - 1)

    @cache
    def follow(value: Value, index: Index) -> tuple[Value, int]:
        """The line, and what a step along a diagonal adds."""
        op, dtype = value.owner, value.type.dtype
        if value.type.size == 1 or (value.type.size == count and index == diagonal):
            return builder.broadcast(builder.reshape(value, (value.type.size,)), (count,)), 0
        if (number := uniform_value(value)) is not None:
            return builder.full(TensorType.of(dtype, (count,)), number), 0
        if isinstance(op, View) and len(op.inputs) == 1:
            return follow(op.source, in_source(op, index, lambda _, __, size: Index.of(Symbol(size))))
        if isinstance(op, IotaOp) and not any(index.quotients()):
            down, across = (index.terms.get(each, 0) for each in (row, column))
            steps = builder.map("multiply", builder.add(IotaOp(count)), across)
            return builder.map("add", steps, index.constant + down * (rows - 1)), down + across
        if not isinstance(op, MapOp | CastOp):
            raise _Varies
        lines, drifts = zip(*(follow(each, index) for each in op.inputs))
        if isinstance(op, MapOp) and op.fn.data in _SIGNS:
            return builder.map(op.fn.data, *lines), sum(a * b for a, b in zip(_SIGNS[op.fn.data], drifts))
        if any(drifts):
            raise _Varies
        return builder.map(op.fn.data, *lines) if isinstance(op, MapOp) else builder.cast(lines[0], dtype), 0

    line, drift = follow(matrix, flatten([Index.of(row), Index.of(column)], (rows, columns)))
    if drift:
        raise _Varies
    return line


def first_of_diagonals(builder: Builder, x: Value) -> Value:
    """Of `[batch, rows, columns]`, as `[batch, 1, diagonals]`, from the lower left."""
    rows = x.type.shape[1]
    left = builder.slice_axis(builder.slice_axis(x, 2, 0, 1), 1, rows - 1, rows - 1, -1)
    return builder.add(ConcatenateOp([builder.swap_last(left), builder.slice_axis(x, 1, 0, 1)], 2))


def sums_of_diagonals(builder: Builder, x: Value) -> Value:
    """Likewise. Rows that are padded, and then cut one shorter, each move a step further to the right."""
    batches, rows, columns = x.type.shape
    count = rows + columns - 1
    padded = builder.reshape(
        builder.pad_axis(builder.flip(x, 1), 2, 0, count + 1), (batches, rows * (count + 1))
    )
    skewed = builder.reshape(builder.slice_axis(padded, 1, 0, rows * count), (batches, rows, count))
    return builder.reshape(builder.reduce(skewed, "sum", [1]), (batches, 1, count))
