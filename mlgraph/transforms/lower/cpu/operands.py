"""What the schedules for products share: where an operand lies, copying a part of it, and the epilogue."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from xdsl.ir import Block

from mlgraph.core.elements import is_half
from mlgraph.dialects.base import Op, arguments_of, ops_of
from mlgraph.dialects.index import Index
from mlgraph.dialects.kernel import ConvertOp, KernelOp, LoadOp, ProductOp, yielded
from mlgraph.dialects.types import Buffer, IndexValue, Scalar
from mlgraph.transforms.kernel.accesses import accesses, index_in_full
from mlgraph.transforms.kernel.extents import Packed
from mlgraph.transforms.lower.cpu.tasks import Task


class Strides(NamedTuple):
    across: int  # from one row of the left operand, or one column of the right, to the next
    along: int  # the inner dimension


class Stretch(NamedTuple):
    """A part of one of a product's axes. With run-time sizes, it counts only the places within those."""

    start: Index
    size: int  # at most
    stop: Index
    packed: Packed | None = None

    @staticmethod
    def of(variable: IndexValue, start: Index, size: int) -> Stretch:
        return Stretch(start, size, Index(variable.type.size))

    @property
    def left(self) -> Index:
        return self.stop - self.start

    def length(self, task: Task) -> Scalar:
        return task.at_most(self.size, self.left)

    @contextmanager
    def each(self, task: Task, variable: IndexValue, mode: str | None = None) -> Iterator[Index]:
        """Loop over it, with the variable at each place. Gives the offset from its start."""
        with task.loop(self.size, mode, self.left) as offset:
            number = self.start + offset
            task.indices[variable] = self.packed.position(number) if self.packed else number
            yield offset


class Operand(NamedTuple):
    block: Block
    variable: IndexValue  # the row for the left operand, and the column for the right one

    @property
    def depth(self) -> IndexValue:
        return arguments_of(self.block)[0]

    @property
    def extent(self) -> int:
        return int(self.variable.type.size)

    @property
    def element(self) -> Scalar:
        """What it yields, before any widening of a half."""
        (scalar,) = yielded(self.block)
        op = scalar.owner
        if isinstance(op, ConvertOp) and is_half(op.x.type.dtype) and scalar.type.dtype == "f32":
            return op.x
        return scalar

    @property
    def is_widened(self) -> bool:
        return is_half(self.element.type.dtype)

    @property
    def strides(self) -> Strides | None:
        """Its strides, if it is memory as it stands, or halves that only need widening."""
        op = self.element.owner
        if not isinstance(op, LoadOp) or any(each.owner.parent is self.block for each in op.inputs):
            return None
        across, along = op.index.stride(self.variable), op.index.stride(self.depth)
        return None if across is None or along is None else Strides(across, along)

    @property
    def is_contiguous_across(self) -> bool:
        loads = [index_in_full(op) for op in accesses(self.block)]
        across, along = (sum(each.stride(x) == 1 for each in loads) for x in (self.variable, self.depth))
        return across > along

    def address(self, task: Task, start: Index, done: Index) -> Buffer:
        """Where it lies in memory, from a row or a column on and from a depth on."""
        load = self.element.owner
        assert isinstance(load, LoadOp)
        index = load.index.substitute(task.indices | {self.variable: start, self.depth: done})
        return task.address(task.values[load.buffer], index)

    def copy(self, task: Task, local: Buffer, strides: Strides, own: Stretch, depth: Stretch) -> None:
        """Compute a part of it, with any fused work, into a local."""
        loops = [partial(own.each, task, self.variable), partial(depth.each, task, self.depth)]
        order = -1 if strides.across == 1 else 1  # the copy is written contiguously
        slow, fast = loops[::order]
        with slow() as i, fast("vector") as j:
            across, along = (i, j)[::order]
            task.copy_all(ops_of(self.block)[:-1])
            place = across * strides.across + along * strides.along
            task.store(task.values[yielded(self.block)[0]], local, place)


class Parts(NamedTuple):
    """A kernel's product, and the ops on each side of it."""

    before: list[Op]
    product: ProductOp
    after: list[Op]
    left: Operand
    right: Operand

    @staticmethod
    def of(kernel: KernelOp) -> Parts:
        ops, (_, row, column) = ops_of(kernel.block), kernel.domain
        place, product = next((n, op) for n, op in enumerate(ops) if isinstance(op, ProductOp))
        left, right = map(Operand, product.blocks, (row, column))
        return Parts(list(ops[:place]), product, list(ops[place + 1 :]), left, right)

    @property
    def transposed(self) -> Parts:
        return self._replace(left=self.right, right=self.left)

    def finish(self, task: Task, block: Buffer, width: int, rows: Stretch, columns: Stretch) -> None:
        """Run the rest of the kernel over a block of the product, whose rows are `width` apart in a local."""
        left, right = self.left, self.right
        columns = columns._replace(size=min(columns.size, right.extent))
        loops = [partial(rows.each, task, left.variable), partial(columns.each, task, right.variable)]
        is_transposed = left.block is not self.product.blocks[0]
        order = -1 if is_transposed and left.extent >= 8 else 1  # the result is written contiguously
        slow, fast = loops[::order]
        with slow() as outer, fast("vector") as inner:
            i, j = (outer, inner)[::order]
            task.bind(self.product.value, task.load(block, i * width + j))
            task.copy_all(self.after)
