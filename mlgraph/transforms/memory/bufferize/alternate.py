"""Doubles the body of a loop that cannot update a large carry in place.

The first half then writes a temporary and the second writes the carry back, where each would have copied.
"""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation

from mlgraph.dialects.base import Op, arguments_of, captures, clone, ops_of, position_of, replace
from mlgraph.dialects.index import Index
from mlgraph.dialects.kernel import FusedOp
from mlgraph.dialects.module import all_ops
from mlgraph.dialects.tensor import Builder, ForOp
from mlgraph.dialects.tensor.control import Loop, yielded
from mlgraph.dialects.tensor.movement import without_reshapes
from mlgraph.dialects.tensor.ops import uniform_value
from mlgraph.dialects.types import BufferType, IndexType, Value
from mlgraph.transforms.base import Run, insert_like, move_before, set_yielded, take_block
from mlgraph.transforms.kernel.builder import KernelBuilder
from mlgraph.transforms.memory.bufferize.analysis import can_overwrite

SMALLEST_CARRY = 1 << 15  # bytes
LONGEST_BODY = 24  # ops


def alternate_buffers(module: ModuleOp, run: Run) -> None:
    for loop in [op for op in all_ops(module) if isinstance(op, ForOp)]:
        ops = ops_of(loop.block)
        simple = len(ops) <= LONGEST_BODY and not any(isinstance(each, Loop) for each in loop.block.walk())
        count, carries = uniform_value(loop.count), zip(loop.carried, yielded(loop.block))
        if simple and (count is None or count > 1) and any(_must_copy(loop, *each) for each in carries):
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


def _double(loop: ForOp, body: list[Op], count: int | None) -> None:
    """If the count is odd, one iteration goes ahead of the pairs."""
    carried, results, builder = loop.carried, yielded(loop.block), Builder.replacing(loop)

    def iteration(arguments: Sequence[Value], before: Operation | None) -> list[Value]:
        values = dict(zip(carried, arguments))
        for op in body:
            move_before(clone(op, values), before)
        return [values.get(each, each) for each in results]

    initial: Sequence[Value]
    if count is None:
        pairs, odd = builder.insert(_halving_kernel(loop.count))
        once = ForOp(odd, loop.initial, loop.regions[0].clone().detach_block(0))
        initial = insert_like(once, loop)
    else:
        pairs = builder.full(loop.count.type, count // 2)
        initial = iteration(loop.initial, loop) if count % 2 else loop.initial
    set_yielded(loop.block, iteration(results, loop.block.last_op))
    replace(loop, insert_like(ForOp(pairs, initial, take_block(loop)), loop))


def _halving_kernel(count: Value) -> FusedOp:
    """Gives the quotient and the remainder by 2. A negative count runs nothing, so it is taken as 0."""
    body = KernelBuilder(Block(arg_types=[*[BufferType.holding(count.type)] * 3, IndexType(1)]))
    source, *targets, _ = arguments_of(body.block)
    total = body.apply("maximum", body.load(source, Index()), body.literal(0, "i64"))
    for fn, target in zip(("right_shift", "and"), targets):
        body.store(body.apply(fn, total, body.literal(1, "i64")), target, Index())
    return FusedOp([count], [count.type] * 2, [-1, -1], body.block)
