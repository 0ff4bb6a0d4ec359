"""Lets a derivative inside a closure see how the captured values came from its variable.

A function's parameters are independent inputs, so this derivative would miss `f`:

    y = f(x)
    along = lambda v: jvp(y, x, v)

So a closure that differentiates by a captured tensor, or by a state, takes a copy of the work from there to
its other captures, and starts with that. Where a copy would not mean the same, the program is refused.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from xdsl.ir import Block

from mlgraph.core.elements import is_inexact
from mlgraph.core.errors import CompileError, Place
from mlgraph.dialects.base import Op, add_argument, arguments_of, captures, clone, ops_of
from mlgraph.dialects.locations import place_of
from mlgraph.dialects.tensor.aliases import Aliases
from mlgraph.dialects.tensor.dependence import Dependence
from mlgraph.dialects.tensor.derivatives import Derivative, is_named_as_variable
from mlgraph.dialects.types import Value
from mlgraph.frontend.tensors.function import Function
from mlgraph.frontend.tensors.values import Cell, Record, Tensor, holding, is_state, leaves_of, values_in


class History(NamedTuple):
    """The closure holds the work's inputs, and the states that the first of them were read from."""

    block: Block | None  # which stands nowhere, and takes the inputs
    sources: tuple[Value | int, ...]  # of each captured value: one in the block, or the first equal capture
    constants: tuple[Cell, ...]  # that the inputs after the states were read from

    @contextmanager
    def repeated(self, function: Function, captured: Record, needs: Any) -> Iterator[Record]:
        """The captured values as the work gives them. Meanwhile the states are as they were."""
        inputs, states = values_in(needs[0]), (*needs[1], *self.constants)
        copies: dict[Value, Value] = dict(zip(arguments_of(self.block), inputs)) if self.block else {}
        for op in ops_of(self.block) if self.block else ():
            function.budget.add_operation()
            function.block.add_op(clone(op, copies))
        own, written = values_in(captured), function.scopes[0].written
        written.update(zip(states, inputs))
        yield holding([own[x] if isinstance(x, int) else copies[x] for x in self.sources], captured)
        for cell, value in zip(states, inputs):
            if written.pop(cell) is not value:
                raise CompileError(
                    f"this graph captures what was computed from {cell.name}, so it cannot update that state",
                    hint="return the derivative, and update the state outside",
                )


def record_history(function: Function, variables: Any, captured: Record) -> tuple[History | None, Any]:
    """The history of the captured values, if that matters, and what it needs."""
    leaves, values = list(leaves_of(variables)), values_in(captured)
    cells = sorted(
        (x for x in leaves if isinstance(x, Cell) and is_inexact(x.dtype)), key=lambda x: x.constant
    )
    states = {cell: function.read(cell) for cell in cells} if values else {}
    sources = [*states.values(), *values_in(variables)]
    if not sources:
        return None, ()
    ops = _ops_between(function, sources, values)
    made: set[Value] = {result for op in ops for result in op.results}
    reads = [x for op in ops for x in (*op.inputs, *captures(op.blocks)) if x not in made]
    held = {cell: value for cell, value in states.items() if value in reads or value in values}
    inputs = [*held.values(), *(x for x in dict.fromkeys(reads) if x not in held.values())]
    block = Block()
    copies = {each: add_argument(block, each.type) for each in inputs}
    block.add_ops([clone(op, copies) for op in ops])

    def marks(values: Sequence[Value]) -> list[Value]:
        """New names, which follow a value if a loop replaces it, and show what the closure's calls reach."""
        return [function.fresh(each) if each.type.size >= 0 else each for each in values]

    marked, independent = marks(inputs), marks([x for x in values if x not in copies])
    check = _Check(function, function.place, marks(sources), len(states), marked + independent, made)
    function.final_checks.append(check.run)
    origins = tuple(copies.get(each) or values.index(each) for each in values)
    history = History(block if inputs else None, origins, tuple(each for each in held if each.constant))
    return history, (tuple(map(Tensor, marked)), tuple(filter(is_state, held)))


def _ops_between(function: Function, variables: list[Value], targets: list[Value]) -> list[Op]:
    """A derivative among them needs the work from its own variables too."""
    dependence = Dependence(function.unit.functions, differentiable=True)
    active, found = dependence.reached_from(variables), list[Op]()
    needed = active.intersection(targets)
    for op in (op for scope in reversed(function.scopes) for op in reversed(ops_of(scope.block))):
        if needed.isdisjoint(op.results):
            continue
        if isinstance(op, Derivative):
            active |= dependence.reached_from(op.variables)
        if reads := active.intersection((*op.inputs, *captures(op.blocks))):
            needed |= reads
            found.append(op)
    return found[::-1]


class _Check(NamedTuple):
    """Runs when the function is complete, since a loop is wired up at its end."""

    function: Function
    place: Place
    variables: Sequence[Value]  # the states first
    states: int
    inputs: Sequence[Value]  # all that the closure takes as given
    repeated: set[Value]

    def run(self) -> None:
        dependence = Dependence(self.function.unit.functions, differentiable=True)
        aliases = Aliases(self.function.unit.functions, dependence)
        variables = list(map(_unmarked, self.variables))
        derivatives = {each.owner for each in self.repeated if isinstance(each.owner, Derivative)}
        states = [
            *variables[: self.states],
            *(op.variables[n] for op in derivatives for n in op.state_numbers),
        ]
        earlier = {name for each in states for name in aliases.trace(each).carriers}
        missed = dependence.reached_from([*variables, *earlier]) - {*variables, *states}
        if not missed.isdisjoint(map(_unmarked, self.inputs)):
            raise CompileError(
                "this graph captures a value that depends on its derivative's variable through an earlier"
                " iteration, a read before the loop, or an update of the state",
                self.place,
                "pass the value as an argument or through stop_gradient, or compute it inside this graph",
            )
        results = dependence.reached_from(self.inputs)
        for use in (use for value in self.repeated for use in value.uses if is_named_as_variable(use)):
            if isinstance(use.operation, Derivative) and not results.isdisjoint(use.operation.targets):
                raise CompileError(
                    f"the graph on line {self.place.line} computes this variable again for its derivative",
                    place_of(use.operation),
                    "pass the value to that graph as an argument",
                )


def _unmarked(value: Value) -> Value:
    op = value.owner
    return op.inputs[0] if isinstance(op, Op) and value.type.size >= 0 else value
