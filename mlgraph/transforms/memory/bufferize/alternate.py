"""Doubles the body of a loop that cannot update a large carry in place.

The first half then writes a temporary and the second writes the carry back, where each would have copied.
"""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation

from mlgraph.dialects.base import Op, captures, clone, ops_of, position_of, replace
from mlgraph.dialects.kernel import FusedOp
from mlgraph.dialects.module import all_ops
from mlgraph.dialects.tensor import Builder, ForOp
from mlgraph.dialects.tensor.control import Loop, yielded
from mlgraph.dialects.tensor.movement import without_reshapes
from mlgraph.dialects.tensor.ops import uniform_value
from mlgraph.dialects.types import Value
from mlgraph.transforms.base import Run, insert_like, move_before, set_yielded, take_block
from mlgraph.transforms.memory.bufferize.analysis import can_overwrite

SMALLEST_CARRY = 1 << 15  # bytes
LONGEST_BODY = 24  # ops


def alternate_buffers(module: ModuleOp, run: Run) -> None:
    for loop in [op for op in all_ops(module) if isinstance(op, ForOp)]:
        count, ops = uniform_value(loop.count), ops_of(loop.block)
        simple = len(ops) <= LONGEST_BODY and not any(isinstance(each, Loop) for each in loop.block.walk())
        if (
            simple
            and (count or 0) > 1
            and any(_must_copy(loop, *each) for each in zip(loop.carried, yielded(loop.block)))
        ):
            run.remark("rewrite", "alternate-buffers", loop)
            _double(loop, ops[:-1], count)


def _must_copy(loop: ForOp, old: Value, new: Value) -> bool:
    """Whether a carry's next value is another's present one, or is begun while the old one is needed."""
    if old.type.bytes < SMALLEST_CARRY:
        return False
    first = _origin(new)
    kernel = first.owner
    if not isinstance(kernel, FusedOp) or kernel.parent is not loop.block:
        return first in loop.carried and first is not old
    readers = [number for number, operand in enumerate(kernel.inputs) if _origin(operand) is old]
    if not all(can_overwrite(kernel, number, position_of(first)) for number in readers):
        return True
    later = [op for op in ops_of(loop.block) if kernel.is_before_in_block(op)]
    return any(_origin(each) is old for op in later for each in (*op.inputs, *captures(op.blocks)))


def _origin(value: Value) -> Value:
    """The value that kernels would update in place to give this one."""
    value = without_reshapes(value)
    while isinstance(kernel := value.owner, FusedOp) and (tied := kernel.tied.data[position_of(value)]) >= 0:
        value = without_reshapes(kernel.inputs[tied])
    return value


def _double(loop: ForOp, body: list[Op], count: int) -> None:
    carried, results = loop.carried, yielded(loop.block)

    def iteration(arguments: Sequence[Value], before: Operation | None) -> list[Value]:
        values = dict(zip(carried, arguments))
        for op in body:
            move_before(clone(op, values), before)
        return [values.get(each, each) for each in results]

    initial = iteration(loop.initial, loop) if count % 2 else loop.initial
    set_yielded(loop.block, iteration(results, loop.block.last_op))
    half = Builder.replacing(loop).full(loop.count.type, count // 2)
    replace(loop, insert_like(ForOp(half, initial, take_block(loop)), loop))
