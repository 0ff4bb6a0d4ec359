"""Attention on a GPU. A block of threads owns some rows, and the blocks of the other axis stream past it.

Each thread has a small tile of the scores in registers, and a tile of each result. Operands go through shared
memory a few steps of depth at a time, and so do the weights, on their way into the second product. The
threads of one row are neighbours in a warp, so they agree on its maximum by shuffles.

Forwards the rows are queries. The gradient takes two kernels, one that owns queries and one that owns keys.
That computes the scores twice, but needs no atomic addition, so the bits are the same in every run.
Sums of diagonals take a third, in which a block of threads owns a part of the queries, a block at a time.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from mlgraph.core.elements import item_size
from mlgraph.core.target import Target
from mlgraph.dialects.gpu import WARP, ShuffleOp
from mlgraph.dialects.index import Index, flatten, unflatten
from mlgraph.dialects.kernel import AddressOp, KernelOp, RoutineOp
from mlgraph.dialects.types import Buffer, Scalar, Value
from mlgraph.transforms.implement.attention.problem import (
    Attention,
    Diagonals,
    Product,
    Recipe,
    Tiling,
    Whole,
)
from mlgraph.transforms.implement.attention.sweep import Sweep, SweepWriter
from mlgraph.transforms.lower.gpu.product import PADDING, THREADS_ALONG_SIDE, Side
from mlgraph.transforms.lower.gpu.thread import Thread, ceil_div, power_of_two

WIDEST = 256  # head. A thread keeps its share of two such rows in registers
SIDE_BYTES = 256  # of a block's rows: 64 of f32
STAGED_BYTES = 17_000  # of the wider operand in shared memory
DEEPEST_STAGE = 32
TRANSPOSED_RUN = 8  # threads along a row. They load a whole sector, and a warp stores to different banks


def _sides(owned: int, streamed: int, dtype: str) -> tuple[Side, Side]:
    """With few rows, a whole warp shares each."""
    longest = SIDE_BYTES // item_size(dtype)
    extent = min(longest, max(4, power_of_two(owned)))
    threads = THREADS_ALONG_SIDE if extent >= THREADS_ALONG_SIDE else WARP
    columns = min(longest * threads // THREADS_ALONG_SIDE, max(threads, power_of_two(streamed)))
    return Side(extent), Side(columns, threads)


def _tiling(attention: Attention, owns_keys: bool, target: Target) -> Tiling:
    owned, streamed = (attention.queries, attention.keys)[:: -1 if owns_keys else 1]
    rows, columns = _sides(owned, streamed, attention.dtype)
    blocks = attention.batches * ceil_div(owned, rows.extent)
    parts = max(1, min(4 * target.busy_blocks // blocks, streamed // (2 * columns.extent)))
    if owns_keys:
        return Tiling(columns.extent, rows.extent, query_parts=parts)
    return Tiling(rows.extent, columns.extent, key_parts=parts)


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


def _sums_diagonals(sweep: Sweep) -> bool:
    return any(isinstance(each, Diagonals) for each in sweep.recipes)


class _Tile(NamedTuple):
    """A thread's registers: its share of the block's rows, by its share of some columns."""

    buffer: Buffer
    columns: Side

    def at(self, row: Index, column: Index) -> Index:
        return row * self.columns.share + column


class _Writer(SweepWriter[Thread]):
    def __init__(self, kernel: KernelOp, sweep: Sweep, widths: Sequence[int]) -> None:
        a, tiling = sweep.attention, sweep.tiling
        self.owns_keys = any(each.is_per_key for each in sweep.products)
        self._order = -1 if self.owns_keys else 1  # from queries and keys to rows and columns, and back
        self.owned, self.streamed = (a.queries, a.keys)[:: self._order]
        self.rows, self.columns = _sides(self.owned, self.streamed, a.dtype)
        row_parts, self.parts = (tiling.query_parts, tiling.key_parts)[:: self._order]
        self.row_blocks = ceil_div(self.owned, self.rows.extent)
        counts = a.batches, row_parts if _sums_diagonals(sweep) else self.row_blocks, self.parts
        threads = self.rows.threads, self.columns.threads
        super().__init__(thread := Thread(kernel, math.prod(counts), math.prod(threads)), kernel, sweep)
        self.batch, self.block, self.part = thread.coordinates(thread.block_id, counts)
        self.y, self.x = thread.coordinates(thread.id, threads)

        staged = [self.columns, *map(self._side_for, widths)]
        largest = max(self._stage_depth(each) * (each.extent + PADDING) for each in staged)
        self._left = thread.shared(self.dtype, DEEPEST_STAGE * (self.rows.extent + PADDING))
        self._right = thread.shared(self.dtype, largest)
        self._weights = thread.shared(self.dtype, self.columns.extent * (self.rows.extent + PADDING))

    @property
    def top(self) -> Index:
        return self.block * self.rows.extent

    def _side_for(self, width: int) -> Side:
        return Side(max(self.columns.threads, power_of_two(width)), self.columns.threads)

    def _stage_depth(self, side: Side) -> int:
        fitting = STAGED_BYTES // ((side.extent + PADDING) * item_size(self.dtype))
        return min(DEEPEST_STAGE, power_of_two(fitting + 1) // 2)

    def registers(self, count: int, number: float) -> Buffer:
        buffer = self.builder.local(self.dtype, count)
        with self.builder.loop(count, "unroll") as place:
            self.builder.store(self.number(number), buffer, place)
        return buffer

    def tile(self, width: int | None = None) -> _Tile:
        side = self._side_for(width) if width else self.columns
        return _Tile(self.registers(self.rows.share * side.share, 0), side)

    @contextmanager
    def streaming(self) -> Iterator[tuple[Index, Scalar]]:
        """Loop over this part's blocks of columns: where each starts, and whether it is live."""
        with self.blocks_of(self.part, self.parts, ceil_div(self.streamed, self.columns.extent)) as block:
            yield block * self.columns.extent, self.is_live(*(self.block, block)[:: self._order])

    @contextmanager
    def at_score(self, i: Index, j: Index, first: Index, values: list[Scalar]) -> Iterator[Index]:
        """Only where an element of the thread's tile is a real score, whose position this gives."""
        row, column = self.top + self.rows.offset(self.y, i), first + self.columns.offset(self.x, j)
        with self.builder.inside((row, self.owned), (column, self.streamed), carrying=[values]):
            yield self.position(*(row, column)[:: self._order])

    @contextmanager
    def each_score(self, first: Index) -> Iterator[tuple[Index, Index]]:
        """Loop over the thread's real scores: the register of each, and its position."""
        thread, count = self.builder, self.columns.share
        with (
            thread.loop(self.rows.share, "unroll") as i,
            thread.loop(count, "unroll") as j,
            self.at_score(i, j, first, []) as position,
        ):
            yield i * count + j, position

    def _stage(
        self, to: Buffer, strides: Sequence[int], matrix: Value | None, corner: Sequence[Index],
        shape: Sequence[int],
    ) -> None:  # fmt: skip
        """Copy a part of a matrix, with neighbouring threads along its rows. Beyond the matrix lie zeros."""
        thread, count = self.builder, math.prod(shape)
        run = shape[1] if strides[1] == 1 else min(shape[1], TRANSPOSED_RUN)
        sizes = matrix.type.shape[-2:] if matrix else (self.streamed, 1)
        with self.dealt(count, "unroll") as number:
            which, i, j = unflatten(number, (shape[1] // run, shape[0], run))
            j, value = which * run + j, [self.number(0)]
            point = corner[0] + i, corner[1] + j
            with thread.inside(*zip(point, sizes), carrying=[value]):
                value[0] = self.element(matrix, *point)
            thread.store(value[0], to, i * strides[0] + j * strides[1])

    def _multiply(self, left: Buffer, start: Index, sums: _Tile, depth: int) -> None:
        thread, rows, columns = self.builder, self.rows, sums.columns
        sizes = rows.extent, rows.share, columns.extent, columns.share, depth, PADDING
        a = thread.add(AddressOp(left, start + self.y * rows.run))
        b = thread.add(AddressOp(self._right, self.x * columns.run))
        thread.barrier()
        routine = f"mlg_multiply_tiles<{self.dtype}, {', '.join(map(str, sizes))}>"
        thread.insert(RoutineOp(routine, [a, b, sums.buffer]))
        thread.barrier()

    def scores(self, of_queries: Value, of_keys: Value, first: Index) -> _Tile:
        """The products of the block's rows of one matrix with some rows of the other."""
        left, right = (of_queries, of_keys)[:: self._order]
        sums, total = self.tile(), left.type.shape[-1]
        depth = min(self._stage_depth(self.columns), power_of_two(total))
        with self.builder.loop(ceil_div(total, depth)) as step:
            for to, matrix, start, side in (
                (self._left, left, self.top, self.rows),
                (self._right, right, first, self.columns),
            ):
                self._stage(
                    to, (1, side.extent + PADDING), matrix, (start, step * depth), (side.extent, depth)
                )
            self._multiply(self._left, Index(), sums, depth)
        return sums

    def terms_from(self, first: Index) -> dict[int, _Tile]:
        """The gradient's terms for a block. Those that are wanted whole are stored too."""
        a, thread = self.attention, self.builder
        products = self.scores(a.q, a.k, first), self.scores(a.d_output, a.v, first)
        tiles = {number: self.tile() for number in self.sweep.terms}
        with self.each_score(first) as (place, position):
            terms = self.terms([thread.load(each.buffer, place) for each in products], position)
            for number, tile in tiles.items():
                thread.store(terms[number], tile.buffer, place)
            for whole, result in self.results_for(Whole):
                thread.store(terms[whole.term], result, position)
        return tiles

    def _share(self, weights: _Tile) -> None:
        """Put a block in shared memory, column by column."""
        thread, rows, pitch = self.builder, self.rows, self.rows.extent + PADDING
        with thread.loop(self.columns.share, "unroll") as j:
            run = [thread.load(weights.buffer, weights.at(Index(i), j)) for i in range(rows.share)]
            thread.store_run(run, self._weights, self.columns.offset(self.x, j) * pitch + self.y * rows.run)

    @contextmanager
    def dealt(self, count: int, mode: str | None = None) -> Iterator[Index]:
        """Loop over this thread's share of a range."""
        thread = self.builder
        with thread.loop(ceil_div(count, thread.threads), mode) as trip:
            number = trip * thread.threads + thread.id
            with thread.inside((number, count)):
                yield number

    def add_diagonals(self, tile: _Tile, result: Buffer, line: Index, first: Index) -> None:
        """A thread sums each. The barriers also keep two blocks from adding to one sum at once."""
        thread, a, rows, columns = self.builder, self.attention, self.rows.extent, self.columns.extent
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

    def accumulate(self, sums: _Tile, weights: _Tile, matrix: Value | None, first: Index) -> None:
        """Add the product of a block of weights with the rows of a matrix that it is for."""
        thread, rows, extent = self.builder, self.rows, sums.columns.extent
        pitch, depth = rows.extent + PADDING, min(self._stage_depth(sums.columns), self.columns.extent)
        self._share(weights)
        with thread.loop(self.columns.extent // depth) as step:
            corner = first + step * depth, Index()
            self._stage(self._right, (extent + PADDING, 1), matrix, corner, (depth, extent))
            self._multiply(self._weights, step * (depth * pitch), sums, depth)

    def across_row(self, fn: str, x: Scalar) -> Scalar:
        for bit in range(self.columns.threads.bit_length() - 1):
            x = self.builder.apply(fn, x, self.builder.add(ShuffleOp(x, 1 << bit)))
        return x

    def write_out(self, value: Scalar, result: Buffer, i: Index, column: Index, width: int) -> None:
        row = self.top + self.rows.offset(self.y, i)
        with self.builder.inside((row, self.owned), (column, width)):
            shape = self.parts, self.attention.batches, self.owned, width
            self.builder.store(value, result, flatten([self.part, self.batch, row, column], shape))

    def write_tile(self, tile: _Tile, result: Buffer, width: int) -> None:
        thread = self.builder
        with thread.loop(self.rows.share, "unroll") as i, thread.loop(tile.columns.share, "unroll") as j:
            self.write_out(
                thread.load(tile.buffer, tile.at(i, j)), result, i, tile.columns.offset(self.x, j), width
            )

    def update(self, fn: str, buffer: Buffer, place: Index, x: Scalar) -> None:
        self.builder.store(self.builder.apply(fn, self.builder.load(buffer, place), x), buffer, place)


def write_forward(kernel: KernelOp, sweep: Sweep, target: Target) -> None:
    a = sweep.attention
    writer = _Writer(kernel, sweep, [a.width])
    thread, share = writer.builder, writer.rows.share
    output, tops = writer.tile(a.width), writer.registers(share, -math.inf if a.is_shifted else 0)
    sums = [writer.registers(share, 0) for _ in writer.results[2:]]  # of this thread's keys alone
    with writer.streaming() as (first, is_live), thread.when(is_live):
        scores = writer.scores(a.q, a.k, first)
        with thread.loop(share, "unroll") as i:
            _weigh_row(writer, scores, i, first, tops, sums, output)
        writer.accumulate(output, scores, a.v, first)
    writer.write_tile(output, writer.results[0], a.width)
    with thread.loop(share, "unroll") as i:
        totals = [thread.load(tops, i), *(writer.across_row("add", thread.load(each, i)) for each in sums)]
        for total, result in zip(totals, writer.results[1:]):
            writer.write_out(total, result, i, writer.x, 1)
    thread.finish("attention")


def _weigh_row(
    writer: _Writer,
    scores: _Tile,
    i: Index,
    first: Index,
    tops: Buffer,
    sums: Sequence[Buffer],
    output: _Tile,
) -> None:
    """Turn a row's scores into weights, and bring all that is summed so far to the new maximum."""
    thread, count = writer.builder, writer.columns.share
    top = [old := thread.load(tops, i)]
    with thread.loop(count, "unroll", carrying=[top]) as j:
        logit = [writer.number(-math.inf)]
        with writer.at_score(i, j, first, logit) as position:
            logit[0] = writer.logit(thread.load(scores.buffer, scores.at(i, j)), position)
        thread.store(logit[0], scores.buffer, scores.at(i, j))
        top[0] = thread.apply("maximum", top[0], logit[0])
    new = writer.across_row("maximum", top[0]) if writer.attention.is_shifted else old
    thread.store(new, tops, i)
    shift = writer.shift_for(new)
    scale = writer.exponential(old, shift)
    for each in sums:
        writer.update("multiply", each, i, scale)
    with thread.loop(output.columns.share, "unroll") as j:
        writer.update("multiply", output.buffer, output.at(i, j), scale)
    with thread.loop(count, "unroll") as j:
        weights = [writer.number(0)] * (1 + len(sums))
        with writer.at_score(i, j, first, weights) as position:
            weights[:] = writer.weights(thread.load(scores.buffer, scores.at(i, j)), shift, position)
        thread.store(weights[0], scores.buffer, scores.at(i, j))
        for each, term in zip(sums, weights[1:]):
            writer.update("add", each, i, term)


def write_gradient(kernel: KernelOp, sweep: Sweep, target: Target) -> None:
    writer = _Writer(kernel, sweep, [each.width for each in sweep.products])
    (_write_diagonals if _sums_diagonals(sweep) else _write_products)(writer)
    writer.builder.finish("attention")


def _write_products(writer: _Writer) -> None:
    thread, products = writer.builder, writer.results_for(Product)
    totals = [writer.tile(product.width) for product, _ in products]
    with writer.streaming() as (first, condition):
        for is_live in thread.branch(condition):
            if not is_live:
                for _, result in writer.results_for(Whole):
                    with writer.each_score(first) as (_, position):
                        thread.store(writer.number(0), result, position)
                continue
            tiles = writer.terms_from(first)
            for (product, _), total in zip(products, totals):
                writer.accumulate(total, tiles[product.term], product.operand, first)
    for (product, result), total in zip(products, totals):
        writer.write_tile(total, result, product.width)


def _write_diagonals(writer: _Writer) -> None:
    thread, a, tiling, query_part = writer.builder, writer.attention, writer.tiling, writer.block
    line = flatten([query_part, writer.part, writer.batch], (0, tiling.key_parts, a.batches)) * a.diagonals
    with writer.dealt(a.diagonals) as number:
        for result in writer.results:
            thread.store(writer.number(0), result, line + number)
    with writer.blocks_of(query_part, tiling.query_parts, writer.row_blocks) as block:
        writer.block = block
        with writer.streaming() as (first, is_live), thread.when(is_live):
            tiles = writer.terms_from(first)
            for diagonals, result in writer.results_for(Diagonals):
                writer.add_diagonals(tiles[diagonals.term], result, line, first)
