"""The ops that stand for a derivative until `mlg-differentiate` computes it."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.ir import Use
from xdsl.irdl import irdl_op_definition, opt_prop_def, prop_def, traits_def, var_operand_def, var_result_def

from mlgraph.core.elements import is_inexact, wider
from mlgraph.dialects.attributes import Int, Ints
from mlgraph.dialects.base import operand_of
from mlgraph.dialects.tensor.control import types_of
from mlgraph.dialects.tensor.traits import Differentiating, PureUnlessVariable
from mlgraph.dialects.types import TensorType, Value


class Derivative(Differentiating):
    """Of some values, the targets, by earlier ones. The targets come first, and the variables last."""

    traits = traits_def(PureUnlessVariable())
    states = opt_prop_def(Ints)

    @property
    def targets(self) -> Sequence[Value]:
        raise NotImplementedError

    @property
    def first_variable(self) -> int:
        """Its number among the operands."""
        return len(self.targets)

    @property
    def variables(self) -> Sequence[Value]:
        return self.inputs[self.first_variable :]

    @property
    def state_numbers(self) -> Sequence[int]:
        return self.states.data if self.states else ()

    def is_variable(self, operand: int) -> bool:
        return operand >= self.first_variable

    def is_state(self, operand: int) -> bool:
        return operand - self.first_variable in self.state_numbers

    def verify_(self) -> None:
        self.require(
            all(is_inexact(each.type.dtype) for each in self.inputs), "every operand must be a float"
        )
        states = self.state_numbers
        named = set(states) & set(range(len(self.variables)))
        self.require(len(named) == len(states), "'states' must number variables, each once")


def is_named_as_variable(use: Use) -> bool:
    return isinstance(use.operation, Derivative) and use.operation.is_variable(use.index)


def _numbers(states: Sequence[int]) -> Ints | None:
    return Ints(tuple(states)) if states else None


@irdl_op_definition
class GradOp(Derivative):
    """The gradient of `y` with respect to each of the other operands; zero where it does not depend on one.

    `states` numbers the variables that are a state's present value. Each counts too under the names that
    it had in and before the calls, loops and branches that handed it on.

    1. `y` is a float scalar, the variables are floats, and the results have their types.
    2. `states` names no variable twice.
    """

    name = "mlg_tensor.grad"
    y = operand_of(TensorType)
    by = var_operand_def(TensorType)
    gradients = var_result_def(TensorType)

    def __init__(self, y: Value, variables: Sequence[Value], states: Sequence[int] = ()) -> None:
        self.define([y, *variables], types_of(variables), states=_numbers(states))

    @property
    def targets(self) -> Sequence[Value]:
        return self.inputs[:1]

    def verify_(self) -> None:
        self.require(not self.y.type.shape, "y must be a scalar")
        super().verify_()
        self.require(types_of(self.variables) == types_of(self.results), "one gradient for each variable")


@irdl_op_definition
class JvpOp(Derivative):
    """How fast each target changes when the variables change at given rates, their tangents.

    The operands are a target for each result, a tangent for each variable, and the variables.

    1. The operands are floats. The results have the targets' types, and the tangents the variables'.
    2. `states` is as for `grad`.
    """

    name = "mlg_tensor.jvp"
    values = var_operand_def(TensorType)
    changes = var_result_def(TensorType)

    def __init__(
        self, targets: Sequence[Value], variables: Sequence[Value], tangents: Sequence[Value],
        states: Sequence[int] = (),
    ) -> None:  # fmt: skip
        self.define([*targets, *tangents, *variables], types_of(targets), states=_numbers(states))

    @property
    def targets(self) -> Sequence[Value]:
        return self.inputs[: len(self.results)]

    @property
    def first_variable(self) -> int:
        return (len(self.results) + len(self.inputs)) // 2

    @property
    def tangents(self) -> Sequence[Value]:
        return self.inputs[len(self.results) : self.first_variable]

    def verify_(self) -> None:
        super().verify_()
        self.require(types_of(self.targets) == types_of(self.results), "one result for each target")
        self.require(types_of(self.tangents) == types_of(self.variables), "one tangent for each variable")


@irdl_op_definition
class JacobianOp(Derivative):
    """The derivative of each of the first `count` operands, the targets, by each of the others.

    The results for the first variable come first. Reverse mode is taken if the targets have fewer elements
    than the variables, or if a `backward` rule on the way is not linear. Otherwise it is forward mode.

    1. The operands are floats. A result has its target's axes and then its variable's, and the wider type.
    2. `states` is as for `grad`.
    """

    name = "mlg_tensor.jacobian"
    values = var_operand_def(TensorType)
    count = prop_def(Int)
    derivatives = var_result_def(TensorType)

    def __init__(
        self, targets: Sequence[Value], variables: Sequence[Value], states: Sequence[int] = ()
    ) -> None:
        types = [derivative_type(y, x) for x in variables for y in targets]
        self.define([*targets, *variables], types, count=Int(len(targets)), states=_numbers(states))

    @property
    def targets(self) -> Sequence[Value]:
        return self.inputs[: self.count.data]

    @property
    def rows(self) -> int:
        """How many directions are differentiated along."""
        return min(_elements(self.targets), _elements(self.variables))

    @property
    def is_forward(self) -> bool:
        return _elements(self.variables) <= _elements(self.targets)

    def verify_(self) -> None:
        self.require(0 <= self.count.data <= len(self.inputs), "'count' must number the targets")
        super().verify_()
        expected = [derivative_type(y, x) for x in self.variables for y in self.targets]
        self.require(types_of(self.results) == expected, "one result for each variable and target")


def derivative_type(target: Value, variable: Value) -> TensorType:
    return TensorType.of(
        wider(target.type.dtype, variable.type.dtype), target.type.shape + variable.type.shape
    )


def _elements(values: Sequence[Value]) -> int:
    return sum(each.type.size for each in values)
