"""`grad` and `stop_gradient`. Differentiation itself is a pass."""

from __future__ import annotations

from typing import Any

from mlgraph.core.elements import is_float
from mlgraph.core.errors import CompileError, MissingError
from mlgraph.core.messages import Message
from mlgraph.dialects.tensor import GradOp, IdentityOp
from mlgraph.dialects.tensor.aliases import Aliases
from mlgraph.dialects.tensor.dependence import Dependence
from mlgraph.dialects.types import Value
from mlgraph.frontend.tensors.function import Function
from mlgraph.frontend.tensors.promotion import gradient_by
from mlgraph.frontend.tensors.values import (
    Builtin,
    Cell,
    SparseMatrix,
    Tensor,
    WhichStateError,
    describe_value,
    is_number,
    is_state,
    leaves_of,
    map_leaves,
)

_NUMBER_HINT = "give the parameter a type, or make a tensor with array(...)"


def grad(function: Function, y: Any, x: Any) -> Any:
    """The gradient of a float scalar `y` by a float tensor, a state, or nested lists of them."""
    y = function.value_of(y)
    if not isinstance(y, Tensor) or y.shape or not is_float(y.dtype):
        if is_number(y):
            message = "the first argument of grad is a compile-time number, so it does not depend on anything"
            raise MissingError(message, hint=_NUMBER_HINT)
        hint = "reduce it first, with sum(...) or mean(...)" if getattr(y, "shape", ()) else None
        raise CompileError(
            Message("the first argument of grad must be a float scalar, not {}", describe_value(y)), hint=hint
        )
    if isinstance(x, SparseMatrix):
        raise CompileError("grad cannot differentiate by a sparse matrix", hint="use its .values")
    variables = list(leaves_of(x))
    for each in variables:
        if not isinstance(each, Tensor | Cell) or not is_float(each.dtype):
            hint = _NUMBER_HINT if is_number(each) else None
            raise CompileError(
                Message("grad differentiates by float tensors, not by {}", describe_value(each)), hint=hint
            )
    tensors = [function.value_of(each) for each in variables]
    values = [value for each in tensors for value in each.values]
    held = _values_of_states(function)
    states = {number for number, value in enumerate(values) if value in held}
    op = GradOp(y.value, values, sorted(states))
    results = iter(function.insert(op))
    gradients = iter([gradient_by(function, each, results) for each in tensors])
    place, target = function.place, f"'{y.name}'" if y.name else "the first argument of grad"
    names = [
        _name_of(each, number if isinstance(x, tuple) else None) for number, each in enumerate(variables)
    ]

    def require_dependence() -> None:
        """Runs when the function is complete, since a loop's states are wired up at its end."""
        dependence = Dependence(function.unit.functions, differentiable=False)
        aliases = Aliases(function.unit.functions, dependence)
        sources = op.inputs[1:]
        unreached = {
            values[each]
            for each in dependence.not_reaching(op.y, sources)
            if each not in states
            or op.y not in dependence.reached_from(aliases.trace(sources[each]).carriers)
        }
        for number in (number for number, each in enumerate(tensors) if unreached.issuperset(each.values)):
            if op.y in dependence.reached_from(function.earlier_values.get(variables[number], ())):
                message = (
                    f"{target} does not depend on the present value of {names[number]}: it was updated since"
                )
                raise WhichStateError(message, place, "take the gradient before the ':='")
            hint = None
            if isinstance(variables[number], Tensor):
                hint = "each operation's result is a variable of its own: name it, and compute from that name"
            raise WhichStateError(f"{target} does not depend on {names[number]}", place, hint)

    function.final_checks.append(require_dependence)
    return map_leaves(lambda _: next(gradients), x)


def _values_of_states(function: Function) -> set[Value]:
    """What the states hold, and have held."""
    held = {value for values in function.earlier_values.values() for value in values}
    return held.union(
        *(each.values() for scope in function.scopes for each in (scope.arguments, scope.written))
    )


def _name_of(variable: Tensor | Cell, position: int | None) -> str:
    if is_state(variable):
        return f"the state {variable.name}"
    if isinstance(variable, Tensor) and variable.name:
        return f"'{variable.name}'"
    return "grad's second argument" if position is None else f"item {position} of grad's second argument"


def stop_gradient(function: Function, x: Any) -> Any:
    """The same values, through which no gradient passes."""

    def stop(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        return leaf.mapped(lambda value: function.add(IdentityOp(value, "stop_gradient")))

    return map_leaves(stop, x)


BUILTINS = (Builtin("grad", grad, takes_states=True), Builtin("stop_gradient", stop_gradient))
