"""Follows a value that comes out of a call, a loop or a branch back to where it was made.

A state is threaded through these as values, so its present value has a name inside each of them too, and
one from before any of them that may have left it alone.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from xdsl.ir import Block, BlockArgument, OpResult

from mlgraph.dialects.base import Op, block_of
from mlgraph.dialects.tensor.control import CallOp, ForOp, FuncOp, Loop, yielded
from mlgraph.dialects.tensor.dependence import Dependence
from mlgraph.dialects.tensor.ops import uniform_value
from mlgraph.dialects.types import Value


class Trace(NamedTuple):
    carriers: set[Value]  # the value's names, and the results computed from it beside one of them
    entries: set[Value]  # its names from outside the block that was searched


class Aliases:
    def __init__(self, functions: Mapping[str, FuncOp], dependence: Dependence) -> None:
        self._functions, self._dependence = functions, dependence
        self._exits: dict[tuple[Block, int], tuple[list[int], set[Value]]] = {}

    def trace(self, value: Value, block: Block | None = None) -> Trace:
        """Within one block, or else the whole function."""
        names: set[Value] = set()
        found, pending = Trace(set(), set()), [value]
        while pending:
            name = pending.pop()
            if block is not None and (block_of(name) is not block or name.owner is block):
                found.entries.add(name)
            elif name not in names:
                names.add(name)
                if isinstance(name, OpResult) and isinstance(name.op, Op):
                    pending += self._look_into(name.op, name.index, found.carriers)
        return found._replace(carriers=found.carriers | names)

    def _look_into(self, op: Op, number: int, carriers: set[Value]) -> list[Value]:
        """The names that a result may have had before its op."""
        earlier = [op.initial[number]] if isinstance(op, Loop) and may_not_run(op) else []
        for block in [self._functions[op.callee.data].block] if isinstance(op, CallOp) else op.blocks:
            reached, entries = self._exits_of(block, number)
            carriers.update(op.results[each] for each in reached)
            earlier += (
                op.inputs[each.index] if isinstance(each, BlockArgument) and each.block is block else each
                for each in entries
            )
        return earlier

    def _exits_of(self, block: Block, number: int) -> tuple[list[int], set[Value]]:
        """The results of a block that read one of them under an inner name, and that one's entries."""
        if (block, number) in self._exits:
            return self._exits[block, number]
        carriers, entries = self.trace(yielded(block)[number], block)
        uses = (use for value in self._dependence.reached_from(carriers) for use in value.uses)
        exits = [use.index for use in uses if use.operation is block.last_op], entries
        if isinstance(block.parent_op(), FuncOp):  # the caller's own blocks may yet change
            self._exits[block, number] = exits
        return exits


def may_not_run(loop: Loop) -> bool:
    return not (isinstance(loop, ForOp) and (uniform_value(loop.count) or 0) > 0)
