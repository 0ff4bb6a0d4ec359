"""`custom_gradient`: a composite whose decomposition is one graph, and whose rule is another."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from mlgraph.core.elements import is_inexact
from mlgraph.core.errors import CompileError
from mlgraph.core.messages import Message
from mlgraph.core.signature import ANY_COUNT, CountNeededError
from mlgraph.dialects.base import add_argument, arguments_of
from mlgraph.dialects.tensor import CompositeOp
from mlgraph.dialects.tensor.control import OWN_GRADIENT, yielded
from mlgraph.dialects.types import Value
from mlgraph.frontend.elaborate.closures import InnerGraph
from mlgraph.frontend.elaborate.namespace import Definition
from mlgraph.frontend.elaborate.specialisations import Call
from mlgraph.frontend.elaborate.statements import Executor
from mlgraph.frontend.elaborate.transformations import as_graph, outlined
from mlgraph.frontend.tensors.conversion import as_stored, as_value
from mlgraph.frontend.tensors.function import Function
from mlgraph.frontend.tensors.values import (
    Builtin,
    Closure,
    Locals,
    Tensor,
    describe_value,
    holding,
    map_leaves,
    paired,
    values_in,
)


def custom_gradient(function: Function, f: Any, backward: Any) -> Closure:
    """A graph like `f` whose gradient is `backward`."""
    return Closure("custom_gradient", _call, (as_graph(f), as_graph(backward)))


def _call(evaluator: Executor, closure: Closure, arguments: Sequence[Any], keywords: Locals) -> Any:
    function, unit = evaluator.function, evaluator.function.unit
    arguments = _in_one_precision(function, _in_order(evaluator, closure.parts[0], arguments, keywords))
    closure = map_leaves(function.read_leaf, closure)
    call = outlined(evaluator, closure, arguments, {}, _in_one_precision)
    if any(cell is not function.environment.generator.position for cell in call.writes):
        raise CompileError("a graph with a custom gradient cannot update a state")
    operands = call.operands()
    if any(each.type.size == ANY_COUNT for each in operands):
        raise CountNeededError
    if call.function not in unit.backward_names:
        name = unit.backward_names[call.function] = unit.fresh_name("custom_gradient.backward")
        rule = Function(unit, function.environment, function.place)
        rule.default_float = function.default_float
        inner = type(evaluator)(rule, evaluator.namespace)
        unit.unbuilt_rules[name] = lambda: _build_rule(inner, name, call, arguments, closure)
    covered = set(_positions_covered(arguments))
    marks = "".join("x" if number in covered else "-" for number in range(len(operands)))
    settings, rule_name = {"covers": marks}, unit.backward_names[call.function]
    return call.finish(
        function.insert(CompositeOp(OWN_GRADIENT, call.function, operands, settings, rule_name))
    )


def _definition_of(graph: Any) -> Definition | None:
    if isinstance(graph, Closure) and isinstance(graph.code, InnerGraph):
        return graph.code.definition
    return graph if isinstance(graph, Definition) else None


def _in_order(evaluator: Executor, graph: Any, arguments: Sequence[Any], keywords: Locals) -> tuple[Any, ...]:
    """An argument for each of the graph's parameters, of that parameter's type."""
    if (definition := _definition_of(graph)) is None:
        if keywords:
            raise CompileError(f"give the arguments of {graph.name} by position")
        return tuple(arguments)
    function = evaluator.function
    default_float, place = function.default_float, function.place
    captured = graph.parts[0].by_name() if isinstance(graph, Closure) else None
    names = evaluator.entering(definition, arguments, keywords, captured).names
    function.default_float = default_float
    function.at(place)
    return tuple(names[each.name] for each in definition.node.parameters)


def _in_one_precision(function: Function, value: Any) -> Any:
    """A tensor with a twin would need two gradients."""

    def settled(leaf: Any) -> Any:
        leaf = function.read_leaf(leaf)
        return Tensor(as_value(function, leaf)) if isinstance(leaf, Tensor) and leaf.twin else leaf

    return map_leaves(settled, value)


def _build_rule(evaluator: Executor, name: str, call: Call, arguments: Any, closure: Closure) -> None:
    function, block = evaluator.function, call.function.block

    def parameters_like(values: Sequence[Value]) -> list[Value]:
        return [add_argument(function.block, each.type) for each in values]

    operands = parameters_like(arguments_of(block))
    arguments, closure = holding(operands, (arguments, closure))
    outputs = call.result if type(call.result) is tuple else (call.result,)
    results, gradients = (holding(parameters_like(yielded(block)), outputs) for _ in range(2))
    backward = closure.parts[1]
    definition = _definition_of(backward)
    needed = sum(each.default is None for each in definition.node.parameters) if definition else 0
    takes_all = needed >= len(arguments) + 2 * len(outputs)
    given = [each for each in arguments if takes_all or list(_positions_covered(each))]
    with function.placing_errors():
        returned = function.value_of(evaluator.call(backward, [*given, *results, *gradients], {}))
        if function.environment.ranks.own in function.reads:
            raise CompileError(
                "a backward graph cannot use rank()",
                hint="read it into a local, and let a lambda capture that",
            )
        if function.reads:
            raise CompileError(
                "a backward graph cannot use a state, a const tensor or random numbers",
                hint="read the tensor into a local, and let a lambda capture that",
            )
        found = dict(_gradients(function, *_by_argument(backward.name, arguments, returned)))
        floats = [each for each in operands if is_inexact(each.type.dtype)]
        function.finish(name, [found.get(each) or function.full(each.type, 0) for each in floats])


def _by_argument(name: str, arguments: tuple[Any, ...], returned: Any) -> tuple[Any, Any]:
    """The arguments that a backward graph has given gradients for, and those gradients."""
    floats = tuple(
        x for x in arguments if any(is_inexact(values_in(x)[n].type.dtype) for n in _positions_covered(x))
    )
    count = len(returned) if type(returned) is tuple else 1
    if len(floats) == 1 and (type(returned) is not tuple or paired(floats[0], returned)):
        return floats[0], returned
    if type(returned) is tuple and count in (len(floats), len(arguments)):
        return floats if count == len(floats) else arguments, returned
    raise CompileError(f"{name} must return one gradient for each argument with floats: {len(floats)} in all")


def _gradients(function: Function, like: Any, gradient: Any) -> Iterator[tuple[Value, Value]]:
    if gradient is None:
        return
    if isinstance(like, Tensor) and is_inexact(like.dtype):
        yield like.value, as_stored(function, gradient, like.dtype, like.shape, "the gradient")
    elif isinstance(like, tuple) and values_in(like):
        if not (isinstance(gradient, tuple) and (pairs := paired(like, gradient))):
            kinds = describe_value(like), describe_value(gradient)
            raise CompileError(Message("the gradient of {} cannot be {}", *kinds))
        for pair in pairs:
            yield from _gradients(function, *pair)


def _positions_covered(value: Any, start: int = 0) -> Iterator[int]:
    """Of the operands that `backward` gives gradients for: not those inside a graph or a sparse matrix."""
    if isinstance(value, Tensor):
        yield start
    for item in value if isinstance(value, tuple) else ():
        yield from _positions_covered(item, start)
        start += len(values_in(item))


CUSTOM_GRADIENT_BUILTIN = Builtin("custom_gradient", custom_gradient)
