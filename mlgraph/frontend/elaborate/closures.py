"""Lambdas and graphs inside graphs. Each becomes a function that takes what it captures as parameters.

Parameters are independent inputs, which would make this derivative miss how `y` came from `x`:

    y = f(x)
    along = lambda v: jvp(y, x, v)

So a closure that differentiates by a captured tensor takes a copy of the work from there to its other
captures, and starts with that.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from xdsl.ir import Block

from mlgraph.core.errors import CompileError
from mlgraph.dialects.base import Op, add_argument, arguments_of, captures, clone, ops_of
from mlgraph.dialects.tensor.aliases import Aliases
from mlgraph.dialects.tensor.dependence import Dependence
from mlgraph.dialects.tensor.derivatives import Derivative
from mlgraph.dialects.types import Value
from mlgraph.frontend.elaborate.namespace import Definition
from mlgraph.frontend.elaborate.parameters import check_names
from mlgraph.frontend.elaborate.specialisations import Call, body_of
from mlgraph.frontend.elaborate.statements import Executor
from mlgraph.frontend.library.derivatives import DERIVATIVES
from mlgraph.frontend.syntax import nodes as syntax
from mlgraph.frontend.syntax.scopes import free_names
from mlgraph.frontend.tensors.function import Function
from mlgraph.frontend.tensors.values import Closure, Locals, Record, Tensor, map_leaves, values_in

_CLOSURE = ""  # under which a closure passes to its own function


def closure_of(evaluator: Executor, node: syntax.Graph) -> Closure:
    namespace, free = evaluator.namespace, free_names(node)
    if node.place not in namespace.inner_graphs:
        check_names(node)
        namespace.inner_graphs[node.place] = Definition(node.name, node, namespace)
    names = sorted(free & evaluator.names.keys() - {node.name})
    captured = Record.of(names, [evaluator.names[name] for name in names])
    evaluator.function.budget.walk(captured)
    variables = values_in(tuple(evaluator.names[name] for name in names if name in _differentiated_by(node)))
    work, inputs = _copy_work(evaluator.function, variables, values_in(captured))
    code = InnerGraph(namespace.inner_graphs[node.place], node.name in free, work)
    return Closure(node.name, code, (captured, tuple(map(Tensor, inputs))))


class _Work(NamedTuple):
    """Ops in a block that stands nowhere, and which of its values each captured one is, if any."""

    block: Block
    captured: tuple[Value | None, ...]


@dataclass(frozen=True)
class InnerGraph:
    definition: Definition
    is_recursive: bool
    work: _Work | None

    def bind(
        self, evaluator: Executor, closure: Closure, arguments: Sequence[Any], keywords: Locals
    ) -> Locals:
        """The parameters and their sizes."""
        captured = dict(zip(closure.parts[0].names, closure.parts[0]))
        names = evaluator.entering(self.definition, arguments, keywords, dict(captured)).names
        own = {each.name for each in self.definition.node.parameters}
        return {name: value for name, value in names.items() if name in own or name not in captured}

    def __call__(
        self, evaluator: Executor, closure: Closure, arguments: Sequence[Any], keywords: Locals
    ) -> Any:
        graph = body_of(self.definition, type(evaluator))

        def run(function: Function, names: Locals) -> Any:
            itself = names.pop(_CLOSURE)
            captured, inputs = itself.parts
            captured = _repeat_work(function, self.work, inputs, captured) if self.work else captured
            around = dict(zip(captured.names, captured)) | ({graph.name: itself} if self.is_recursive else {})
            return graph.run(function, around | names)

        names = self.bind(evaluator, closure, arguments, keywords) | {_CLOSURE: closure}
        return Call(evaluator.function, graph._replace(run=run), names).make()


def _differentiated_by(graph: syntax.Graph) -> set[str]:
    """The names that stand as the variable of a derivative."""
    calls = (each for each in syntax.nodes_in(graph) if isinstance(each, syntax.Call))
    return {
        name
        for call in calls
        if isinstance(call.callee, syntax.Name) and call.callee.name in DERIVATIVES
        for name in syntax.names_used_in(
            [call.arguments[1:2], [x.value for x in call.keywords if x.name == "x"]]
        )
    }


def _copy_work(
    function: Function, variables: list[Value], captured: list[Value]
) -> tuple[_Work | None, list[Value]]:
    """The work between the variables and the captured values, if any, and the values that it reads."""
    ops = _ops_between(function, variables, captured) if variables else []
    if not ops:
        return None, []
    made = {result for op in ops for result in op.results}
    inputs = list(dict.fromkeys(x for op in ops for x in (*op.inputs, *captures(op.blocks)) if x not in made))
    block = Block()
    copies = {each: add_argument(block, each.type) for each in inputs}
    block.add_ops([clone(op, copies) for op in ops])
    return _Work(block, tuple(map(copies.get, captured))), inputs


def _ops_between(function: Function, variables: list[Value], targets: list[Value]) -> list[Op]:
    """A derivative among them needs the work from its own variables too."""
    dependence = Dependence(function.unit.functions, differentiable=True)
    active, found = dependence.reached_from(variables), list[Op]()
    needed = active.intersection(targets)
    for op in (op for scope in reversed(function.scopes) for op in reversed(ops_of(scope.block))):
        if needed.isdisjoint(op.results):
            continue
        if isinstance(op, Derivative):
            aliases = Aliases(function.unit.functions, dependence)
            if any(
                len(aliases.trace(op.variables[n]).carriers) > 1
                for n in (op.states.data if op.states else ())
            ):
                raise CompileError(
                    "this graph captures a derivative by an updated state, and differentiates it",
                    hint="compute that derivative inside it",
                )
            active |= dependence.reached_from(op.variables)
        if reads := active.intersection((*op.inputs, *captures(op.blocks))):
            needed |= reads
            found.append(op)
    return found[::-1]


def _repeat_work(function: Function, work: _Work, inputs: Sequence[Tensor], captured: Record) -> Any:
    copies: dict[Value, Value] = dict(zip(arguments_of(work.block), (each.value for each in inputs)))
    for op in ops_of(work.block):
        function.budget.add_operation()
        function.block.add_op(clone(op, copies))
    values = iter(copies[x] if x else own for x, own in zip(work.captured, values_in(captured)))
    return map_leaves(lambda leaf: leaf.form.holding(values) if isinstance(leaf, Tensor) else leaf, captured)
