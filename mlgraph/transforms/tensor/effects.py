"""What an op may do besides giving its results, as far as that shows before bufferization."""

from __future__ import annotations

from collections.abc import Mapping

from mlgraph.dialects.base import Op, ops_of
from mlgraph.dialects.tensor import CallLike, CallOp, CollectiveOp, FuncOp, IfOp, ScatterOp, UpdateOp, WhileOp
from mlgraph.dialects.tensor.control import Loop
from mlgraph.dialects.tensor.movement import without_reshapes
from mlgraph.dialects.tensor.traits import is_check
from mlgraph.dialects.types import Value


def overwritten_by(op: Op) -> list[Value]:
    """The operands whose memory the op would like for its results."""
    if isinstance(op, UpdateOp | ScatterOp):
        return [without_reshapes(op.x)]
    if isinstance(op, Loop):
        return list(map(without_reshapes, op.initial))
    if isinstance(op, CallOp):  # any operand that could come back as a result
        types = {result.type for result in op.results}
        return [without_reshapes(each) for each in op.inputs if each.type in types]
    return []


def may_fail(op: Op) -> bool:
    """Or never end. Such ops keep their order, which decides the error that a call reports."""
    return any(is_check(each) or isinstance(each, CallLike | WhileOp) for each in op.walk())


class Exchanges:
    """Finds the collectives that an op runs, through its blocks and its calls."""

    def __init__(self, functions: Mapping[str, FuncOp]) -> None:
        self._functions = functions
        self._known: dict[str, CollectiveOp | None] = {}

    def first_in(self, op: Op) -> CollectiveOp | None:
        if isinstance(op, CallLike):
            return self.first_of(op.callee.data)
        if op.regions and isinstance(op, Loop | IfOp | FuncOp):
            found = (self.first_in(each) for block in op.blocks for each in ops_of(block))
            return next(filter(None, found), None)
        return op if isinstance(op, CollectiveOp) else None

    def forget(self, function: str) -> None:
        self._known.pop(function, None)

    def first_of(self, function: str) -> CollectiveOp | None:
        if function not in self._known:
            self._known[function] = self.first_in(self._functions[function])
        return self._known[function]
