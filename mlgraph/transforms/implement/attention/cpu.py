"""Attention on the CPU. Vector lanes run along the keys, and every product is the register-tiled routine.

Forwards, a task owns a strip of queries. It copies each block of keys and values once, for all the blocks of
queries in its strip. Backwards, it takes a block of keys at a time, and keeps their gradients while the
queries go by. So the scores are computed once, and each part of the keys has its own sum for the queries.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial, reduce

from mlgraph.core.elements import item_size
from mlgraph.core.target import Target
from mlgraph.dialects.index import Index, flatten
from mlgraph.dialects.kernel import KernelOp
from mlgraph.dialects.tensor.control import yielded
from mlgraph.dialects.types import Buffer, Scalar, Value
from mlgraph.transforms.implement.attention.cpu_tiles import Matrix, Span, TileWriter
from mlgraph.transforms.implement.attention.problem import (
    Attention,
    Diagonals,
    Product,
    Recipe,
    Tiling,
    Whole,
    width_of,
)
from mlgraph.transforms.implement.attention.sweep import Sweep
from mlgraph.transforms.kernel.extents import Count
from mlgraph.transforms.lower.cpu.tasks import ceil_div

WIDEST = 1024  # head
QUERY_BLOCK, KEY_BLOCK = 96, 128
ROW_BYTES = 2048  # of a key and its value. Wider heads take smaller blocks, which must fit the caller's stack
MOST_STRIP_BYTES = 512 << 10  # likewise
ENOUGH_TASKS = 32
MOST_KEY_PARTS = 8  # in a gradient, where each takes as much memory as the queries
MOST_UNCOPIED = 16  # queries. So few read the values where they lie
MOST_DOTTED = 4  # queries. For so few, a block of keys is not worth transposing


def _block(attention: Attention, target: Target) -> tuple[int, int]:
    size, keys = item_size(attention.dtype), attention.keys
    lanes, shrink = (
        target.vector_bytes // size,
        ceil_div((attention.depth + attention.width) * size, ROW_BYTES),
    )
    even_keys = ceil_div(keys, ceil_div(keys, KEY_BLOCK // shrink) * lanes) * lanes
    return min(attention.queries, QUERY_BLOCK // shrink), even_keys


def forward_tiling(attention: Attention, target: Target) -> Tiling:
    queries, keys = _block(attention, target)
    tasks = attention.batches * ceil_div(attention.queries, queries)
    parts = min(ENOUGH_TASKS // tasks, attention.keys // (4 * keys))
    return Tiling(queries, keys, key_parts=max(1, parts))


def gradient_sweeps(attention: Attention, recipes: Sequence[Recipe], target: Target) -> list[Sweep]:
    queries, keys = _block(attention, target)
    wanted = ceil_div(ENOUGH_TASKS, attention.batches)
    key_parts = max(1, min(wanted, MOST_KEY_PARTS, attention.keys // (2 * keys)))
    query_parts = max(1, min(wanted // key_parts, attention.queries // (8 * queries)))
    return [Sweep(attention, Tiling(queries, keys, query_parts, key_parts), recipes)]


class _Forward(TileWriter):
    def write(self) -> None:
        strip = self._strip_length()
        with self.own_task(ceil_div(self.query_blocks, strip), self.tiling.key_parts) as (number, part):
            own = Span(number * strip, strip, self.query_blocks, self.needed_blocks[0])
            with self.builder.loop(1, limit=own.left):
                self._write_strip(own, part)
        self.finish()

    def _write_strip(self, own: Span, part: Index) -> None:
        task, a, tiling = self.builder, self.attention, self.tiling
        first, strip, height = own.start, own.size, own.size * tiling.queries
        is_dotted = a.queries <= MOST_DOTTED and a.depth % 4 == 0
        q, output = self.matrix(tiling.queries, a.depth, strip), self.matrix(tiling.queries, a.width, strip)
        k = None if is_dotted else self.operand(a.depth, tiling.keys)
        copy_of_v, self._scores = self.operand(tiling.keys, a.width), self.matrix(tiling.queries, tiling.keys)
        self._top, *self._sums = (task.local(self.dtype, height) for _ in self.results[1:])
        self.fill(self._top, -math.inf if a.is_shifted else 0)
        self.fill(output.buffer, 0, own.left * output.stride if a.extents else None)
        for buffer in self._sums:
            self.fill(buffer, 0)
        with self.along(own) as n:
            self.copy(a.q, self.queries(first + n), q.layer(n))

        with self.blocks_of(part, tiling.key_parts, self.key_blocks, self.needed_blocks[1]) as block:
            keys, is_needed = self.keys(block), [task.literal(False, "bool")]
            with task.loop(strip, None, own.left, [is_needed]) as n:
                is_needed[0] = task.apply("or", is_needed[0], self.is_live(first + n, block))
            with task.when(is_needed[0]):
                if k:
                    self.transpose(a.k, keys, k)
                v = (a.queries <= MOST_UNCOPIED and self.in_place(a.v, keys, output)) or copy_of_v
                if v is copy_of_v:
                    self.copy(a.v, keys, v)
                with self.along(own) as n, task.when(self.is_live(first + n, block)):
                    queries = self.queries(first + n)
                    if k:
                        self.multiply(self._scores, q.layer(n), k, queries, Span.whole(a.depth), columns=keys)
                    else:
                        self._dot(q, queries, keys)
                    self._weigh(queries, keys, n * tiling.queries, output.layer(n))
                    self.multiply(output.layer(n), self._scores, v, queries, keys, adds=True)

        with self.along(own) as n, self.along(queries := self.queries(first + n)) as i:
            row = flatten([part, self.batch, queries.start + i], (tiling.key_parts, a.batches, a.queries))
            with task.loop(a.width, "vector") as j:
                task.store(
                    task.load(output.buffer, output.layer(n).at(i, j)), self.results[0], row * a.width + j
                )
            for local, result in zip((self._top, *self._sums), self.results[1:]):
                task.store(task.load(local, n * tiling.queries + i), result, row)

    def _strip_length(self) -> int:
        """In blocks. Its queries and its output stay in a quarter of the cache."""
        a = self.attention
        block_bytes = self.tiling.queries * (a.depth + a.width) * item_size(self.dtype)
        shared_out = a.batches * self.query_blocks // (ENOUGH_TASKS // 2)
        longest = max(1, min(min(self._target.cache_bytes // 4, MOST_STRIP_BYTES) // block_bytes, shared_out))
        return ceil_div(self.query_blocks, ceil_div(self.query_blocks, longest))

    def _dot(self, q: Matrix, queries: Span, keys: Span) -> None:
        """The scores, with lanes along the keys' own rows."""
        task, a = self.builder, self.attention
        lanes = math.gcd(a.depth, self.lanes)
        partials, copy = task.local(self.dtype, keys.size * lanes), None
        if a.k.type.dtype != self.dtype and a.queries > 1:  # halves are widened once for all the queries
            self.copy(a.k, keys, copy := self.matrix(keys.size, a.depth))

        def key(j: Index, x: Index) -> Scalar:
            return task.load(copy.buffer, copy.at(j, x)) if copy else self.element(a.k, keys.start + j, x)

        with self.along(queries) as i:
            with self.over(keys, Span.whole(lanes)) as (j, lane):
                places = [lane + start for start in range(0, a.depth, lanes)]
                terms = (task.apply("multiply", task.load(q.buffer, q.at(i, x)), key(j, x)) for x in places)
                task.store(reduce(partial(task.apply, "add"), terms), partials, j * lanes + lane)
            with self.along(keys, "vector") as j:
                total = self.combined("add", partials, [j * lanes + lane for lane in range(lanes)])
                task.store(total, self._scores.buffer, self._scores.at(i, j))

    def _weigh(self, queries: Span, keys: Span, top_row: Index, output: Matrix) -> None:
        """Turn the block's scores into weights, and bring all that is summed so far to the new maximum."""
        task, a, scores = self.builder, self.attention, self._scores
        shifts, scales = (task.local(self.dtype, queries.size) for _ in range(2))
        partials = [task.local(self.dtype, queries.size * self.lanes) for _ in self._sums]
        with self.over(queries, keys) as (i, j):
            score = task.load(scores.buffer, scores.at(i, j))
            logit = self.logit(score, self.position(queries.start + i, keys.start + j))
            task.store(logit, scores.buffer, scores.at(i, j))
        if a.is_shifted:
            with self.along(queries) as i:
                self._fold_line("maximum", scores.buffer, scores.at(i, Index()), keys, partials[0], i)
        with self.along(queries, "vector") as i:
            top = old = task.load(self._top, top_row + i)
            if a.is_shifted:
                top = task.apply("maximum", old, self._fold_lanes("maximum", partials[0], i))
            task.store(top, self._top, top_row + i)
            task.store(shift := self.shift_for(top), shifts, i)
            task.store(self.exponential(old, shift), scales, i)

        product, *summed = yielded(a.functions[1].block)
        lines = [None if each is product else task.local(self.dtype, keys.size) for each in summed]
        with self.along(queries) as i:
            shift, scale = task.load(shifts, i), task.load(scales, i)
            with self.along(keys, "vector") as j:
                logit = task.load(scores.buffer, scores.at(i, j))
                weight, *terms = self.weights(logit, shift, self.position(queries.start + i, keys.start + j))
                task.store(weight, scores.buffer, scores.at(i, j))
                for term, line in zip(terms, lines):
                    if line:
                        task.store(term, line, j)
            for line, totals in zip(lines, partials):
                start = Index() if line else scores.at(i, Index())
                self._fold_line("add", line or scores.buffer, start, keys, totals, i)
            with task.loop(a.width, "vector") as j:
                place = output.at(i, j)
                task.store(
                    task.apply("multiply", task.load(output.buffer, place), scale), output.buffer, place
                )
        with self.along(queries, "vector") as i:
            for sums, totals in zip(self._sums, partials):
                old = task.apply("multiply", task.load(sums, top_row + i), task.load(scales, i))
                task.store(task.apply("add", old, self._fold_lanes("add", totals, i)), sums, top_row + i)

    def _fold_line(
        self, fn: str, line: Buffer, start: Index, keys: Span, partials: Buffer, row: Index
    ) -> None:
        """A row's keys, into one vector. Those are then folded for many rows at once."""
        task = self.builder
        if keys.varies:
            self._fold_vectors(fn, task.address(line, start), keys, task.address(partials, row * self.lanes))
            return
        if keys.total % keys.size:
            with task.span(
                task.at_most(keys.size, keys.left), task.literal(keys.size, "i64"), keys.size
            ) as j:
                task.store(self.number(0 if fn == "add" else -math.inf), line, start + j)
        with task.loop(self.lanes, "vector") as lane:
            places = [start + lane + each for each in range(0, keys.size, self.lanes)]
            task.store(self.combined(fn, line, places), partials, row * self.lanes + lane)

    def _fold_vectors(self, fn: str, line: Buffer, keys: Span, totals: Buffer) -> None:
        """The same, for only as many vectors as a run-time size leaves."""
        task, identity = self.builder, self.number(0 if fn == "add" else -math.inf)
        count = Count.of(task, keys.left).at_most(keys.size)
        with task.loop(self.lanes, "vector") as lane:
            task.store(identity, totals, lane)
        with task.loop(keys.size // self.lanes, limit=count.over(self.lanes).index()) as step:
            left = task.convert((count - Count.of(task, step * self.lanes)).scalar, "i32")
            with task.loop(self.lanes, "vector") as lane:
                is_key = task.apply("less", task.convert(task.evaluate(lane), "i32"), left)
                term = task.apply("where", is_key, task.load(line, step * self.lanes + lane), identity)
                task.store(task.apply(fn, task.load(totals, lane), term), totals, lane)

    def _fold_lanes(self, fn: str, partials: Buffer, row: Index) -> Scalar:
        return self.combined(fn, partials, [row * self.lanes + lane for lane in range(self.lanes)])


class _Backward(TileWriter):
    def write(self) -> None:
        with self.own_task(self.tiling.query_parts, self.tiling.key_parts) as parts:
            self._write_parts(*parts)
        self.finish()

    def _write_parts(self, query_part: Index, key_part: Index) -> None:
        task, a, tiling, sweep = self.builder, self.attention, self.tiling, self.sweep
        self._parts = key_part, query_part
        own_queries = partial(
            self.blocks_of, query_part, tiling.query_parts, self.query_blocks, self.needed_blocks[0]
        )
        k, v = self.operand(a.depth, tiling.keys), self.operand(a.width, tiling.keys)
        tiles = [self.matrix(tiling.queries, tiling.keys) for _ in range(max(2, len(sweep.terms)))]
        tile_of = dict(zip(sweep.terms, tiles))
        per_query, query_rows = self._results(False, tiling.queries), dict[Value | None, Matrix]()
        per_key, key_rows = self._results(True, tiling.keys), dict[Value | None, Matrix]()
        for operand in dict.fromkeys([a.q, a.d_output, *(each.operand for each, _, _ in per_key)]):
            query_rows[operand] = self.operand(tiling.queries, width_of(operand))
        for operand in dict.fromkeys(each.operand for each, _, _ in per_query):
            key_rows[operand] = self.operand(tiling.keys, width_of(operand))

        line = flatten([query_part, key_part, self.batch], (0, tiling.key_parts, a.batches)) * a.diagonals
        for _, result in self.results_for(Diagonals):
            with task.loop(a.diagonals, "vector") as n:
                task.store(self.number(0), result, line + n)
        with own_queries() as block:
            for product, _, result in per_query:
                self._write_out(product, None, result, self.queries(block))
        with self.blocks_of(key_part, tiling.key_parts, self.key_blocks, self.needed_blocks[1]) as key_block:
            keys = self.keys(key_block)
            self.transpose(a.k, keys, k)
            self.transpose(a.v, keys, v)
            for operand, copy in key_rows.items():
                self.copy(operand, keys, copy)
            for _, total, _ in per_key:
                self.fill(total.buffer, 0)
            with own_queries() as query_block:
                queries = self.queries(query_block)
                for is_live in task.branch(self.is_live(query_block, key_block)):
                    if not is_live:
                        self._store_zeros(queries, keys)
                        continue
                    for operand, copy in query_rows.items():
                        self.copy(operand, queries, copy)
                    self.multiply(tiles[0], query_rows[a.q], k, queries, Span.whole(a.depth), columns=keys)
                    self.multiply(
                        tiles[1], query_rows[a.d_output], v, queries, Span.whole(a.width), columns=keys
                    )
                    self._compute_terms(tiles, queries, keys)
                    for diagonals, result in self.results_for(Diagonals):
                        self._add_diagonals(tile_of[diagonals.term], result, line, queries, keys)
                    for product, total, _ in per_key:
                        tile, rows = tile_of[product.term], query_rows[product.operand]
                        self.multiply(total, tile, rows, keys, queries, adds=True, transposes=True)
                    for product, total, result in per_query:
                        self.multiply(total, tile_of[product.term], key_rows[product.operand], queries, keys)
                        self._write_out(product, total, result, queries)
            for product, total, result in per_key:
                self._write_out(product, total, result, keys)

    def _results(self, is_per_key: bool, rows: int) -> list[tuple[Product, Matrix, Buffer]]:
        """The products of one kind, each with a local for a block of it."""
        return [
            (product, self.matrix(rows, product.width), result)
            for product, result in self.results_for(Product)
            if product.is_per_key == is_per_key
        ]

    def _compute_terms(self, tiles: Sequence[Matrix], queries: Span, keys: Span) -> None:
        task = self.builder
        with self.over(queries, keys) as (i, j):
            position = self.position(queries.start + i, keys.start + j)
            terms = self.terms([task.load(each.buffer, each.at(i, j)) for each in tiles[:2]], position)
            for term, tile in zip(terms.values(), tiles):
                task.store(term, tile.buffer, tile.at(i, j))
            for whole, result in self.results_for(Whole):
                task.store(terms[whole.term], result, position)

    def _add_diagonals(self, tile: Matrix, result: Buffer, first: Index, queries: Span, keys: Span) -> None:
        task, start = self.builder, first + keys.start - queries.start + (self.attention.queries - 1)
        with self.over(queries, keys) as (i, j):
            task.store(task.load(tile.buffer, tile.at(i, j)), result, start + j - i, "sum")

    def _store_zeros(self, queries: Span, keys: Span) -> None:
        for _, result in self.results_for(Whole):
            with self.over(queries, keys) as (i, j):
                self.builder.store(self.number(0), result, self.position(queries.start + i, keys.start + j))

    def _write_out(self, product: Product, total: Matrix | None, result: Buffer, span: Span) -> None:
        """A query's result starts as zero, and each block of keys adds to it."""
        task = self.builder
        with self.over(span, Span.whole(product.width)) as (i, j):
            point = [self._parts[product.is_per_key], self.batch, span.start + i, j]
            place = flatten(point, (0, self.attention.batches, span.total, product.width))
            value = task.load(total.buffer, total.at(i, j)) if total else self.number(0)
            task.store(value, result, place, "sum" if total and not product.is_per_key else None)


def write_forward(kernel: KernelOp, sweep: Sweep, target: Target) -> None:
    _Forward(kernel, sweep, target).write()


def write_gradient(kernel: KernelOp, sweep: Sweep, target: Target) -> None:
    _Backward(kernel, sweep, target).write()
