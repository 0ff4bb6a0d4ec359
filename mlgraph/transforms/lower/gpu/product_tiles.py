"""What both schedules of a product share: the block's tile, its operands' way in, and its epilogue.

For each k-block of the inner dimension the block computes both operands into shared memory, with any fused
work. It does so one k-block ahead of the multiplying, into the other of two halves, so one barrier serves.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from math import gcd, prod

from xdsl.ir import Block

from mlgraph.core.elements import item_size
from mlgraph.core.target import Target
from mlgraph.dialects.base import arguments_of, ops_of
from mlgraph.dialects.gpu import VECTOR_BYTES, WARP
from mlgraph.dialects.index import Index
from mlgraph.dialects.kernel import KernelOp, ProductOp, yielded
from mlgraph.dialects.types import IndexValue, Scalar
from mlgraph.transforms.kernel.accesses import accesses, index_in_full, joined, split_dimension
from mlgraph.transforms.lower.gpu.extents import any_of
from mlgraph.transforms.lower.gpu.lanes import Lanes
from mlgraph.transforms.lower.gpu.thread import Thread, ceil_div, power_of_two


def tile_for(kernel: KernelOp, target: Target, sides: Sequence[int], shortest: int) -> list[int]:
    """The rows and columns of a block's tile: the first of some sizes that leaves enough blocks."""
    for side in sides:
        tile = [min(side, max(shortest, power_of_two(each.type.size))) for each in kernel.domain[1:]]
        if prod(_blocks_along(kernel, tile)) >= target.busy_blocks * 3 // 4 * (2 if side > 64 else 1):
            break
    return tile


def _blocks_along(kernel: KernelOp, tile: Sequence[int]) -> list[int]:
    return [ceil_div(each.type.size, extent) for each, extent in zip(kernel.domain, (1, *tile))]


class ProductThread(Thread):
    """One thread of a block that owns a tile of the result."""

    def __init__(self, kernel: KernelOp, product: ProductOp, tile: Sequence[int], threads: int) -> None:
        counts = _blocks_along(kernel, tile)
        super().__init__(kernel, prod(counts), threads)
        batch, self.row, self.column = kernel.domain
        self.indices[batch], row_part, column_part = self.coordinates(self.block_id, counts)
        self.top, self.first = row_part * tile[0], column_part * tile[1]
        self._tile = {self.row: self.top + any_of(tile[0]), self.column: self.first + any_of(tile[1])}
        self.leave_unless(self.needs(kernel.block, self._tile))
        ops = ops_of(kernel.block)
        self.copy_all(ops[: ops.index(product)])
        self._product, self._epilogue = product, ops[ops.index(product) + 1 :]

    @contextmanager
    def each_k_block(self, left: Operand, right: Operand) -> Iterator[Index]:
        """Loop over the k-blocks. Gives the half of shared memory that holds the one to multiply.

        One that is all padding is neither fetched nor multiplied. Both operands have the same hints.
        """
        block, depth, k_block = left.block, left.depth, left.k_block
        count, needed = ceil_div(depth.type.size, k_block), self.needed_steps(block, depth, self._tile)
        last = [self.literal(False, "bool")]  # whether the k-block before was needed
        with self.loop(count + 1, limit=(needed.over(k_block) + 1).index(), carrying=[last]) as step:
            is_needed = self.needs(block, self._tile | {depth: step * k_block + any_of(k_block)})
            was_needed = is_needed and last[0]
            with self.inside((step, count)), self.provided(is_needed):
                left.fetch(step)
                right.fetch(step)
            with self.inside((step - 1, count)), self.provided(was_needed):
                yield (step + 1) % 2
            with self.inside((step, count)), self.provided(is_needed):
                left.stage(step)
                right.stage(step)
            with self.provided(is_needed and self.apply("or", is_needed, last[0])):
                self.barrier()
            last[0] = is_needed or last[0]

    def write_out(self, sums: Sequence[Scalar], row: Index, column: Index) -> None:
        """Write the epilogue of neighbouring sums, given where in the tile they start."""
        self.indices[self.row], start = self.top + row, self.first + column
        with self.inside((self.indices[self.row], self.row.type.size), (start, self.column.type.size)):
            lanes = Lanes.along(self, self.column, start, len(sums))
            lanes.bind(self._product.value, sums)
            lanes.write(self._epilogue)


def runs_across(block: Block, across: IndexValue) -> bool:
    """Whether an operand's memory is contiguous along its rows or columns, and not along the depth."""
    return _contiguity(block, across) > _contiguity(block, arguments_of(block)[0])


def _contiguity(block: Block, variable: IndexValue) -> int:
    """How many neighbours in each load a warp gets along a variable. A window's are those of one row."""
    dimensions = split_dimension(variable, block)
    indices = (index_in_full(op).substitute({variable: joined(dimensions)}) for op in accesses(block))
    strides = (each.stride(dimensions[-1]) or 0 for each in indices)
    return sum(min(WARP // stride, dimensions[-1].type.size) for stride in strides if 0 < stride <= 2)


class Operand(ABC):
    """Takes an operand's tile through registers to shared memory. What lies beyond the matrix is zero."""

    def __init__(
        self, thread: Thread, block: Block, across: IndexValue, start: Index, extent: int, k_block: int
    ) -> None:
        self.thread, self.block, self.extent, self.k_block = thread, block, extent, k_block
        self.across, self._start = across, start
        self.depth: IndexValue = arguments_of(block)[0]
        self.dtype = yielded(block)[0].type.dtype
        # Neighbouring threads, and the elements of a vector, follow the way in which memory is contiguous.
        self.goes_across = runs_across(block, across)
        self.fast = self.across if self.goes_across else self.depth
        elements = extent * k_block
        self.width = gcd(
            VECTOR_BYTES // item_size(self.dtype), self.fast.type.size, ceil_div(elements, thread.threads)
        )
        self._vectors = elements // self.width
        self._trips = ceil_div(self._vectors, thread.threads)
        self._registers = thread.local(self.dtype, self._trips * self.width)

    @abstractmethod
    def put(self, values: Sequence[Scalar], half: Index, across: Index, along: Index) -> None:
        """Store a vector in one half of shared memory."""

    @contextmanager
    def own_vectors(self) -> Iterator[tuple[list[Index], Index, Index]]:
        """Loop over this thread's vectors: the registers of each, and where it starts across and in depth."""
        thread, width = self.thread, self.width
        with thread.loop(self._trips, "unroll") as trip:
            number = trip * thread.threads + thread.id
            with thread.inside((number, self._vectors)):
                line = (self.extent if self.goes_across else self.k_block) // width
                slow, fast = number // line, number % line * width
                registers = [trip * width + n for n in range(width)]
                yield (registers, fast, slow) if self.goes_across else (registers, slow, fast)

    def move_to(self, step: Index, across: Index, along: Index) -> list[tuple[Index, int]]:
        """Point the operand's variables at a place in a k-block. Gives the bounds of the matrix."""
        at = {self.across: self._start + across, self.depth: step * self.k_block + along}
        self.thread.indices.update(at)
        return [(index, variable.type.size) for variable, index in at.items()]

    def fetch(self, step: Index) -> None:
        thread = self.thread
        with self.own_vectors() as (registers, across, along):
            zero = thread.literal(0, self.dtype)
            for register in registers:
                thread.store(zero, self._registers, register)
            with thread.inside(*self.move_to(step, across, along)):
                lanes = Lanes.along(thread, self.fast, thread.indices[self.fast], self.width)
                lanes.write(ops_of(self.block))
                for register, value in zip(registers, lanes.values(yielded(self.block)[0])):
                    thread.store(value, self._registers, register)

    def stage(self, step: Index) -> None:
        with self.own_vectors() as (registers, across, along):
            self.put([self.thread.load(self._registers, each) for each in registers], step % 2, across, along)
