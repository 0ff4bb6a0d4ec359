"""`_composite`, with which the library gives an operation a name that the compiler can see.

    graph softplus(x, beta=1) {
        return _composite("softplus", _softplus, x, backward=_softplus_backward, beta=beta)
    }
    graph _softplus(x, beta) { return log1p(exp(beta * x)) / beta }
    graph _softplus_backward(x, y, dy, beta) { return dy * sigmoid(beta * x) }

The tensors after the decomposition are the operands, and the other keywords are the settings. Both graphs
take the settings by name. The backward graph is optional. It takes the operands, the results and the results'
gradients, and returns a gradient for each float operand.

`batched=True` promises that it cannot fail, and that it maps over any axis put in front of all its tensors.
Then `vmap` keeps the name too.

The faster implementations of a name need static sizes. So `at_bounds` is a graph that stands in for the
decomposition if an operand has a run-time size. It pads the operands with something harmless, uses the
composite on those, and cuts the results back. The backward graph still sees the true sizes.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from xdsl.dialects.builtin import UnitAttr

from mlgraph.core.elements import is_inexact
from mlgraph.core.errors import CompileError
from mlgraph.core.sizes import is_static
from mlgraph.dialects.base import add_argument, nested_ops
from mlgraph.dialects.tensor import CallLike, CompositeOp, FuncOp, TensorType
from mlgraph.dialects.tensor.control import PLACELESS
from mlgraph.dialects.tensor.settings import is_setting
from mlgraph.dialects.tensor.traits import is_check
from mlgraph.dialects.types import Value
from mlgraph.frontend.tensors.conversion import as_stored, as_value
from mlgraph.frontend.tensors.function import Function, Specialisation
from mlgraph.frontend.tensors.values import Builtin, Tensor, describe_value, key_of, leaves_of, map_leaves

# Adds the ops of a graph to a function, given its arguments and keywords. Elaboration supplies this.
Apply = Callable[[Function, Any, Sequence[Any], dict[str, Any]], Any]


def composite_builtin(apply: Apply) -> Builtin:
    return Builtin("_composite", partial(_composite, apply))


def _composite(
    apply: Apply, function: Function, name: str, decomposition: Any, /, *tensors: Any,
    backward: Any = None, at_bounds: Any = None, batched: bool = False, **settings: Any,
) -> Any:  # fmt: skip
    for key, value in settings.items():
        if not is_setting(value):
            raise CompileError(
                f"'{key}' must be a number or a string known at compile time, not {describe_value(value)}"
            )
    operands = [as_value(function, each) for each in tensors]
    outliner = _Outliner(apply, function, name, [each.type for each in operands], settings)
    is_bounded = not all(is_static(each.type.shape) for each in operands)
    callee = outliner.decomposition(at_bounds if at_bounds and is_bounded else decomposition)
    rule = outliner.rule(backward, callee) if backward else None
    settings |= {"batched": True} if batched else {}
    results = iter(function.insert(CompositeOp(name, callee.function, operands, settings, rule)))
    return map_leaves(lambda _: Tensor(next(results)), callee.result)


class _Outliner:
    """Makes functions of a composite's graphs, once for each set of operand types and settings."""

    def __init__(
        self, apply: Apply, caller: Function, name: str, types: list[TensorType], settings: Mapping[str, Any]
    ) -> None:
        self._apply, self._caller, self._unit = apply, caller, caller.unit
        self._name, self._types, self._settings = name, types, dict(settings)
        self._key = name, tuple(types), key_of(tuple(sorted(settings.items())), {}), caller.default_float

    def decomposition(self, graph: Any) -> Specialisation:
        # One that can fail is made for each place that uses it, so that its error names the right line.
        shared, placed = (graph, self._key), (graph, self._key, self._caller.place)
        made = self._unit.specialisations
        if known := made.get(shared) or made.get(placed):
            return known
        function, result = self._run(graph, self._types)
        result = map_leaves(lambda leaf: Tensor(as_value(function, leaf)), result)
        symbol = self._unit.fresh_name(f"{self._name}.decomposition")
        built = self._finish(function, symbol, [leaf.value for leaf in leaves_of(result)])
        specialisation = Specialisation(built, result, [], [], [])
        made[placed if self._can_fail(built) else shared] = specialisation
        return specialisation

    def _can_fail(self, function: FuncOp) -> bool:
        return any(
            self._can_fail(self._unit.functions[op.callee.data]) if isinstance(op, CallLike) else is_check(op)
            for op in nested_ops(function.block)
        )

    def rule(self, graph: Any, decomposition: Specialisation) -> str:
        key, names = (graph, decomposition.function), self._unit.backward_names
        if key not in names:
            # Named first, because the rule may use the composite itself.
            names[key] = self._unit.fresh_name(f"{self._name}.backward")
            try:
                self._make_rule(graph, names[key], [leaf.type for leaf in leaves_of(decomposition.result)])
            except CompileError:
                del names[key]
                raise
        return names[key]

    def _make_rule(self, graph: Any, symbol: str, results: list[TensorType]) -> None:
        function, returned = self._run(graph, self._types + results + results)
        gradients = returned if isinstance(returned, tuple) else (returned,)
        floats = [each for each in self._types if is_inexact(each.dtype)]
        if len(gradients) != len(floats):
            raise CompileError(
                f"the backward graph of {self._name} must return one gradient for each float operand:"
                f" {len(floats)} in all"
            )
        values = [as_stored(function, g, x.dtype, x.shape, "the gradient") for g, x in zip(gradients, floats)]
        self._finish(function, symbol, values)

    def _run(self, graph: Any, types: Sequence[TensorType]) -> tuple[Function, Any]:
        """A new function that holds the graph's ops, and what the graph returned."""
        function = Function(self._unit, self._caller.environment, self._caller.place)
        function.default_float = self._caller.default_float
        parameters = [Tensor(add_argument(function.block, each, number)) for number, each in enumerate(types)]
        return function, self._apply(function, graph, parameters, self._settings)

    def _finish(self, function: Function, symbol: str, results: Sequence[Value]) -> FuncOp:
        if function.reads:
            raise CompileError(
                f"the graphs of the composite {self._name} cannot use a state or random numbers"
            )
        built = function.finish(symbol, results)
        built.attributes[PLACELESS] = UnitAttr()
        return built
