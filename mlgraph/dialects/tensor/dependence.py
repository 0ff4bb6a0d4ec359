"""Which values depend on which, through calls, loops and branches."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence

from xdsl.ir import Block, Operation

from mlgraph.dialects.base import block_of
from mlgraph.dialects.tensor.control import CallOp, ForOp, FuncOp, Loop, WhileOp, YieldOp, yielded
from mlgraph.dialects.tensor.ops import IdentityOp, MapOp
from mlgraph.dialects.types import Value
from mlgraph.elements import is_float


class Dependence:
    """With `differentiable`, only dependence that a gradient can follow counts."""

    def __init__(self, functions: Mapping[str, FuncOp], differentiable: bool) -> None:
        self._functions = functions
        self._differentiable = differentiable
        self._summaries: dict[tuple[str, int], list[int]] = {}

    def not_reaching(self, target: Value, sources: Sequence[Value]) -> list[int]:
        """The positions of the sources that the target does not depend on."""
        return [
            n for n, source in enumerate(sources) if target not in self.reached_from([source], until=target)
        ]

    def reached_from(self, sources: Iterable[Value], until: Value | None = None) -> set[Value]:
        """The sources and all that depends on them. A source in a loop reaches its own iteration only."""
        reached: set[Value] = set()
        by_block: dict[Block | None, list[Value]] = {}
        for source in sources:
            by_block.setdefault(block_of(source), []).append(source)
        for home, pending in by_block.items():
            found, queue = set(pending), deque(pending)
            while queue and until not in found:
                for use in queue.popleft().uses:
                    if isinstance(use.operation, YieldOp) and use.operation.parent is home:
                        continue
                    for value in self._successors(use.operation, use.index):
                        if value not in found and (is_float(value.type.dtype) or not self._differentiable):
                            found.add(value)
                            queue.append(value)
            reached |= found
        return reached

    def _successors(self, op: Operation, operand: int) -> Iterator[Value]:
        if isinstance(op, YieldOp):
            parent = op.parent_op()
            if isinstance(parent, Loop):
                yield from self._carry(parent, operand)
            elif parent is not None and parent.results:
                yield parent.results[operand]
        elif isinstance(op, Loop):
            yield from self._carry(op, operand - isinstance(op, ForOp))
        elif isinstance(op, CallOp):
            yield from (op.results[number] for number in self._summary(op.callee.data, operand))
        elif not (self._differentiable and _blocks_gradients(op)):
            yield from op.results

    @staticmethod
    def _carry(loop: Loop, number: int) -> Iterable[Value]:
        if number < 0 or (number == 0 and isinstance(loop, WhileOp)):  # it decides how often the body runs
            return loop.results
        return loop.carried[number], loop.results[number]

    def _summary(self, callee: str, parameter: int) -> list[int]:
        if (callee, parameter) not in self._summaries:
            block = self._functions[callee].block
            reached = self.reached_from([block.args[parameter]])
            self._summaries[callee, parameter] = [
                n for n, each in enumerate(yielded(block)) if each in reached
            ]
        return self._summaries[callee, parameter]


def _blocks_gradients(op: Operation) -> bool:
    if isinstance(op, MapOp):
        return op.function.slopes is None and op.fn.data not in ("where", "chain")
    return isinstance(op, IdentityOp) and op.role.data == "stop_gradient"
