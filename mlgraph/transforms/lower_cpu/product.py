"""The schedule for matrix products.

A task owns a block of the result, which it keeps in a local. For each stretch of the inner dimension it
copies whichever operands cannot be read where they are, computing any fused work on the way, and calls the
prelude's register-tiled routine for each panel of columns. The rest of the kernel then reads the block.
"""

from __future__ import annotations

from typing import NamedTuple

from xdsl.ir import Block

from mlgraph.dialects.base import ops_of
from mlgraph.dialects.index import Index
from mlgraph.dialects.kernel import AddressOp, KernelOp, LoadOp, ProductOp, RoutineOp, given
from mlgraph.dialects.module import Options
from mlgraph.dialects.types import Value
from mlgraph.elements import item_size
from mlgraph.transforms.lower_cpu.tasks import Task, ceil_div, task_count
from mlgraph.transforms.scalars import accesses, work_of

DEEPEST_STRETCH = 1024  # bytes of one row of the left operand
TALLEST_BLOCK = 264
NEAR_STRIDE = 512  # bytes. Further apart, an operand's rows fall in few cache sets and many pages.


class _Operand(NamedTuple):
    block: Block
    variable: Value  # the row for the left operand, and the column for the right one

    @property
    def depth(self) -> Value:
        return self.block.args[0]

    @property
    def load(self) -> LoadOp | None:
        """The one load, if the operand is memory as it stands."""
        op = given(self.block)[0].owner
        return op if isinstance(op, LoadOp) and None not in self.strides(op) else None

    def strides(self, op: LoadOp) -> tuple[int | None, int | None]:
        index = op.index
        if any(each.owner.parent is self.block for each in op.inputs[1:] if each is not self.depth):
            return None, None
        return index.stride(self.variable), index.stride(self.depth)

    @property
    def is_contiguous_across(self) -> bool:
        loads = [op.index for op in accesses(self.block)]
        return sum(each.stride(self.variable) == 1 for each in loads) > sum(
            each.stride(self.depth) == 1 for each in loads
        )


def lower_product(kernel: KernelOp, options: Options) -> None:
    product = next(op for op in ops_of(kernel.block) if isinstance(op, ProductOp))
    batch, row, column = kernel.domain
    left, right = _Operand(product.blocks[0], row), _Operand(product.blocks[1], column)
    dtype = product.value.type.dtype
    size = item_size(dtype)
    lanes = options.vector_bytes // size
    if 2 * column.type.size <= lanes <= row.type.size and left.is_contiguous_across:
        left, right = right, left  # too few columns to fill a vector, so compute the transpose
    rows, columns, depth = left.variable.type.size, right.variable.type.size, left.depth.type.size

    tile_rows, vectors, lanes = _register_tile(rows, columns, lanes, options.vector_registers)
    panel = vectors * lanes
    stretch = ceil_div(depth, ceil_div(depth * size, DEEPEST_STRETCH))
    a, b = left.load, right.load
    if a and (left.strides(a)[1] or 0) * size > NEAR_STRIDE:
        a = None
    if b and (right.strides(b)[0] != 1 or columns % panel):
        b = None
    if b and abs(right.strides(b)[1] or 0) * size > NEAR_STRIDE and rows > 2 * tile_rows:
        b = None

    epilogue = work_of(kernel.block) - depth * (1 + work_of(left.block) + work_of(right.block))
    tasks = ceil_div(
        task_count(batch.type.size * rows * max(columns, lanes) * (depth + 2 * epilogue)), batch.type.size
    )
    height, panels = _block_shape(rows, ceil_div(columns, panel), tile_rows, tasks, a is None, b is None)
    width = panels * panel

    task = Task(kernel)
    task.indices[batch], row_part, column_part = task.numbered(
        batch.type.size, ceil_div(rows, height), ceil_div(columns, width)
    )
    top, first = row_part * height, column_part * width
    rows_left, columns_left = top * -1 + rows, first * -1 + columns
    padded_height = ceil_div(height, tile_rows) * tile_rows
    block = task.local(dtype, padded_height * width)
    # Padded, so that the rows that a tile reads together fall in different cache sets.
    a_strides = (1, padded_height | 8) if left.is_contiguous_across else (stretch | 16, 1)
    a_copy = None if a else task.local(dtype, max(a_strides[0] * padded_height, a_strides[1] * stretch))
    b_copy = None if b else task.local(dtype, stretch * panel)
    if b_copy and columns % panel:
        with task.loop(stretch * panel, "vector") as place:
            task.store(task.literal(0, dtype), b_copy, place)
    task.copy_all(ops_of(kernel.block)[: ops_of(kernel.block).index(product)])

    def at(operand: _Operand, across: Index, along: Index) -> None:
        task.indices[operand.variable], task.indices[operand.depth] = across, along

    def address(operand: _Operand, load: LoadOp, across: Index, along: Index) -> Value:
        at(operand, across, along)
        return task.add(AddressOp(task.values[load.buffer], load.index.substitute(task.indices)))

    def copy(
        operand: _Operand, target: Value, strides: tuple[int, int], start: Index, count: int, limit: Index
    ) -> None:
        extents = [(count, limit), (stretch, depth_left)]
        inner = int(strides[0] != 1)  # the copy is written contiguously
        with task.loop(extents[1 - inner][0], None, extents[1 - inner][1]) as slow:
            with task.loop(extents[inner][0], "vector", extents[inner][1]) as fast:
                across, along = (slow, fast) if inner else (fast, slow)
                at(operand, start + across, done + along)
                task.copy_all(ops_of(operand.block)[:-1])
                task.store(
                    task.values[given(operand.block)[0]], target, across * strides[0] + along * strides[1]
                )

    def number(index: Index | int, most: int | None = None) -> Value:
        value = task.evaluate(Index(index) if isinstance(index, int) else index)
        return value if most is None else task.apply("minimum", value, task.evaluate(Index(most)))

    name = f"product_{dtype}_{tile_rows}x{vectors}x{lanes}"
    instance = f"MLG_PRODUCT({name}, {dtype}, {tile_rows}, {vectors}, {lanes})"
    with task.loop(ceil_div(depth, stretch)) as step:
        done = step * stretch
        depth_left = done * -1 + depth
        if a_copy:
            copy(left, a_copy, a_strides, top, height, rows_left)
        with task.loop(panels, limit=column_part * -panels + ceil_div(columns, panel)) as which:
            start = first + which * panel
            if b_copy:
                copy(right, b_copy, (1, panel), start, panel, start * -1 + columns)
            a_part = [address(left, a, top, done), *left.strides(a)] if a else [a_copy, *a_strides]
            b_part = [address(right, b, start, done), right.strides(b)[1]] if b else [b_copy, panel]
            arguments = [number(rows_left, height), number(depth_left, stretch), *a_part, *b_part]
            arguments += [task.add(AddressOp(block, which * panel)), width, number(step)]
            task.insert(
                RoutineOp(name, [number(x) if isinstance(x, int) else x for x in arguments], (), instance)
            )  # type: ignore[misc]

    with task.loop(height, limit=rows_left) as i, task.loop(min(width, columns), "vector", columns_left) as j:
        task.indices[left.variable], task.indices[right.variable] = top + i, first + j
        task.bind(product.value, task.load(block, i * width + j))
        task.copy_all(ops_of(kernel.block)[ops_of(kernel.block).index(product) + 1 :])
    task.finish("product")


def _register_tile(rows: int, columns: int, lanes: int, registers: int) -> tuple[int, int, int]:
    """Rows, vectors and lanes of the accumulators: the most that fit, wasting the fewest columns."""
    while lanes > 4 and 2 * columns <= lanes:
        lanes //= 2
    heights = {4: 6, 3: 8, 2: 8, 1: 8} if registers >= 32 else {2: 6, 1: 8}
    # A narrow tile loads more for each multiply.
    vectors = min(heights, key=lambda n: ceil_div(columns, n * lanes) * (n + 0.4))
    return ceil_div(rows, ceil_div(rows, heights[vectors])), vectors, lanes


def _block_shape(
    rows: int, panels: int, tile_rows: int, tasks: int, copies_left: bool, copies_right: bool
) -> tuple[int, int]:
    """The rows and panels of a task's block. A copied operand is copied again by each task that needs it."""
    across = min(panels, 4) if copies_left or not copies_right else 1
    tasks = min(tasks, 8) if copies_left or copies_right else tasks
    shortest = 96 if copies_right and tasks > 2 else 4 * tile_rows
    parts = max(
        ceil_div(rows, TALLEST_BLOCK // (2 if copies_left else 1)),
        min(ceil_div(tasks, ceil_div(panels, across)), rows // shortest),
    )
    while across > 1 and parts * ceil_div(panels, across) < tasks:
        across = ceil_div(across, 2)
    height = ceil_div(rows, parts)
    return (height if rows % parts == 0 else min(rows, ceil_div(height, tile_rows) * tile_rows)), across
