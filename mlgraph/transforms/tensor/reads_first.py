"""Moves an overwrite behind the work that still reads the old value, which spares a copy of it.

    old = x;  x[i] = 0;  s = sum(old[j])        =>      s = sum(x[j]);  x[i] = 0

What depends on the overwrite moves with it. Only primitives may overtake an op that can fail.
"""

from __future__ import annotations

from itertools import islice

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block

from mlgraph.dialects.base import Op, captures, nested_ops
from mlgraph.dialects.kernel import Body
from mlgraph.dialects.module import functions_of
from mlgraph.dialects.tensor import CastOp, GatherOp, IfOp, MapOp, YieldOp
from mlgraph.dialects.tensor.movement import View, without_reshapes
from mlgraph.dialects.tensor.ops import Primitive
from mlgraph.dialects.types import Value
from mlgraph.transforms.base import Run, move_before
from mlgraph.transforms.tensor.effects import may_fail, overwritten_by

FARTHEST = 64  # ops that an overwrite is moved past, or that are followed from the old value


def put_reads_first(module: ModuleOp, run: Run) -> None:
    if not run.allows("reads-first"):
        return
    for function in functions_of(module).values():
        ops = list(nested_ops(function.block, Body))
        order = {op: number for number, op in enumerate(ops)}
        taken: set[tuple[Value, Block | None]] = set()  # only the last op to want a value can have it
        for op in reversed(ops):
            wanted = [old for old in _taken_over_by(op) if (old, op.parent) not in taken]
            taken.update((old, op.parent) for old in wanted)
            readers = _readers_of(wanted)
            if any(order[each] > order[op] for each in readers) and _sink(op, readers):
                run.remark("rewrite", "reads-first", op)


def _taken_over_by(op: Op) -> list[Value]:
    if not isinstance(op, IfOp):
        return overwritten_by(op)
    inside = {old for block in op.blocks for each in nested_ops(block, Body) for old in overwritten_by(each)}
    return [value for value in map(without_reshapes, captures(op.blocks)) if value in inside]


def _readers_of(values: list[Value]) -> set[Op]:
    """The ops that read these values, themselves or through those that fusion would compute in them."""
    readers: set[Op] = set()
    pending = [value for value in values if value.type.size > 1]
    while pending and len(readers) < FARTHEST:
        for use in islice(pending.pop().uses, FARTHEST):
            if isinstance(op := use.operation, Op) and op not in readers:
                readers.add(op)
                pending += op.results if isinstance(op, View | GatherOp | MapOp | CastOp) else ()
    return readers


def _sink(overwrite: Op, readers: set[Op]) -> bool:
    dependents, changed = [overwrite], set(overwrite.results)
    holds_check = may_fail(overwrite)
    last, count = None, 0  # the last reader that can go first, and how many dependents stand before it
    op = overwrite.next_op
    for _ in range(FARTHEST):
        if not isinstance(op, Op) or isinstance(op, YieldOp):
            break
        is_guarded = holds_check and not isinstance(op, Primitive)
        if not changed.isdisjoint((*op.inputs, *captures(op.blocks))) or is_guarded:
            dependents.append(op)
            changed.update(op.results)
            holds_check = holds_check or may_fail(op)
        elif not readers.isdisjoint(op.walk()):
            last, count = op, len(dependents)
        op = op.next_op
    anchor = last and last.next_op
    for each in dependents[:count]:
        move_before(each, anchor)
    return last is not None
