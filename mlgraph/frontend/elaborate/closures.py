"""Lambdas and graphs inside graphs. Each becomes a function that takes what it captures as parameters."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from mlgraph.frontend.elaborate.history import History, record_history
from mlgraph.frontend.elaborate.namespace import Definition, Namespace
from mlgraph.frontend.elaborate.parameters import check_names
from mlgraph.frontend.elaborate.specialisations import Call, body_of
from mlgraph.frontend.elaborate.statements import Executor
from mlgraph.frontend.library.derivatives import DERIVATIVES
from mlgraph.frontend.syntax import nodes as syntax
from mlgraph.frontend.syntax.scopes import differentiated_names, free_names
from mlgraph.frontend.tensors.function import Function
from mlgraph.frontend.tensors.values import Cell, Closure, Locals, Record

_CLOSURE = ""  # under which a closure passes to its own function


def closure_of(evaluator: Executor, node: syntax.Graph) -> Closure:
    function, namespace, free = evaluator.function, evaluator.namespace, free_names(node)
    if node.place not in namespace.inner_graphs:
        check_names(node)
        namespace.inner_graphs[node.place] = Definition(node.name, node, namespace)
    names = sorted(free & evaluator.names.keys() - {node.name})
    captured = Record.of(names, [evaluator.names[name] for name in names])
    function.budget.walk(captured)
    variables = [_named(evaluator, name) for name in sorted(differentiated_names(node, DERIVATIVES))]
    history, needs = record_history(function, tuple(variables), captured)
    code = InnerGraph(namespace.inner_graphs[node.place], node.name in free, history)
    return Closure(node.name, code, (captured, needs))


def _named(evaluator: Executor, name: str) -> Any:
    """A local's value, or the states that a name of the file leads to."""
    if name in evaluator.names or name not in evaluator.namespace.declarations:
        return evaluator.names.get(name)
    value = evaluator.namespace[name]
    if isinstance(value, Namespace):
        return tuple(cell for cell in evaluator.function.reads if cell.name.startswith(value.prefix))
    return value if isinstance(value, tuple | Cell) else None


@dataclass(frozen=True)
class InnerGraph:
    definition: Definition
    is_recursive: bool
    history: History | None

    def __call__(
        self, evaluator: Executor, closure: Closure, arguments: Sequence[Any], keywords: Locals
    ) -> Any:
        graph, captured = body_of(self.definition, type(evaluator)), closure.parts[0].by_name()
        bound = evaluator.entering(self.definition, arguments, keywords, dict(captured)).names
        own = {each.name for each in self.definition.node.parameters} | (bound.keys() - captured.keys())

        def run(function: Function, names: Locals) -> Any:
            itself = names.pop(_CLOSURE)
            around, needs = itself.parts
            with (
                self.history.repeated(function, around, needs)
                if self.history
                else nullcontext(around) as around
            ):
                recursion = {graph.name: itself} if self.is_recursive else {}
                return graph.run(function, around.by_name() | recursion | names)

        names = {name: value for name, value in bound.items() if name in own} | {_CLOSURE: closure}
        return Call(evaluator.function, graph._replace(run=run), names).make()
