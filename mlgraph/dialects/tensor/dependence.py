"""Which values depend on which, through calls, loops and branches."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import reduce
from operator import or_

from xdsl.ir import Block, Operation, Use

from mlgraph.core.elements import is_inexact
from mlgraph.dialects.base import arguments_of, block_of
from mlgraph.dialects.tensor.collectives import CollectiveOp
from mlgraph.dialects.tensor.control import (
    CallLike,
    ForOp,
    FuncOp,
    Loop,
    WhileOp,
    YieldOp,
    backward_of,
    yielded,
)
from mlgraph.dialects.tensor.derivatives import Derivative, is_named_as_variable
from mlgraph.dialects.tensor.ops import IdentityOp, MapOp
from mlgraph.dialects.types import AnyValue, Value


class Dependence:
    """With `differentiable`, only dependence that a gradient can follow counts."""

    def __init__(
        self, functions: Mapping[str, FuncOp], differentiable: bool, through_grad: bool = True
    ) -> None:
        self._functions = functions
        self._differentiable, self._through_grad = differentiable, through_grad
        self._summaries: dict[str, list[list[int]]] = {}

    def not_reaching(self, targets: Sequence[Value], sources: Sequence[Value]) -> list[int]:
        """The positions of the sources that no target depends on."""
        return [
            number for number, reached in enumerate(self.targets_reached(sources, targets)) if not reached
        ]

    def reached_from(self, sources: Iterable[Value]) -> set[Value]:
        """The sources and all that depends on them. A source in a loop reaches its own iteration only."""
        return {value for group in _by_block(sources) for value in self._dependents(group)}

    def between(self, sources: Iterable[Value], targets: Iterable[Value]) -> set[Value]:
        """The values that depend on a source, and that a target depends on."""
        feeders: dict[Value, list[Value]] = defaultdict(list)
        for group in _by_block(sources):
            for value, successors in self._dependents(group).items():
                feeders.setdefault(value, [])
                for each in successors:
                    feeders[each].append(value)
        found, pending = set[Value](), [each for each in targets if each in feeders]
        while pending:
            if (value := pending.pop()) not in found:
                found.add(value)
                pending += feeders[value]
        return found

    def targets_reached(self, sources: Sequence[Value], targets: Sequence[Value]) -> list[list[int]]:
        """For each source, the positions of the targets that depend on it. One walk serves them all."""
        reached: dict[Value, int] = {}  # with a bit for each target
        for group in _by_block(sources):
            dependents, bits = self._dependents(group), defaultdict[Value, int](int)
            for number, target in enumerate(targets):
                bits[target] |= 1 << number
            changed = True
            while changed:  # only a loop's carries need another round
                changed = False
                for value, successors in dependents.items():
                    joined = reduce(or_, (bits[each] for each in successors), bits[value])
                    changed |= joined != bits[value]
                    bits[value] = joined
            reached |= {source: bits[source] for source in group}
        return [_set_bits(reached[source]) for source in sources]

    def uses_reaching(self, value: Value, grad: Derivative, is_avoided: Callable[[Value], bool]) -> list[Use]:
        """The uses that lead from a value to the targets, without going round a loop that holds `grad`."""

        def following(use: Use) -> list[Value]:
            user = use.operation
            if isinstance(user, YieldOp) and user.parent and user.parent.is_ancestor(grad):
                return []
            return [each for each in self._fed_by(use) if not is_avoided(each)]

        feeders: dict[Value, list[Value]] = {value: []}
        pending = [value]
        while pending:
            source = pending.pop()
            for each in (each for use in source.uses for each in following(use)):
                pending += [each] * (each not in feeders)
                feeders.setdefault(each, []).append(source)
        useful, pending = set[Value](), list(grad.targets)
        while pending:
            if (each := pending.pop()) not in useful:
                useful.add(each)
                pending += feeders.get(each, ())
        return [
            use
            for use in value.uses
            if not is_named_as_variable(use)  # which does not read it
            if use.operation is grad or not useful.isdisjoint(following(use))
        ]

    def _dependents(self, sources: Sequence[Value]) -> dict[Value, list[Value]]:
        """Each value that sources of one block reach, with those that it feeds directly, in post-order."""
        home, finished = block_of(sources[0]), {}
        entered: dict[Value, list[Value]] = {}
        stack = [(source, False) for source in sources]
        while stack:
            value, is_finished = stack.pop()
            if is_finished:
                finished[value] = entered[value]
            elif value not in entered:
                entered[value] = [
                    each
                    for use in value.uses
                    if not (isinstance(use.operation, YieldOp) and use.operation.parent is home)
                    for each in self._fed_by(use)
                ]
                stack += [(value, True), *((each, False) for each in entered[value])]
        return finished

    def _fed_by(self, use: Use) -> Iterator[Value]:
        values = self._successors(use.operation, use.index)
        return (each for each in values if not self._differentiable or is_inexact(each.type.dtype))

    def _successors(self, op: Operation, operand: int) -> Iterator[AnyValue]:
        if isinstance(op, YieldOp):
            parent = op.parent_op()
            if isinstance(parent, Loop):
                yield from self._carry(parent, operand)
            elif parent is not None and parent.results:
                yield parent.results[operand]
        elif isinstance(op, Loop):
            yield from self._carry(op, operand - isinstance(op, ForOp))
        elif isinstance(op, CallLike) and not backward_of(op):
            yield from (op.results[number] for number in self.summary(op.callee.data)[operand])
        elif isinstance(op, CollectiveOp):
            yield op.results[operand]
        elif isinstance(op, Derivative):
            yield from op.results if self._through_grad else ()
        elif not (self._differentiable and _blocks_gradients(op)):
            yield from op.results

    @staticmethod
    def _carry(loop: Loop, number: int) -> Iterable[Value]:
        if number < 0 or (number == 0 and isinstance(loop, WhileOp)):  # it decides how often the body runs
            return loop.results
        return loop.carried[number], loop.results[number]

    def summary(self, callee: str) -> list[list[int]]:
        """The results that each parameter reaches."""
        if callee not in self._summaries:
            block = self._functions[callee].block
            self._summaries[callee] = self.targets_reached(arguments_of(block), yielded(block))
        return self._summaries[callee]


def _by_block(values: Iterable[Value]) -> Iterable[list[Value]]:
    groups: dict[Block | None, list[Value]] = defaultdict(list)
    for value in values:
        groups[block_of(value)].append(value)
    return groups.values()


def _set_bits(bits: int) -> list[int]:
    numbers = []
    while bits:
        numbers.append(bits.bit_length() - 1)
        bits ^= 1 << numbers[-1]
    return numbers[::-1]


def _blocks_gradients(op: Operation) -> bool:
    if isinstance(op, MapOp):
        return op.function.derivatives is None and op.fn.data != "where"
    return isinstance(op, IdentityOp) and op.role.data == "stop_gradient"
