"""Attention on a GPU. A block of threads owns some rows, and the blocks of the other axis stream past it.

Each thread has a small tile of the scores in registers, and a tile of each result. The threads of one row are
neighbours in a warp, so they agree on its maximum by shuffles. How the tiles lie, and how they are
multiplied, is left to `gpu` and `tensor_cores`.

Forwards the rows are queries. The gradient takes two kernels, one that owns queries and one that owns keys.
That computes the scores twice, but needs no atomic addition, so the bits are the same in every run.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

from mlgraph.dialects.gpu import ShuffleOp
from mlgraph.dialects.index import Index, flatten, unflatten
from mlgraph.dialects.kernel import KernelOp
from mlgraph.dialects.tensor.padding import Axes
from mlgraph.dialects.types import Buffer, Scalar, Value
from mlgraph.transforms.implement.attention.problem import Attention, Product, Tiling, Whole
from mlgraph.transforms.implement.attention.sweep import Sweep, SweepWriter
from mlgraph.transforms.kernel.extents import Count
from mlgraph.transforms.lower.gpu.extents import any_of, may_be_inside
from mlgraph.transforms.lower.gpu.thread import Thread, ceil_div


def tiling_of(attention: Attention, owns_keys: bool, rows: int, columns: int, wanted: int) -> Tiling:
    """The streamed axis is dealt into parts, if there would be fewer blocks of threads than wanted."""
    owned, streamed = attention.owned_and_streamed(owns_keys)
    parts = max(1, min(wanted // (attention.batches * ceil_div(owned, rows)), streamed // (2 * columns)))
    return Tiling(columns, rows, query_parts=parts) if owns_keys else Tiling(rows, columns, key_parts=parts)


class Tile(NamedTuple):
    """A thread's registers: its share of the block's rows, by its share of some columns."""

    buffer: Buffer
    columns: int
    share: int  # of the columns

    def at(self, row: Index, column: Index) -> Index:
        return row * self.share + column


class BlockWriter(SweepWriter[Thread], ABC):
    row_share: int  # the rows of a thread
    row_threads: int  # the threads of a row
    run = 1  # neighbouring columns that a thread stores at once
    starts_with_last = False  # block of queries, which has most to do under a causal mask

    def __init__(self, kernel: KernelOp, sweep: Sweep, threads: int, row_parts: int | None = None) -> None:
        """A block of threads has one block of rows, unless those are dealt into parts."""
        a, tiling = sweep.attention, sweep.tiling
        self.order = -1 if sweep.owns_keys else 1  # from queries and keys to rows and columns, and back
        self.owned, self.streamed = a.owned_and_streamed(sweep.owns_keys)
        self.rows, self.columns = (tiling.queries, tiling.keys)[:: self.order]
        self.parts = tiling.query_parts if sweep.owns_keys else tiling.key_parts
        self.row_blocks = ceil_div(self.owned, self.rows)
        counts = a.batches, row_parts or self.row_blocks, self.parts
        super().__init__(thread := Thread(kernel, math.prod(counts), threads), kernel, sweep)
        self.batch, self.block, self.part = thread.coordinates(thread.block_id, counts)
        if self.starts_with_last and not sweep.owns_keys:
            self.block = Index(self.row_blocks - 1) - self.block
        self.column_blocks = ceil_div(self.streamed, self.columns)
        self.needed_blocks = self._skip_padding() if sweep.skips_padding else Index(self.column_blocks)

    def _skip_padding(self) -> Index:
        """A block of threads leaves if its rows are padding. Gives the number of blocks that must stream."""
        thread, a = self.builder, self.attention
        frame, needed = (a.batches, a.queries, a.keys), Count(thread, self.streamed)
        own = {0: self.batch, 1 + self.sweep.owns_keys: self.top + any_of(self.rows)}
        for axis, length in enumerate(frame):
            for extent in Axes(frame, (length,), {axis: 0}).moved(a.extents):
                size = thread.load(self._buffers[extent.size], Index())
                if axis in own:
                    thread.leave_unless(may_be_inside(thread, size, extent.coordinate(own[axis])))
                elif extent.stride * extent.bound == length:
                    needed = (Count(thread, size, extent.bound).at_least(0) * extent.stride).at_most(needed)
                if axis == 0:
                    self.kept_to.append((axis, extent))
        return needed.over(self.columns).index()

    @abstractmethod
    def row(self, i: Index) -> Index:
        """Where one of a thread's rows lies among all."""

    @abstractmethod
    def column(self, tile: Tile, j: Index) -> Index:
        """Where one of a thread's columns lies in a tile."""

    @abstractmethod
    def tile(self, width: int | None = None) -> Tile:
        """Zeros, for a result of this width or else for scores."""

    @abstractmethod
    def streaming(self) -> AbstractContextManager[Index]:
        """Loop over this part's live tiles of scores: the column where each starts."""

    @abstractmethod
    def scores(self, of_queries: Value, of_keys: Value, first: Index) -> Tile:
        """The products of the block's rows of one matrix with some rows of the other."""

    @abstractmethod
    def accumulate(self, sums: Tile, weights: Tile, matrix: Value, first: Index) -> None:
        """Add the product of a tile of weights with the rows of a matrix that it is for."""

    @abstractmethod
    def at_score(self, row: Index, column: Index, values: list[Scalar]) -> AbstractContextManager[Index]:
        """Gives a position. What the code inside assigns to `values` counts if the column is a real one."""

    @property
    def top(self) -> Index:
        return self.block * self.rows

    def registers(self, count: int, number: float) -> Buffer:
        buffer = self.builder.local(self.dtype, count)
        with self.builder.loop(count, "unroll") as place:
            self.builder.store(self.number(number), buffer, place)
        return buffer

    def update(self, fn: str, buffer: Buffer, place: Index, x: Scalar) -> None:
        self.builder.store(self.builder.apply(fn, self.builder.load(buffer, place), x), buffer, place)

    @contextmanager
    def dealt(self, count: int, mode: str | None = None) -> Iterator[Index]:
        """Loop over this thread's share of a range."""
        thread = self.builder
        with thread.loop(ceil_div(count, thread.threads), mode) as trip:
            number = trip * thread.threads + thread.id
            with thread.inside((number, count)):
                yield number

    @contextmanager
    def each_element(self, tile: Tile) -> Iterator[tuple[Index, Index]]:
        with self.builder.loop(self.row_share, "unroll") as i, self.builder.loop(tile.share, "unroll") as j:
            yield i, j

    @contextmanager
    def own_blocks(self) -> Iterator[tuple[Index, Scalar]]:
        """Loop over this part's blocks of columns: where each starts, and whether it is live."""
        with self.blocks_of(self.part, self.parts, self.column_blocks, self.needed_blocks) as block:
            yield block * self.columns, self.is_live(*(self.block, block)[:: self.order])

    def _across_row(self, fn: str, x: Scalar) -> Scalar:
        for bit in range(self.row_threads.bit_length() - 1):
            x = self.on_scores(fn, x, self.builder.add(ShuffleOp(x, 1 << bit)))
        return x

    def _write_run(
        self, values: Sequence[Scalar], result: Buffer, i: Index, column: Index, width: int
    ) -> None:
        thread, row = self.builder, self.row(i)
        with thread.inside((row, self.owned), (column, width)):
            shape = self.parts, self.attention.batches, self.owned, width
            values = [thread.convert(each, result.type.dtype) for each in values]
            thread.store_run(values, result, flatten([self.part, self.batch, row, column], shape))

    def _write_tile(self, tile: Tile, result: Buffer, width: int) -> None:
        thread = self.builder
        with thread.loop(self.row_share, "unroll") as i, thread.loop(tile.share // self.run, "unroll") as j:
            values = [thread.load(tile.buffer, tile.at(i, j * self.run + n)) for n in range(self.run)]
            self._write_run(values, result, i, self.column(tile, j * self.run), width)

    def _write_rows(self, numbers: Buffer, result: Buffer, fn: str | None = None) -> None:
        """A number for each row. If each of its threads has only a part of that, `fn` joins them."""
        thread = self.builder
        with thread.loop(self.row_share, "unroll") as i:
            x = thread.load(numbers, i)
            self._write_run(
                [self._across_row(fn, x) if fn else x], result, i, thread.id % self.row_threads, 1
            )

    def write_forward(self) -> None:
        a, thread = self.attention, self.builder
        output, tops = self.tile(a.width), self.registers(self.row_share, -math.inf if a.is_shifted else 0)
        sums = [self.registers(self.row_share, 0) for _ in self.results[2:]]  # of this thread's keys alone
        with self.streaming() as first:
            scores = self.scores(a.q, a.k, first)
            with thread.loop(self.row_share, "unroll") as i:
                self._weigh_row(scores, i, first, tops, sums, output)
            self.accumulate(output, scores, a.v, first)
        self._write_tile(output, self.results[0], a.width)
        self._write_rows(tops, self.results[1])
        for each, result in zip(sums, self.results[2:]):
            self._write_rows(each, result, "add")
        thread.finish("attention")

    def _weigh_row(
        self, scores: Tile, i: Index, first: Index, tops: Buffer, sums: Sequence[Buffer], output: Tile
    ) -> None:
        """Turn a row's scores into weights, and bring all that is summed so far to the new maximum."""
        thread = self.builder
        top = [old := thread.load(tops, i)]
        with thread.loop(scores.share, "unroll", carrying=[top]) as j:
            logit = [self.number(-math.inf)]
            with self.at_score(self.row(i), first + self.column(scores, j), logit) as position:
                logit[0] = self.logit(thread.load(scores.buffer, scores.at(i, j)), position)
            thread.store(logit[0], scores.buffer, scores.at(i, j))
            top[0] = self.on_scores("maximum", top[0], logit[0])
        new = self._across_row("maximum", top[0]) if self.attention.is_shifted else old
        thread.store(new, tops, i)
        shift = self.shift_for(new)
        scale = self.exponential(old, shift)
        for each in sums:
            self.update("multiply", each, i, scale)
        with thread.loop(output.share, "unroll") as j:
            self.update("multiply", output.buffer, output.at(i, j), scale)
        with thread.loop(scores.share, "unroll") as j:
            weights = [self.number(0)] * (1 + len(sums))
            with self.at_score(self.row(i), first + self.column(scores, j), weights) as position:
                weights[:] = self.weights(thread.load(scores.buffer, scores.at(i, j)), shift, position)
            thread.store(weights[0], scores.buffer, scores.at(i, j))
            for each, term in zip(sums, weights[1:]):
                self.update("add", each, i, term)

    def terms_from(self, first: Index) -> dict[int, Tile]:
        """The gradient's terms for a tile of scores. Those that are wanted whole are stored too."""
        a, thread, numbers = self.attention, self.builder, self.sweep.terms
        scores = self.scores(a.q, a.k, first)
        d_weights = self.scores(a.d_output, a.v, first) if self.sweep.needs_d_weights else scores
        tiles = {number: self.tile() for number in numbers}
        with self.each_element(scores) as (i, j):
            row, column, place = self.row(i), first + self.column(scores, j), scores.at(i, j)
            terms = [self.number(0)] * len(numbers)
            with self.at_score(row, column, terms) as position:
                products = [thread.load(each.buffer, place) for each in (scores, d_weights)]
                terms[:] = self.terms(products, position).values()
            for term, tile in zip(terms, tiles.values()):
                thread.store(term, tile.buffer, place)
            for whole, result in self.results_for(Whole):
                self._write_score(terms[numbers.index(whole.term)], result, row, column)
        return tiles

    def _write_score(self, x: Scalar, result: Buffer, row: Index, column: Index) -> None:
        with self.builder.inside((row, self.owned), (column, self.streamed)):
            self.builder.store(x, result, self.position(*(row, column)[:: self.order]))

    def _clear_skipped(self, result: Buffer) -> None:
        thread = self.builder
        with self.own_blocks() as (first, condition):
            for is_live in thread.branch(condition):
                if not is_live:
                    with self.dealt(self.rows * self.columns) as number:
                        i, j = unflatten(number, (self.rows, self.columns))
                        self._write_score(self.number(0), result, self.top + i, first + j)

    def write_gradient(self) -> None:
        thread, products = self.builder, self.results_for(Product)
        for _, result in self.results_for(Whole):
            self._clear_skipped(result)
        totals = [
            self.tile(each.width) if each.operand else Tile(self.registers(self.row_share, 0), 1, 1)
            for each, _ in products
        ]
        with self.streaming() as first:
            tiles = self.terms_from(first)
            for (product, _), total in zip(products, totals):
                terms = tiles[product.term]
                if product.operand:
                    self.accumulate(total, terms, product.operand, first)
                    continue
                with self.each_element(terms) as (i, j):
                    self.update("add", total.buffer, i, thread.load(terms.buffer, terms.at(i, j)))
        for (product, result), total in zip(products, totals):
            if product.operand:
                self._write_tile(total, result, product.width)
            else:
                self._write_rows(total.buffer, result, "add")
        thread.finish("attention")
