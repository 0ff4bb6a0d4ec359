"""The blocks that a CPU task keeps in locals: how it fills them, and how it multiplies them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

from mlgraph.core.elements import item_size
from mlgraph.core.target import Target
from mlgraph.dialects.index import Index
from mlgraph.dialects.kernel import AddressOp, InsideOp, KernelOp, RoutineOp
from mlgraph.dialects.tensor.padding import Axes
from mlgraph.dialects.types import Buffer, Scalar, Value
from mlgraph.transforms.implement.attention.sweep import Sweep, SweepWriter
from mlgraph.transforms.kernel.extents import Count
from mlgraph.transforms.lower.cpu.product import register_tile
from mlgraph.transforms.lower.cpu.tasks import Task, ceil_div
from mlgraph.transforms.lower.cpu.workarounds import work_around_gcc


class Matrix(NamedTuple):
    """In a local, with room for whole register tiles."""

    buffer: Buffer
    rows: int
    columns: int
    pitch: int
    stride: int  # from one to the next, if the local holds several
    start: Index = Index()

    def at(self, row: Index, column: Index) -> Index:
        return self.start + row * self.pitch + column

    def layer(self, number: Index) -> Matrix:
        return self._replace(start=number * self.stride)


class Span(NamedTuple):
    """A block of an axis."""

    start: Index
    size: int
    total: int  # of the axis
    extent: Index | None = None  # which may end before that at run time

    @property
    def left(self) -> Index:
        return (self.extent or Index(self.total)) - self.start

    @property
    def varies(self) -> bool:
        return bool(self.extent and self.extent.terms)

    @staticmethod
    def whole(size: int) -> Span:
        return Span(Index(), size, size)


class TileWriter(SweepWriter[Task]):
    def __init__(self, kernel: KernelOp, sweep: Sweep, target: Target) -> None:
        super().__init__(Task(kernel), kernel, sweep)
        self._kernel, self._target = kernel, target
        self.lanes = target.vector_bytes // item_size(self.dtype)
        self.query_blocks = ceil_div(self.attention.queries, self.tiling.queries)
        self.key_blocks = ceil_div(self.attention.keys, self.tiling.keys)

    @contextmanager
    def own_task(self, *counts: int) -> Iterator[list[Index]]:
        """Makes a task for each batch and each point of a grid. That of a batch of padding does nothing."""
        task, a = self.builder, self.attention
        self.batch, *point = task.numbered(a.batches, *counts)
        frame, stops = (a.batches, a.queries, a.keys), [Count(task, a.queries), Count(task, a.keys)]
        with ExitStack() as guards:
            for axis in range(3) if self.sweep.skips_padding else ():
                for extent in Axes(frame, frame[axis : axis + 1], {axis: 0}).moved(a.extents):
                    size = task.load(self._buffers[extent.size], Index())
                    if axis == 0:
                        guards.enter_context(
                            task.when(task.add(InsideOp(size, extent.coordinate(self.batch), 1)))
                        )
                    elif extent.stride * extent.bound == frame[axis]:
                        stop = Count(task, size, extent.bound).at_least(0) * extent.stride
                        stops[axis - 1] = stop.at_most(stops[axis - 1])
                    else:
                        continue
                    self.kept_to.append((axis, extent))
            self._stops = [each.index() for each in stops]
            self.needed_blocks = [each.over(size).index() for each, size in zip(stops, self.tiling)]
            yield point

    def finish(self) -> None:
        self.builder.finish("attention")
        work_around_gcc(self._kernel.block)

    def queries(self, block: Index) -> Span:
        return Span(block * self.tiling.queries, self.tiling.queries, self.attention.queries, self._stops[0])

    def keys(self, block: Index) -> Span:
        return Span(block * self.tiling.keys, self.tiling.keys, self.attention.keys, self._stops[1])

    @contextmanager
    def along(self, span: Span, mode: str | None = None) -> Iterator[Index]:
        with self.builder.loop(span.size, mode, span.left) as offset:
            yield offset

    @contextmanager
    def over(self, rows: Span, columns: Span) -> Iterator[tuple[Index, Index]]:
        with self.along(rows) as i, self.along(columns, "vector") as j:
            yield i, j

    def _tile(self, rows: int, columns: int) -> tuple[int, int, int]:
        return register_tile(rows, columns, self.lanes, self._target.vector_registers)

    def matrix(self, rows: int, columns: int, layers: int = 1) -> Matrix:
        tile_rows, vectors, lanes = self._tile(rows, columns)
        panels = ceil_div(columns, vectors * lanes)
        pitch = (panels * vectors + (panels > 1)) * lanes  # padded, so that a panel falls in all cache sets
        stride = ceil_div(rows, tile_rows) * tile_rows * pitch
        return Matrix(self.builder.local(self.dtype, layers * stride), rows, columns, pitch, stride)

    def operand(self, rows: int, columns: int) -> Matrix:
        """Stray bits beside its columns could be subnormal, and so slow."""
        matrix = self.matrix(rows, columns)
        self.fill(matrix.buffer, 0)
        return matrix

    def fill(self, buffer: Buffer, number: float, limit: Index | None = None) -> None:
        with self.builder.loop(buffer.type.size, "vector", limit) as place:
            self.builder.store(self.number(number), buffer, place)

    def copy(self, source: Value | None, rows: Span, to: Matrix) -> None:
        with self.over(rows, Span.whole(to.columns)) as (i, j):
            self.builder.store(self.element(source, rows.start + i, j), to.buffer, to.at(i, j))

    def transpose(self, source: Value, rows: Span, to: Matrix) -> None:
        """A few columns at a time, packed close, since the C compiler takes short strides by shuffles."""
        task, count = self.builder, math.gcd(to.rows, self.lanes)
        packed = task.local(self.dtype, rows.size * count)
        with task.loop(to.rows // count) as step:
            with self.over(rows, Span.whole(count)) as (i, j):
                task.store(self.element(source, rows.start + i, step * count + j), packed, i * count + j)
            with self.along(rows, "vector") as i:
                for n in range(count):
                    task.store(task.load(packed, i * count + n), to.buffer, to.at(step * count + n, i))

    def in_place(self, source: Value, rows: Span, user: Matrix) -> Matrix | None:
        """The rows where they lie, if the routine can read its panels there."""
        _, vectors, lanes = self._tile(user.rows, user.columns)
        if user.columns % (vectors * lanes) or not (found := self.rows_in_memory(source, rows.start)):
            return None
        buffer, start, pitch = found
        return Matrix(buffer, rows.size, user.columns, pitch, 0, start)

    def multiply(
        self, c: Matrix, a: Matrix, b: Matrix, rows: Span, depth: Span, adds: bool = False,
        transposes: bool = False, columns: Span | None = None,
    ) -> None:  # fmt: skip
        """`c = a b`, or with `a` transposed, or added to `c`. `columns` may say that not all are needed."""
        task, (tile_rows, vectors, lanes) = self.builder, self._tile(c.rows, c.columns)
        name = f"product_{self.dtype}_{tile_rows}x{vectors}x{lanes}"
        instance = f"MLG_PRODUCT({name}, {self.dtype}, {tile_rows}, {vectors}, {lanes})"
        a_strides = (1, a.pitch) if transposes else (a.pitch, 1)
        needed = (
            Count.of(task, columns.left).over(vectors * lanes).index() if columns and columns.varies else None
        )
        with task.loop(ceil_div(c.columns, vectors * lanes), limit=needed) as panel:
            first = panel * (vectors * lanes)
            arguments = [task.at_most(each.size, each.left) for each in (rows, depth)]
            for matrix, column, numbers in (
                (a, Index(), a_strides),
                (b, first, [b.pitch]),
                (c, first, [c.pitch, adds]),
            ):
                arguments.append(task.add(AddressOp(matrix.buffer, matrix.at(Index(), column))))
                arguments += [task.literal(each, "i64") for each in numbers]
            task.insert(RoutineOp(name, arguments, (), instance))

    def combined(self, fn: str, buffer: Buffer, places: Sequence[Index]) -> Scalar:
        """In halves, so that no step waits for the one before."""
        terms = [self.builder.load(buffer, each) for each in places]
        while len(terms) > 1:
            half = len(terms) // 2
            terms = [*map(partial(self.builder.apply, fn), terms[:half], terms[half:]), *terms[2 * half :]]
        return terms[0]
