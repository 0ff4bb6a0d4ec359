"""The plain schedule for matrix products.

A block owns a tile of the result, and each of its threads a small tile of that, in registers. Shared memory
holds each operand with one step of depth to a line.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import gcd
from typing import NamedTuple

from xdsl.ir import Block

from mlgraph.core.elements import item_size
from mlgraph.core.target import Target
from mlgraph.dialects.base import arguments_of
from mlgraph.dialects.index import Index
from mlgraph.dialects.kernel import AddressOp, KernelOp, ProductOp, RoutineOp
from mlgraph.dialects.types import IndexValue, Scalar
from mlgraph.transforms.lower.gpu.product_tiles import Operand, ProductThread, tile_for
from mlgraph.transforms.lower.gpu.thread import Thread, power_of_two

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
    dtype, depth = product.value.type.dtype, arguments_of(product.block)[0].type.size
    tile = tile_for(kernel, target, [side for side in SIDES if side * item_size(dtype) <= 512], 4)
    rows, columns = map(Side, tile)
    fitting = STAGED_BYTES // (sum(tile) * item_size(dtype))
    k_block = min(32, power_of_two(fitting + 1) // 2, max(4, power_of_two(depth)))

    thread = ProductThread(kernel, product, tile, rows.threads * columns.threads)
    y, x = thread.coordinates(thread.id, (rows.threads, columns.threads))
    left = _Operand(thread, product.blocks[0], thread.row, thread.top, rows.extent, k_block)
    right = _Operand(thread, product.blocks[1], thread.column, thread.first, columns.extent, k_block)
    sums = thread.local(dtype, rows.share * columns.share)
    with thread.loop(rows.share * columns.share, "unroll") as place:
        thread.store(thread.literal(0, dtype), sums, place)

    sizes = rows.extent, rows.share, columns.extent, columns.share, k_block, PADDING
    routine = f"mlg_multiply_tiles<{dtype}, {', '.join(map(str, sizes))}>"
    with thread.each_k_block(left, right) as half:
        a, b = left.address(half, y * rows.run), right.address(half, x * columns.run)
        thread.insert(RoutineOp(routine, [a, b, sums]))

    width = gcd(columns.run, thread.column.type.size)
    with thread.loop(rows.share, "unroll") as i, thread.loop(columns.share // width, "unroll") as j:
        own = [thread.load(sums, i * columns.share + j * width + n) for n in range(width)]
        thread.write_out(own, rows.offset(y, i), columns.offset(x, j * width))
    thread.finish("product")


class _Operand(Operand):
    def __init__(
        self, thread: Thread, block: Block, across: IndexValue, start: Index, extent: int, k_block: int
    ) -> None:
        super().__init__(thread, block, across, start, extent, k_block)
        self._pitch = extent + PADDING
        self._halves = thread.shared(self.dtype, 2 * k_block * self._pitch)

    def put(self, values: Sequence[Scalar], half: Index, across: Index, along: Index) -> None:
        place = (half * self.k_block + along) * self._pitch + across
        if self.goes_across:
            self.thread.store_run(values, self._halves, place)
        else:
            for n, value in enumerate(values):
                self.thread.store(value, self._halves, place + n * self._pitch)

    def address(self, half: Index, across: Index) -> Scalar:
        return self.thread.add(AddressOp(self._halves, half * (self.k_block * self._pitch) + across))
