"""The schedule for a few vectors times a matrix whose rows they run along, as in `x @ w.T` for a small batch.

A register tile would leave most lanes empty, and would have to copy the matrix if that is of halves. Here the
lanes run along the depth, so each element of the result is a dot product. The matrix is read once, where it
lies, and is widened in registers.
"""

from __future__ import annotations

from mlgraph.core.elements import item_size
from mlgraph.core.target import Target
from mlgraph.dialects.index import Index
from mlgraph.dialects.kernel import KernelOp, RoutineOp
from mlgraph.dialects.types import Scalar
from mlgraph.transforms.lower.cpu.operands import Parts, Strides
from mlgraph.transforms.lower.cpu.prefetching import AHEAD
from mlgraph.transforms.lower.cpu.tasks import Task, ceil_div, task_count

COLUMNS = 4  # of the tile of sums, at most
FOLDING = 8  # multiplications take as long as it does to add up one vector's lanes
MOST_COPIED = 1 << 16  # elements of the vectors, which a task keeps in its cache
MOST_ADDITIONS = 1024  # into one lane, as in any dot product
TALLEST = 512  # rows of the matrix in a task


def as_dots(kernel: KernelOp, target: Target) -> Parts | None:
    """With the matrix on the left, if this schedule is the quicker one."""
    parts = Parts.of(kernel)
    parts = parts.transposed if parts.right.extent > parts.left.extent else parts
    lanes = target.vector_bytes // item_size(parts.product.value.type.dtype)
    matrix, vectors = parts.left, parts.right.extent
    steps, rest = divmod(matrix.depth.type.size, lanes)
    if lanes < 4 or rest or matrix.strides is None or matrix.strides.along != 1:
        return None
    if steps > MOST_ADDITIONS or vectors * steps * lanes > MOST_COPIED:
        return None
    in_tiles = (
        steps * lanes * (ceil_div(vectors, lanes) + matrix.is_widened)
    )  # a copy costs a vector of columns
    return parts if vectors * (steps + FOLDING) <= in_tiles else None


def lower_dots(kernel: KernelOp, parts: Parts, target: Target) -> None:
    task, batch, matrix, vectors = Task(kernel), kernel.domain[0], parts.left, parts.right
    dtype, stored, depth = parts.product.value.type.dtype, matrix.element.type.dtype, matrix.depth.type.size
    assert matrix.strides is not None
    columns = ceil_div(vectors.extent, ceil_div(vectors.extent, COLUMNS))
    rows = 4 if target.vector_registers >= 32 or columns < 3 else 2
    lanes = target.vector_bytes // item_size(dtype)
    is_copied = vectors.is_widened or vectors.strides is None or vectors.strides.along != 1
    tasks = ceil_div(task_count(batch.type.size * matrix.extent * depth), batch.type.size)
    shares = max(min(tasks, matrix.extent // 64) if is_copied else tasks, ceil_div(matrix.extent, TALLEST))
    height = ceil_div(matrix.extent, shares * rows) * rows
    width = ceil_div(vectors.extent, columns) * columns

    task.indices[batch], part = task.numbered(batch.type.size, ceil_div(matrix.extent, height))
    top = part * height
    task.copy_all(parts.before)
    if is_copied or vectors.strides is None:
        b, strides = task.local(dtype, vectors.extent * (depth | 16)), Strides(depth | 16, 1)
        vectors.copy(task, b, strides, Index(), vectors.extent, Index(), depth)
    else:
        b, strides = vectors.address(task, Index(), Index()), vectors.strides
    block, ahead = task.local(dtype, height * width), rows * ceil_div(AHEAD, rows * depth * item_size(stored))

    def numbers(*values: int) -> list[Scalar]:
        return [task.literal(each, "i64") for each in values]

    arguments = [
        *(task.at_most(height, Index(matrix.extent) - top), *numbers(vectors.extent, depth)),
        *(matrix.address(task, top, Index()), *numbers(matrix.strides.across, ahead)),
        *(b, *numbers(strides.across), block, *numbers(width)),
    ]
    name = f"dots_{stored}_{rows}x{columns}x{lanes}"
    instance = f"MLG_DOTS({name}, {dtype}, {stored}, {rows}, {columns}, {lanes})"
    task.insert(RoutineOp(name, arguments, (), instance))
    parts.finish(task, block, width, top, height, Index())
    task.finish("dots")
