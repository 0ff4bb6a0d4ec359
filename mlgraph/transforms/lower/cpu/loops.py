"""The schedule for a kernel that holds a loop: a task takes a strip of rows, with a vector lane for each.

Counts and conditions are the same in all rows, so loops and branches stay outside the vector loops. What they
carry lives in an array with an element for each lane. A strip is many vectors wide, so that one vector's
chain of operations overlaps the next one's:

    do (%row) {                         do (%task) { for %lane, as a vector { y[%lane] = ... }
      for 500, carrying %y { ... }  =>    for 500 { for %lane, as a vector { y[%lane] = ... y[%lane] } }
    }                                   }

Rows that stop on their own go on until the strip's `vote` fails, so their strip is only a few vectors wide.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial

from xdsl.ir import Block

from mlgraph.core.elements import item_size
from mlgraph.dialects.base import Op, arguments_of, nested_ops, ops_of
from mlgraph.dialects.index import Index, Symbol
from mlgraph.dialects.kernel import (
    GuardOp,
    KernelOp,
    LocalOp,
    LoopOp,
    OnceOp,
    ReportOp,
    StoreOp,
    VoteOp,
    WhileOp,
    YieldOp,
    work_in,
    yielded,
)
from mlgraph.dialects.types import AnyValue, Buffer, IndexValue, Scalar
from mlgraph.transforms.lower.cpu.jamming import JAMMED_LANES, jam_long_chains
from mlgraph.transforms.lower.cpu.strips import Strip, narrowest_number
from mlgraph.transforms.lower.cpu.tasks import GRAIN, MOST_TASKS, Task, ceil_div

NARROWEST, WIDEST = 32, 512  # rows in a strip
STRIP_BYTES = 16 << 10  # of what a strip carries and keeps: half of a first-level cache
VOTING_BYTES = 128  # of one value, in a strip that waits for its slowest row: a few vectors
ENOUGH_TASKS = 16
LEAST_JAMMED_WORK = 1 << 22  # operations in a launch. Less is not worth the time to compile.


def lower_loop(kernel: KernelOp) -> None:
    task, (row,) = Task(kernel), kernel.domain
    rows, varying = row.type.size, _varying_with(row)
    whole = [Symbol(rows)]
    limits = task.limits(row, whole)
    needed, is_bounded = partial(limits.limit, *whole), limits.bound(*whole)
    if rows == 1 or any(control in varying for op in nested_ops(kernel.block) for control in _counts_of(op)):
        (task.indices[row],) = task.numbered(rows)
        with task.loop(1, limit=needed() - task.indices[row] if is_bounded else None):
            task.copy_all(ops_of(kernel.block))
        task.finish("loop")
        return
    width = _strip_width(kernel, varying)
    strip = Symbol(ceil_div(rows, width))
    share = ceil_div(strip.type.size, MOST_TASKS) if _has_votes(kernel) else 1
    (number,) = task.numbered(ceil_div(strip.type.size, share))
    with task.share(number, share, [strip], lambda _: limits.along(*whole).over(width)) as coordinates:
        first = coordinates[strip] * width

        def place(lane: Index) -> None:
            task.indices[row] = task.named(first + lane, rows)

        limit = needed() - first if rows % width or is_bounded else None
        _LoopStrip(task, width, limit, place, varying).write(ops_of(kernel.block))
    task.finish("loop in lanes")
    if kernel.work_varies or kernel.operations.data >= LEAST_JAMMED_WORK:
        jam_long_chains(kernel.block)


def _strip_width(kernel: KernelOp, varying: set[AnyValue]) -> int:
    rows = kernel.domain[0].type.size
    if _has_votes(kernel):
        return min(rows, NARROWEST, VOTING_BYTES // narrowest_number([kernel], varying))
    kept = [each for op in ops_of(kernel.block) for each in op.outputs if each in varying]
    size = sum(
        item_size(getattr(x.type, "dtype", "i64")) * (x.type.size if _is_local(x) else 1) for x in kept
    )
    tasks = (
        ENOUGH_TASKS if kernel.work_varies else min(ENOUGH_TASKS, ceil_div(1 + kernel.operations.data, GRAIN))
    )
    width = max(NARROWEST, min(WIDEST, STRIP_BYTES // max(1, size), ceil_div(rows, tasks)))
    even = ceil_div(rows, ceil_div(rows, width))
    step = JAMMED_LANES if even > 3 * JAMMED_LANES // 4 else 16
    return min(rows, step * ceil_div(even, step))


def _has_votes(kernel: KernelOp) -> bool:
    return any(isinstance(op, VoteOp) for op in nested_ops(kernel.block))


def _is_local(value: AnyValue) -> bool:
    return isinstance(value.owner, LocalOp)


def _counts_of(op: Op) -> Sequence[Scalar]:
    return op.limits if isinstance(op, LoopOp) else op.outputs[:1] if isinstance(op, WhileOp) else ()


def _varying_with(row: IndexValue) -> set[AnyValue]:
    """The values and the locals that differ from row to row."""
    varying: set[AnyValue] = {row}
    pending: list[AnyValue] = [row]
    while pending:
        for use in pending.pop().uses:
            assert isinstance(use.operation, Op)
            found = set(_fed_by(use.operation, use.index)) - varying
            varying |= found
            pending += found
    return varying


def _fed_by(op: Op, operand: int) -> Iterator[AnyValue]:
    holder = op.parent_op() if isinstance(op, YieldOp) else op
    if isinstance(holder, LoopOp | WhileOp):
        number = operand - len(op.inputs) + len(holder.results)
        yield from (holder.carried[number], holder.results[number]) if number >= 0 else ()
    elif isinstance(op, YieldOp) and isinstance(holder, Op):
        yield holder.results[operand]
    elif isinstance(op, StoreOp):
        yield from filter(_is_local, [op.buffer])
    elif not isinstance(op, VoteOp):
        yield from op.results


class _LoopStrip(Strip):
    def write(self, ops: Sequence[Op], finish: Callable[[Index], None] | None = None) -> None:
        straight: list[Op] = []
        for op in ops:
            if isinstance(op, LocalOp):
                size = op.value.type.size * (self._width if op.value in self._varying else 1)
                self._task.bind(op.value, self._task.local(op.value.type.dtype, size))
            elif self._is_uniform(op):
                if _must_wait(op, straight):
                    self._flush(straight)
                straight.append(op)
            elif isinstance(op, VoteOp):
                self._flush(straight)
                self._vote(op)
            elif isinstance(op, LoopOp | WhileOp):
                self._loop(op, straight)
            elif isinstance(op, GuardOp) and op.condition not in self._varying:
                self._flush(straight)
                self._branch(op)
            else:
                straight.append(op)
        self._flush(straight, finish)

    def _is_uniform(self, op: Op) -> bool:
        values = (value for each in op.walk() for value in (*each.operands, *each.results))
        return isinstance(op, OnceOp) or (self._varying.isdisjoint(values) and not isinstance(op, YieldOp))

    def _flush(self, straight: list[Op], finish: Callable[[Index], None] | None = None) -> None:
        """Checks get a loop of their own, since a loop that holds one is not vectorised."""
        if checks := [op for op in straight if _may_fail(op) and not self._is_uniform(op)]:
            last = [op for op in straight if isinstance(op, YieldOp)]
            self._straight_line([op for op in straight if op not in (*checks, *last)], None)
            self._straight_line(checks, None)
            straight[:] = last
        self._straight_line(straight, finish)
        straight.clear()

    def _arrays_for(self, op: Op) -> dict[int, Buffer]:
        """For the results that vary, by number."""
        return {n: self._array_for(each, [op]) for n, each in enumerate(op.outputs) if each in self._varying}

    def _write_yielding(
        self, ops: list[Op], values: Sequence[Scalar], arrays: dict[int, Buffer], uniform: list[Scalar]
    ) -> None:
        """Leave each value in its array, or else among the uniform ones."""
        task = self._task
        moves = [
            (values[n], array) for n, array in arrays.items() if self._arrays.get(values[n]) is not array
        ]

        def finish(lane: Index) -> None:
            for value, array in moves:
                self._keep(value, array, lane)

        cut = self._closing_vote(ops)
        self.write([*ops[:cut], YieldOp(*(value for value, _ in moves))] if moves else ops[:cut], finish)
        self.write(ops[cut:])
        uniform[:] = [task.values[each] for n, each in enumerate(values) if n not in arrays]

    def _closing_vote(self, ops: Sequence[Op]) -> int:
        """Where a vote is followed by uniform ops alone. It can wait, and not cut the vector loop in two."""
        last = max((n for n, op in enumerate(ops) if not self._is_uniform(op)), default=None)
        if last is not None and isinstance(vote := ops[last], VoteOp) and vote.flag.owner in ops:
            return last
        return len(ops)

    def _vote(self, op: VoteOp) -> None:
        """The loop has the full width, and masks the lanes without a row, or gcc would not vectorise it."""
        task, flags = self._task, self._arrays[op.flag]
        found = [task.literal(0, flags.type.dtype)]
        with task.loop(self._width, carrying=[found]) as lane:
            flag = task.load(flags, lane)
            if self._limit is not None:
                ends = task.evaluate(lane), task.at_most(self._width, self._limit)
                has_row = task.apply("less", *(task.convert(each, flags.type.dtype) for each in ends))
                flag = task.apply("and", flag, task.convert(has_row, flags.type.dtype))
            found[0] = task.apply("or", *found, flag)
        task.bind(op.value, task.convert(found[0], "bool"))

    def _bind(self, values: Sequence[Scalar], arrays: dict[int, Buffer], uniform: Sequence[Scalar]) -> None:
        self._arrays.update((values[n], array) for n, array in arrays.items())
        self._task.values.update(zip((each for n, each in enumerate(values) if n not in arrays), uniform))

    def _loop(self, op: LoopOp | WhileOp, straight: list[Op]) -> None:
        task, arrays, uniform = self._task, self._arrays_for(op), list[Scalar]()
        self._write_yielding(straight, op.inputs[len(op.inputs) - len(op.results) :], arrays, uniform)
        straight.clear()
        condition, rest = (uniform[:1], uniform[1:]) if isinstance(op, WhileOp) else ([], uniform[:])
        loop: AbstractContextManager[Index | None]
        if isinstance(op, WhileOp):
            loop = task.loop_while(condition, [rest])
        elif op.limits:
            *start, stop = (task.values[each] for each in op.limits)
            loop = task.span(
                start[0] if start else task.literal(0, "i64"), stop, op.variable.type.size, None, [rest]
            )
        else:
            loop = task.loop(op.variable.type.size, carrying=[rest])
        with loop as step:
            if step is not None:
                task.indices[arguments_of(op.block)[0]] = step
            self._bind(op.carried, arrays, condition + rest)
            self._write_yielding(work_in(op.block), yielded(op.block), arrays, uniform)
            condition[:], rest[:] = uniform[: len(condition)], uniform[len(condition) :]
        self._bind(op.outputs, arrays, condition + rest)

    def _branch(self, op: GuardOp) -> None:
        task, arrays = self._task, self._arrays_for(op)
        uniform = [task.literal(0, each.type.dtype) for each in op.outputs if each not in self._varying]
        for truth in task.branch(task.values[op.condition], [uniform]):
            side: Block = op.blocks[not truth]
            self._write_yielding(work_in(side), yielded(side), arrays, uniform)
        self._bind(op.outputs, arrays, uniform)


def _may_fail(op: Op) -> bool:
    return any(isinstance(each, ReportOp) for each in op.walk())


def _must_wait(op: Op, earlier: Sequence[Op]) -> bool:
    """Whether a uniform op may not go ahead of the vector loop that earlier ops are to form."""
    changed = {each.buffer for each in op.walk() if isinstance(each, StoreOp) and _is_local(each.buffer)}
    if changed and any(not changed.isdisjoint(each.operands) for other in earlier for each in other.walk()):
        return True
    return _may_fail(op) and any(map(_may_fail, earlier))
