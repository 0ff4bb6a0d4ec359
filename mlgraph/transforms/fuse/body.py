"""The body of one kernel: it computes any element of any tensor from the stored ones."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial, reduce

from xdsl.ir import Block

from mlgraph.dialects.attributes import Text
from mlgraph.dialects.base import Op, add_argument
from mlgraph.dialects.index import Index
from mlgraph.dialects.kernel import (
    EvaluateOp,
    GuardOp,
    InsideOp,
    LiteralOp,
    WithinOp,
    YieldOp,
)
from mlgraph.dialects.tensor import (
    CastOp,
    ConcatenateOp,
    ConstantOp,
    GatherOp,
    IotaOp,
    MapOp,
    PadOp,
    ScatterOp,
    UpdateOp,
)
from mlgraph.dialects.tensor.movement import View
from mlgraph.dialects.tensor.padding import mask_of
from mlgraph.dialects.types import Buffer, BufferType, IndexType, Scalar, Value
from mlgraph.transforms.fuse.groups import Group
from mlgraph.transforms.fuse.roots import Root, Roots
from mlgraph.transforms.kernel import views
from mlgraph.transforms.kernel.builder import KernelBuilder
from mlgraph.transforms.kernel.hints import Condition, conditions_at, shared
from mlgraph.transforms.tensor.affine import taking_apart


class Body(KernelBuilder):
    def __init__(self, group: Group, roots: Roots) -> None:
        super().__init__(Block())
        self.entry = self.block
        self.inputs: dict[Value, Buffer] = {}
        self.outputs: dict[Value, Buffer] = {}
        self.sources: list[Op] = [root.op for root in group.roots]
        self.group, self.roots = group, roots
        self.known: ChainMap[object, Scalar] = (
            ChainMap()
        )  # by (value, index), or by value for the group's own
        self._indices: ChainMap[object, Index] = ChainMap()
        self.kept: dict[Value, Buffer] = {}  # the local that holds a row of a value between reductions
        self.step = Index()  # of the reduction being written

    def point(self, *sizes: int) -> list[Index]:
        """The run-time sizes are loaded first, where a schedule can reach them from any loop."""
        for size in (size for root in self.group.roots for size in root.sizes):
            self.element(size, Index())
        return [Index.of(add_argument(self.entry, IndexType(size))) for size in sizes]

    def inside(self, condition: Condition, skips: Text | None = None) -> Scalar:
        size = self.element(condition.size, Index())
        return self.add(InsideOp(size, *condition.coordinate.undivided(), skips))

    def hint(self, conditions: Iterable[Condition]) -> None:
        for each in dict.fromkeys(conditions):
            if each.coordinate.terms:
                self.inside(each, Text("padding"))

    def hint_at(self, roots: Iterable[Root], position: Index) -> None:
        """What holds for all of some roots, each of which computes the element at a position."""
        self.hint(shared(conditions_at(each.extents, position) for each in roots))

    def input(self, value: Value) -> Buffer:
        if value not in self.inputs:
            self.inputs[value] = add_argument(self.entry, BufferType.holding(value.type), len(self.inputs))
        return self.inputs[value]

    def output(self, value: Value) -> Buffer:
        if value not in self.outputs:
            self.outputs[value] = add_argument(
                self.entry, BufferType.holding(value.type), len(self.inputs) + len(self.outputs)
            )
        return self.outputs[value]

    @contextmanager
    def nested(self, *sizes: int) -> Iterator[Block]:
        self.known, self._indices = self.known.new_child(), self._indices.new_child()
        with self.within(Block(arg_types=[IndexType(size) for size in sizes])) as block:
            yield block
        self.known, self._indices = self.known.parents, self._indices.parents

    def element(self, value: Value, index: Index) -> Scalar:
        """The scalar at a flat position of a tensor."""
        if value in self.known:
            return self.known[value]
        key = (value, None if isinstance(value.owner, ConstantOp) and value.owner.is_uniform else index)
        if key not in self.known:
            if value in self.kept:
                self.known[key] = self.load(self.kept[value], self.step)
            elif value in self.roots.stored:
                self.known[key] = self.load(self.input(value), index)
            else:
                self.known[key] = self._compute(value, index)
        return self.known[key]

    def index_of(self, integers: Value, position: Index, size: int) -> Index:
        return taking_apart(self._index_from_data)(integers, position, size)

    def _index_from_data(self, integers: Value, position: Index, size: int) -> Index:
        key = (integers, position, size)
        if key not in self._indices:
            index = self.element(integers, position)
            for each in conditions_at(self.roots.reach.of(integers), position):  # beyond, it may be anything
                index = self.apply("where", self.inside(each), index, self.literal(0, "i64"))
            self._indices[key] = self.as_index(index, size)
        return self._indices[key]

    def _compute(self, value: Value, index: Index) -> Scalar:
        op = value.owner
        if isinstance(op, View):
            return self.element(op.source, views.in_source(op, index, self.index_of))
        if isinstance(op, ConstantOp):
            return self.add(LiteralOp(op.elements))
        if isinstance(op, IotaOp):
            return self.add(EvaluateOp(index))
        assert isinstance(op, Op)
        if mask := mask_of(op):
            is_inside = self.inside(conditions_at([mask.extent], index)[0])
            return self.apply("where", is_inside, *(self.element(each, index) for each in op.inputs[1:]))
        self.sources.append(op)
        if isinstance(op, MapOp):
            return self.apply(op.fn.data, *(self.element(operand, index) for operand in op.inputs))
        if isinstance(op, CastOp):
            return self.convert(self.element(op.x, index), op.type.dtype)
        if isinstance(op, GatherOp):
            return self.element(
                op.x, views.in_indexed(op.x.type.shape, op.axis.data, op.indices, index, self.index_of)
            )
        if isinstance(op, PadOp):
            return self._guarded(views.in_padded(op, index), lambda: self.add(LiteralOp(op.fill)))
        assert isinstance(op, ConcatenateOp)
        return self._chosen_piece(views.in_pieces(op, index), op.type.dtype)

    def _chosen_piece(self, pieces: Sequence[views.Guarded], dtype: str) -> Scalar:
        if not pieces:  # under a guard that never holds
            return self.literal(0, dtype)
        first, *rest = pieces
        return self._guarded(
            first if rest else first._replace(bounds=[]), lambda: self._chosen_piece(rest, dtype)
        )

    def _guarded(self, part: views.Guarded, outside: Callable[[], Scalar]) -> Scalar:
        def inside() -> Scalar:
            return self.element(part.tensor, part.position(self.named))

        if not part.bounds:
            return inside()
        condition = reduce(partial(self.apply, "and"), [self.add(WithinOp(*bound)) for bound in part.bounds])
        return self.either(condition, lambda: [inside()], lambda: [outside()])[0]

    def either(self, condition: Scalar, *sides: Callable[[], list[Scalar]]) -> Sequence[Scalar]:
        blocks = []
        for side in sides:
            with self.nested() as block:
                self.insert(YieldOp(*side()))
            blocks.append(block)
        return self.insert(GuardOp(condition, *blocks))

    def write_members(self, members: Sequence[Root], position: Index) -> list[Scalar]:
        """Compute roots at one position, and return the terms of the reductions among them."""
        terms, stores = [], []
        for root in members:
            op, value = root.op, root.op.value
            if root.kind == "reduce" and value not in self.known:
                terms.append(self.element(op.inputs[0], position))
            elif isinstance(op, UpdateOp):
                scalar = self.element(op.part, position)
                stores.append((scalar, value, views.in_whole(op, position, self.index_of)))
            elif isinstance(op, ScatterOp):
                index = views.in_indexed(op.type.shape, op.axis.data, op.indices, position, self.index_of)
                stores.append((self.element(op.updates, position), value, index))
            elif isinstance(op, ConcatenateOp) and root.piece:
                scalar = self.element(root.piece[0], position)
                stores.append((scalar, value, views.in_concatenation(op, *root.piece, position)))
            else:
                scalar = self.known[value] if value in self.known else self._compute(value, position)
                if value in self.roots.stored:
                    self.known[value] = scalar
                if value in self.kept:
                    self.store(scalar, self.kept[value], self.step)
                if self._leaves_kernel(value):
                    stores.append((scalar, value, position))
        # Every load comes before every store, so that a result can take an operand's memory.
        for scalar, value, index in stores:
            self.store(scalar, self.output(value), index)
        return terms

    def _leaves_kernel(self, value: Value) -> bool:
        readers = self.roots.readers.get(value, ())
        return value in self.roots.needed_whole or any(reader not in self.group.stages for reader in readers)
