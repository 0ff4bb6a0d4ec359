"""Turns the declaration of a state or a const into cells, each of which knows its starting value."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from mlgraph.core.elements import ELEMENTS, item_size
from mlgraph.core.errors import CompileError
from mlgraph.core.signature import HIDDEN_STATES
from mlgraph.core.sizes import static_shape
from mlgraph.dialects.base import captures
from mlgraph.dialects.tensor import BroadcastOp, ConstantOp, ReshapeOp
from mlgraph.dialects.types import Value
from mlgraph.frontend.elaborate.expressions import Evaluator
from mlgraph.frontend.elaborate.parameters import dtype_of, shape_of
from mlgraph.frontend.syntax import nodes as syntax
from mlgraph.frontend.tensors.conversion import as_stored, as_value
from mlgraph.frontend.tensors.function import Function
from mlgraph.frontend.tensors.values import (
    Cell,
    ElementType,
    Initialiser,
    Record,
    SparseMatrix,
    Tensor,
    is_number,
    is_state,
    leaves_of,
    map_leaves,
    relisted,
)


def declare_const(evaluator: Evaluator, name: str, node: syntax.Const) -> Any:
    function = evaluator.function
    value = evaluator.evaluate(node.value)
    function.at(node.place)
    if any(map(is_state, leaves_of(value))) or _states_read(function):
        raise CompileError("a const cannot hold or read a state", hint="to name states, use 'ref'")
    numbers = iter(range(1 << 62))

    def cell(leaf: Any, make: Callable[[str, Value], Cell]) -> Any:
        return make(f"{name}:{next(numbers)}", as_value(function, leaf)) if isinstance(leaf, Tensor) else leaf

    return _with_cells(function, name, True, lambda make: map_leaves(lambda leaf: cell(leaf, make), value))


def declare_state(evaluator: Evaluator, name: str, node: syntax.State) -> Any:
    function = evaluator.function
    if node.value is None and node.type is None:
        raise CompileError(
            "a state needs a type or a starting value", hint=f"write 'state {node.name}: f32[...]'"
        )
    if node.type and node.type.sparse:
        raise CompileError(
            "a state cannot be sparse", hint="keep its values in a state, and call sparse(...)"
        )
    value = 0 if node.value is None else evaluator.evaluate(_starting_value(evaluator, node), evaluator.value)
    if node.type:
        value = function.environment.data.as_declared(value, dtype_of(evaluator, node.type))
    value = function.value_of(value)
    evaluator.at(node.place)
    if node.type:
        dtype, shape = dtype_of(evaluator, node.type), shape_of(evaluator, node.type)
        if node.value is None:
            return Cell(name, dtype, shape, fill=bytes(item_size(dtype)))
        value = Tensor(as_stored(function, value, dtype, shape, "this state"))

    def cells(name: str, value: Any, make: Callable[[str, Value], Cell]) -> Any:
        if isinstance(value, SparseMatrix):
            raise CompileError("a state cannot be sparse", hint="declare it with 'const'")
        if isinstance(value, tuple) and (_holds_record(value) or not all(map(is_number, leaves_of(value)))):
            labels = value.names if isinstance(value, Record) else range(len(value))
            items = zip(labels, value)
            return relisted(value, [x if x is None else cells(f"{name}.{n}", x, make) for n, x in items])
        return make(name, as_value(function, value))

    return _with_cells(function, name, False, lambda make: cells(name, value, make))


def _starting_value(evaluator: Evaluator, node: syntax.State) -> syntax.Expression:
    """A bare `load` goes straight into a state of a type that it would otherwise widen."""
    call = node.value
    assert call is not None
    if not (node.type and isinstance(call, syntax.Call) and isinstance(call.callee, syntax.Name)):
        return call
    is_hidden = "load" in evaluator.names or "load" in evaluator.namespace.declarations
    has_type = len(call.arguments) > 2 or any(each.name == "dtype" for each in call.keywords)
    dtype = dtype_of(evaluator, node.type)
    if call.callee.name != "load" or is_hidden or has_type or ELEMENTS[dtype].read_as == dtype:
        return call
    keyword = syntax.Keyword(call.place, "dtype", syntax.Literal(call.place, ElementType(dtype)))
    return call._replace(keywords=[*call.keywords, keyword])


def slot_like(evaluator: Evaluator, node: syntax.State) -> Cell:
    """A cell with the type and starting value of a slot."""
    cell = declare_state(evaluator, "slot", node)
    if not isinstance(cell, Cell):
        raise CompileError("a slot holds one tensor")
    if cell.computed and (_states_read(evaluator.function) or captures([evaluator.function.block])):
        raise CompileError(
            f"only the shape and type of '{node.name}' may feed the starting value of its slot"
        )
    return cell


def _holds_record(value: Any) -> bool:
    return isinstance(value, Record) or (isinstance(value, tuple) and any(map(_holds_record, value)))


def _states_read(function: Function) -> bool:
    used = [cell for cell, value in function.scopes[0].arguments.items() if value.uses]
    return any(is_state(cell) and cell.name not in HIDDEN_STATES for cell in used)


def _with_cells(
    function: Function, name: str, constant: bool, build: Callable[[Callable[[str, Value], Cell]], Any]
) -> Any:
    """Call `build` with a maker of cells. Only the cells that need computing get an initialiser."""
    if any(cell.name not in HIDDEN_STATES for cell in function.writes):
        raise CompileError("a starting value cannot update a state")
    if function.exchanges or function.environment.ranks.own in function.reads:
        raise CompileError(
            "a starting value is the same on every rank, so it cannot use rank() or a collective",
            hint="compute it in a graph, and assign it with ':='",
        )
    sources = {value: cell for cell, value in function.scopes[0].arguments.items()}
    computed: list[tuple[Cell, Value]] = []

    def make(name: str, value: Value) -> Cell:
        static_shape(value.type.shape, "the shape of a state or a const")
        cell = Cell(name, value.type.dtype, value.type.shape, constant, fill=_known_bytes(value))
        if value in sources and sources[value].file:
            return replace(cell, file=sources[value].file)
        if cell.fill is None:
            computed.append((cell, value))
        return cell

    result = build(make)
    if computed:
        built = function.finish(function.unit.fresh_name(name), [value for _, value in computed])
        initialiser = Initialiser(built, function.reads)
        for number, (cell, _) in enumerate(computed):
            cell.computed = initialiser, number
    return result


def _known_bytes(value: Value) -> bytes | None:
    op, repeated = value.owner, False
    while isinstance(op, ReshapeOp | BroadcastOp):
        op, repeated = op.source.owner, repeated or isinstance(op, BroadcastOp)
    return op.elements.data[1] if isinstance(op, ConstantOp) and (op.is_uniform or not repeated) else None
