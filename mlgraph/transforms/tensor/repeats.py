"""Finds which of a scatter's repeated indices counts, at a cost that the length of the axis does not set."""

from __future__ import annotations

from mlgraph.dialects.tensor import Builder, EmptyOp, GatherOp, IotaOp, ScatterOp
from mlgraph.dialects.types import Value

MOST_PAIRED = 64  # indices. To compare each with each takes one kernel, where a table takes three.


def last_repeats(builder: Builder, indices: Value, size: int) -> tuple[Value, Value]:
    """The position of each index into an axis of `size`, and the last position that holds the same index."""
    count = indices.type.size
    positions = builder.reshape(builder.add(IotaOp(count, indices.type.device)), indices.type.shape)
    if count <= MOST_PAIRED:
        return positions, _last_by_pairs(builder, indices, positions)
    type_ = indices.type.shaped((size,))
    if size <= 4 * count:
        table = builder.full(type_, 0)
    else:  # only the entries that will be read are cleared
        zeros = builder.full(indices.type, 0)
        table = builder.add(ScatterOp(builder.add(EmptyOp(type_)), indices, zeros, 0, "set"))
    table = builder.add(ScatterOp(table, indices, positions, 0, "max"))
    return positions, builder.add(GatherOp(table, indices, 0))


def _last_by_pairs(builder: Builder, indices: Value, positions: Value) -> Value:
    count = indices.type.size

    def spread(x: Value, *shape: int) -> Value:
        return builder.broadcast(builder.reshape(x, shape), (count, count))

    is_same = builder.cast(builder.map("equal", spread(indices, count, 1), spread(indices, 1, count)), "i64")
    last = builder.reduce(builder.map("multiply", is_same, spread(positions, 1, count)), "max", [1])
    return builder.reshape(last, indices.type.shape)
