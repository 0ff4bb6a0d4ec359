"""`vmap`: builds a graph for one row, and an op that runs it for all. `mlg-vectorize` makes that a batch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from xdsl.ir import Block

from mlgraph.core.elements import is_inexact
from mlgraph.core.errors import CompileError
from mlgraph.core.messages import Message
from mlgraph.core.sizes import better_known, may_equal
from mlgraph.dialects.base import add_argument
from mlgraph.dialects.tensor import VmapOp
from mlgraph.dialects.types import Value
from mlgraph.frontend.elaborate.statements import Executor
from mlgraph.frontend.elaborate.transformations import as_graph, outlined
from mlgraph.frontend.library.creation import random_bits
from mlgraph.frontend.tensors.conversion import as_axis, as_form, own_form
from mlgraph.frontend.tensors.function import Function
from mlgraph.frontend.tensors.values import (
    Builtin,
    Cell,
    Closure,
    Locals,
    SparseMatrix,
    Strength,
    Tensor,
    describe_value,
    holds_only_numbers,
    is_number,
    map_leaves,
    paired,
    relisted,
    values_in,
)


def vmap(function: Function, f: Any, in_axes: Any = 0, out_axes: Any = 0) -> Closure:
    """A graph that maps `f` over an axis."""
    return Closure("vmap", _call, (as_graph(f), in_axes, out_axes))


def _call(evaluator: Executor, closure: Closure, arguments: Sequence[Any], keywords: Locals) -> Any:
    function, (graph, in_axes, out_axes) = evaluator.function, closure.parts
    stacks = _Stacks(function)
    if isinstance(in_axes, tuple) and len(in_axes) != len(arguments):
        raise CompileError(f"in_axes has {len(in_axes)} items, but there are {len(arguments)} arguments")
    axes = in_axes if isinstance(in_axes, tuple) else [in_axes] * len(arguments)
    one_row = [stacks.row_of(*pair) for pair in zip(arguments, axes)]
    named = {name: stacks.row_of(value, 0) for name, value in keywords.items()}
    if stacks.rows is None:
        raise CompileError("there is no tensor to map over", hint="give at least one argument an axis")

    call = outlined(evaluator, closure, one_row, named, _as_tensors)
    generator = function.environment.generator
    for cell in call.writes:
        if cell is not generator.position:
            raise CompileError(
                f"{graph.name} updates the state {cell.name}, which all rows share",
                hint="return the new value, and update the state after vmap",
            )

    def read(cell: Cell) -> Value:
        """Each row draws from a stream of its own, whose seed is one draw of the caller's."""
        if cell is generator.seed:
            return random_bits(function, (stacks.rows,)).value
        return function.full(cell.type, 0) if cell is generator.position else function.read(cell)

    operands = [*(stacks.whole.get(each, each) for each in call.arguments), *map(read, call.reads)]
    results = function.insert(VmapOp(call.function, operands, stacks.rows))
    return _with_axes(function, call.finish(results[: len(values_in(call.result))]), out_axes)


class _Stacks:
    """The tensors that are mapped over, and a stand-in for one row of each."""

    def __init__(self, function: Function) -> None:
        self._function, self._stand_ins = function, Block()
        self.rows: int | None = None
        self.whole: dict[Value, Value] = {}

    def row_of(self, value: Any, axis: Any) -> Any:
        if axis is None:
            return value
        if isinstance(axis, tuple):
            return relisted(value, [self.row_of(*pair) for pair in _paired(value, axis, "in_axes")])
        if isinstance(value, range) or (isinstance(value, tuple) and value and holds_only_numbers(value)):
            value = as_form(self._function, value, own_form(value))
        if isinstance(value, tuple):
            return relisted(value, [self.row_of(each, axis) for each in value])
        if not isinstance(value, Tensor | Cell | SparseMatrix):  # it is known at compile time, and so shared
            return value
        if isinstance(value, SparseMatrix) or not value.shape:
            message = Message("cannot map over {}", describe_value(value))
            raise CompileError(message, hint="share it among the rows, with None in its place in in_axes")
        axis = as_axis(axis, len(value.shape))
        if self.rows is not None and not may_equal(self.rows, value.shape[axis]):
            text = "the mapped axes differ in size: one has {} rows, and axis {} of {} has {}"
            raise CompileError(Message(text, self.rows, axis, describe_value(value), value.shape[axis]))
        self.rows = value.shape[axis] if self.rows is None else better_known(self.rows, value.shape[axis])
        return self._function.value_of(value).mapped(
            lambda x: self._stand_in(self._function.move_axis(x, axis, 0))
        )

    def _stand_in(self, stack: Value) -> Value:
        row = add_argument(self._stand_ins, stack.type.shaped(stack.type.shape[1:]))
        self.whole[row] = stack
        return row


def _paired(value: Any, axes: tuple[Any, ...], name: str) -> list[tuple[Any, Any]]:
    if (pairs := paired(value, axes)) is None:
        raise CompileError(Message("{} has {} for {}", name, describe_value(axes), describe_value(value)))
    return pairs


def _as_tensors(function: Function, result: Any) -> Any:
    """A number gets a row each too, in the form that it will have once it has an axis."""
    if isinstance(result, tuple):
        return relisted(result, [_as_tensors(function, each) for each in result])
    if isinstance(result, SparseMatrix | Closure):
        raise CompileError(Message("cannot stack the rows' results, which hold {}", describe_value(result)))
    if not (is_number(result) or isinstance(result, Tensor)):
        return result
    form = own_form(result)
    if is_inexact(form.dtype):
        return as_form(function, result, form._replace(has_twin=form.strength is Strength.WEAK))
    return as_form(function, result, form._replace(strength=max(form.strength, Strength.INDEX)))


def _with_axes(function: Function, result: Any, axis: Any) -> Any:
    if isinstance(axis, tuple):
        return relisted(result, [_with_axes(function, *pair) for pair in _paired(result, axis, "out_axes")])

    def moved(x: Value) -> Value:
        return function.move_axis(x, 0, as_axis(axis, len(x.type.shape)))

    return map_leaves(lambda leaf: leaf.mapped(moved) if isinstance(leaf, Tensor) else leaf, result)


VMAP_BUILTIN = Builtin("vmap", vmap)
