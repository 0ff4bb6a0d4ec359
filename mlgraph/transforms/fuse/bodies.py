"""Writes the kernel for one group of roots."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial, reduce
from math import prod
from typing import Any

from xdsl.ir import Block

from mlgraph.dialects.base import Op
from mlgraph.dialects.index import Index, flatten
from mlgraph.dialects.kernel import (
    EvaluateOp,
    FailOp,
    FusedOp,
    GiveOp,
    GuardOp,
    LiteralOp,
    ProductOp,
    RoutineOp,
    RunningSumOp,
    SweepOp,
    WithinOp,
)
from mlgraph.dialects.locations import fuse_locations
from mlgraph.dialects.tensor import (
    AssertOp,
    CastOp,
    CheckIndexOp,
    ConcatenateOp,
    ConstantOp,
    ContractOp,
    CumsumOp,
    EmptyOp,
    GatherOp,
    IotaOp,
    MapOp,
    PadOp,
    ReduceOp,
    ScatterOp,
    SparseProductOp,
    UpdateOp,
)
from mlgraph.dialects.tensor.movement import View, without_reshapes
from mlgraph.dialects.types import BufferType, IndexType, ScalarType, TensorType, Value
from mlgraph.transforms.base import Run, insert_like
from mlgraph.transforms.decompose import frame_of
from mlgraph.transforms.fuse import views
from mlgraph.transforms.fuse.groups import Frame, Group
from mlgraph.transforms.fuse.roots import Root, Roots
from mlgraph.transforms.scalars import Scalars

MOST_STORED_VALUES = 2**40  # bounds positions in a sparse matrix whose count is known only at run time
CHUNKS = {"cpu": 128, "gpu": 4096}  # into which a sparse matrix's stored values are cut
SHORTEST_CHUNK = 128


def build_kernel(group: Group, roots: Roots, computed: dict[Value, Value], run: Run) -> None:
    """Insert the kernel, and note in `computed` which of its results stands for each root's value."""
    body = _Body(group, roots)
    head = group.first.op
    if isinstance(head, ContractOp):
        body.write_product(head)
    elif isinstance(head, SparseProductOp):
        body.write_sparse_product(
            head, _chunk_sums(head, group, roots) if run.allows("split-sparse-rows") else None
        )
    elif isinstance(head, CumsumOp):
        body.write_scan(head)
    elif isinstance(head, ScatterOp):
        body.write_scatter(head)
    elif isinstance(head, CheckIndexOp | AssertOp):
        body.write_check(head)
    elif group.frame:
        body.write_rows(group.frame)
    else:
        body.write_members(group.roots, body.point(group.size)[0])

    assert head.parent is not None
    tied = []
    for value in body.outputs:
        start = without_reshapes(value.owner.x) if isinstance(value.owner, UpdateOp | ScatterOp) else None
        if isinstance(value.owner, ConcatenateOp) and len(_pieces_in(group, value)) < len(value.owner.inputs):
            if value not in computed:
                head.parent.insert_op_before(empty := EmptyOp(value.type), head)
                computed[value] = empty.value
            start = computed[value]
        tied.append(-1 if start is None else body.input(start).index)  # type: ignore[attr-defined]
    kernel = FusedOp(list(body.inputs), [value.type for value in body.outputs], tied, body.entry)
    kernel.location = fuse_locations(op.location for op in body.sources)
    head.parent.insert_op_before(kernel, head)
    computed.update(zip(body.outputs, kernel.results))


def _chunk_sums(op: SparseProductOp, group: Group, roots: Roots) -> Value | None:
    """Insert the kernel that does the bulk of any long rows, unless no row can be long enough to matter."""
    stored, (depth, width) = op.inputs[2].type.size, op.dense.type.shape
    longest = depth if stored < 0 else stored
    most = op.type.shape[0] * depth if stored < 0 else stored
    chunks = min(CHUNKS[op.type.device or "cpu"], most // SHORTEST_CHUNK)
    if longest < 8 * SHORTEST_CHUNK or chunks < 2 or width > 4096:
        return None
    body = _Body(group, roots)
    type_ = body.write_chunk_sums(op, chunks)
    return insert_like(FusedOp(list(body.inputs), [type_], [-1], body.entry), op)[0]


def _pieces_in(group: Group, value: Value) -> list[Root]:
    return [root for root in group.roots if root.op is value.owner]


class _Body(Scalars):
    def __init__(self, group: Group, roots: Roots) -> None:
        super().__init__(Block())
        self.entry = self.block
        self.inputs: dict[Value, Value] = {}
        self.outputs: dict[Value, Value] = {}
        self.sources: list[Op] = [root.op for root in group.roots]
        self._group, self._roots = group, roots
        self._known: ChainMap[object, Any] = ChainMap()  # by (value, index), or by value for the group's own
        self._kept: dict[Value, Value] = {}  # the local that holds a row of a value between sweeps
        self._step = Index()  # of the sweep being written

    def point(self, *sizes: int) -> list[Index]:
        return [Index.of(self.entry.insert_arg(IndexType(size), len(self.entry.args))) for size in sizes]

    def input(self, value: Value) -> Value:
        if value not in self.inputs:
            self.inputs[value] = self.entry.insert_arg(BufferType.holding(value.type), len(self.inputs))
        return self.inputs[value]

    def output(self, value: Value) -> Value:
        if value not in self.outputs:
            self.outputs[value] = self.entry.insert_arg(
                BufferType.holding(value.type), len(self.inputs) + len(self.outputs)
            )
        return self.outputs[value]

    @contextmanager
    def nested(self, *sizes: int) -> Iterator[Block]:
        self._known = self._known.new_child()
        with self.within(Block(arg_types=[IndexType(size) for size in sizes])) as block:
            yield block
        self._known = self._known.parents

    def element(self, value: Value, index: Index) -> Value:
        """The scalar at a flat position of a tensor."""
        if value in self._known:
            return self._known[value]  # type: ignore[no-any-return]
        key = (value, None if isinstance(value.owner, ConstantOp) and value.owner.is_uniform else index)
        if key not in self._known:
            if value in self._kept:
                self._known[key] = self.load(self._kept[value], self._step)
            elif value in self._roots.stored:
                self._known[key] = self.load(self.input(value), index)
            else:
                self._known[key] = self._compute(value, index)
        return self._known[key]  # type: ignore[no-any-return]

    def index_of(self, integers: Value, position: Index, size: int) -> Index:
        key = (integers, position, size)
        if key not in self._known:
            self._known[key] = self.as_index(self.element(integers, position), size)
        return self._known[key]  # type: ignore[no-any-return]

    def _compute(self, value: Value, index: Index) -> Value:
        op = value.owner
        if isinstance(op, View):
            return self.element(op.source, views.in_source(op, index, self.index_of))
        if isinstance(op, ConstantOp):
            return self.add(LiteralOp(op.elements))
        if isinstance(op, IotaOp):
            return self.add(EvaluateOp(index))
        assert isinstance(op, Op)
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
            inside, bounds = views.in_padded(op, index)
            return self._guarded(
                bounds, partial(self.element, op.x, inside), lambda: self.add(LiteralOp(op.fill))
            )
        assert isinstance(op, ConcatenateOp)
        return self._chosen_piece(views.in_pieces(op, index), op.type.dtype)

    def _chosen_piece(self, pieces: Sequence[tuple[Value, Index, views.Bound]], dtype: str) -> Value:
        if not pieces:  # under a guard that never holds
            return self.literal(0, dtype)
        (piece, index, bound), *rest = pieces
        return self._guarded(
            [bound] if rest else [],
            partial(self.element, piece, index),
            lambda: self._chosen_piece(rest, dtype),
        )

    def _guarded(
        self, bounds: Sequence[views.Bound], inside: Callable[[], Value], outside: Callable[[], Value]
    ) -> Value:
        if not bounds:
            return inside()
        condition = reduce(partial(self.apply, "and"), [self.add(WithinOp(*bound)) for bound in bounds])
        return self._either(condition, lambda: [inside()], lambda: [outside()])[0]

    def _either(self, condition: Value, *sides: Callable[[], list[Value]]) -> Sequence[Value]:
        blocks = []
        for side in sides:
            with self.nested() as block:
                self.insert(GiveOp(*side()))
            blocks.append(block)
        return self.insert(GuardOp(condition, *blocks))

    def write_members(self, members: Sequence[Root], position: Index) -> list[Value]:
        """Compute roots at one position, and return the terms of the reductions among them."""
        terms, stores = [], []
        for root in members:
            op, value = root.op, root.op.value
            if root.kind == "reduce" and value not in self._known:
                terms.append(self.element(op.inputs[0], position))
            elif isinstance(op, UpdateOp):
                stores.append(
                    (self.element(op.part, position), value, views.in_whole(op, position, self.index_of))
                )
            elif isinstance(op, ConcatenateOp) and root.piece:
                stores.append(
                    (
                        self.element(root.piece[0], position),
                        value,
                        views.in_concatenation(op, *root.piece, position),
                    )
                )
            else:
                scalar = self._known[value] if value in self._known else self._compute(value, position)
                if value in self._roots.stored:
                    self._known[value] = scalar
                if value in self._kept:
                    self.store(scalar, self._kept[value], self._step)
                if self._leaves_kernel(value):
                    stores.append((scalar, value, position))
        # Every load comes before every store, so that a result can take an operand's memory.
        for scalar, value, index in stores:
            self.store(scalar, self.output(value), index)
        return terms

    def _leaves_kernel(self, value: Value) -> bool:
        readers = self._roots.readers.get(value, ())
        return value in self._roots.needed_whole or any(
            reader not in self._group.stages for reader in readers
        )

    def write_rows(self, frame: Frame) -> None:
        group, length = self._group, frame[1]
        (row,) = self.point(frame[0] * frame[2])
        for root in group.roots:
            readers = self._roots.readers.get(root.op.value, ())
            if not group.is_per_row(root) and any(
                group.stages.get(each, -1) > group.stages[root] for each in readers
            ):
                self._kept[root.op.value] = self.local(root.op.value.type.dtype, length)
        finished: list[Root] = []
        for stage in range(max(group.stages.values()) + 2):
            members = [root for root in group.roots if group.stages[root] == stage]
            self.write_members(finished + [root for root in members if root.size != group.size], row)
            swept = [root for root in members if root.size == group.size]
            finished = [root for root in swept if isinstance(root.op, ReduceOp)]
            if swept:
                with self.nested(length) as block:
                    self._step = Index.of(block.args[0])
                    self.insert(GiveOp(*self.write_members(swept, _in_frame(frame, row, self._step))))
                results = self.insert(SweepOp(block, [root.op.kind.data for root in finished]))  # type: ignore[attr-defined]
                self._known.update(zip((root.op.value for root in finished), results))

    def write_product(self, op: ContractOp) -> None:
        batches, rows, columns, depth = op.sizes
        batch, row, column = self.point(batches, rows, columns)
        with self.nested(depth) as left:
            self.insert(
                GiveOp(
                    self.element(
                        op.left, flatten([batch, row, Index.of(left.args[0])], (batches, rows, depth))
                    )
                )
            )
        with self.nested(depth) as right:
            index = flatten([batch, Index.of(right.args[0]), column], (batches, depth, columns))
            self.insert(GiveOp(self.element(op.right, index)))
        self._known[op.value] = self.add(ProductOp(left, right))
        self.write_members(self._group.roots, flatten([batch, row, column], (batches, rows, columns)))

    def write_sparse_product(self, op: SparseProductOp, chunk_sums: Value | None) -> None:
        """A row adds up its stored values, but takes any whole chunks of them from `chunk_sums`."""
        width = op.type.shape[1]
        (position,) = self.point(op.type.size)
        column = position % width
        start, end = (self.element(op.inputs[1], position // width + side) for side in (0, 1))
        if chunk_sums is None:
            total = self._sparse_sum(op, start, end, column)
        else:
            chunks = chunk_sums.type.shape[0]
            length, zero = self._chunk_length(op, chunks), self.literal(0, "i64")

            def whole_chunks() -> list[Value]:
                first = self.apply(
                    "negative", self.apply("floor_divide", self.apply("negative", start), length)
                )
                last = self.apply("floor_divide", end, length)
                return [first, last, *(self.apply("multiply", each, length) for each in (first, last))]

            is_long = self.apply("greater_equal", self.apply("subtract", end, start), length)
            first, last, head_end, tail_start = self._either(
                is_long, whole_chunks, lambda: [zero, zero, end, end]
            )
            with self.nested(chunks) as block:
                self.insert(
                    GiveOp(self.load(self.input(chunk_sums), Index.of(block.args[0]) * width + column))
                )
            total = self.add(SweepOp(block, ["sum"], [first, last]))
            for limits in ((start, head_end), (tail_start, end)):
                total = self.apply("add", total, self._sparse_sum(op, *limits, column))
        self._known[op.value] = total
        self.write_members(self._group.roots, position)

    def write_chunk_sums(self, op: SparseProductOp, chunks: int) -> TensorType:
        """Cut the stored values into equal chunks, and sum each that lies inside one row."""
        rows, width = op.type.shape
        (position,) = self.point(chunks * width)
        length = self._chunk_length(op, chunks)
        start = self.apply("multiply", self.evaluate(position // width), length)
        end = self.apply("add", start, length)
        arguments = [self.input(op.inputs[1]), self.literal(rows, "i64"), start, end]
        inside = self.add(RoutineOp("mlg_is_in_one_row", arguments, [ScalarType("bool")]))
        total = self._sparse_sum(op, start, self.apply("where", inside, end, start), position % width)
        type_ = op.type.shaped((chunks, width))
        self.store(total, self.entry.insert_arg(BufferType.holding(type_), len(self.inputs)), position)
        return type_

    def _chunk_length(self, op: SparseProductOp, chunks: int) -> Value:
        stored = self.element(op.inputs[1], Index(op.type.shape[0]))
        share = self.apply("floor_divide", stored, self.literal(chunks, "i64"))
        return self.apply("add", share, self.literal(SHORTEST_CHUNK, "i64"))

    def _sparse_sum(self, op: SparseProductOp, start: Value, end: Value, column: Index) -> Value:
        dense, _, columns, values = op.inputs
        depth, width = dense.type.shape
        with self.nested(values.type.size if values.type.size > 1 else MOST_STORED_VALUES) as block:
            entry = Index.of(block.args[0])
            factor = self.element(dense, self.index_of(columns, entry, depth) * width + column)
            self.insert(GiveOp(self.apply("multiply", self.element(values, entry), factor)))
        return self.add(SweepOp(block, ["sum"], [start, end]))

    def write_scan(self, op: CumsumOp) -> None:
        frame = frame_of(op.type.shape, [op.axis.data])
        (row,) = self.point(frame[0] * frame[2])
        with self.nested(frame[1]) as block:
            position = _in_frame(frame, row, Index.of(block.args[0]))
            self.store(self.add(RunningSumOp(self.element(op.x, position))), self.output(op.value), position)
        self.insert(SweepOp(block, [], order="scan"))

    def write_scatter(self, op: ScatterOp) -> None:
        shape, axis = op.type.shape, op.axis.data
        frame = prod(shape[:axis]), op.indices.type.size, prod(shape[axis + 1 :])
        (row,) = self.point(frame[0] * frame[2])
        with self.nested(frame[1]) as block:
            position = _in_frame(frame, row, Index.of(block.args[0]))
            update, index = (
                self.element(op.updates, position),
                views.in_indexed(shape, axis, op.indices, position, self.index_of),
            )
            self.store(update, self.output(op.value), index, None if op.kind.data == "set" else op.kind.data)
        self.insert(SweepOp(block, [], order="scatter"))

    def write_check(self, op: CheckIndexOp | AssertOp) -> None:
        (position,) = self.point(op.inputs[0].type.size)
        x, zero = self.element(op.inputs[0], position), self.literal(0, "i64")
        if isinstance(op, AssertOp):
            failed, culprit = self.apply("xor", x, self.literal(True, "bool")), zero
        else:
            low, size, culprit = self.literal(op.low.data, "i64"), self.literal(op.size.data, "i64"), x
            failed = self.apply("or", self.apply("less", x, low), self.apply("greater_equal", x, size))
            wrapped = self.apply("where", self.apply("less", x, zero), self.apply("add", x, size), x)
            # A bad index becomes 0, so that a GPU can run on safely until the host sees the failure.
            self.store(self.apply("where", failed, zero, wrapped), self.output(op.value), position)
        message = op.message.data.replace("{}", "{ }") if isinstance(op, AssertOp) else op.message.data
        with self.when(failed):
            self.insert(failure := FailOp(culprit, message))
        failure.location = op.location


def _in_frame(frame: Frame, row: Index, step: Index) -> Index:
    return flatten([row // frame[2], step, row % frame[2]], frame)
