"""`grad`, the other derivatives and `stop_gradient`. Differentiation itself is a pass."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import reduce
from typing import Any

from mlgraph.core.elements import is_complex, is_inexact
from mlgraph.core.errors import CompileError, MissingError, Place
from mlgraph.core.messages import Message
from mlgraph.core.sizes import may_be_alike
from mlgraph.dialects.tensor import GradOp, IdentityOp, JacobianOp, JvpOp, PartOp
from mlgraph.dialects.tensor.aliases import Aliases
from mlgraph.dialects.tensor.dependence import Dependence
from mlgraph.dialects.tensor.derivatives import Derivative
from mlgraph.dialects.types import Value
from mlgraph.frontend.tensors.conversion import as_flag, as_value, own_shape
from mlgraph.frontend.tensors.function import Function
from mlgraph.frontend.tensors.promotion import common_dtype, gradient_by
from mlgraph.frontend.tensors.values import (
    Builtin,
    Cell,
    SparseMatrix,
    Tensor,
    WhichStateError,
    are_alike,
    describe_value,
    holds_only_numbers,
    is_number,
    is_state,
    leaves_of,
    map_leaves,
    map_present,
    relisted,
    values_in,
)

_NUMBER_HINT = "give the parameter a type, or make a tensor with array(...)"


def grad(function: Function, y: Any, x: Any, allow_unused: Any = False) -> Any:
    """The gradient of a float scalar `y` by a float tensor, a state, or nested lists of them."""
    return _Request(function, "grad", y, x, allow_unused, is_scalar=True).gradients()


def vjp(function: Function, y: Any, x: Any, u: Any, allow_unused: Any = False) -> Any:
    """`u` times the Jacobian, shaped like `x`."""
    request = _Request(function, "vjp", y, x, allow_unused)

    def weighted(target: Tensor, weight: Any) -> Value:
        factors = [target.value, as_value(function, weight, target.dtype)]
        if is_complex(target.dtype):
            factors = [function.add(PartOp(each, "both")) for each in factors]
        terms = function.map("weigh", *factors)
        return function.cast(function.reduce(terms, "sum", range(len(terms.type.shape))), "f64")

    sums = map(weighted, request.targets, _shaped_like(request.y, function.value_of(u), "u", "y"))
    return request.gradients(reduce(lambda a, b: function.map("add", a, b), sums))


def jvp(function: Function, y: Any, x: Any, v: Any, allow_unused: Any = False) -> Any:
    """The Jacobian times `v`, shaped like `y`."""
    request = _Request(function, "jvp", y, x, allow_unused)
    pairs = zip(request.tensors, _shaped_like(x, function.value_of(v), "v", "x"))
    tangents = [as_value(function, tangent, each.type.dtype) for own, tangent in pairs for each in own.values]
    results = request.add(JvpOp(values_in(request.y), request.values, tangents, request.states))
    return map_present(lambda target: target.form.holding(results), request.y)


def jacobian(function: Function, y: Any, x: Any, allow_unused: Any = False) -> Any:
    """Of shape `y.shape + x.shape`. For lists, it nests like `y`, and within that like `x`."""
    return _Request(function, "jacobian", y, x, allow_unused).jacobian()


def hessian(function: Function, y: Any, x: Any, allow_unused: Any = False) -> Any:
    """Of shape `x.shape + x.shape`, for a scalar `y`."""
    gradients = _Request(function, "hessian", y, x, allow_unused, is_scalar=True).gradients()
    return _Request(function, "hessian", gradients, x, allow_unused=True).jacobian()


class _Request:
    """What a derivative is of and by, checked."""

    def __init__(
        self, function: Function, name: str, y: Any, x: Any, allow_unused: Any, is_scalar: bool = False
    ) -> None:
        self._function, self._name, self._x = function, name, x
        self._allows_unused = as_flag(allow_unused, "allow_unused")
        y = function.value_of(y)
        if is_number(y) and not self._allows_unused:
            message = (
                f"the first argument of {name} is a compile-time number, so it does not depend on anything"
            )
            raise MissingError(message, hint=_NUMBER_HINT)
        self.y = self._target(y, is_scalar)
        self.targets: list[Tensor] = [each for each in leaves_of(self.y) if each is not None]
        if not self.targets:
            raise CompileError(f"the first argument of {name} is an empty list")
        self._variables = list(self._variables_in(x))
        self.tensors: list[Tensor] = [function.value_of(each) for each in self._variables]
        self.values = values_in(tuple(self.tensors))
        held = _values_of_states(function)
        self.states = [number for number, value in enumerate(self.values) if value in held]

    def _target(self, y: Any, is_scalar: bool) -> Any:
        if isinstance(y, tuple) and not is_scalar:
            return relisted(y, [None if each is None else self._target(each, False) for each in y])
        if is_number(y):
            return Tensor(as_value(self._function, y if isinstance(y, complex) else float(y)))
        if not isinstance(y, Tensor) or not is_inexact(y.dtype) or (is_scalar and y.shape):
            has_axes = is_scalar and isinstance(y, Tensor) and y.shape
            wanted = "a float scalar" if is_scalar else "float tensors"
            raise CompileError(
                Message("the first argument of {} must be {}, not {}", self._name, wanted, describe_value(y)),
                hint="reduce it first, with sum(...) or mean(...)" if has_axes else None,
            )
        return y

    def _variables_in(self, x: Any) -> Iterator[Tensor | Cell]:
        if isinstance(x, tuple):
            yield from (variable for item in x if item is not None for variable in self._variables_in(item))
        elif isinstance(x, SparseMatrix):
            raise CompileError(
                f"{self._name} cannot differentiate by a sparse matrix", hint="use its .values"
            )
        elif isinstance(x, Tensor | Cell) and is_inexact(x.dtype):
            yield x
        else:
            message = Message("{} differentiates by float tensors, not by {}", self._name, describe_value(x))
            raise CompileError(message, hint=_NUMBER_HINT if is_number(x) else None)

    def gradients(self, total: Value | None = None) -> Any:
        """Of a scalar that is made of the targets, or else of the only target."""
        results = self.add(GradOp(total or self.targets[0].value, self.values, self.states))
        gradients = iter([gradient_by(self._function, each, results) for each in self.tensors])
        return map_present(lambda _: next(gradients), self._x)

    def jacobian(self) -> Any:
        function = self._function
        results = self.add(JacobianOp([each.value for each in self.targets], self.values, self.states))
        by_variable = [[[next(results) for _ in self.targets] for _ in each.values] for each in self.tensors]

        def row(number: int) -> Any:
            def block(variable: Tensor, parts: list[list[Value]]) -> Tensor:
                dtype = common_dtype([self.targets[number], variable], function.default_float)
                terms = [function.cast(each[number], dtype) for each in parts]
                return Tensor(reduce(lambda a, b: function.map("add", a, b), terms))

            blocks = map(block, self.tensors, by_variable)
            return map_present(lambda _: next(blocks), self._x)

        rows = map(row, range(len(self.targets)))
        return map_present(lambda _: next(rows), self.y)

    def add(self, op: Derivative) -> Iterator[Value]:
        function, results = self._function, self._function.insert(op)
        if not self._allows_unused:
            place, own_name = function.place, getattr(self.y, "name", None)
            target = f"'{own_name}'" if own_name else f"the first argument of {self._name}"
            names = [self._name_of(number) for number in range(len(self._variables))]
            function.final_checks.append(lambda: self._require_dependence(op, place, target, names))
        return iter(results)

    def _require_dependence(self, op: Derivative, place: Place, target: str, names: list[str]) -> None:
        """Runs when the function is complete, since a loop's states are wired up at its end."""
        function = self._function
        dependence = Dependence(function.unit.functions, differentiable=False)
        aliases = Aliases(function.unit.functions, dependence)

        def reaches(sources: Iterable[Value]) -> bool:
            return not dependence.reached_from(sources).isdisjoint(op.targets)

        unreached = {
            self.values[each]
            for each in dependence.not_reaching(op.targets, op.variables)
            if each not in self.states or not reaches(aliases.trace(op.variables[each]).carriers)
        }
        for variable, tensor, name in zip(self._variables, self.tensors, names):
            if not unreached.issuperset(tensor.values):
                continue
            if isinstance(variable, Tensor):
                hint = "each operation's result is a variable of its own: name it, and compute from that name"
                raise WhichStateError(f"{target} does not depend on {name}", place, hint)
            if reaches(function.earlier_values.get(variable, ())):
                message = f"{target} does not depend on the present value of {name}: it was updated since"
                raise WhichStateError(message, place, "take the gradient before the ':='")
            raise WhichStateError(
                f"{target} does not depend on {name}", place, "allow_unused=True gives zeros"
            )

    def _name_of(self, number: int) -> str:
        variable = self._variables[number]
        if is_state(variable):
            return f"the state {variable.name}"
        if isinstance(variable, Tensor) and variable.name:
            return f"'{variable.name}'"
        return f"item {number} of " * isinstance(self._x, tuple) + f"{self._name}'s second argument"


def _shaped_like(like: Any, given: Any, name: str, other: str) -> list[Any]:
    """What is given for each tensor, which must have its shape."""
    if like is None and given is None:
        return []
    if isinstance(like, tuple) and isinstance(given, tuple) and are_alike(like, given):
        return [leaf for pair in zip(like, given) for leaf in _shaped_like(*pair, name, other)]
    is_numeric = isinstance(given, Tensor) or holds_only_numbers(given)
    if isinstance(like, tuple | None) or not is_numeric or not may_be_alike(own_shape(given), like.shape):
        message = "'{}' must be shaped like '{}', but it has {} for {}"
        raise CompileError(Message(message, name, other, describe_value(given), describe_value(like)))
    return [given]


def _values_of_states(function: Function) -> set[Value]:
    """What the states hold, and have held."""
    held = {value for values in function.earlier_values.values() for value in values}
    return held.union(
        *(each.values() for scope in function.scopes for each in (scope.arguments, scope.written))
    )


def stop_gradient(function: Function, x: Any) -> Any:
    """The same values, through which no gradient passes."""

    def stop(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        return leaf.mapped(lambda value: function.add(IdentityOp(value, "stop_gradient")))

    return map_leaves(stop, x)


_DERIVATIVES = tuple(
    Builtin(each.__name__, each, takes_states=True) for each in (grad, vjp, jvp, jacobian, hessian)
)
DERIVATIVES = frozenset(each.name for each in _DERIVATIVES)
BUILTINS = (*_DERIVATIVES, Builtin("stop_gradient", stop_gradient))
