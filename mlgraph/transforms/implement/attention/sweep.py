"""One kernel's pass over the blocks of scores: what it is to compute, and what both targets do alike."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Generic, NamedTuple, TypeVar

from mlgraph.core.elements import item_size
from mlgraph.dialects.gpu import VECTOR_BYTES
from mlgraph.dialects.index import Index, Symbol, unflatten
from mlgraph.dialects.kernel import InsideOp, KernelOp
from mlgraph.dialects.tensor.control import yielded
from mlgraph.dialects.tensor.padding import Extent
from mlgraph.dialects.types import Buffer, Scalar, Value
from mlgraph.transforms.implement.attention.masks import LiveBlocks
from mlgraph.transforms.implement.attention.problem import (
    WEIGHT,
    Attention,
    Diagonals,
    Elements,
    Product,
    Recipe,
    Tiling,
)
from mlgraph.transforms.kernel.builder import KernelBuilder
from mlgraph.transforms.tensor.shifts import lowest_float

B = TypeVar("B", bound=KernelBuilder)
R = TypeVar("R", bound=Recipe)


class Sweep(NamedTuple):
    """A gradient's kernel has a result for each recipe."""

    attention: Attention
    tiling: Tiling
    recipes: Sequence[Recipe] = ()
    live: LiveBlocks | None = None

    @property
    def sources(self) -> list[Value]:
        return [*self.attention.sources, *([self.live.table] if self.live else [])]

    @property
    def terms(self) -> list[int]:
        return sorted({each.term for each in self.recipes})

    @property
    def products(self) -> list[Product]:
        return [each for each in self.recipes if isinstance(each, Product)]

    @property
    def skips_padding(self) -> bool:
        """The gradient by a mask or a bias is summed over it afterwards, so it must be 0 there."""
        return all(isinstance(each, Product) and each.operand is not None for each in self.recipes)

    @property
    def owns_keys(self) -> bool:
        return any(each.is_per_key for each in self.products)

    @property
    def sums_diagonals(self) -> bool:
        return any(isinstance(each, Diagonals) for each in self.recipes)

    @property
    def needs_d_weights(self) -> bool:
        """The gradient by the values alone does without the product of `d_output` and `v`."""
        return any(each != WEIGHT for each in self.terms)


class SweepWriter(Generic[B]):
    batch: Index

    def __init__(self, builder: B, kernel: KernelOp, sweep: Sweep) -> None:
        self.builder, self.sweep, self.attention, self.tiling = builder, sweep, sweep.attention, sweep.tiling
        self.dtype = sweep.attention.dtype
        self.kept_to: list[tuple[int, Extent]] = []  # along axes of the frame. Its loops never pass these
        buffers, sources = [builder.values[each] for each in kernel.buffers], sweep.sources
        self._buffers, self.results = dict(zip(sources, buffers)), buffers[len(sources) :]

    def results_for(self, kind: type[R]) -> list[tuple[R, Buffer]]:
        pairs = zip(self.sweep.recipes, self.results)
        return [(recipe, result) for recipe, result in pairs if isinstance(recipe, kind)]

    def number(self, number: float) -> Scalar:
        return self.builder.literal(number, self.dtype)

    def element(self, matrix: Value | None, row: Index, column: Index) -> Scalar:
        """Of this batch's matrix, or of one that is all ones. The row and the column must be real ones."""
        if matrix is None:
            return self.number(1)
        row, column = map(self.builder.named, (row, column), matrix.type.shape[-2:])
        is_of_keys = matrix in (self.attention.k, self.attention.v)
        return self._elements({0: self.batch, 1 + is_of_keys: row}).of_matrix(matrix, self.batch, row, column)

    def _elements(self, point: Mapping[int, Index]) -> Elements:
        """At a point of the scores' frame, or at some of its coordinates."""
        elements = Elements(self.builder, self.attention, self._buffers)
        elements.within = {(x.size, x.coordinate(point[axis])) for axis, x in self.kept_to if axis in point}
        return elements

    def rows_in_memory(self, matrix: Value, first: Index) -> tuple[Buffer, Index, int] | None:
        """Where a row starts, and the step to the next, if the rows are contiguous and evenly spaced."""
        row, column = map(Symbol, matrix.type.shape[-2:])
        matrix, index = self._behind_views(matrix, Index.of(row), Index.of(column))
        is_ready = matrix in self._buffers and matrix.type.dtype == self.dtype
        if not is_ready or index.stride(column) != 1 or (pitch := index.stride(row)) is None:
            return None
        return self._buffers[matrix], index.substitute({row: first, column: Index()}), pitch

    def vector_in_memory(
        self, matrix: Value, row: Index, number: Index
    ) -> tuple[Buffer, Index, list[Scalar]]:
        """Where one of a row's vectors starts, after `Attention.keep_in_vectors`, and whether it is real."""
        (rows, width), length = matrix.type.shape[-2:], VECTOR_BYTES // item_size(matrix.type.dtype)
        row, number = self.builder.named(row, rows), self.builder.named(number, width // length)
        point, elements = (self.batch, row, number * length), self._elements({0: self.batch})
        matrix, index, zeros = self.attention.behind_masks(matrix, point, self._buffers, elements.index_of)
        tests = [
            self.builder.add(InsideOp(elements.at(size, Index()), *coordinate.undivided()))
            for size, coordinate in zeros
            if (size, coordinate) not in elements.within
        ]
        return self._buffers[matrix], index, tests

    def _behind_views(self, matrix: Value, row: Index, column: Index) -> tuple[Value, Index]:
        index_of = Elements(self.builder, self.attention, self._buffers).index_of
        return self.attention.behind_views(matrix, (self.batch, row, column), self._buffers, index_of)

    def position(self, query: Index, key: Index) -> Index:
        a, named = self.attention, self.builder.named
        return a.position(self.batch, named(query, a.queries), named(key, a.keys))

    def _evaluate(
        self, function: int, scores: Sequence[Scalar], at: Index, numbers: Sequence[int]
    ) -> list[Scalar]:
        a = self.attention
        elements = self._elements(dict(enumerate(unflatten(at, (a.batches, a.queries, a.keys)))))
        return elements.of_function(self.attention.functions[function], scores, at, numbers, self.on_scores)

    def on_scores(self, fn: str, *operands: Scalar) -> Scalar:
        """A function of what depends on the scores."""
        return self.builder.apply(fn, *operands)

    def logit(self, score: Scalar, position: Index) -> Scalar:
        return self._evaluate(0, [score], position, [0])[0]

    def weights(self, logit: Scalar, shift: Scalar, position: Index) -> list[Scalar]:
        """For the product, and then for each sum."""
        count = len(yielded(self.attention.functions[1].block))
        return self._evaluate(1, [self.exponential(logit, shift)], position, range(count))

    def terms(self, products: Sequence[Scalar], position: Index) -> dict[int, Scalar]:
        """Of the gradient, from a score and its weight's gradient."""
        numbers = self.sweep.terms
        return dict(zip(numbers, self._evaluate(0, products, position, numbers)))

    def shift_for(self, maximum: Scalar) -> Scalar:
        return self.builder.apply("maximum", maximum, self.number(lowest_float(self.dtype)))

    def exponential(self, x: Scalar, shift: Scalar) -> Scalar:
        return self.on_scores("exp", self.builder.apply("subtract", x, shift))

    def is_live(self, query_block: Index, key_block: Index) -> Scalar:
        if (live := self.sweep.live) is None:
            return self.builder.literal(True, "bool")
        blocks = map(self.builder.named, (query_block, key_block), live.table.type.shape[1:])
        return self.builder.load(self._buffers[live.table], live.position(self.batch, *blocks))

    @contextmanager
    def blocks_of(self, part: Index, parts: int, count: int, needed: Index | None = None) -> Iterator[Index]:
        """Loop over a part's blocks. They are dealt in turn, so that a mask leaves each part its share."""
        limit = ((needed or Index(count)) + (parts - 1) - part) // parts
        with self.builder.loop(-(-count // parts), limit=limit) as step:
            yield self.builder.named(step * parts + part, count)
