"""What a schedule knows of an attention: its sizes, and how to compute any element of what it reads."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from functools import cached_property
from math import inf
from typing import NamedTuple

from mlgraph.core.elements import ELEMENTS, item_size
from mlgraph.dialects.base import Op, arguments_of, ops_of
from mlgraph.dialects.elementwise import MODERATE
from mlgraph.dialects.gpu import VECTOR_BYTES, is_aligned
from mlgraph.dialects.index import Index, Symbol, flatten
from mlgraph.dialects.kernel import InsideOp, LiteralOp
from mlgraph.dialects.tensor import (
    Builder,
    CastOp,
    CompositeOp,
    ConstantOp,
    FuncOp,
    GatherOp,
    IotaOp,
    MapOp,
    ScatterOp,
    UpdateOp,
)
from mlgraph.dialects.tensor.control import yielded
from mlgraph.dialects.tensor.movement import View, without_reshapes
from mlgraph.dialects.tensor.ops import Primitive, uniform_value
from mlgraph.dialects.tensor.padding import Extent, Extents, is_padding_mask, mask_of, without_padding_masks
from mlgraph.dialects.types import Buffer, Scalar, Value
from mlgraph.transforms.kernel import views
from mlgraph.transforms.kernel.builder import KernelBuilder

WEIGHT, SCORE_GRADIENT = 1, 2  # among the gradient's terms


class Attention:
    """An `attention` or an `attention_gradient`. See `transforms/attention/composites.py`."""

    def __init__(self, op: CompositeOp) -> None:
        self.op, self.is_shifted = op, bool(op.settings.get("shifted"))
        self.half = str(op.settings.get("half", ""))  # to which the program rounds its weights
        count = 3 if op.symbol.data == "attention" else 4
        self._matrices, self._operands = list(op.inputs[:count]), op.inputs[count:]
        self._stored: set[Value] = set()  # whatever they are made of
        self.dtype: str = ELEMENTS[self.q.type.dtype].compute
        (self.queries, self.depth), (self.keys, self.width) = self.q.type.shape[-2:], self.v.type.shape[-2:]
        self.batches: int = self.q.type.size // (self.queries * self.depth)
        self.diagonals: int = self.queries + self.keys - 1
        # The logits and the weights, or else the gradient's terms. Each takes scores, and then operands.
        inner = (each for each in ops_of(op.function.block) if isinstance(each, CompositeOp))
        self.functions: list[FuncOp] = [each.function for each in inner]
        self.operand_of: dict[Value, Value] = {
            parameter: operand
            for function in self.functions
            for parameter, operand in zip(reversed(arguments_of(function.block)), reversed(self._operands))
        }

    @cached_property
    def extents(self) -> Extents:
        """Of the scores, as the masks of the logits give them. See `transforms/attention/padding.py`."""
        value, found = yielded(self.functions[0].block)[0], []
        while (
            (mask := mask_of(op := value.owner))
            and isinstance(op, MapOp)
            and uniform_value(op.inputs[2]) == -inf
        ):
            found.append(mask.extent._replace(size=self.size_behind(mask.extent)))
            value = op.inputs[1]
        is_whole = value.type.size == self.batches * self.queries * self.keys
        return tuple(
            each for each in found if is_whole and each.size.type.size == 1 and each.size in self.sources
        )

    def size_behind(self, extent: Extent) -> Value:
        return without_reshapes(self.operand_of.get(extent.size, extent.size))

    @property
    def q(self) -> Value:
        return self._matrices[0]

    @property
    def k(self) -> Value:
        return self._matrices[1]

    @property
    def v(self) -> Value:
        return self._matrices[2]

    @property
    def d_output(self) -> Value:
        return self._matrices[3]

    @property
    def is_elementwise(self) -> bool:
        return bool(self.functions) and all(
            isinstance(op, MapOp | CastOp | View | GatherOp | IotaOp) or uniform_value(op.value) is not None
            for function in self.functions
            for op in ops_of(function.block)[:-1]
        )

    @property
    def is_costly(self) -> bool:
        """Whether a score needs more than cheap arithmetic and its exponential, as for a draw or a cap."""
        ops = (op for function in self.functions for op in ops_of(function.block) if isinstance(op, MapOp))
        return any(op.function.cost > MODERATE and op.fn.data != "exp" for op in ops)

    @property
    def reads_for_scores(self) -> bool:
        """Whether it has an operand, such as a mask, that is more than a number for each query."""
        return any(x.type.size > 1 and x.type.shape[-2:] != (self.queries, 1) for x in self._operands)

    @property
    def sources(self) -> list[Value]:
        """What a kernel reads. It looks through views, casts and scalings, so no cache is copied."""
        return list(dict.fromkeys(_stored_behind([*self._matrices, *self._operands], self._stored)))

    def keep_in_vectors(self, builder: Builder, dtype: str) -> None:
        """Have each matrix's rows lie in memory as aligned vectors of a type, if need be in a copy."""
        self._matrices = [builder.cast(each, dtype) for each in self._matrices]
        for matrix in self._matrices:
            (rows, width), length = matrix.type.shape[-2:], VECTOR_BYTES // item_size(dtype)
            batch, row, vector, element = map(Symbol, (self.batches, rows, width // length, length))
            point = Index.of(batch), Index.of(row), Index.of(vector) * length + Index.of(element)
            whole, index = self.behind_views(matrix, point, (), lambda _, __, size: Index.of(Symbol(size)))
            lies_so = index.stride(element) == 1 and is_aligned(index - Index.of(element), length)
            self._stored.add(whole if lies_so else matrix)

    def behind_views(
        self, matrix: Value, point: Sequence[Index], stored: Container[Value], index_of: views.IndexOf
    ) -> tuple[Value, Index]:
        """Where the element of a batch, a row and a column comes from."""
        index = flatten(point, (self.batches, *matrix.type.shape[-2:]))
        while matrix not in stored and isinstance(view := matrix.owner, View):
            matrix, index = view.source, views.in_source(view, index, index_of)
        return matrix, index

    def owned_and_streamed(self, owns_keys: bool) -> tuple[int, int]:
        """The lengths of the axis that a GPU's blocks share out, and of the one that each goes along."""
        return (self.keys, self.queries) if owns_keys else (self.queries, self.keys)

    def position(self, batch: Index, query: Index, key: Index) -> Index:
        return flatten([batch, query, key], (self.batches, self.queries, self.keys))


def _marks_source(mask: MapOp) -> bool:
    """Whether it is among the last hints behind a computed tensor. They stay, so its kernel gets them."""
    value = without_padding_masks(mask.value)
    while isinstance(op := value.owner, View | CastOp):
        value = op.inputs[0]
    found, is_in_place = mask_of(mask), not isinstance(op, Primitive) or isinstance(op, UpdateOp | ScatterOp)
    return bool(found and found.is_hint) and not (is_in_place or is_padding_mask(op))


def _stored_behind(values: Iterable[Value], stored: Container[Value]) -> Iterable[Value]:
    for value in values:
        op = value.owner
        is_scaled = isinstance(op, MapOp) and op.fn.data == "multiply" and any(map(uniform_value, op.inputs))
        if value in stored:
            yield value
        elif (
            (mask := mask_of(op)) and isinstance(op, MapOp) and is_padding_mask(op) and not _marks_source(op)
        ):
            yield from _stored_behind([mask.extent.size, op.inputs[1]], stored)
        elif isinstance(op, Op) and (is_scaled or isinstance(op, View | CastOp)):
            yield from _stored_behind(op.inputs, stored)
        elif not isinstance(op, IotaOp) and uniform_value(value) is None:
            yield value


class Tiling(NamedTuple):
    """The blocks of scores, and into how many parts each axis is dealt out, block by block.

    A sum along an axis that is in parts leaves one result for each part.
    """

    queries: int
    keys: int
    query_parts: int = 1
    key_parts: int = 1

    def parts_of(self, recipe: Recipe) -> int:
        if isinstance(recipe, Product):
            return self.query_parts if recipe.is_per_key else self.key_parts
        return self.query_parts * self.key_parts if isinstance(recipe, Diagonals) else 1


class Product(NamedTuple):
    """One result of the gradient: a term's block, or its transpose, times an operand's rows or times ones."""

    term: int
    is_per_key: bool
    operand: Value | None

    @property
    def width(self) -> int:
        return width_of(self.operand)


class Diagonals(NamedTuple):
    """One result of the gradient: a term's sum for each `key - query`, from the least."""

    term: int


class Whole(NamedTuple):
    """One result of the gradient: a term, as large as the scores."""

    term: int


Recipe = Product | Diagonals | Whole


def width_of(operand: Value | None) -> int:
    return operand.type.shape[-1] if operand else 1


class Elements:
    """Computes elements of tensors in one scope of a kernel, each once."""

    def __init__(self, builder: KernelBuilder, attention: Attention, buffers: Mapping[Value, Buffer]) -> None:
        self._builder, self._attention, self._buffers = builder, attention, buffers
        self._known: dict[tuple[Value, Index], Scalar] = {}
        self.within: set[tuple[Value, Index]] = set()  # coordinates that are known to be below these sizes
        self._from_scores: set[Scalar] = set()
        self._on_scores: Callable[..., Scalar] = builder.apply

    def of_matrix(self, value: Value, batch: Index, row: Index, column: Index) -> Scalar:
        index = flatten([batch, row, column], (self._attention.batches, *value.type.shape[-2:]))
        return self._builder.convert(self.at(value, index), self._attention.dtype)

    def of_function(
        self, function: FuncOp, scores: Sequence[Scalar], position: Index, results: Iterable[int],
        on_scores: Callable[..., Scalar],
    ) -> list[Scalar]:  # fmt: skip
        """`on_scores` applies the functions that depend on the scores. A mask's are always exact."""
        self._from_scores, self._on_scores = set(scores), on_scores
        self._known.update(((x, position), each) for x, each in zip(arguments_of(function.block), scores))
        return [self.at(yielded(function.block)[number], position) for number in results]

    def at(self, value: Value, index: Index) -> Scalar:
        value = self._attention.operand_of.get(value, value)
        if (value, index) not in self._known:
            self._known[value, index] = self._compute(value, index)
        return self._known[value, index]

    def index_of(self, integers: Value, position: Index, size: int) -> Index:
        return self._builder.as_index(self.at(integers, position), size)

    def _masked(self, op: Op, extent: Extent, index: Index) -> Scalar:
        inside, coordinate = self.at(op.inputs[1], index), extent.coordinate(index)
        if (self._attention.size_behind(extent), coordinate) in self.within:
            return inside
        is_inside = self._builder.add(InsideOp(self.at(extent.size, Index()), *coordinate.undivided()))
        result = self._builder.apply("where", is_inside, inside, self.at(op.inputs[2], index))
        if inside in self._from_scores:
            self._from_scores.add(result)
        return result

    def _compute(self, value: Value, index: Index) -> Scalar:
        builder, op = self._builder, value.owner
        if value in self._buffers:
            return builder.load(self._buffers[value], index)
        if isinstance(op, View):
            return self.at(op.source, views.in_source(op, index, self.index_of))
        if isinstance(op, GatherOp):
            return self.at(
                op.x, views.in_indexed(op.x.type.shape, op.axis.data, op.indices, index, self.index_of)
            )
        if isinstance(op, ConstantOp):
            return builder.add(LiteralOp(op.elements))
        if isinstance(op, IotaOp):
            return builder.evaluate(index)
        assert isinstance(op, Op)
        if (mask := mask_of(op)) and is_padding_mask(op):
            return self._masked(op, mask.extent, index)
        operands = [self.at(each, index) for each in op.inputs]
        if not isinstance(op, MapOp):
            return builder.convert(operands[0], value.type.dtype)
        if self._from_scores.isdisjoint(operands):
            return builder.apply(op.fn.data, *operands)
        self._from_scores.add(result := self._on_scores(op.fn.data, *operands))
        return result
