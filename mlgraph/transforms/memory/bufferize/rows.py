"""Makes the kernel that saves the elements which one store of another kernel is about to overwrite."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from xdsl.ir import Block

from mlgraph.dialects.attributes import Int, Ints, Text
from mlgraph.dialects.base import Op, arguments_of, captures, nested_ops
from mlgraph.dialects.index import Index, Symbol, unflatten
from mlgraph.dialects.kernel import (
    ConvolveOp,
    Indexed,
    KernelOp,
    LocalOp,
    ProductOp,
    ReductionOp,
    ScanStepOp,
    StoreOp,
)
from mlgraph.dialects.types import BufferType, IndexType
from mlgraph.transforms.kernel.accesses import joined, split_dimension
from mlgraph.transforms.kernel.builder import KernelBuilder


class Rows:
    """The places that a store writes, as `count` rows of `length` neighbouring elements."""

    def __init__(self, kernel: KernelOp, store: StoreOp) -> None:
        self._kernel, self._store = kernel, store
        self._ops = _ops_behind(store, kernel.block)
        around = [op for op in nested_ops(kernel.block) if op.regions and op.is_ancestor(store)]
        reductions = [op for op in around if isinstance(op, ReductionOp) and not op.inputs]
        # Where the places hang on a sum, or on a sparse matrix, finding them would be the work itself.
        self.are_known = around == reductions and not any(
            isinstance(op, ReductionOp | ProductOp | ConvolveOp | ScanStepOp | LocalOp) for op in self._ops
        )
        variables = [*kernel.domain, *(op.variable for op in reductions)]
        dimensions = {each: split_dimension(each, kernel.block) for each in variables}
        self._position = {variable: joined(each) for variable, each in dimensions.items()}
        flat = [dimension for each in dimensions.values() for dimension in each]
        self._along = next(filter(self._is_contiguous, flat), Symbol(1))
        self._across = [each for each in flat if each is not self._along]
        self.count, self.length = prod(each.type.size for each in self._across), self._along.type.size

    @property
    def record(self) -> list[BufferType]:
        """Where each row starts, and then the rows."""
        old = self._store.buffer.type
        return [BufferType.of("i64", (self.count,), old.device), old.shaped((self.count * self.length,))]

    def saver(self, symbol: str) -> tuple[KernelOp, list[int]]:
        """The kernel, and which of the other's buffers it takes before those of the record."""
        used = {each for op in self._ops for each in (*op.inputs, *captures(op.blocks))}
        buffers = [each for each in self._kernel.buffers if each in used or each is self._store.buffer]
        types = [*(each.type for each in buffers), *self.record, IndexType(self.count * self.length)]
        body = KernelBuilder(Block(arg_types=types))
        *_, starts, rows, point = arguments_of(body.block)
        row, offset = unflatten(Index.of(point), (self.count, self.length))
        body.values.update(zip(buffers, body.block.args))
        at = dict(zip(self._across, unflatten(row, [each.type.size for each in self._across])))
        at[self._along] = offset
        body.indices.update({variable: index.substitute(at) for variable, index in self._position.items()})
        body.copy_all(self._ops)
        place = self._store.index.substitute(body.indices)
        body.store(body.load(body.values[self._store.buffer], place), rows, Index.of(point))
        body.store(body.evaluate(place - offset), starts, row)  # the same from each point of the row
        kernel = KernelOp(
            body.block,
            symbol=Text(symbol),
            device=self._kernel.device,
            written=Ints((len(buffers), len(buffers) + 1)),
            traffic=Int(2 * sum(each.bytes for each in self.record)),
            operations=Int(0),
        )
        return kernel, [self._kernel.buffers.index(each) for each in buffers]

    def _is_contiguous(self, dimension: Symbol) -> bool:
        lookups = [each for op in self._ops for each in op.walk() if isinstance(each, Indexed)]
        return self._store.index.substitute(self._position).stride(dimension) == 1 and not any(
            each.index.substitute(self._position).mentions(dimension) for each in lookups
        )


def _ops_behind(store: StoreOp, body: Block) -> Sequence[Op]:
    """Those that compute the store's index, in order."""
    needed = set(store.inputs[store.LEADING :])
    found = []
    for op in reversed(list(nested_ops(body))):
        if not needed.isdisjoint(op.results):
            found.append(op)
            needed.update(op.inputs, captures(op.blocks))
    return found[::-1]
