"""Takes the sums over a batch out of a loop whose rows are otherwise independent, so that it can be sunk.

A loss that is added up step by step, or the gradient of a shared weight, joins the rows in each iteration.
But no row reads it back. So the loop only stacks the terms, one op sums all the stack's layers at once, and
a second loop does what followed the sums:

    for t {                         for t { y = step(y);  stack[t] = y * y }
      y = step(y)           =>      sums = sum(stack, axis=1)
      total += sum(y * y)           for t { total += sums[t] }
    }

If the stacks would be large, the three repeat for one span of iterations at a time. A loop is split if

1. its count is known, and all of it is primitives on one device;
2. the rows meet only in reductions and products that stand directly in its body;
3. nothing with rows depends on those, in the same iteration or a later one; and
4. no check moves past another, or past a loop that might never end.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from xdsl.dialects.builtin import ModuleOp, UnitAttr
from xdsl.ir import Block

from mlgraph.dialects.base import Op, arguments_of, block_of, captures, clone, nested_ops, ops_of, replace
from mlgraph.dialects.module import all_ops
from mlgraph.dialects.tensor import (
    ArgReduceOp,
    ArgsortOp,
    Builder,
    ConstantOp,
    ContractOp,
    EmptyOp,
    ForOp,
    IfOp,
    ReduceOp,
    ReshapeOp,
    SliceOp,
    SparseProductOp,
    TransferOp,
    TransposeOp,
    UpdateOp,
    WhileOp,
    YieldOp,
)
from mlgraph.dialects.tensor.control import Loop, yielded
from mlgraph.dialects.tensor.movement import View
from mlgraph.dialects.tensor.ops import Primitive, uniform_value
from mlgraph.dialects.tensor.traits import is_check
from mlgraph.dialects.types import Value
from mlgraph.transforms.base import Pass, Run
from mlgraph.transforms.loops.costs import MOST_LANE_PRODUCTS
from mlgraph.transforms.loops.row_axes import RowAxes, follow_rows
from mlgraph.transforms.loops.rows import FEWEST_LANES
from mlgraph.transforms.tensor.dead_code import remove_dead_code

SPANS = "mlg.spans"  # on the loop that repeats the three, which sinking leaves alone
LEAST_WORK = 512  # elements and multiplications in an iteration. Less is sunk whole, sums and all.
MOST_ROW_WORK = {"cpu": 1 << 11, "gpu": 1 << 15}  # likewise. A row with more would not be sunk.
STACK_BYTES = 6 << 20  # so that the stacks stay in the last cache
SHORTEST_SPAN = 4  # iterations


class SplitLoops(Pass):
    """Moves the sums over a loop's rows behind the loop, so that each row can run through it alone."""

    name = "mlg-split-loops"
    accepts = ("placed",)
    optional = True

    def run(self, module: ModuleOp, run: Run) -> None:
        loops = (
            [op for op in all_ops(module) if isinstance(op, ForOp)] if run.allows("mlg-sink-loops") else []
        )
        has_changed = False
        for loop in reversed(loops):  # inner ones first, since a split copies the body
            if parts := _find_parts(loop):
                splitter = _Splitter(loop, parts)
                if splitter.split():
                    run.remark("rewrite", "split-loops", loop)
                    has_changed = True
                for op in splitter.row_sums.values():
                    op.drop_all_references()
        if has_changed:
            remove_dead_code(module)


class _Parts(NamedTuple):
    rows: RowAxes
    tail: set[Op]  # the sums, and the ops that depend on them
    tail_values: set[Value]  # their results, and the carries that those become


def _find_parts(loop: ForOp) -> _Parts | None:
    ops = list(nested_ops(loop.block))
    devices = {each.type.device for op in ops for each in (*op.inputs, *op.outputs)}
    if (uniform_value(loop.count) or 0) < SHORTEST_SPAN or len(devices) != 1 or not all(map(_can_sink, ops)):
        return None
    device, widest = (
        loop.count.type.placement,
        max((max(x.type.shape, default=1) for x in loop.carried), default=1),
    )
    if _work_of(max(ops, key=_work_of)) > widest * MOST_ROW_WORK[device]:
        return None  # whichever the rows are
    candidates = [
        (size, parts)
        for carry in loop.carried
        for axis, size in enumerate(carry.type.shape)
        if size >= FEWEST_LANES and (rows := follow_rows(loop, carry, axis)) and (parts := _parts(loop, rows))
    ]
    if not candidates:
        return None
    size, parts = max(candidates, key=lambda x: (len(x[1].rows.axes), not x[1].rows.crossings, x[0]))
    for other_size, other in candidates:  # tensors with the same rows, which never meet the first
        if other_size == size and other.rows.crossings and parts.rows.axes.keys().isdisjoint(other.rows.axes):
            rows = RowAxes(parts.rows.axes | other.rows.axes, parts.rows.crossings | other.rows.crossings)
            parts = _parts(loop, rows) or parts
    head = [op for op in ops if op not in parts.tail]
    return parts if parts.tail and _would_sink(head, size, device) else None


def _would_sink(head: Sequence[Op], rows: int, device: str) -> bool:
    """An estimate of what `costs` will say. If it is wrong, the stacks have cost a little time."""
    products = sum(_work_of(op) for op in head if isinstance(op, ContractOp) and op.sizes[0] < rows)
    is_light = device == "gpu" or products <= rows * MOST_LANE_PRODUCTS
    return is_light and LEAST_WORK <= sum(map(_work_of, head)) <= rows * MOST_ROW_WORK[device]


def _can_sink(op: Op) -> bool:
    is_known = isinstance(op, Primitive | Loop | IfOp | YieldOp) or is_check(op)
    return is_known and not isinstance(op, TransferOp | SparseProductOp | ArgsortOp)


def _work_of(op: Op) -> int:
    if isinstance(op, ContractOp):
        return op.type.size * op.sizes[-1]
    if isinstance(op, View | ConstantOp | EmptyOp) or not isinstance(op, Primitive):
        return 0
    return (op.x if isinstance(op, ReduceOp) else op.part if isinstance(op, UpdateOp) else op.value).type.size


def _parts(loop: ForOp, rows: RowAxes) -> _Parts | None:
    body = loop.block
    if not all(
        isinstance(op, ReduceOp | ArgReduceOp | ContractOp) and op.parent is body for op in rows.crossings
    ):
        return None
    tail, values = set(rows.crossings), {op.value for op in rows.crossings}
    pending = list(values)
    for value in pending:
        for use in value.uses:
            user = body.find_ancestor_op_in_block(use.operation)
            assert isinstance(user, Op)
            if user in rows.crossings:
                return None
            found = [loop.carried[use.index]] if user is body.last_op else user.outputs
            tail.update([user] * (user is not body.last_op))
            pending += (each for each in found if each not in values)
            values.update(found)
    sides = [[x for op in ops_of(body) if (op in tail) == side for x in op.walk()] for side in (True, False)]
    moves_check = any(map(is_check, sides[0])) and any(
        is_check(x) or isinstance(x, WhileOp) for x in sides[1]
    )
    return None if moves_check or not values.isdisjoint(rows.axes) else _Parts(rows, tail, values)


def _within_rows(op: ReduceOp, rows: RowAxes) -> Op:
    """The part of a reduction that each row can do alone, which shrinks the stack. It is in no block."""
    others = [axis for axis in op.axes.data if axis != rows.axes[op.x]]
    part = ReduceOp(op.x, op.kind.data, others) if others else ReshapeOp(op.x, op.x.type.shape)
    part.location = op.location
    return part


class _Splitter:
    def __init__(self, loop: ForOp, parts: _Parts) -> None:
        self._loop, self._parts = loop, parts
        *ops, _ = ops_of(loop.block)
        self._sums = [op for op in ops if op in parts.rows.crossings]
        self._head = [op for op in ops if op not in parts.tail]
        self._tail = [op for op in ops if op in parts.tail and op not in self._sums]
        used = (each for op in self._tail for each in (*op.inputs, *captures(op.blocks)))
        self._handed_on = [
            x for x in dict.fromkeys(used) if self._is_inside(x) and x not in parts.tail_values
        ]
        self.row_sums = {op: _within_rows(op, parts.rows) for op in self._sums if isinstance(op, ReduceOp)}
        self._head += self.row_sums.values()
        terms = (self._without_views(x) for op in self._sums if op not in self.row_sums for x in op.inputs)
        row_sums = (each.value for each in self.row_sums.values())
        self._stacked = list(dict.fromkeys([*self._handed_on, *row_sums, *filter(self._is_inside, terms)]))

    def split(self) -> bool:
        loop, count = self._loop, uniform_value(self._loop.count)
        layer = sum(each.type.bytes for each in (*self._stacked, *(op.value for op in self._sums)))
        longest = min(count, STACK_BYTES // max(1, layer))
        if longest < SHORTEST_SPAN:
            return False
        exact = (each for each in range(longest, longest // 2, -1) if count % each == 0)
        span = next(exact, -(-count // -(-count // longest)))
        builder = Builder.replacing(loop)
        if span == count:
            replace(loop, self._one_span(builder, span, loop.count, loop.initial))
            return True
        block = Block(arg_types=[loop.count.type, *loop.result_types, loop.count.type])
        _, *carried, left = arguments_of(block)
        inside = builder.inside(block)
        steps = inside.map("minimum", left, span) if count % span else inside.full(left.type, span)
        inside.insert(
            YieldOp(*self._one_span(inside, span, steps, carried), inside.map("subtract", left, span))
        )
        spans = builder.full(loop.count.type, -(-count // span))
        outer = ForOp(spans, [*loop.initial, loop.count], block)
        outer.attributes[SPANS] = UnitAttr()
        replace(loop, builder.insert(outer)[:-1])
        return True

    def _is_inside(self, value: Value) -> bool:
        return block_of(value) is self._loop.block

    def _without_views(self, value: Value) -> Value:
        """Stacked as it was made, a row's part is written in one piece."""
        while self._is_inside(value) and isinstance(value.owner, TransposeOp | ReshapeOp):
            value = value.owner.x
        return value

    def _one_span(self, builder: Builder, span: int, steps: Value, initial: Sequence[Value]) -> list[Value]:
        """A last span that is short leaves some layers unwritten. Their sums are never read."""
        now = dict(zip(self._loop.carried, initial))
        in_tail = [each for each in now if each in self._parts.tail_values]
        in_head = [each for each in now if each not in in_tail]
        empty = {x: builder.add(EmptyOp(x.type.shaped((span, *x.type.shape)))) for x in self._stacked}
        stacks = self._part(builder, steps, self._head, now, in_head, reads={}, fills=empty)
        sums = {op.value: self._for_all_layers(builder, op, stacks, span) for op in self._sums}
        builder.like(self._loop)
        self._part(builder, steps, self._tail, now, in_tail, reads=stacks | sums, fills={})
        return list(now.values())

    def _part(
        self, builder: Builder, steps: Value, ops: Sequence[Op], now: dict[Value, Value],
        carries: Sequence[Value], reads: Mapping[Value, Value], fills: Mapping[Value, Value],
    ) -> dict[Value, Value]:  # fmt: skip
        """A loop of some ops, which moves some carries on in `now`. Gives the stacks that it fills."""
        initial = [*(now[each] for each in carries), *fills.values(), builder.full(steps.type, 0)]
        block = Block(arg_types=[steps.type, *(each.type for each in initial)])
        inside, (_, *arguments, layer) = builder.inside(block), arguments_of(block)
        values: dict[Value, Value] = dict(zip(carries, arguments))
        for value, stack in reads.items():
            rank = len(stack.type.shape)
            row = inside.add(SliceOp(stack, [0] * rank, [1] * rank, (1, *value.type.shape), {0: layer}))
            values[value] = inside.reshape(row, value.type.shape)
        block.add_ops([clone(op, values) for op in ops])
        following = dict(zip(self._loop.carried, yielded(self._loop.block)))
        results = [values.get(following[each], following[each]) for each in carries]
        for value, stack in zip(fills, arguments[len(carries) :]):
            row, rank = inside.reshape(values[value], (1, *value.type.shape)), len(stack.type.shape)
            results.append(inside.add(UpdateOp(stack, row, [0] * rank, [1] * rank, {0: layer})))
        inside.insert(YieldOp(*results, inside.map("add", layer, 1)))
        final = builder.insert(ForOp(steps, initial, block))
        now.update(zip(carries, final))
        return dict(zip(fills, final[len(carries) :]))

    def _for_all_layers(self, builder: Builder, op: Op, stacks: Mapping[Value, Value], span: int) -> Value:
        def stacked(value: Value) -> Value:
            view = value.owner
            if value in stacks or not self._is_inside(value):
                return stacks.get(value) or builder.broadcast(value, (span, *value.type.shape))
            if isinstance(view, TransposeOp):
                return builder.transpose(stacked(view.x), [0, *(axis + 1 for axis in view.order.data)])
            assert isinstance(view, ReshapeOp)
            return builder.reshape(stacked(view.x), (span, *value.type.shape))

        builder.like(op)
        if isinstance(op, ReduceOp):
            axis = self._parts.rows.axes[op.x]
            earlier = sum(each < axis for each in op.axes.data)
            return builder.reduce(stacks[self.row_sums[op].value], op.kind.data, [1 + axis - earlier])
        if isinstance(op, ArgReduceOp):
            return builder.add(ArgReduceOp(stacked(op.x), op.kind.data, op.axis.data + 1))
        return builder.add(ContractOp(*map(stacked, op.inputs)))
