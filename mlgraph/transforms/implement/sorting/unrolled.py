"""Sorts very short rows with a point of a kernel for each, by swapping neighbours, which is stable."""

from __future__ import annotations

from xdsl.ir import Block

from mlgraph.core.elements import is_float
from mlgraph.dialects.base import arguments_of
from mlgraph.dialects.index import Index
from mlgraph.dialects.kernel import FusedOp
from mlgraph.dialects.types import BufferType, IndexType, Scalar, Value
from mlgraph.transforms.kernel.builder import KernelBuilder, remove_unused
from mlgraph.transforms.tensor.rewriter import Rewriter

LONGEST_UNROLLED = 8  # the code grows as its square


def sort_unrolled(rewriter: Rewriter, keys: Value, gives_positions: bool) -> Value:
    type_ = keys.type.typed("i64") if gives_positions else keys.type
    length = type_.shape[-1]
    buffers = BufferType.holding(keys.type), BufferType.holding(type_)
    kernel = KernelBuilder(Block(arg_types=[*buffers, IndexType(type_.size // length)]))
    source, result, row = arguments_of(kernel.block)
    places = [Index.of(row) * length + n for n in range(length)]
    columns = [[kernel.load(source, place) for place in places]]
    if gives_positions:
        columns.append([kernel.literal(n, "i64") for n in range(length)])
    for sweep in range(length):
        for n in range(sweep % 2, length - 1, 2):
            stays = _in_order(kernel, *columns[0][n : n + 2])
            for column in columns:
                pair = column[n : n + 2]
                column[n : n + 2] = (kernel.apply("where", stays, *each) for each in (pair, pair[::-1]))
    for place, value in zip(places, columns[-1]):
        kernel.store(value, result, place)
    remove_unused(kernel.block)
    return rewriter.add(FusedOp([keys], [type_], [-1], kernel.block))


def _in_order(kernel: KernelBuilder, first: Scalar, second: Scalar) -> Scalar:
    ascends = kernel.apply("less_equal", first, second)
    if not is_float(first.type.dtype):
        return ascends
    return kernel.apply("or", ascends, kernel.apply("not_equal", second, second))
