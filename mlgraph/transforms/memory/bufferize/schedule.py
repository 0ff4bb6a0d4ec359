"""Writes the steps of each function, choosing a buffer for each value on the way."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from xdsl.ir import Block

from mlgraph.core.collectives import ALL_MAX, ALL_SUM
from mlgraph.dialects.attributes import Elements, Text, Texts
from mlgraph.dialects.base import Op, arguments_of, block_of, captures, nested_ops, ops_of, position_of
from mlgraph.dialects.buffer import (
    BranchOp,
    CommitOp,
    CopyOp,
    DataOp,
    InvokeOp,
    LaunchOp,
    ProcedureOp,
    RepeatOp,
    RepeatWhileOp,
    TemporaryOp,
)
from mlgraph.dialects.kernel import FusedOp, GuardOp, KernelOp, ScheduledOp
from mlgraph.dialects.tensor import (
    CallOp,
    CollectiveOp,
    ConstantOp,
    CustomOp,
    EmptyOp,
    ForOp,
    FuncOp,
    IfOp,
    ReshapeOp,
    TransferOp,
)
from mlgraph.dialects.tensor.control import Loop, yielded
from mlgraph.dialects.tensor.movement import without_reshapes
from mlgraph.dialects.tensor.ops import uniform_value
from mlgraph.dialects.types import Buffer, BufferType, Value
from mlgraph.transforms.base import Run
from mlgraph.transforms.memory.bufferize.analysis import Summaries, can_overwrite
from mlgraph.transforms.memory.bufferize.collectives import starter, waiter
from mlgraph.transforms.memory.bufferize.outline import outline_fused, outline_scheduled

SMALLEST_UNDONE = {"cpu": 1 << 15, "gpu": 1 << 20}  # bytes. To copy less costs no more than to keep a log.
SMALLEST_REPLACED = 1 << 20  # bytes


class Bufferizer:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.summaries = Summaries()
        self.kernels: list[KernelOp] = []
        self.homes: dict[Value, Buffer] = {}  # the buffer of each tensor

    def procedure(self, function: FuncOp, is_entry: bool) -> ProcedureOp:
        """A procedure takes the function's arguments, and then a buffer for each result that needs one."""
        name, arguments, results = function.symbol.data, arguments_of(function.block), yielded(function.block)
        self.summaries.learn(function)
        reused = self.summaries.reused[name]
        reads = function.read_states
        written = {state: reads[state] for state in function.written_states} if is_entry else {}
        if is_entry:
            reused = {n: position_of(old) for n, old in enumerate(written.values(), len(function.returned))}
        separate = [each for number, each in enumerate(results) if number not in reused]
        block = Block(arg_types=[BufferType(each.type.data) for each in (*arguments, *separate)])
        buffers = arguments_of(block)
        self.homes.update(zip(arguments, buffers))
        fresh = iter(buffers[len(arguments) :])
        targets = [
            buffers[reused[number]] if number in reused else next(fresh) for number in range(len(results))
        ]
        steps = _Steps(
            self, function.block, block, targets, [arguments[number] for number in reused.values()]
        )
        steps.states = {self.homes[old]: state for state, old in written.items()}
        steps.write()
        return ProcedureOp(block, symbol=Text(name), **(_interface(function) if is_entry else {}))


def _is_elementwise(kernel: FusedOp) -> bool:
    return not any(op.regions and not isinstance(op, GuardOp) for op in nested_ops(kernel.block))


def _interface(entry: FuncOp) -> dict[str, Any]:
    roles = [("argument", name) for name, _ in entry.arguments] + [
        ("state", name) for name in entry.read_states
    ]
    roles += [("result", str(number)) for number in range(len(entry.returned))]
    return {
        "roles": Texts(tuple(role for role, _ in roles)),
        "names": Texts(tuple(name for _, name in roles)),
        "writes": entry.writes,
        "structure": Text(json.dumps(entry.nesting)),
    }


class _Flight(NamedTuple):
    """A collective that has started."""

    op: CollectiveOp
    buffers: Sequence[Buffer]


class _Steps:
    """Bufferizes one block, leaving what it yields in `targets`. It may overwrite the values in `owned`."""

    def __init__(
        self,
        bufferizer: Bufferizer,
        source: Block,
        out: Block,
        targets: Sequence[Buffer],
        owned: Sequence[Value],
    ) -> None:
        self.states: dict[Buffer, str] = {}  # the targets that are states
        self._bufferizer, self._homes, self._summaries = bufferizer, bufferizer.homes, bufferizer.summaries
        self._source, self._out, self._targets = source, out, targets
        self._in_place = bufferizer.run.allows("update-in-place")
        self._undoes = bufferizer.run.allows("undo-updates")
        self._ops = [op for op in ops_of(source) if not isinstance(op, ReshapeOp)]
        self._uses = [Counter(map(without_reshapes, _used_by(op))) for op in self._ops]
        self._last_use = {value: number for number, uses in enumerate(self._uses) for value in uses}
        self._owned = set(owned)
        self._occupants = {self._homes[value]: value for value in owned}
        self._in_flight: dict[Buffer, _Flight] = {}  # no other step may touch these
        self._now = 0
        self._last_fallible = -1
        self._wanted: dict[Value, Buffer] = {}
        for value, target in zip(yielded(source), targets):
            link: Value | None = without_reshapes(value)
            while link and block_of(link) is source and link not in self._wanted:
                self._wanted[link] = target
                link = self._summaries.overwritten(link)

    def write(self) -> None:
        if self.states:
            self._last_fallible = max(
                (n for n, op in enumerate(self._ops) if self._summaries.can_fail(op)), default=-1
            )
        for self._now, op in enumerate(self._ops):  # noqa: B020
            if self.states and self._now == self._last_fallible + 1:
                self._add(CommitOp(list(self.states)))
            if isinstance(op, FusedOp):
                self._kernel(op)
            elif isinstance(op, CallOp):
                self._call(op)
            elif isinstance(op, Loop):
                self._loop(op)
            elif isinstance(op, IfOp):
                self._branch(op)
            elif isinstance(op, ConstantOp):
                self._homes[op.value] = self._data(op)
            elif isinstance(op, EmptyOp):
                self._owned.add(op.value)  # it gets a buffer when it is first used
            elif isinstance(op, TransferOp):
                self._add(CopyOp(self._home(op.x), self._allocate(op.value), op.why.data))
            elif isinstance(op, CollectiveOp):
                self._collective(op)
            elif isinstance(op, ScheduledOp | CustomOp):
                buffers = [*map(self._home, op.inputs), *map(self._allocate, op.results)]
                self._launch(outline_scheduled(op), buffers)
            else:
                self._finish(op)
        self._wait_for(list(self._in_flight))

    def _add(self, step: Op, like: Op | None = None) -> Sequence[Buffer]:
        if self._in_flight:
            self._wait_for([*step.inputs, *captures(step.blocks)])
        step.location = (like or self._ops[self._now]).location
        self._out.add_op(step)
        return step.results

    def _data(self, op: ConstantOp) -> Buffer:
        elements = Elements.of(np.ravel(op.evaluate()), op.type.dtype)
        return self._add(DataOp(elements, op.type.device))[0]

    def _temporary(self, like: Value | Buffer) -> Buffer:
        return self._add(TemporaryOp(BufferType.holding(like.type)))[0]

    def _home(self, value: Value) -> Buffer:
        value = without_reshapes(value)
        # Its contents are undefined.
        return self._homes[value] if value in self._homes else self._temporary(value)

    def _occupy(self, buffer: Buffer, value: Value) -> Buffer:
        self._homes[value], self._occupants[buffer] = buffer, value
        self._owned.add(value)
        return buffer

    def _is_locked(self, buffer: Buffer) -> bool:
        return buffer in self.states and self._now <= self._last_fallible

    def _is_copied_for_safety(self, value: Value) -> bool:
        """Whether the value is a state's, must survive, and is not worth saving piece by piece."""
        is_undone = self._undoes and value.type.bytes >= SMALLEST_UNDONE[value.type.placement]
        return value in self._homes and self._is_locked(self._homes[value]) and not is_undone

    def _dies_here(self, value: Value) -> bool:
        """Whether this op is the last that needs a value whose buffer may be written."""
        writable = value in self._owned and value in self._homes and not self._is_copied_for_safety(value)
        return writable and self._in_place and self._last_use.get(value, -1) <= self._now

    def _allocate(self, value: Value, readable: Sequence[Value] = ()) -> Buffer:
        """A value's target if that is free, or holds one of `readable` for the last time, or a temporary."""
        target = self._wanted.get(value)
        if target is not None and not self._is_locked(target):
            occupant = self._occupants.get(target)
            if occupant is None or (
                self._dies_here(occupant) and (occupant not in self._uses[self._now] or occupant in readable)
            ):
                return self._occupy(target, value)
        return self._occupy(self._temporary(value), value)

    def _take_over(self, old: Value, new: Value, safe: bool) -> Buffer:
        """A buffer for a value that starts as another."""
        old = without_reshapes(old)
        if safe and self._dies_here(old) and self._occupants[self._homes[old]] is old:
            return self._occupy(self._homes[old], new)
        buffer = self._allocate(new)
        if not isinstance(old.owner, EmptyOp):
            self._add(CopyOp(self._home(old), buffer, self._why_copied(old)))
        return buffer

    def _why_copied(self, old: Value) -> str:
        if self._is_copied_for_safety(old):
            return f"the state {self.states[self._homes[old]]} must survive a failure or an interrupt"
        if isinstance(old.owner, ConstantOp):
            return "it starts as a constant"
        return (
            "the old value is still needed" if old in self._owned else "the old value belongs to the caller"
        )

    def _kernel(self, op: FusedOp) -> None:
        operands = list(map(without_reshapes, op.inputs))
        outputs: dict[int, Buffer] = {}
        for number in sorted(range(len(op.results)), key=lambda number: op.tied.data[number] < 0):
            result, tied = op.results[number], op.tied.data[number]
            wanted = self._wanted.get(result)
            old = operands[tied] if tied >= 0 else wanted and self._occupants.get(wanted)
            safe = all(can_overwrite(op, n, number) for n, each in enumerate(operands) if each is old)
            if tied >= 0:
                outputs[number] = self._take_over(operands[tied], result, safe)
            elif not wanted and (spent := self._spent_operand(op, number)):
                outputs[number] = self._occupy(self._homes[spent], result)
            else:
                outputs[number] = self._allocate(result, [old] if safe and old else ())
        inputs = [
            self._home(each) if argument.uses else None for each, argument in zip(operands, op.block.args)
        ]
        self._launch(*outline_fused(op, inputs, [outputs[number] for number in range(len(op.results))]))

    def _spent_operand(self, op: FusedOp, number: int) -> Value | None:
        """A temporary that a large elementwise result can replace. Its lines are in the cache already."""
        result, operands = op.outputs[number], list(map(without_reshapes, op.inputs))
        if result.type.bytes < SMALLEST_REPLACED or len(op.results) > 1 or not _is_elementwise(op):
            return None
        for old in filter(self._is_spent, operands):
            places = (n for n, each in enumerate(operands) if each is old)
            fits = self._homes[old].type == BufferType.holding(result.type)
            if fits and all(can_overwrite(op, n, number) for n in places):
                return old
        return None

    def _is_spent(self, value: Value) -> bool:
        """Whether the value leaves a temporary free after this op."""
        if not self._dies_here(value):
            return False
        home = self._homes[value]
        return (
            isinstance(home.owner, TemporaryOp)
            and self._occupants[home] is value
            and home not in self._targets
        )

    def _collective(self, op: CollectiveOp) -> None:
        """Its target is a temporary, so no state is in flight when a call is taken back."""
        old = without_reshapes(op.inputs[0])
        source = self._home(old)
        is_in_place = op.kind.data in (ALL_SUM, ALL_MAX) and self._is_spent(old)
        target = self._occupy(source if is_in_place else self._temporary(op.value), op.value)
        buffers = [target] if is_in_place else [source, target]
        self._launch(starter(op, buffers), buffers)
        if target.type.device == "cpu":
            self._in_flight.update(dict.fromkeys(buffers, _Flight(op, buffers)))
            if not self._bufferizer.run.allows("overlap-collectives"):
                self._wait_for(buffers)

    def _wait_for(self, needed: Sequence[Buffer]) -> None:
        """Oldest first, as they end. Otherwise a profile would charge one with the time of those before."""
        for buffer in needed:
            while buffer in self._in_flight:
                flight = next(iter(self._in_flight.values()))
                for each in flight.buffers:
                    del self._in_flight[each]
                self._launch(waiter(flight.buffers), flight.buffers, flight.op)

    def _launch(self, kernel: KernelOp, buffers: Sequence[Buffer], like: Op | None = None) -> None:
        kernel.properties["symbol"] = Text(f"{kernel.symbol.data}_{len(self._bufferizer.kernels)}")
        self._bufferizer.kernels.append(kernel)
        self._add(LaunchOp(kernel.symbol.data, buffers), like)

    def _is_used_once(self, value: Value) -> bool:
        return self._uses[self._now][without_reshapes(value)] == 1

    def _call(self, op: CallOp) -> None:
        reused = self._summaries.reused[op.callee.data]
        taken = {
            n: self._take_over(op.inputs[n], op.results[r], self._is_used_once(op.inputs[n]))
            for r, n in reused.items()
        }
        buffers = [
            taken[number] if number in taken else self._home(each) for number, each in enumerate(op.inputs)
        ]
        buffers += [
            self._allocate(result) for number, result in enumerate(op.results) if number not in reused
        ]
        self._add(InvokeOp(op.callee.data, buffers))

    def _loop(self, op: Loop) -> None:
        buffers = [
            self._take_over(old, new, self._is_used_once(old)) for old, new in zip(op.initial, op.results)
        ]
        self._homes.update(zip(op.carried, buffers))
        body = Block()
        _Steps(self._bufferizer, op.block, body, buffers, op.carried).write()
        if isinstance(op, ForOp):
            times = uniform_value(op.count)
            repeat = RepeatOp(self._home(op.count) if times is None else max(0, times), body)
            repeat.attributes = dict(op.attributes)
            self._add(repeat)
        else:
            self._add(RepeatWhileOp(buffers[0], body))

    def _branch(self, op: IfOp) -> None:
        condition = self._home(op.condition)
        buffers, inherited = [], []
        for result in op.results:
            old = self._summaries.overwritten(result)
            if old and old not in inherited and self._dies_here(old):
                inherited.append(old)
                buffers.append(self._occupy(self._homes[old], result))
            else:
                buffers.append(self._allocate(result))
        blocks = [Block(), Block()]
        for source, out in zip(op.blocks, blocks):
            _Steps(self._bufferizer, source, out, buffers, inherited).write()
        self._add(BranchOp(condition, *blocks))

    def _finish(self, terminator: Op) -> None:
        """Copy each value that is not yet in its target, never overwriting one that is still to be copied."""
        values = map(without_reshapes, terminator.inputs)
        moves = {
            target: self._homes[value]
            for value, target in zip(values, self._targets)
            if not isinstance(value.owner, EmptyOp) and self._homes[value] is not target
        }
        for target, name in self.states.items():
            if target not in moves:
                self._bufferizer.run.remark("in place", name)
        waiting = Counter(moves.values())
        while moves:
            ready = [target for target in moves if not waiting[target]]
            if not ready:  # a cycle, which one temporary breaks
                target = next(iter(moves))
                spare = self._temporary(target)
                self._add(CopyOp(target, spare, "values swap places"))
                moves = {each: spare if source is target else source for each, source in moves.items()}
                waiting = Counter(moves.values())
            for target in ready:
                source = moves.pop(target)
                waiting[source] -= 1
                if target.type.size:
                    self._add(CopyOp(source, target, self._why_moved(target)))

    def _why_moved(self, target: Buffer) -> str:
        if target in self.states:
            return f"the state {self.states[target]} was still needed when its new value was made"
        return "a result was made before its buffer was free, or is also kept elsewhere"


def _used_by(op: Op) -> list[Value]:
    return [*op.inputs, *captures(op.blocks)] if isinstance(op, Loop | IfOp) else list(op.inputs)
