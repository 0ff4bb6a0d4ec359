"""What a schedule knows of an attention: its sizes, and how to compute any element of what it reads."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from mlgraph.dialects.base import Op, arguments_of, ops_of
from mlgraph.dialects.index import Index, flatten
from mlgraph.dialects.kernel import LiteralOp
from mlgraph.dialects.tensor import CastOp, CompositeOp, ConstantOp, FuncOp, GatherOp, IotaOp, MapOp
from mlgraph.dialects.tensor.control import yielded
from mlgraph.dialects.tensor.movement import View
from mlgraph.dialects.tensor.ops import uniform_value
from mlgraph.dialects.types import Buffer, Scalar, Value
from mlgraph.transforms.kernel import views
from mlgraph.transforms.kernel.builder import KernelBuilder


class Attention:
    """An `attention` or an `attention_gradient`. See `transforms/attention/composites.py`."""

    def __init__(self, op: CompositeOp) -> None:
        self.op, self.is_shifted = op, bool(op.settings.get("shifted"))
        self.q, self.k, self.v = op.inputs[:3]
        self.dtype: str = self.q.type.dtype
        (self.queries, self.depth), (self.keys, self.width) = self.q.type.shape[-2:], self.v.type.shape[-2:]
        self.batches: int = self.q.type.size // (self.queries * self.depth)
        self.diagonals: int = self.queries + self.keys - 1
        # The logits and the weights, or else the gradient's terms. Each takes scores, and then operands.
        inner = (each for each in ops_of(op.function.block) if isinstance(each, CompositeOp))
        self.functions: list[FuncOp] = [each.function for each in inner]
        operands = op.inputs[3 if op.symbol.data == "attention" else 4 :]
        self.operand_of: dict[Value, Value] = {
            parameter: operand
            for function in self.functions
            for parameter, operand in zip(reversed(arguments_of(function.block)), reversed(operands))
        }

    @property
    def d_output(self) -> Value:
        return self.op.inputs[3]

    @property
    def is_elementwise(self) -> bool:
        return bool(self.functions) and all(
            isinstance(op, MapOp | CastOp | View | GatherOp | IotaOp) or uniform_value(op.value) is not None
            for function in self.functions
            for op in ops_of(function.block)[:-1]
        )

    @property
    def sources(self) -> list[Value]:
        """What a kernel reads. It looks through views, casts and scalings, so no cache is copied."""
        return list(dict.fromkeys(_stored_behind(self.op.inputs)))

    def position(self, batch: Index, query: Index, key: Index) -> Index:
        return flatten([batch, query, key], (self.batches, self.queries, self.keys))


def _stored_behind(values: Iterable[Value]) -> Iterable[Value]:
    for value in values:
        op = value.owner
        is_scaled = isinstance(op, MapOp) and op.fn.data == "multiply" and any(map(uniform_value, op.inputs))
        if isinstance(op, Op) and (is_scaled or isinstance(op, View | CastOp)):
            yield from _stored_behind(op.inputs)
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

    def of_matrix(self, value: Value, batch: Index, row: Index, column: Index) -> Scalar:
        return self.at(
            value, flatten([batch, row, column], (self._attention.batches, *value.type.shape[-2:]))
        )

    def of_function(
        self, function: FuncOp, scores: Sequence[Scalar], position: Index, results: Iterable[int]
    ) -> list[Scalar]:
        self._known.update(((x, position), each) for x, each in zip(arguments_of(function.block), scores))
        return [self.at(yielded(function.block)[number], position) for number in results]

    def at(self, value: Value, index: Index) -> Scalar:
        value = self._attention.operand_of.get(value, value)
        if (value, index) not in self._known:
            self._known[value, index] = self._compute(value, index)
        return self._known[value, index]

    def index_of(self, integers: Value, position: Index, size: int) -> Index:
        return self._builder.as_index(self.at(integers, position), size)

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
        operands = [self.at(each, index) for each in op.inputs]
        if isinstance(op, MapOp):
            return builder.apply(op.fn.data, *operands)
        return builder.convert(operands[0], value.type.dtype)
