"""Makes sure that collectives which meet are differentiated alike.

    if rank() == 0 { all_sum(x); y = x } else { y = all_sum(zeros([2])) * x }

Rank 0's gradient needs a term from the others. But its own collective does not reach `y`, and theirs does
not depend on `x`, so neither side would exchange anything in the backward pass.

So each derivative first adds a letter for each operand to the `role` of the collectives before it. Ranks then
disagree at that collective, and the call fails. Where all agree, their backward passes meet in reverse order.

    d   it lies between a variable and a target
    v   it depends on a variable, but reaches no target
    -   it depends on no variable
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import compress

from xdsl.ir import Operation

from mlgraph.dialects.attributes import Text
from mlgraph.dialects.base import arguments_of, nested_ops
from mlgraph.dialects.tensor import CallLike, CollectiveOp, FuncOp
from mlgraph.dialects.tensor.control import yielded
from mlgraph.dialects.tensor.derivatives import Derivative
from mlgraph.dialects.types import Value
from mlgraph.transforms.base import take_block
from mlgraph.transforms.derive.functions import Functions


class Pairing:
    def __init__(self, functions: Functions) -> None:
        self._functions = functions
        self._marked: dict[tuple[str, tuple[bool, ...], tuple[bool, ...]], FuncOp] = {}

    def mark(self, derivative: Derivative, active: set[Value]) -> None:
        users = (use.operation for value in active for use in value.uses)
        if self._exchanging(users):
            self._mark(self._exchanging(_ops_before(derivative)), derivative.variables, derivative.targets)

    def _exchanging(self, ops: Iterable[Operation]) -> list[CollectiveOp | CallLike]:
        exchanges = self._functions.exchanges
        return [op for op in ops if isinstance(op, (CollectiveOp, CallLike)) and exchanges.first_in(op)]

    def _mark(
        self, ops: Sequence[CollectiveOp | CallLike], variables: Sequence[Value], targets: Sequence[Value]
    ) -> None:
        if not ops:
            return
        dependence = self._functions.dependence
        active, needed = dependence.reached_from(variables), dependence.between(variables, targets)
        for op in (each for each in ops if not active.isdisjoint(each.inputs)):
            moving, wanted = tuple(x in active for x in op.inputs), tuple(y in needed for y in op.results)
            if isinstance(op, CallLike):
                op.properties["callee"] = self._marked_copy(op.callee.data, moving, wanted).symbol
            else:
                letters = "".join("d" if y else "v" if x else "-" for x, y in zip(moving, wanted))
                op.properties["role"] = Text(f"{op.role.data} {letters}" if op.role else letters)

    def _marked_copy(self, name: str, moving: tuple[bool, ...], wanted: tuple[bool, ...]) -> FuncOp:
        if (key := (name, moving, wanted)) not in self._marked:
            source = self._functions.by_name[name]
            block = take_block(source.clone())
            self._marked[key] = self._functions.derive(source, "forward", block)
            variables, targets = compress(arguments_of(block), moving), compress(yielded(block), wanted)
            self._mark(self._exchanging(nested_ops(block)), list(variables), list(targets))
        return self._marked[key]


def _ops_before(op: Operation | None) -> Iterator[Operation]:
    """In its block and in those around it, with the ops inside them."""
    while op is not None and not isinstance(op, FuncOp):
        earlier = op
        while earlier.prev_op is not None:
            earlier = earlier.prev_op
            yield from earlier.walk()
        op = op.parent_op()
