"""What `vmap` needs to know of a function: which values differ from row to row, and how they are written."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from xdsl.ir import Block, Use

from mlgraph.dialects.base import Op, arguments_of, nested_ops, position_of
from mlgraph.dialects.tensor import (
    CallLike,
    CollectiveOp,
    EmptyOp,
    ForOp,
    FuncOp,
    IdentityOp,
    IfOp,
    ReshapeOp,
    ScatterOp,
    SliceOp,
    UpdateOp,
    WhileOp,
    YieldOp,
)
from mlgraph.dialects.tensor.control import Loop, backward_of, yielded
from mlgraph.dialects.tensor.ops import is_batched
from mlgraph.dialects.types import Value


class Varying:
    """A value varies if it is computed from one that does, or if one decides whether it is."""

    def __init__(self, functions: Mapping[str, FuncOp]) -> None:
        self._functions = functions
        self._summaries: dict[tuple[str, int], list[int]] = {}

    def reached_from(self, sources: Iterable[Value]) -> set[Value]:
        found, pending = set[Value](), list(sources)
        while pending:
            if (value := pending.pop()) not in found:
                found.add(value)
                pending += (each for use in value.uses for each in self._fed_by(use))
        return found

    def _fed_by(self, use: Use) -> Iterable[Value]:
        op, number = use.operation, use.index
        if isinstance(op, YieldOp):
            parent = op.parent_op()
            if isinstance(parent, Loop):
                return _varying_with(parent, parent.carried[number])
            return [parent.results[number]] if isinstance(parent, IfOp) else []
        if isinstance(op, Loop):
            is_count = isinstance(op, ForOp) and number == 0
            return _varying_with(op, None if is_count else arguments_of(op.block)[number])
        assert isinstance(op, Op)
        if isinstance(op, CallLike) and not (backward_of(op) or is_batched(op)):
            return [op.results[each] for each in self._summary(op.callee.data, number)]
        return [op.results[number]] if isinstance(op, CollectiveOp) else op.results

    def _summary(self, callee: str, parameter: int) -> list[int]:
        if (callee, parameter) not in self._summaries:
            block = self._functions[callee].block
            reached = self.reached_from([arguments_of(block)[parameter]])
            self._summaries[callee, parameter] = [n for n, x in enumerate(yielded(block)) if x in reached]
        return self._summaries[callee, parameter]


def _varying_with(loop: Loop, carry: Value | None) -> list[Value]:
    """The names of the carries that vary if this one does, or with None, the count."""
    changing = [old for old, new in zip(loop.carried, yielded(loop.block)) if new is not old]
    found = {carry, *(changing if carry is None else ())}
    if isinstance(loop, WhileOp):
        flags = loop.carried[0]
        if carry is flags or (flags.type.shape and carry in changing):  # flags have the axes of what changes
            found.update(changing, [flags])
    return [name for names in zip(loop.carried, loop.results) if names[0] in found for name in names]


def tapes_in(block: Block, varying: set[Value]) -> set[Value]:
    """The names of the stacks that loops fill layer by layer. Each layer keeps its rows side by side."""
    tapes: set[Value] = set()
    for loop in (op for op in nested_ops(block) if isinstance(op, ForOp)):
        guard = loop.guard
        for initial, carry, final, result in zip(
            loop.initial, loop.carried, yielded(loop.block), loop.results
        ):
            written = (
                yielded(guard.then.block)[position_of(final)] if guard and final.owner is guard else final
            )
            first = (
                initial.owner.x
                if isinstance(initial.owner, UpdateOp) and is_layer(initial.owner)
                else initial
            )
            write = written.owner
            is_filled = isinstance(write, UpdateOp) and is_layer(write) and write.x is carry
            if isinstance(first.owner, EmptyOp) and is_filled:
                tapes.update((initial, carry, written, final, result))
    return tapes & varying


def is_layer(op: SliceOp | UpdateOp) -> bool:
    """Whether an op reads or writes `stack[index]`, for a run-time index."""
    if op.axes.data != (0,) or any(op.starts.data):
        return False
    length, *shape = op.x.type.shape
    return length > 1 and op.part_shape == (1, *shape) and set(op.steps.data) == {1}


def writes_behind(value: Value, block: Block) -> tuple[Value, list[Op]]:
    """An earlier tensor that differs from this one only by small writes in a block, and those writes."""
    writes: list[Op] = []
    while isinstance(op := value.owner, Op) and op.parent is block:
        number = position_of(value)
        if isinstance(op, ReshapeOp | IdentityOp):
            earlier, more = op.x, list[Op]()
        elif isinstance(op, UpdateOp | ScatterOp) and 2 * op.written.type.size <= op.type.size:
            earlier, more = op.x, [op]
        elif isinstance(op, Loop):
            carry, more = writes_behind(yielded(op.block)[number], op.block)
            if carry is not op.carried[number]:
                break
            earlier = op.initial[number]
        elif isinstance(op, IfOp):
            (earlier, first), (other, second) = (writes_behind(yielded(x)[number], x) for x in op.blocks)
            if earlier is not other:
                break
            more = first + second
        else:
            break
        value, writes = earlier, writes + more
    return value, writes
