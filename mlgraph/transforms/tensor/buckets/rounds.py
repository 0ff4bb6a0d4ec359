"""A *round* is some collectives of one block, of which none needs another's result.

Whatever stands among them and does need one is moved behind the last. That holds for checks and composites
too, since one rank's sizes may leave it with an op that another's do not.
"""

from __future__ import annotations

from xdsl.ir import Block, Operation

from mlgraph.dialects.base import Op, captures, ops_of
from mlgraph.dialects.tensor import CallLike, CollectiveOp, WhileOp
from mlgraph.dialects.tensor.traits import is_check
from mlgraph.dialects.types import Value
from mlgraph.transforms.base import move_before
from mlgraph.transforms.tensor.effects import Exchanges


def rounds_of(block: Block, exchanges: Exchanges, may_join: bool) -> list[list[CollectiveOp]]:
    """Afterwards nothing reads a round's results before its last collective."""
    rounds: list[_Round] = []
    present: _Round | None = None
    for op in ops_of(block):
        if isinstance(op, CollectiveOp) and not op.tag:
            if present is None or not may_join or present.is_needed_by(op):
                rounds.append(present := _Round())
            present.join(op)
        elif exchanges.first_in(op):
            present = None
        elif present:
            present.pass_over(op)
    for each in rounds:
        each.move_followers()
    return [each.collectives for each in rounds]


class _Round:
    def __init__(self) -> None:
        self.collectives: list[CollectiveOp] = []
        self._followers: list[Op] = []  # which cannot run before the round
        self._overtaken = 0  # of those, by its last collective
        self._late: set[Value] = set()  # the results of both
        self._holds_check = False

    def is_needed_by(self, op: Op) -> bool:
        return not self._late.isdisjoint((*op.inputs, *captures(op.blocks)))

    def join(self, op: CollectiveOp) -> None:
        self.collectives.append(op)
        self._late.update(op.results)
        self._overtaken = len(self._followers)

    def pass_over(self, op: Op) -> None:
        """Ops that can fail keep their order."""
        if self.is_needed_by(op) or (self._holds_check and _can_fail(op)):
            self._followers.append(op)
            self._late.update(op.results)
            self._holds_check = self._holds_check or _can_fail(op)

    def move_followers(self) -> None:
        after = self.collectives[-1].next_op
        for op in self._followers[: self._overtaken]:
            move_before(op, after)


def _can_fail(op: Operation) -> bool:
    """Unlike `may_fail` it looks into calls, so the answer is the same whether or not one was inlined."""
    run = (x for each in op.walk() for x in (each.ops_run() if isinstance(each, CallLike) else [each]))
    return any(is_check(each) or isinstance(each, WhileOp) for each in run)
