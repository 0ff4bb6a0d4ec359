"""Makes functions of graphs, and calls of them.

A graph is specialised on the types of its arguments, on its compile-time arguments, and on which of its
arguments are the same state. A stand-in takes the place of each state, so that one function serves them all.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from mlgraph.core.errors import CompileError, Place
from mlgraph.core.sizes import Atom, roots_of
from mlgraph.dialects.tensor import CallOp
from mlgraph.dialects.types import Value
from mlgraph.frontend.elaborate.namespace import Definition
from mlgraph.frontend.elaborate.statements import Executor
from mlgraph.frontend.syntax import nodes as syntax
from mlgraph.frontend.tensors.environment import Environment
from mlgraph.frontend.tensors.function import Function, Specialisation
from mlgraph.frontend.tensors.values import (
    Cell,
    Locals,
    Range,
    Tensor,
    WhichStateError,
    is_state,
    key_of,
    leaves_of,
    map_leaves,
    values_in,
)

RECURSION_HINT = "recursion must end at compile time"


class Body(NamedTuple):
    """What a function is made from. `run` adds its ops, given its parameters, and gives its result."""

    name: str
    place: Place
    environment: Environment
    key: object  # equal for bodies that build the same
    run: Callable[[Function, Locals], Any]


def body_of(graph: Definition, executor: type[Executor]) -> Body:
    node, namespace = graph.node, graph.namespace
    assert isinstance(node, syntax.Graph)

    def run(function: Function, names: Locals) -> Any:
        return executor(function, namespace, names).run_graph(node)

    return Body(node.name, node.place, namespace.environment, graph, run)


class Call:
    """A call whose op has yet to be made. Its operands are the tensors in `names`, and then the states."""

    def __init__(self, caller: Function, body: Body, names: Locals) -> None:
        def read_constants(leaf: Any) -> Any:
            return caller.value_of(leaf) if isinstance(leaf, Cell) and leaf.constant else leaf

        for value in names.values():
            caller.budget.walk(value)
        names = {name: map_leaves(read_constants, value) for name, value in names.items()}
        leaves = list(leaves_of(tuple(names.values())))
        states: list[Cell] = list(dict.fromkeys(x for x in leaves if is_state(x) and x.owner is None))
        try:
            callee = _specialise(caller, body, names, states)
            # A stand-in is wrong for a state that the callee also reaches by name.
            aliased = any(cell.root in states for cell in callee.reads)
        except WhichStateError:
            if not states:
                raise
            aliased = True
        if aliased:
            states = []
            callee = _specialise(caller, body, names, states)
        caller.exchanges |= callee.exchanges
        self._caller, self._actuals = caller, dict(zip(callee.stand_ins, states))
        self.function, self.result = callee.function, callee.result
        self.arguments = values_in(tuple(leaves))
        self.reads, self.writes = (
            [self._actual(x) for x in cells] for cells in (callee.reads, callee.writes)
        )

    def _actual(self, cell: Cell) -> Cell:
        if cell.owner is None or cell.root not in self._actuals:
            return self._actuals.get(cell, cell)
        return self._caller.unit.slot(self._actual(cell.owner), cell.name.rpartition(".")[2], cell)

    def operands(self) -> list[Value]:
        return [*self.arguments, *map(self._caller.read, self.reads)]

    def make(self) -> Any:
        return self.finish(self._caller.insert(CallOp(self.function, self.operands())))

    def finish(self, results: Iterable[Value]) -> Any:
        """The graph's result, from those of the op, which also gives the states their new values."""

        def outside(leaf: Any) -> Any:
            if isinstance(leaf, Cell):  # that a closure holds
                return self._actual(leaf)
            return leaf.elsewhere(remaining) if isinstance(leaf, Tensor) else leaf

        remaining = iter(results)
        self._caller.budget.walk(self.result)
        result = map_leaves(outside, self.result)
        for cell, value in zip(self.writes, remaining):
            self._caller.write(cell, value)
        return result


def _specialise(caller: Function, body: Body, names: Locals, states: list[Cell]) -> Specialisation:
    unit, numbers = caller.unit, {cell: number for number, cell in enumerate(states)}
    _refuse_run_time_ranges(tuple(names.values()))
    key = (body.key, tuple(names), key_of(tuple(names.values()), numbers))
    if key in unit.specialisations:
        known = unit.specialisations[key]
        if known is None:
            raise CompileError(f"{body.name} calls itself with the same types for ever", hint=RECURSION_HINT)
        return known

    function = Function(unit, body.environment, body.place, is_callee=True)
    stand_ins = {cell: Cell(cell.name, cell.dtype, cell.shape, is_stand_in=True) for cell in states}

    def parameter(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return function.argument(leaf)
        return stand_ins.get(leaf, leaf) if isinstance(leaf, Cell) else leaf

    unit.specialisations[key], found_before = None, len(unit.found_sizes)
    try:
        with function.placing_errors():
            result = body.run(function, {name: map_leaves(parameter, value) for name, value in names.items()})
            _refuse_run_time_ranges(result)
            built = function.finish(unit.fresh_name(body.name), values_in(result))
    except CompileError as error:
        error.calls.append((body.name, caller.place))
        raise
    finally:
        del unit.specialisations[key]
    made = Specialisation(
        built, result, list(stand_ins.values()), function.reads, function.writes, function.exchanges
    )
    found = roots_of(unit.found_sizes[found_before:])
    if not found or set(found).isdisjoint(_sizes_in(result)):  # or else each call finds its own
        unit.specialisations[key] = made
    return made


def _sizes_in(value: Any) -> list[Atom]:
    tensors = (leaf for leaf in leaves_of(value) if isinstance(leaf, Tensor))
    return roots_of(size for each in tensors for size in (*each.shape, each.stands_for) if size is not None)


def _refuse_run_time_ranges(value: Any) -> None:
    if any(isinstance(leaf, Range) for leaf in leaves_of(value)):
        raise CompileError("a run-time range cannot pass between graphs", hint="pass its bounds")
