"""The plain schedule of attention on a GPU, which multiplies with ordinary arithmetic. See `gpu_block`.

Operands go through shared memory a few steps of depth at a time, and so do the weights, on their way into the
second product. Sums of diagonals take a kernel of their own, in which a block of threads owns a part of the
queries, a block at a time.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from mlgraph.core.elements import item_size
from mlgraph.core.target import Target
from mlgraph.dialects.gpu import WARP
from mlgraph.dialects.index import Index, flatten, unflatten
from mlgraph.dialects.kernel import AddressOp, KernelOp, RoutineOp
from mlgraph.dialects.types import Buffer, Scalar, Value
from mlgraph.transforms.implement.attention.gpu_block import BlockWriter, Tile, tiling_of
from mlgraph.transforms.implement.attention.problem import Attention, Diagonals, Product, Recipe, Tiling
from mlgraph.transforms.implement.attention.sweep import Sweep
from mlgraph.transforms.lower.gpu.product import PADDING, THREADS_ALONG_SIDE, Side
from mlgraph.transforms.lower.gpu.thread import ceil_div, power_of_two

WIDEST = 256  # head. A thread keeps its share of two such rows in registers
SIDE_BYTES = 256  # of a block's rows: 64 of f32
STAGED_BYTES = 17_000  # of the wider operand in shared memory
DEEPEST_STAGE = 32
TRANSPOSED_RUN = 8  # threads along a row. They load a whole sector, and a warp stores to different banks


def _sides(attention: Attention, owns_keys: bool) -> tuple[Side, Side]:
    """With few rows, a whole warp shares each."""
    owned, streamed = attention.owned_and_streamed(owns_keys)
    longest = SIDE_BYTES // item_size(attention.dtype)
    extent = min(longest, max(4, power_of_two(owned)))
    threads = THREADS_ALONG_SIDE if extent >= THREADS_ALONG_SIDE else WARP
    columns = min(longest * threads // THREADS_ALONG_SIDE, max(threads, power_of_two(streamed)))
    return Side(extent), Side(columns, threads)


def _tiling(attention: Attention, owns_keys: bool, target: Target) -> Tiling:
    rows, columns = _sides(attention, owns_keys)
    return tiling_of(attention, owns_keys, rows.extent, columns.extent, 4 * target.busy_blocks)


def forward_tiling(attention: Attention, target: Target) -> Tiling:
    return _tiling(attention, False, target)


def gradient_sweeps(attention: Attention, recipes: Sequence[Recipe], target: Target) -> list[Sweep]:
    per_key = [each for each in recipes if isinstance(each, Product) and each.is_per_key]
    diagonals = [each for each in recipes if isinstance(each, Diagonals)]
    per_query = [each for each in recipes if each not in (*per_key, *diagonals)]
    tiling = _tiling(attention, False, target)
    query_parts = min(
        ceil_div(attention.queries, tiling.queries), ceil_div(4 * target.busy_blocks, attention.batches)
    )
    sweeps = (
        Sweep(attention, tiling, per_query),
        Sweep(attention, _tiling(attention, True, target), per_key),
        Sweep(attention, tiling._replace(query_parts=query_parts), diagonals),
    )
    return [each for each in sweeps if each.recipes]


class _Writer(BlockWriter):
    def __init__(self, kernel: KernelOp, sweep: Sweep, widths: Sequence[int]) -> None:
        self._rows, self._columns = _sides(sweep.attention, sweep.owns_keys)
        self.row_share, self.row_threads = self._rows.share, self._columns.threads
        threads = self._rows.threads, self._columns.threads
        row_parts = sweep.tiling.query_parts if sweep.sums_diagonals else None
        super().__init__(kernel, sweep, math.prod(threads), row_parts)
        thread = self.builder
        self._y, self._x = thread.coordinates(thread.id, threads)

        staged = [self._columns, *map(self._side_for, widths)]
        largest = max(self._stage_depth(each) * (each.extent + PADDING) for each in staged)
        self._left = thread.shared(self.dtype, DEEPEST_STAGE * (self.rows + PADDING))
        self._right = thread.shared(self.dtype, largest)
        self._weights = thread.shared(self.dtype, self.columns * (self.rows + PADDING))

    def _side_for(self, width: int) -> Side:
        return Side(max(self.row_threads, power_of_two(width)), self.row_threads)

    def _stage_depth(self, side: Side) -> int:
        fitting = STAGED_BYTES // ((side.extent + PADDING) * item_size(self.dtype))
        return min(DEEPEST_STAGE, power_of_two(fitting + 1) // 2)

    def row(self, i: Index) -> Index:
        return self.top + self._rows.offset(self._y, i)

    def column(self, tile: Tile, j: Index) -> Index:
        return self._side_for(tile.columns).offset(self._x, j)

    def tile(self, width: int | None = None) -> Tile:
        side = self._side_for(width or self.columns)
        return Tile(self.registers(self.row_share * side.share, 0), side.extent, side.share)

    @contextmanager
    def streaming(self) -> Iterator[Index]:
        with self.own_blocks() as (first, is_live), self.builder.when(is_live):
            yield first

    @contextmanager
    def at_score(self, row: Index, column: Index, values: list[Scalar]) -> Iterator[Index]:
        with self.builder.inside((row, self.owned), (column, self.streamed), carrying=[values]):
            yield self.position(*(row, column)[:: self.order])

    def _stage(
        self, to: Buffer, strides: Sequence[int], matrix: Value, corner: Sequence[Index], shape: Sequence[int]
    ) -> None:
        """Copy a part of a matrix, with neighbouring threads along its rows. Beyond the matrix lie zeros."""
        thread, count = self.builder, math.prod(shape)
        run = shape[1] if strides[1] == 1 else min(shape[1], TRANSPOSED_RUN)
        with self.dealt(count, "unroll") as number:
            which, i, j = unflatten(number, (shape[1] // run, shape[0], run))
            j, value = which * run + j, [self.number(0)]
            point = corner[0] + i, corner[1] + j
            with thread.inside(*zip(point, matrix.type.shape[-2:]), carrying=[value]):
                value[0] = self.element(matrix, *point)
            thread.store(value[0], to, i * strides[0] + j * strides[1])

    def _multiply(self, left: Buffer, start: Index, sums: Tile, depth: int) -> None:
        thread, rows, columns = self.builder, self._rows, self._side_for(sums.columns)
        sizes = rows.extent, rows.share, columns.extent, columns.share, depth, PADDING
        a = thread.add(AddressOp(left, start + self._y * rows.run))
        b = thread.add(AddressOp(self._right, self._x * columns.run))
        thread.barrier()
        routine = f"mlg_multiply_tiles<{self.dtype}, {', '.join(map(str, sizes))}>"
        thread.insert(RoutineOp(routine, [a, b, sums.buffer]))
        thread.barrier()

    def scores(self, of_queries: Value, of_keys: Value, first: Index) -> Tile:
        left, right = (of_queries, of_keys)[:: self.order]
        sums, total = self.tile(), left.type.shape[-1]
        depth = min(self._stage_depth(self._columns), power_of_two(total))
        with self.builder.loop(ceil_div(total, depth)) as step:
            for to, matrix, start, extent in (
                (self._left, left, self.top, self.rows),
                (self._right, right, first, self.columns),
            ):
                self._stage(to, (1, extent + PADDING), matrix, (start, step * depth), (extent, depth))
            self._multiply(self._left, Index(), sums, depth)
        return sums

    def _share(self, weights: Tile) -> None:
        """Put a block in shared memory, column by column."""
        thread, pitch = self.builder, self.rows + PADDING
        with thread.loop(weights.share, "unroll") as j:
            run = [thread.load(weights.buffer, weights.at(Index(i), j)) for i in range(self.row_share)]
            thread.store_run(run, self._weights, self.column(weights, j) * pitch + self._y * self._rows.run)

    def accumulate(self, sums: Tile, weights: Tile, matrix: Value, first: Index) -> None:
        depth = min(self._stage_depth(self._side_for(sums.columns)), self.columns)
        self._share(weights)
        with self.builder.loop(self.columns // depth) as step:
            corner = first + step * depth, Index()
            self._stage(self._right, (sums.columns + PADDING, 1), matrix, corner, (depth, sums.columns))
            self._multiply(self._weights, step * (depth * (self.rows + PADDING)), sums, depth)

    def _add_diagonals(self, tile: Tile, result: Buffer, line: Index, first: Index) -> None:
        """A thread sums each. The barriers also keep two blocks from adding to one sum at once."""
        thread, a, rows, columns = self.builder, self.attention, self.rows, self.columns
        self._share(tile)
        thread.barrier()
        with self.dealt(rows + columns - 1) as number:
            offset, total = number - (rows - 1), [self.number(0)]
            with (
                thread.loop(rows, carrying=[total]) as i,
                thread.inside((offset + i, columns), carrying=[total]),
            ):
                place = thread.named(offset + i, columns) * (rows + PADDING) + i
                total[0] = thread.apply("add", total[0], thread.load(self._weights, place))
            diagonal = first - self.top + offset + (a.queries - 1)
            with thread.inside((diagonal, a.diagonals)):
                self.update("add", result, line + thread.named(diagonal, a.diagonals), total[0])
        thread.barrier()

    def write_diagonals(self) -> None:
        thread, a, tiling, query_part = self.builder, self.attention, self.tiling, self.block
        line = flatten([query_part, self.part, self.batch], (0, tiling.key_parts, a.batches)) * a.diagonals
        with self.dealt(a.diagonals) as number:
            for result in self.results:
                thread.store(self.number(0), result, line + number)
        with self.blocks_of(query_part, tiling.query_parts, self.row_blocks) as block:
            self.block = block
            with self.streaming() as first:
                tiles = self.terms_from(first)
                for diagonals, result in self.results_for(Diagonals):
                    self._add_diagonals(tiles[diagonals.term], result, line, first)
        thread.finish("attention")


def write_forward(kernel: KernelOp, sweep: Sweep, target: Target) -> None:
    _Writer(kernel, sweep, [sweep.attention.width]).write_forward()


def write_gradient(kernel: KernelOp, sweep: Sweep, target: Target) -> None:
    writer = _Writer(kernel, sweep, [each.width for each in sweep.products])
    if sweep.sums_diagonals:
        writer.write_diagonals()
    else:
        writer.write_gradient()
