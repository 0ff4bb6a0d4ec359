"""The schedule for matrix products.

A task owns a block of the result, which it keeps in a local. For each k-block of the inner dimension it
copies whichever operands cannot be read where they are, computing any fused work on the way, and calls the
prelude's register-tiled routine for each panel of columns. The rest of the kernel then reads the block.

With run-time sizes, each axis counts only the places within them, so the rows of many short sentences fill
one block. The blocks are cut when the kernel runs, and a fixed number of tasks share them out.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from math import prod

from mlgraph.core.elements import item_size
from mlgraph.core.target import Target
from mlgraph.dialects.index import Index
from mlgraph.dialects.kernel import AddressOp, KernelOp, RoutineOp
from mlgraph.dialects.types import Buffer
from mlgraph.transforms.kernel.costs import work_of
from mlgraph.transforms.kernel.extents import Count, Packed, has_gaps, hints_in
from mlgraph.transforms.lower.cpu.operands import Operand, Parts, Stretch, Strides
from mlgraph.transforms.lower.cpu.tasks import MOST_BOUNDED_TASKS, Task, ceil_div, task_count

DEEPEST_K_BLOCK = 1024  # bytes of one row of the left operand
TALLEST_BLOCK = 264  # rows. Its part of the left operand must also fit in half the cache
NEAR_STRIDE = 512  # bytes. Further apart, an operand's rows fall in few cache sets and many pages.

ENOUGH_BLOCKS = 8  # to share out, of a product with run-time sizes


def lower_product(kernel: KernelOp, target: Target) -> None:
    _Product(kernel, target).write()


class _Product:
    def __init__(self, kernel: KernelOp, target: Target) -> None:
        self.task, self.batch, parts = Task(kernel), kernel.domain[0], Parts.of(kernel)
        self.dtype: str = parts.product.value.type.dtype
        size = item_size(self.dtype)
        lanes = target.vector_bytes // size
        self.hints = hints_in(kernel.block)
        transposes = not self.hints and _gains_by_transposing(parts.left, parts.right, lanes)
        self.parts = parts.transposed if transposes else parts
        left, right = self.left, self.right = self.parts.left, self.parts.right

        self.depth: int = left.depth.type.size
        self.k_block = ceil_div(self.depth, ceil_div(self.depth * size, DEEPEST_K_BLOCK))
        self.tile_rows, self.vectors, self.lanes = register_tile(
            left.extent, right.extent, lanes, target.vector_registers
        )
        self.panel = self.vectors * self.lanes
        self.tallest = min(TALLEST_BLOCK, max(64, target.cache_bytes // 2 // DEEPEST_K_BLOCK))
        a, b = (None if each.is_widened or self._has_gaps(each) else each.strides for each in (left, right))
        self.copies_left = a is None or abs(a.along) * size > NEAR_STRIDE
        self.copies_right = (
            b is None
            or b.across != 1
            or self._has_ragged_panel
            or (abs(b.along) * size > NEAR_STRIDE and left.extent > 2 * self.tile_rows)
        )
        epilogue = work_of(kernel.block) - self.depth * (1 + work_of(left.block) + work_of(right.block))
        batches = self.batch.type.size
        work = batches * left.extent * max(right.extent, lanes) * (self.depth + 2 * epilogue)
        self.height, self.panels = self._block_shape(ceil_div(task_count(work), batches))

    def _has_gaps(self, operand: Operand) -> bool:
        """Whether it has padding between its rows, or along its depth."""
        return has_gaps(self.hints, operand.variable) or has_gaps(hints_in(operand.block), operand.depth)

    @property
    def _has_ragged_panel(self) -> bool:
        return self.right.extent % self.panel != 0 or any(self.right.variable in x.inputs for x in self.hints)

    def _block_shape(self, tasks: int) -> tuple[int, int]:
        """The rows and panels of a task's block. An operand is copied again by each task that needs it."""
        rows, panels = self.left.extent, ceil_div(self.right.extent, self.panel)
        across = min(panels, 4) if self.copies_left or not self.copies_right else 1
        tasks = min(tasks, 8) if self.copies_left or self.copies_right else tasks
        shortest = 96 if self.copies_right and tasks > 2 else 4 * self.tile_rows
        # A copy that closes gaps is cheap, next to copying the right operand for twice as many blocks.
        tallest = self.tallest // (2 if self.copies_left and not self.hints else 1)
        parts = max(ceil_div(rows, tallest), min(ceil_div(tasks, ceil_div(panels, across)), rows // shortest))
        while across > 1 and parts * ceil_div(panels, across) < tasks:
            across = ceil_div(across, 2)
        height = ceil_div(rows, parts)
        whole_tiles = min(rows, ceil_div(height, self.tile_rows) * self.tile_rows)
        return height if rows % parts == 0 else whole_tiles, across

    def write(self) -> None:
        with self._each_run_time_block() if self.hints else self._own_block() as (rows, columns, panels):
            self.task.copy_all(self.parts.before)
            block = self._multiply(rows, columns, panels)
            self.parts.finish(self.task, block, columns.size, rows, columns)
        self.task.finish("product")

    @property
    def _counts(self) -> tuple[int, int, int]:
        columns = ceil_div(self.right.extent, self.panels * self.panel)
        return self.batch.type.size, ceil_div(self.left.extent, self.height), columns

    @contextmanager
    def _own_block(self) -> Iterator[tuple[Stretch, Stretch, Index]]:
        """Its rows, its columns, and how many panels there are from its first on."""
        task, width = self.task, self.panels * self.panel
        task.indices[self.batch], row_part, column_part = task.numbered(*self._counts)
        yield (
            Stretch.of(self.left.variable, row_part * self.height, self.height),
            Stretch.of(self.right.variable, column_part * width, width),
            Index(ceil_div(self.right.extent, self.panel)) - column_part * self.panels,
        )

    @contextmanager
    def _each_run_time_block(self) -> Iterator[tuple[Stretch, Stretch, Index]]:
        """Blocks are of even size, and narrow if there would be few."""
        task, panel, tasks = self.task, self.panel, min(prod(self._counts), MOST_BOUNDED_TASKS)
        (number,) = task.numbered(tasks)
        batches, rows, columns = (
            Packed.along(task, self.hints, each)
            for each in (self.batch, self.left.variable, self.right.variable)
        )
        row_parts, panels = rows.count.over(self.height), columns.count.over(panel)
        height = (rows.count.over(row_parts * self.tile_rows) * self.tile_rows).at_most(self.height)
        widest = (batches.count * row_parts * panels // ENOUGH_BLOCKS).at_least(1).at_most(self.panels)
        column_parts = panels.over(widest)
        width = panels.over(column_parts).at_most(self.panels) * panel
        with task.even_share(number, tasks, batches.count * row_parts * column_parts) as step:
            strip = Count.of(task, step) // column_parts
            batch = strip // row_parts
            task.indices[self.batch] = batches.position(batch.index(self.batch.type.size - 1))
            top, first = (
                (strip - batch * row_parts) * height,
                (Count.of(task, step) - strip * column_parts) * width,
            )
            bottom, last = (top + height).at_most(rows.count), (first + width).at_most(columns.count)
            yield (
                Stretch(top.index(self.left.extent - 1), self.height, bottom.index(), rows),
                Stretch(first.index(self.right.extent - 1), self.panels * panel, last.index(), columns),
                (last - first).over(panel).index(),
            )

    def _depth(self) -> tuple[Packed | None, Index, Index]:
        """Its places, how many there are, and how many k-blocks. Even with none, one must clear the sums."""
        if not (hints := hints_in(self.left.block)):
            return None, Index(self.depth), Index(ceil_div(self.depth, self.k_block))
        depth = Packed.along(self.task, hints, self.left.depth)
        Packed.along(self.task, hints_in(self.right.block), self.right.depth)  # the same, for its own hints
        return depth, depth.count.index(), depth.count.over(self.k_block).at_least(1).index()

    def _multiply(self, rows: Stretch, columns: Stretch, panels: Index) -> Buffer:
        """Compute a block of the product, in a local."""
        task, left, right, panel = self.task, self.left, self.right, self.panel
        height, width = ceil_div(self.height, self.tile_rows) * self.tile_rows, self.panels * panel
        block = task.local(self.dtype, height * width)
        # Padded, so that the rows that a tile reads together fall in different cache sets.
        padded = Strides(1, height | 8) if left.is_contiguous_across else Strides(self.k_block | 16, 1)
        a_size = max(padded.across * height, padded.along * self.k_block)
        a_copy = (task.local(self.dtype, a_size), padded) if self.copies_left else None
        b_copy = (
            (task.local(self.dtype, self.k_block * panel), Strides(1, panel)) if self.copies_right else None
        )
        if b_copy and self._has_ragged_panel:  # stray bits there could be subnormal, and so slow
            with task.loop(self.k_block * panel, "vector") as place:
                task.store(task.literal(0, self.dtype), b_copy[0], place)

        name = f"product_{self.dtype}_{self.tile_rows}x{self.vectors}x{self.lanes}"
        instance = f"MLG_PRODUCT({name}, {self.dtype}, {self.tile_rows}, {self.vectors}, {self.lanes})"
        packed, stop, steps = self._depth()
        with task.loop(ceil_div(self.depth, self.k_block), limit=steps) as step:
            depth = Stretch(step * self.k_block, self.k_block, stop, packed)
            a, a_strides = self._readable(left, a_copy, rows, depth)
            with task.loop(self.panels, limit=panels) as which:
                own = columns._replace(start=columns.start + which * panel, size=panel)
                b, b_strides = self._readable(right, b_copy, own, depth)
                arguments = [
                    rows.length(task),
                    depth.length(task),
                    *(a, task.literal(a_strides.across, "i64"), task.literal(a_strides.along, "i64")),
                    *(b, task.literal(b_strides.along, "i64")),
                    *(task.add(AddressOp(block, which * panel)), task.literal(width, "i64")),
                    task.evaluate(step),
                ]
                task.insert(RoutineOp(name, arguments, (), instance))
        return block

    def _readable(
        self, operand: Operand, copy: tuple[Buffer, Strides] | None, own: Stretch, depth: Stretch
    ) -> tuple[Buffer, Strides]:
        """A part of an operand in memory: where it stands, or in `copy`, which this fills."""
        if copy is None:
            assert operand.strides is not None
            return operand.address(self.task, own.start, depth.start), operand.strides
        operand.copy(self.task, *copy, own, depth)
        return copy


def _gains_by_transposing(left: Operand, right: Operand, lanes: int) -> bool:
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
