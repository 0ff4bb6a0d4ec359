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
from mlgraph.transforms.kernel.combiners import LONGEST_DOT
from mlgraph.transforms.kernel.extents import has_hints
from mlgraph.transforms.lower.cpu.operands import Parts, Stretch, Strides
from mlgraph.transforms.lower.cpu.prefetching import AHEAD
from mlgraph.transforms.lower.cpu.tasks import Task, ceil_div, task_count

COLUMNS = 4  # of the tile of sums, at most
MOST_COPIED = 1 << 16  # elements of the vectors, which a task keeps in its cache
SHORTEST, TALLEST = 64, 512  # rows of the matrix in a task. The least is for one that copies the vectors

# Costs, as measured on Zen 5, in the time that a register tile takes for one multiplication of vectors.
MULTIPLYING = 1.35  # here, where each takes more loads
FOLDING = 8  # to add up one vector's lanes
TURNING = 2  # to copy an element of vectors that lie across the depth, as in `x @ w`
WIDENING = 2  # for the register tiles to copy an element of a matrix of halves


class Dots:
    """The matrix is the operand with more rows or columns, and is put on the left."""

    def __init__(self, kernel: KernelOp, target: Target) -> None:
        self.kernel, parts = kernel, Parts.of(kernel)
        self.parts = parts.transposed if parts.right.extent > parts.left.extent else parts
        matrix, vectors = self.matrix, self.vectors = self.parts.left, self.parts.right
        self.dtype: str = parts.product.value.type.dtype
        self.depth: int = matrix.depth.type.size
        self.lanes = target.vector_bytes // item_size(self.dtype)
        passes = ceil_div(vectors.extent, COLUMNS)  # over each row of the matrix
        self.columns = ceil_div(vectors.extent, passes)
        self.rows = 4 if target.vector_registers >= 32 or self.columns < 3 else 2
        self.is_copied = vectors.is_widened or vectors.strides is None or vectors.strides.along != 1

        batches = kernel.domain[0].type.size
        tasks = ceil_div(task_count(batches * matrix.extent * self.depth * passes), batches)
        tasks = min(tasks, matrix.extent // SHORTEST) if self.is_copied else tasks
        shares = max(tasks, ceil_div(matrix.extent, TALLEST))
        self.height = ceil_div(matrix.extent, shares * self.rows) * self.rows
        self.width = passes * self.columns

    @property
    def is_quicker(self) -> bool:
        """Whether it can run, and takes less time for a row of the matrix than the register tiles would."""
        matrix, count, (steps, rest) = self.matrix, self.vectors.extent, divmod(self.depth, self.lanes)
        if has_hints(self.kernel.block):
            return False
        if self.lanes < 4 or rest or matrix.strides is None or matrix.strides.along != 1:
            return False
        if steps > LONGEST_DOT or count * self.depth > MOST_COPIED:
            return False
        turning = TURNING * count * self.depth / self.height if self.vectors.is_contiguous_across else 0
        in_tiles = self.depth * (ceil_div(count, self.lanes) + WIDENING * matrix.is_widened)
        return self.width * (MULTIPLYING * steps + FOLDING) + turning <= in_tiles

    def write(self) -> None:
        task, batch, matrix, vectors = Task(self.kernel), self.kernel.domain[0], self.matrix, self.vectors
        dtype, stored, depth, rows = self.dtype, matrix.element.type.dtype, self.depth, self.rows
        assert matrix.strides is not None
        task.indices[batch], part = task.numbered(batch.type.size, ceil_div(matrix.extent, self.height))
        top, every_vector = part * self.height, Stretch.of(vectors.variable, Index(), vectors.extent)
        task.copy_all(self.parts.before)
        if self.is_copied or vectors.strides is None:
            b, strides = task.local(dtype, vectors.extent * (depth | 16)), Strides(depth | 16, 1)
            vectors.copy(task, b, strides, every_vector, Stretch.of(vectors.depth, Index(), depth))
        else:
            b, strides = vectors.address(task, Index(), Index()), vectors.strides
        block = task.local(dtype, self.height * self.width)
        ahead = rows * ceil_div(AHEAD, rows * depth * item_size(stored))

        def numbers(*values: int) -> list[Scalar]:
            return [task.literal(each, "i64") for each in values]

        arguments = [
            *(task.at_most(self.height, Index(matrix.extent) - top), *numbers(vectors.extent, depth)),
            *(matrix.address(task, top, Index()), *numbers(matrix.strides.across, ahead)),
            *(b, *numbers(strides.across), block, *numbers(self.width)),
        ]
        name = f"dots_{stored}_{rows}x{self.columns}x{self.lanes}"
        instance = f"MLG_DOTS({name}, {dtype}, {stored}, {rows}, {self.columns}, {self.lanes})"
        task.insert(RoutineOp(name, arguments, (), instance))
        self.parts.finish(
            task, block, self.width, Stretch.of(matrix.variable, top, self.height), every_vector
        )
        task.finish("dots")
