"""The schedule for matrix products.

A block owns a tile of the result, and each of its threads a small tile of that, in registers. For each
k-block of the inner dimension the block computes both operands into shared memory, with any fused work. It
does so one k-block ahead of the multiplying, into the other of two halves, so each k-block needs one barrier.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from math import gcd, prod
from typing import NamedTuple, cast

from xdsl.ir import Block

from mlgraph.core.elements import item_size
from mlgraph.core.target import Target
from mlgraph.dialects.base import arguments_of, ops_of
from mlgraph.dialects.gpu import VECTOR_BYTES, WARP
from mlgraph.dialects.index import Index
from mlgraph.dialects.kernel import AddressOp, KernelOp, ProductOp, RoutineOp, yielded
from mlgraph.dialects.types import IndexValue, Scalar
from mlgraph.transforms.kernel.accesses import accesses, index_in_full, joined, split_dimension
from mlgraph.transforms.lower.gpu.lanes import Lanes
from mlgraph.transforms.lower.gpu.thread import Thread, ceil_div, power_of_two

SIDES = (128, 64, 32, 16)  # of a block's tile
STAGED_BYTES = 13_000  # of both operands, in each half of shared memory
THREADS_ALONG_SIDE = 16
PADDING = 4  # elements. It spreads a transposing store over the banks, and keeps vectors aligned.


class Side(NamedTuple):
    """The rows or the columns of a block's tile. A thread has runs of them, spread evenly over the side."""

    extent: int
    most_threads: int = THREADS_ALONG_SIDE

    @property
    def threads(self) -> int:
        return min(self.extent, self.most_threads)

    @property
    def share(self) -> int:
        return self.extent // self.threads

    @property
    def run(self) -> int:
        return min(self.share, 4)

    def offset(self, thread: Index, element: Index) -> Index:
        return (element // self.run * self.threads + thread) * self.run + element % self.run


def lower_product(kernel: KernelOp, product: ProductOp, target: Target) -> None:
    batch, row, column = kernel.domain
    dtype, depth = product.value.type.dtype, arguments_of(product.block)[0].type.size
    enough_blocks = target.busy_blocks * 3 // 4
    for side in SIDES:
        rows, columns = (Side(min(side, max(4, power_of_two(each.type.size)))) for each in (row, column))
        counts = [
            batch.type.size,
            ceil_div(row.type.size, rows.extent),
            ceil_div(column.type.size, columns.extent),
        ]
        if prod(counts) >= enough_blocks * (2 if side > 64 else 1) and side * item_size(dtype) <= 512:
            break
    fitting = STAGED_BYTES // ((rows.extent + columns.extent) * item_size(dtype))
    k_block = min(32, power_of_two(fitting + 1) // 2, max(4, power_of_two(depth)))
    k_blocks = ceil_div(depth, k_block)

    thread = Thread(kernel, prod(counts), rows.threads * columns.threads)
    thread.indices[batch], row_part, column_part = thread.coordinates(thread.block_id, counts)
    y, x = thread.coordinates(thread.id, (rows.threads, columns.threads))
    top, first = row_part * rows.extent, column_part * columns.extent
    ops = ops_of(kernel.block)
    thread.copy_all(ops[: ops.index(product)])
    left = _Operand(thread, product.blocks[0], row, top, rows, k_block)
    right = _Operand(thread, product.blocks[1], column, first, columns, k_block)
    sums = thread.local(dtype, rows.share * columns.share)
    with thread.loop(rows.share * columns.share, "unroll") as place:
        thread.store(thread.literal(0, dtype), sums, place)

    sizes = rows.extent, rows.share, columns.extent, columns.share, k_block, PADDING
    routine = f"mlg_multiply_tiles<{dtype}, {', '.join(map(str, sizes))}>"
    with thread.loop(k_blocks + 1) as step:
        with thread.inside((step, k_blocks)):
            left.fetch(step)
            right.fetch(step)
        with thread.inside((step - 1, k_blocks)):
            thread.insert(RoutineOp(routine, [left.staged(step + 1, y), right.staged(step + 1, x), sums]))
        with thread.inside((step, k_blocks)):
            left.stage(step)
            right.stage(step)
        thread.barrier()

    width = gcd(columns.run, column.type.size)
    with thread.loop(rows.share, "unroll") as i, thread.loop(columns.share // width, "unroll") as j:
        thread.indices[row], start = top + rows.offset(y, i), first + columns.offset(x, j * width)
        with thread.inside((thread.indices[row], row.type.size), (start, column.type.size)):
            lanes = Lanes.along(thread, column, start, width)
            lanes.bind(
                product.value, [thread.load(sums, i * columns.share + j * width + n) for n in range(width)]
            )
            lanes.write(ops[ops.index(product) + 1 :])
    thread.finish("product")


def _contiguity(block: Block, variable: IndexValue) -> int:
    """How many neighbours in each load a warp gets along a variable. A window's are those of one row."""
    dimensions = split_dimension(variable, block)
    indices = (index_in_full(op).substitute({variable: joined(dimensions)}) for op in accesses(block))
    strides = (each.stride(dimensions[-1]) or 0 for each in indices)
    return sum(min(WARP // stride, dimensions[-1].type.size) for stride in strides if 0 < stride <= 2)


class _Operand:
    """Takes an operand's tile through registers to shared memory. What lies beyond the matrix is zero."""

    def __init__(
        self, thread: Thread, block: Block, variable: IndexValue, start: Index, side: Side, k_block: int
    ) -> None:
        self._thread, self._block, self._start, self._side, self._k_block = (
            thread,
            block,
            start,
            side,
            k_block,
        )
        self._across: IndexValue = variable
        self._depth: IndexValue = arguments_of(block)[0]
        dtype = yielded(block)[0].type.dtype
        # Neighbouring threads, and the elements of a vector, follow the way in which memory is contiguous.
        self._goes_across = _contiguity(block, variable) > _contiguity(block, self._depth)
        self._fast = cast(IndexValue, self._across if self._goes_across else self._depth)
        elements = side.extent * k_block
        self._width = gcd(
            VECTOR_BYTES // item_size(dtype), self._fast.type.size, ceil_div(elements, thread.threads)
        )
        self._vectors = elements // self._width
        self._trips = ceil_div(self._vectors, thread.threads)
        self._pitch = side.extent + PADDING
        self._registers = thread.local(dtype, self._trips * self._width)
        self._tiles = thread.shared(dtype, 2 * k_block * self._pitch)

    @contextmanager
    def _own_vectors(self) -> Iterator[tuple[list[Index], Index, Index]]:
        """Loop over this thread's vectors: the registers of each, and where it starts across and in depth."""
        thread, width = self._thread, self._width
        with thread.loop(self._trips, "unroll") as trip:
            number = trip * thread.threads + thread.id
            with thread.inside((number, self._vectors)):
                line = (self._side.extent if self._goes_across else self._k_block) // width
                slow, fast = number // line, number % line * width
                registers = [trip * width + n for n in range(width)]
                yield (registers, fast, slow) if self._goes_across else (registers, slow, fast)

    def fetch(self, step: Index) -> None:
        thread = self._thread
        with self._own_vectors() as (registers, across, along):
            at = {self._across: self._start + across, self._depth: step * self._k_block + along}
            zero = thread.literal(0, self._registers.type.dtype)
            for register in registers:
                thread.store(zero, self._registers, register)
            thread.indices.update(at)
            with thread.inside(*((index, variable.type.size) for variable, index in at.items())):
                lanes = Lanes.along(thread, self._fast, at[self._fast], self._width)
                lanes.write(ops_of(self._block))
                for register, value in zip(registers, lanes.values(yielded(self._block)[0])):
                    thread.store(value, self._registers, register)

    def stage(self, step: Index) -> None:
        thread = self._thread
        with self._own_vectors() as (registers, across, along):
            values = [thread.load(self._registers, register) for register in registers]
            place = self._half(step) + along * self._pitch + across
            if self._goes_across:
                thread.store_run(values, self._tiles, place)
            else:
                for n, value in enumerate(values):
                    thread.store(value, self._tiles, place + n * self._pitch)

    def staged(self, step: Index, position: Index) -> Scalar:
        """Where the first run of the thread at a position along the side starts."""
        return self._thread.add(AddressOp(self._tiles, self._half(step) + position * self._side.run))

    def _half(self, step: Index) -> Index:
        return step % 2 * (self._k_block * self._pitch)
