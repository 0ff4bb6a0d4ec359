"""Copies the elementwise work between the two products into a function, with all that it can recompute."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from xdsl.ir import Block

from mlgraph.core.elements import is_float
from mlgraph.dialects.base import Op, clone
from mlgraph.dialects.index import Index, Symbol
from mlgraph.dialects.tensor import Builder, CastOp, GatherOp, IotaOp, MapOp
from mlgraph.dialects.tensor.movement import View
from mlgraph.dialects.tensor.ops import Primitive
from mlgraph.dialects.types import Value
from mlgraph.transforms.attention.layout import Layout
from mlgraph.transforms.attention.matching import Formula
from mlgraph.transforms.kernel.views import in_source


def retyped(op: Op, operands: Sequence[Value], dtype: str) -> Op:
    """The same op on other operands, with another type of element."""
    copy = type(op).__new__(type(op))
    copy.define(operands, [op.value.type.typed(dtype)], (), **op.properties)
    return copy


class Leaf(NamedTuple):
    """A tensor, and the way from it to the scores' frame."""

    value: Value
    moves: tuple[View | GatherOp, ...]
    layout: Layout

    @property
    def repeats_along(self) -> Literal["keys", "queries", "diagonals"] | None:
        """A direction in the frame in which it is the same element, if there is one."""
        position, (_, query, key) = self.layout.position, self.layout.point
        for op in reversed(self.moves):
            if isinstance(op, GatherOp):
                return None
            position = in_source(op, position, lambda _, __, size: Index.of(Symbol(size)))
        down, across = position.stride(query), position.stride(key)
        if across == 0 or down == 0:
            return "keys" if across == 0 else "queries"
        return "diagonals" if across and down == -across else None


class Copier(Builder):
    """Arithmetic on floats is done at the frame's shape, so that its gradient is elementwise too."""

    def __init__(self, block: Block, parameters: Mapping[Value, Value]) -> None:
        """`parameters` has the block's own value for each stored tensor."""
        super().__init__(block)
        self.leaves: dict[Leaf, Value] = {}  # of the stored floats
        self.arithmetic: list[Primitive] = []  # at the frame's shape
        self._stored, self._copies = parameters, dict(parameters)
        self._made: dict[Formula | Leaf, Value] = {}

    def formula(self, formula: Formula, scores: Value) -> Value:
        if formula.op is None:
            return scores
        if formula not in self._made:
            operands = [
                self.formula(x, scores)
                if isinstance(x, Formula)
                else self._lifted(Leaf(x.value, (), x.layout))
                for x in formula.operands
            ]
            self._made[formula] = self._apply(formula.op, operands)
        return self._made[formula]

    def exponential(self, logits: Value, shift: Value) -> Value:
        shifted = self._note(MapOp("subtract", logits, self.broadcast(shift, logits.type.shape)))
        return self._note(MapOp("exp", shifted))

    def moved(self, leaf: Leaf, dtype: str | None = None) -> Value:
        return self._moved_like(leaf, self.cast(self.copy(leaf.value), dtype or leaf.value.type.dtype))

    def positions(self, leaf: Leaf) -> Value:
        """For each score, which element of the tensor it meets."""
        type_ = leaf.value.type
        return self._moved_like(leaf, self.reshape(self.add(IotaOp(type_.size)), type_.shape))

    def _moved_like(self, leaf: Leaf, x: Value) -> Value:
        for op in leaf.moves:  # a cast may have stood before it
            x = self.add(retyped(op, [x, *map(self.copy, op.inputs[1:])], x.type.dtype))
        return leaf.layout.to_frame(self, self.reshape(x, leaf.layout.shape))

    def _lifted(self, leaf: Leaf) -> Value:
        if leaf not in self._made:
            value, op = leaf.value, leaf.value.owner
            is_computed = is_float(value.type.dtype) and value not in self._stored
            if is_computed and isinstance(op, MapOp | CastOp):
                made = self._apply(op, [self._lifted(leaf._replace(value=each)) for each in op.inputs])
            elif is_computed and isinstance(op, View | GatherOp):
                made = self._lifted(Leaf(op.inputs[0], (op, *leaf.moves), leaf.layout))
            else:
                made = self.moved(leaf)
                if is_float(value.type.dtype) and not is_computed:
                    self.leaves[leaf] = made
            self._made[leaf] = made
        return self._made[leaf]

    def _apply(self, op: MapOp | CastOp, operands: list[Value]) -> Value:
        if isinstance(op, MapOp):
            return self._note(MapOp(op.fn.data, *operands))
        return self._note(CastOp(operands[0], op.type.dtype))

    def _note(self, op: Primitive) -> Value:
        self.arithmetic.append(op)
        return self.add(op)

    def copy(self, value: Value) -> Value:
        if value not in self._copies:
            assert isinstance(value.owner, Op)
            self._copies[value] = self.add(clone(value.owner, {x: self.copy(x) for x in value.owner.inputs}))
        return self._copies[value]
