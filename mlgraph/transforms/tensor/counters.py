"""Makes the counter of a `for` a carried value, which lives on a device and is updated like any other.

A `for` with a guard becomes a `while`, and so ends early. This waits until placement, since gradients and
the proofs of indices need the count:

    for n (i, x, going) { if going { BODY } }   =>   while going and i < n { BODY; i += 1 }
"""

from __future__ import annotations

from xdsl.ir import Block

from mlgraph.dialects.base import add_argument, ops_of, position_of, replace
from mlgraph.dialects.tensor import Builder, ForOp, IfOp, WhileOp, YieldOp
from mlgraph.dialects.tensor.control import yielded
from mlgraph.dialects.types import Value
from mlgraph.transforms.base import also_yield, insert_like, move_before, set_yielded, take_block


def lower_counter(loop: ForOp) -> None:
    if (flag := remove_guard(loop)) is not None:
        _end_early(loop, flag)
    elif loop.counter.uses:
        start, _ = _carry_counter(loop)
        replace(loop, insert_like(ForOp(loop.count, [*loop.initial, start], take_block(loop)), loop)[:-1])


def _carry_counter(loop: ForOp) -> tuple[Value, Value]:
    """Add a last carry to the body. Gives its start, and its value for the next iteration."""
    body = loop.block
    counter = add_argument(body, loop.counter.type)
    loop.counter.replace_all_uses_with(counter)
    also_yield(body, following := Builder(body, body.last_op).like(loop).map("add", counter, 1))
    return Builder.replacing(loop).full(counter.type, 0), following


def remove_guard(loop: ForOp) -> int | None:
    """Leave only the work in the body. Gives the number of the carry that guarded it, if one did."""
    if (guard := loop.guard) is None:
        return None
    flag = position_of(guard.condition) - 1
    for op in ops_of(guard.then.block)[:-1]:
        move_before(op, guard)
    replace(guard, yielded(guard.then.block))
    return flag


def restore_guard(loop: ForOp, flag: int) -> None:
    work, idle, builder = Block(), Block(), Builder(loop.block).like(loop)
    work.add_ops([loop.block.detach_op(op) for op in ops_of(loop.block)])
    builder.inside(idle).insert(YieldOp(*loop.carried))
    builder.insert(YieldOp(*builder.insert(IfOp(loop.carried[flag], work, idle))))


def _end_early(loop: ForOp, flag: int) -> None:
    body = loop.block
    start, following = _carry_counter(loop)

    def goes_on(builder: Builder, going: Value, counter: Value) -> Value:
        return builder.map("and", going, builder.map("less", counter, loop.count))

    first = goes_on(Builder.replacing(loop), loop.initial[flag], start)
    again = goes_on(Builder(body, body.last_op).like(loop), yielded(body)[flag], following)
    set_yielded(body, [again, *yielded(body)])
    body.erase_arg(body.args[0])
    body.insert_arg(first.type, 0)
    replace(loop, insert_like(WhileOp([first, *loop.initial, start], take_block(loop)), loop)[1:-1])
