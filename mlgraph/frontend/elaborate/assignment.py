"""`=`, `+=` and `:=`, with their rules about which names stand for states."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from mlgraph.core.elements import real_of, with_precision
from mlgraph.core.errors import CompileError
from mlgraph.core.messages import Message
from mlgraph.dialects.types import Value
from mlgraph.frontend.elaborate.expressions import Evaluator, is_list_subscript, list_position
from mlgraph.frontend.syntax import nodes as syntax
from mlgraph.frontend.tensors import operators
from mlgraph.frontend.tensors.conversion import as_stored, as_value
from mlgraph.frontend.tensors.function import Function
from mlgraph.frontend.tensors.indexing import Selection
from mlgraph.frontend.tensors.precision import note_update
from mlgraph.frontend.tensors.promotion import is_weak
from mlgraph.frontend.tensors.values import (
    Cell,
    Record,
    Tensor,
    describe_value,
    is_state,
    leaves_of,
    relisted,
)

Store = Callable[[Any], None]


def assign(evaluator: Evaluator, node: syntax.Assign, rebindable: set[str]) -> None:
    """`rebindable` holds the names that a plain `=` may take away from a state."""
    if node.operator != ":=":
        for name in syntax.names_bound_by(*node.targets):
            plain = node.operator == "=" and any(_binds_directly(each, name) for each in node.targets)
            if not (plain and name.name in rebindable):
                _require_no_state(evaluator, name)
    if node.operator in ("=", ":="):
        value = evaluator.value(node.value)
        evaluator.at(node.place)
        for target in node.targets:
            _store(evaluator, target, node.operator == ":=", value)
    else:
        _augment(evaluator, node)


def _binds_directly(target: syntax.Expression, name: syntax.Name) -> bool:
    return target is name or (
        isinstance(target, syntax.List) and any(_binds_directly(each, name) for each in target.items)
    )


def _require_no_state(evaluator: Evaluator, node: syntax.Name) -> None:
    name, namespace = node.name, evaluator.namespace
    if name in evaluator.names:
        value = evaluator.names[name]
    else:
        value = (
            namespace[name]
            if isinstance(namespace.declarations.get(name), syntax.State | syntax.Ref)
            else None
        )
    if evaluator.function.may_hold_cells(value) and any(map(is_state, leaves_of(value))):
        evaluator.at(node.place)
        raise CompileError(
            f"'{name}' stands for a state", hint="update it with ':=', or use another name for a local"
        )


def _store(evaluator: Evaluator, target: syntax.Expression, into_state: bool, value: Any) -> None:
    if isinstance(target, syntax.List):
        for each, item in zip(target.items, evaluator.unpacked(value, len(target.items))):
            _store(evaluator, each, into_state, item)
    elif isinstance(target, syntax.Name) and not into_state:
        evaluator.names[target.name] = value
    else:
        _locate(evaluator, target, into_state).store(value)


class _Location(NamedTuple):
    """Something that can be assigned to. Its subscripts have been evaluated, once."""

    load: Callable[[], Any]
    store: Store
    add: Store | None = None  # where an index may repeat, so that adding differs from storing a sum


def _locate(evaluator: Evaluator, target: syntax.Expression, into_state: bool) -> _Location:
    function = evaluator.function

    def existing(value: Any) -> _Location:
        return _Location(lambda: value, lambda new: _update_states(evaluator, value, new))

    if isinstance(target, syntax.Name):
        value, name = evaluator.evaluate(target), target.name
        return (
            existing(value)
            if into_state
            else _Location(lambda: value, lambda new: evaluator.names.update({name: new}))
        )
    if not isinstance(target, syntax.Subscript | syntax.Attribute):
        raise CompileError("only a name, an item or a part of a tensor can be assigned to")

    outer = _locate(evaluator, target.base, into_state)
    base = outer.load()
    if isinstance(target, syntax.Attribute):
        item = evaluator.attribute_of(base, target.name)
        if into_state:
            return existing(item)
        if not isinstance(base, Record) or target.name not in base.names:
            hint = "update a state with ':='" if is_state(item) else None
            if target.name in ("real", "imag") and not hint:
                hint = "make the whole anew, with complex(re, im)"
            raise CompileError(
                Message("cannot assign to '.{}' of {}", target.name, describe_value(base)), hint=hint
            )
        position = base.names.index(target.name)
    else:
        items = [evaluator.value(each) for each in target.items]
        evaluator.at(target.place)
        if not (isinstance(base, tuple) and is_list_subscript(base, items)):
            return _locate_part(function, outer, as_value(function, base), items, into_state)
        position = list_position(base, items[0])
        if into_state:
            return existing(base[position])

    def store_item(new: Any) -> None:
        changed = list(base)
        changed[position] = (
            evaluator.unpacked(new, len(base[position])) if isinstance(position, slice) else new
        )
        whole = relisted(base, changed)
        function.budget.measure(whole)
        outer.store(whole)

    return _Location(lambda: base[position], store_item)


def _locate_part(
    function: Function, whole: _Location, x: Value, items: list[Any], into_state: bool
) -> _Location:
    selection = Selection(function, x, items)

    def write(new: Any, add: bool = False) -> None:
        is_f64 = isinstance(new, Tensor) and not is_weak(new) and real_of(new.dtype) == "f64"
        if is_f64 and real_of(x.type.dtype) == "f32" and not into_state:
            new = Tensor(function.implicit_cast(new.value, with_precision(new.dtype, "f32")))
        if into_state and isinstance(new, Tensor):
            note_update(function.unit, x, new.value)
        whole.store(Tensor(selection.write(new, add)))

    add = partial(write, add=True) if selection.may_repeat else None
    return _Location(lambda: Tensor(selection.read(x)), write, add)


def _update_states(evaluator: Evaluator, states: Any, value: Any) -> None:
    function = evaluator.function
    if isinstance(states, tuple):
        for each, item in zip(states, evaluator.unpacked(value, len(states))):
            if each is not None or item is not None:
                _update_states(evaluator, each, item)
    elif is_state(states):
        stored = as_stored(function, value, states.dtype, states.shape, "this state")
        if isinstance(value, Tensor):
            note_update(function.unit, function.read(states), value.value)
        function.write(states, function.fresh(stored))
    elif isinstance(states, Cell):
        raise CompileError("a const cannot be updated", hint="declare it with 'state'")
    else:
        raise not_a_state(states)


def not_a_state(value: Any) -> CompileError:
    hint = "'=' takes a state's value; to name the state itself, write 'ref name = ...'"
    return CompileError(
        Message("only a state can be updated, but this is a value, {}", describe_value(value)), hint=hint
    )


def _augment(evaluator: Evaluator, node: syntax.Assign) -> None:
    function, symbol = evaluator.function, node.operator[:-1]
    location = _locate(evaluator, node.targets[0], into_state=False)
    value = evaluator.value(node.value)
    evaluator.at(node.place)
    if location.add and symbol in ("+", "-"):
        location.add(value if symbol == "+" else operators.unary(function, "-", value))
    else:
        location.store(operators.binary(function, symbol, function.value_of(location.load()), value))
