"""`grad` and `stop_gradient`. Differentiation itself is a pass."""

from __future__ import annotations

from typing import Any

from mlgraph.dialects.tensor import GradOp, IdentityOp
from mlgraph.dialects.tensor.dependence import Dependence
from mlgraph.elements import is_float
from mlgraph.errors import CompileError
from mlgraph.frontend.expressions import WhichStateError
from mlgraph.frontend.function import Function
from mlgraph.frontend.values import (
    Builtin,
    Cell,
    SparseMatrix,
    Tensor,
    describe_value,
    is_number,
    leaves_of,
    map_leaves,
)


def grad(function: Function, y: Any, x: Any) -> Any:
    y = function.value_of(y)
    if not isinstance(y, Tensor) or y.shape or not is_float(y.dtype):
        if is_number(y):
            raise CompileError(
                "the first argument of grad is a compile-time number, so it does not depend on x"
            )
        hint = "reduce it first, with sum(...) or mean(...)" if getattr(y, "shape", ()) else None
        raise CompileError(
            f"the first argument of grad must be a float scalar, not {describe_value(y)}", hint=hint
        )
    if isinstance(x, SparseMatrix):
        raise CompileError("grad cannot differentiate by a sparse matrix", hint="use its .values")
    variables = list(leaves_of(x))
    for each in variables:
        if not isinstance(each, Tensor | Cell) or not is_float(each.dtype):
            hint = "give the parameter a type, or make a tensor with array(...)" if is_number(each) else None
            raise CompileError(
                f"grad differentiates by float tensors, not by {describe_value(each)}", hint=hint
            )
    op = GradOp(y.value, [function.value_of(each).value for each in variables])
    results = iter(function.insert(op))
    place = function.place
    earlier = [list(function.earlier_values.get(each, ())) for each in variables]

    def require_dependence() -> None:
        """Runs when the function is complete, since a loop's states are wired up at its end."""
        dependence = Dependence(function.unit.functions, differentiable=False)
        for number in dependence.not_reaching(op.y, op.inputs[1:]):
            variable = variables[number]
            name = f"the state {variable.name}" if isinstance(variable, Cell) else "its second argument"
            if len(variables) > 1 and not isinstance(variable, Cell):
                name = f"item {number} of {name}"
            if op.y in dependence.reached_from(earlier[number]):
                message = f"the first argument of grad does not depend on the present value of {name}"
                raise CompileError(
                    f"{message}: it was updated since", place, "take the gradient before the ':='"
                )
            raise WhichStateError(f"the first argument of grad does not depend on {name}", place)

    function.final_checks.append(require_dependence)
    return map_leaves(lambda _: Tensor(next(results)), x)


def stop_gradient(function: Function, x: Any) -> Any:
    def stop(leaf: Any) -> Any:
        return function.tensor(IdentityOp(leaf.value, "stop_gradient")) if isinstance(leaf, Tensor) else leaf

    return map_leaves(stop, x)


BUILTINS = (Builtin("grad", grad, takes_states=True), Builtin("stop_gradient", stop_gradient))
