"""Matches the arguments of a call with a graph's parameters, and values with declared types."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from mlgraph.core.elements import DTYPES, ELEMENTS, Shape, describe, is_inexact
from mlgraph.core.errors import CompileError
from mlgraph.core.messages import Message
from mlgraph.core.sizes import may_be_alike
from mlgraph.frontend.elaborate.expressions import Evaluator
from mlgraph.frontend.elaborate.namespace import Namespace
from mlgraph.frontend.syntax import habits
from mlgraph.frontend.syntax import nodes as syntax
from mlgraph.frontend.tensors.conversion import as_int, as_shape, as_size, as_value, conversion_hint
from mlgraph.frontend.tensors.promotion import is_weak, outranks, own_dtype
from mlgraph.frontend.tensors.sizes import as_seen, may_hold
from mlgraph.frontend.tensors.values import (
    ElementType,
    Form,
    SparseMatrix,
    Tensor,
    describe_value,
    is_reserved,
)


def check_names(node: syntax.Graph | syntax.Kernel) -> None:
    parameters = [*node.parameters, *(node.results if isinstance(node, syntax.Kernel) else ())]
    for number, parameter in enumerate(parameters):
        if any(each.name == parameter.name for each in parameters[:number]):
            raise CompileError(f"{node.name} has two parameters named '{parameter.name}'", parameter.place)


def match_arguments(
    node: syntax.Graph | syntax.Kernel,
    evaluator: Evaluator,
    arguments: Sequence[Any],
    keywords: dict[str, Any],
) -> None:
    """Bind each parameter, and each size in a parameter's type, in the callee's evaluator."""
    names = [parameter.name for parameter in node.parameters]
    if len(arguments) > len(names):
        raise CompileError(
            f"{node.name} takes {len(names)} argument{'s' * (len(names) != 1)}, not {len(arguments)}"
        )
    given = dict(zip(names, arguments))
    for name in keywords:
        if name in given:
            raise CompileError(f"the argument '{name}' of {node.name} is given twice")
        if name not in names:
            hint = habits.parameter_advice(name, names) or f"its parameters are {', '.join(names) or 'none'}"
            raise CompileError(f"{node.name} has no parameter '{name}'", hint=hint)
    given |= keywords
    place = evaluator.function.place
    for parameter in node.parameters:
        if parameter.name in given:
            evaluator.names[parameter.name] = given[parameter.name]
        elif parameter.default:
            evaluator.names[parameter.name] = evaluator.evaluate(parameter.default)
            evaluator.function.at(place)
        else:
            raise CompileError(f"{node.name} needs an argument for '{parameter.name}'")

    def is_left_out(parameter: syntax.Parameter) -> bool:
        """As in `bias: f32[N] = None`."""
        is_optional = isinstance(parameter.default, syntax.Literal) and parameter.default.value is None
        return is_optional and evaluator.names[parameter.name] is None and isinstance(node, syntax.Graph)

    typed = [(each.name, each.type) for each in node.parameters if each.type and not is_left_out(each)]
    for name, type_ in typed:
        value = evaluator.names[name] = _converted(
            evaluator, evaluator.names[name], type_, f"'{name}' of {node.name}"
        )
        _bind_sizes(evaluator, type_, value.shape)
    for name, type_ in typed:
        evaluator.names[name] = _in_shape(evaluator, evaluator.names[name], type_, f"'{name}' of {node.name}")


def check_results(evaluator: Evaluator, node: syntax.Graph, result: Any) -> Any:
    def checked(value: Any, type_: syntax.Type) -> Any:
        what = f"the result of {node.name}"
        converted = _converted(evaluator, value, type_, what)
        if not is_weak(value) and value.dtype != converted.dtype:
            raise _mismatch(evaluator, value, type_, what)
        _bind_sizes(evaluator, type_, converted.shape)
        return _in_shape(evaluator, converted, type_, what)

    if node.results is None:
        return result
    if isinstance(node.results, syntax.Type):
        return checked(result, node.results)
    if not isinstance(result, tuple) or len(result) != len(node.results):
        raise CompileError(
            Message("{} must return {} values, not {}", node.name, len(node.results), describe_value(result))
        )
    return tuple(checked(*pair) for pair in zip(result, node.results))


def is_size(node: syntax.Expression, namespace: Namespace) -> bool:
    return isinstance(node, syntax.Name) and not isinstance(
        namespace.declarations.get(node.name), syntax.Const
    )


def without_bound(node: syntax.Expression) -> syntax.Expression:
    """The `B` of `B <= 512`."""
    is_bounded = (
        isinstance(node, syntax.Binary) and node.operator == "<=" and isinstance(node.left, syntax.Name)
    )
    return node.left if is_bounded and isinstance(node, syntax.Binary) else node


def bounds_in(evaluator: Evaluator, type_: syntax.Type) -> dict[int, tuple[str, int]]:
    """For each axis that is written as `B <= 512`, the size and its bound."""
    bounds, place = {}, evaluator.function.place
    for axis, node in enumerate(type_.shape):
        if isinstance(node, syntax.Binary) and isinstance(name := without_bound(node), syntax.Name):
            if (bound := as_int(evaluator.evaluate(node.right), f"the bound of {name.name}")) < 1:
                raise CompileError(
                    f"the bound of {name.name} must be positive, but it is {bound}", node.place
                )
            bounds[axis] = name.name, bound
    evaluator.function.at(place)
    return bounds


def dtype_of(evaluator: Evaluator, type_: syntax.Type) -> str:
    name = type_.dtype
    if is_reserved(name):  # a program may declare any other, as in `const u32 = i64`
        return name
    is_own = name in evaluator.names or isinstance(evaluator.namespace.declarations.get(name), syntax.Const)
    if is_own or (name not in ELEMENTS and name in evaluator.namespace):
        alias = evaluator.look_up(name)
        name = alias.name if isinstance(alias, ElementType) else name
    if name in ELEMENTS:
        return name
    hint = f"use one of {', '.join(DTYPES)}; a parameter without a type takes anything"
    raise CompileError(f"'{type_.dtype}' is not an element type", type_.place, hint)


def shape_of(evaluator: Evaluator, type_: syntax.Type) -> Shape:
    place = evaluator.function.place
    sizes = tuple(as_size(evaluator.evaluate(without_bound(size))) for size in type_.shape)
    shape = as_shape(evaluator.function, sizes)
    evaluator.function.at(place)
    return shape


def _converted(evaluator: Evaluator, value: Any, type_: syntax.Type, what: str) -> Tensor | SparseMatrix:
    function, dtype = evaluator.function, dtype_of(evaluator, type_)
    value = function.value_of(function.environment.data.as_declared(value, dtype))
    if type_.sparse and isinstance(value, SparseMatrix) and value.dtype == dtype:
        return value
    if type_.sparse or not isinstance(value, Tensor | int | float | complex | tuple | range):
        raise _mismatch(evaluator, value, type_, what)
    own = own_dtype(value)
    if value != () and ((is_inexact(own) and outranks(own, dtype)) or (dtype == "bool" != own)):
        raise _mismatch(evaluator, value, type_, what, conversion_hint(own, dtype))
    return Tensor(as_value(function, value, dtype))


def _bind_sizes(evaluator: Evaluator, type_: syntax.Type, shape: Shape) -> None:
    for node, size in zip(map(without_bound, type_.shape), shape):
        if isinstance(node, syntax.Name) and is_size(node, evaluator.namespace):
            evaluator.names.setdefault(node.name, as_seen(evaluator.function, size))


def _in_shape(evaluator: Evaluator, value: Any, type_: syntax.Type, what: str) -> Any:
    if len(value.shape) != len(type_.shape):
        raise _mismatch(evaluator, value, type_, what)
    function, shape = evaluator.function, shape_of(evaluator, type_)
    if not may_be_alike(value.shape, shape) or (type_.sparse and value.shape != shape):
        raise CompileError(
            Message("{} must be {}, but it is {}", what, Form(value.dtype, shape), describe_value(value))
        )
    for own, size in zip(value.shape, shape):
        may_hold(function, own, "==", size, f"{what} must be {describe(value.dtype, shape)}")
    for axis, (name, bound) in bounds_in(evaluator, type_).items():
        message = Message(
            "{} has {} along axis {}, but {} is at most {}", what, shape[axis], axis, name, bound
        )
        if not may_hold(function, shape[axis], "<=", bound, message):
            raise CompileError(message)
    return value if value.shape == shape else Tensor(function.broadcast(value.value, shape))


def _mismatch(
    evaluator: Evaluator, value: Any, type_: syntax.Type, what: str, hint: str | None = None
) -> CompileError:
    expected = "sparse " * type_.sparse + describe(type_.dtype, list(map(spell_size, type_.shape)))
    return CompileError(
        Message("{} must be {}, but it is {}", what, expected, describe_value(value)), hint=hint
    )


def spell_size(node: syntax.Expression) -> str:
    node = without_bound(node)
    if isinstance(node, syntax.Binary):
        return f"({spell_size(node.left)} {node.operator} {spell_size(node.right)})"
    if isinstance(node, syntax.Name):
        return node.name
    return str(node.value) if isinstance(node, syntax.Literal) else "..."
