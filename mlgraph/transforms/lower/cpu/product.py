"""The schedule for matrix products.

A task owns a block of the result, which it keeps in a local. For each k-block of the inner dimension it
copies whichever operands cannot be read where they are, computing any fused work on the way, and calls the
prelude's register-tiled routine for each panel of columns. The rest of the kernel then reads the block.
"""

from __future__ import annotations

from typing import NamedTuple

from xdsl.ir import Block

from mlgraph.core.elements import is_half, item_size
from mlgraph.core.target import Target
from mlgraph.dialects.base import arguments_of, ops_of
from mlgraph.dialects.index import Index
from mlgraph.dialects.kernel import AddressOp, ConvertOp, KernelOp, LoadOp, ProductOp, RoutineOp, yielded
from mlgraph.dialects.types import Buffer, IndexValue, Scalar
from mlgraph.transforms.kernel.accesses import accesses, index_in_full
from mlgraph.transforms.kernel.costs import work_of
from mlgraph.transforms.lower.cpu.tasks import Task, ceil_div, task_count

DEEPEST_K_BLOCK = 1024  # bytes of one row of the left operand
TALLEST_BLOCK = 264  # rows. Its part of the left operand must also fit in half the cache
NEAR_STRIDE = 512  # bytes. Further apart, an operand's rows fall in few cache sets and many pages.


class _Strides(NamedTuple):
    across: int  # from one row of the left operand, or one column of the right, to the next
    along: int  # the inner dimension


class _Operand(NamedTuple):
    block: Block
    variable: IndexValue  # the row for the left operand, and the column for the right one

    @property
    def depth(self) -> IndexValue:
        return arguments_of(self.block)[0]

    @property
    def extent(self) -> int:
        return int(self.variable.type.size)

    @property
    def _element(self) -> Scalar:
        (scalar,) = yielded(self.block)
        op = scalar.owner
        return op.x if isinstance(op, ConvertOp) and is_half(op.x.type.dtype) else scalar

    @property
    def is_widened(self) -> bool:
        return is_half(self._element.type.dtype)

    @property
    def strides(self) -> _Strides | None:
        """Its strides, if it is memory as it stands, or halves that only need widening."""
        op = self._element.owner
        if not isinstance(op, LoadOp) or any(each.owner.parent is self.block for each in op.inputs):
            return None
        across, along = op.index.stride(self.variable), op.index.stride(self.depth)
        return None if across is None or along is None else _Strides(across, along)

    @property
    def is_contiguous_across(self) -> bool:
        loads = [index_in_full(op) for op in accesses(self.block)]
        across, along = (sum(each.stride(x) == 1 for each in loads) for x in (self.variable, self.depth))
        return across > along


def lower_product(kernel: KernelOp, target: Target) -> None:
    _Product(kernel, target).write()


class _Product:
    def __init__(self, kernel: KernelOp, target: Target) -> None:
        self.ops, self.task = ops_of(kernel.block), Task(kernel)
        self.product = next(op for op in self.ops if isinstance(op, ProductOp))
        self.dtype: str = self.product.value.type.dtype
        self.batch, row, column = kernel.domain
        left, right = _Operand(self.product.blocks[0], row), _Operand(self.product.blocks[1], column)
        size = item_size(self.dtype)
        lanes = target.vector_bytes // size
        self.is_transposed = _gains_by_transposing(left, right, lanes)
        left, right = self.left, self.right = (right, left) if self.is_transposed else (left, right)

        self.depth: int = left.depth.type.size
        self.k_block = ceil_div(self.depth, ceil_div(self.depth * size, DEEPEST_K_BLOCK))
        self.tile_rows, self.vectors, self.lanes = register_tile(
            left.extent, right.extent, lanes, target.vector_registers
        )
        self.panel = self.vectors * self.lanes
        self.tallest = min(TALLEST_BLOCK, max(64, target.cache_bytes // 2 // DEEPEST_K_BLOCK))
        a, b = (None if each.is_widened else each.strides for each in (left, right))
        self.copies_left = a is None or abs(a.along) * size > NEAR_STRIDE
        self.copies_right = (
            b is None
            or b.across != 1
            or right.extent % self.panel != 0
            or (abs(b.along) * size > NEAR_STRIDE and left.extent > 2 * self.tile_rows)
        )
        epilogue = work_of(kernel.block) - self.depth * (1 + work_of(left.block) + work_of(right.block))
        batches = self.batch.type.size
        work = batches * left.extent * max(right.extent, lanes) * (self.depth + 2 * epilogue)
        self.height, self.panels = self._block_shape(ceil_div(task_count(work), batches))

    def _block_shape(self, tasks: int) -> tuple[int, int]:
        """The rows and panels of a task's block. An operand is copied again by each task that needs it."""
        rows, panels = self.left.extent, ceil_div(self.right.extent, self.panel)
        across = min(panels, 4) if self.copies_left or not self.copies_right else 1
        tasks = min(tasks, 8) if self.copies_left or self.copies_right else tasks
        shortest = 96 if self.copies_right and tasks > 2 else 4 * self.tile_rows
        tallest = self.tallest // (2 if self.copies_left else 1)
        parts = max(ceil_div(rows, tallest), min(ceil_div(tasks, ceil_div(panels, across)), rows // shortest))
        while across > 1 and parts * ceil_div(panels, across) < tasks:
            across = ceil_div(across, 2)
        height = ceil_div(rows, parts)
        whole_tiles = min(rows, ceil_div(height, self.tile_rows) * self.tile_rows)
        return height if rows % parts == 0 else whole_tiles, across

    def write(self) -> None:
        task, left, right = self.task, self.left, self.right
        width, position = self.panels * self.panel, self.ops.index(self.product)
        counts = self.batch.type.size, ceil_div(left.extent, self.height), ceil_div(right.extent, width)
        task.indices[self.batch], row_part, column_part = task.numbered(*counts)
        top, first = row_part * self.height, column_part * width
        task.copy_all(self.ops[:position])
        block = self._multiply(top, column_part * self.panels)
        loops = [
            (self.height, Index(left.extent) - top),
            (min(width, right.extent), Index(right.extent) - first),
        ]
        order = -1 if self.is_transposed and left.extent >= 8 else 1  # the result is written contiguously
        slow, fast = loops[::order]
        with task.loop(slow[0], None, slow[1]) as outer, task.loop(fast[0], "vector", fast[1]) as inner:
            i, j = (outer, inner)[::order]
            task.indices[left.variable], task.indices[right.variable] = top + i, first + j
            task.bind(self.product.value, task.load(block, i * width + j))
            task.copy_all(self.ops[position + 1 :])
        task.finish("product")

    def _multiply(self, top: Index, first_panel: Index) -> Buffer:
        """Compute the task's block of the product, in a local."""
        task, left, right, panel = self.task, self.left, self.right, self.panel
        height, width = ceil_div(self.height, self.tile_rows) * self.tile_rows, self.panels * panel
        block = task.local(self.dtype, height * width)
        # Padded, so that the rows that a tile reads together fall in different cache sets.
        padded = _Strides(1, height | 8) if left.is_contiguous_across else _Strides(self.k_block | 16, 1)
        a_size = max(padded.across * height, padded.along * self.k_block)
        a_copy = (task.local(self.dtype, a_size), padded) if self.copies_left else None
        b_copy = (
            (task.local(self.dtype, self.k_block * panel), _Strides(1, panel)) if self.copies_right else None
        )
        if b_copy and right.extent % panel:  # stray bits there could be subnormal, and so slow
            with task.loop(self.k_block * panel, "vector") as place:
                task.store(task.literal(0, self.dtype), b_copy[0], place)

        name = f"product_{self.dtype}_{self.tile_rows}x{self.vectors}x{self.lanes}"
        instance = f"MLG_PRODUCT({name}, {self.dtype}, {self.tile_rows}, {self.vectors}, {self.lanes})"
        with task.loop(ceil_div(self.depth, self.k_block)) as step:
            done = step * self.k_block
            a, a_strides = self._readable(left, a_copy, top, self.height, done)
            with task.loop(self.panels, limit=Index(ceil_div(right.extent, panel)) - first_panel) as which:
                b, b_strides = self._readable(right, b_copy, (first_panel + which) * panel, panel, done)
                arguments = [
                    task.at_most(self.height, Index(left.extent) - top),
                    task.at_most(self.k_block, Index(self.depth) - done),
                    *(a, task.literal(a_strides.across, "i64"), task.literal(a_strides.along, "i64")),
                    *(b, task.literal(b_strides.along, "i64")),
                    *(task.add(AddressOp(block, which * panel)), task.literal(width, "i64")),
                    task.evaluate(step),
                ]
                task.insert(RoutineOp(name, arguments, (), instance))
        return block

    def _readable(
        self, operand: _Operand, copy: tuple[Buffer, _Strides] | None, start: Index, count: int, done: Index
    ) -> tuple[Buffer, _Strides]:
        """A part of an operand in memory: where it stands, or in `copy`, which this fills."""
        task, scalar = self.task, yielded(operand.block)[0]
        if copy is None:
            load = scalar.owner
            assert isinstance(load, LoadOp) and operand.strides is not None
            index = load.index.substitute(task.indices | {operand.variable: start, operand.depth: done})
            return task.add(AddressOp(task.values[load.buffer], index)), operand.strides
        local, strides = copy
        loops = [(count, Index(operand.extent) - start), (self.k_block, Index(self.depth) - done)]
        order = -1 if strides.across == 1 else 1  # the copy is written contiguously
        slow, fast = loops[::order]
        with task.loop(slow[0], None, slow[1]) as i, task.loop(fast[0], "vector", fast[1]) as j:
            across, along = (i, j)[::order]
            task.indices[operand.variable], task.indices[operand.depth] = start + across, done + along
            task.copy_all(ops_of(operand.block)[:-1])
            task.store(task.values[scalar], local, across * strides.across + along * strides.along)
        return copy


def _gains_by_transposing(left: _Operand, right: _Operand, lanes: int) -> bool:
    """Whether to swap the operands. Vectors run across the right one, so it may need a transposing copy."""
    if 2 * right.extent <= lanes <= left.extent:
        return left.is_contiguous_across
    if right.strides is None or right.strides.along != 1 or right.strides.across == 1:
        return False
    depth = int(left.depth.type.size)
    return 2 * left.extent * (depth + right.extent) < right.extent * depth


def register_tile(rows: int, columns: int, lanes: int, registers: int) -> tuple[int, int, int]:
    """Rows, vectors and lanes of the accumulators: the most that fit, wasting the fewest columns."""
    while lanes > 4 and 2 * columns <= lanes:
        lanes //= 2
    heights = {4: 6, 3: 8, 2: 8, 1: 8} if registers >= 32 else {2: 6, 1: 8}
    # A narrow tile loads more for each multiply.
    vectors = min(heights, key=lambda n: ceil_div(columns, n * lanes) * (n + 0.4))
    return ceil_div(rows, ceil_div(rows, heights[vectors])), vectors, lanes
