"""Run-time loops: which values and states go round them, and with what types."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from xdsl.ir import Block, BlockArgument

from mlgraph.dialects.tensor import ForOp, TensorType, WhileOp, YieldOp
from mlgraph.dialects.types import Value
from mlgraph.elements import describe, wider
from mlgraph.errors import CompileError
from mlgraph.frontend.branches import is_same
from mlgraph.frontend.conversion import as_value, own_shape
from mlgraph.frontend.function import Function, Scope
from mlgraph.frontend.promotion import is_weak, outranks, own_dtype
from mlgraph.frontend.values import (
    Locals,
    Strength,
    Tensor,
    Unusable,
    are_alike,
    describe_value,
    holds_only_numbers,
    is_number,
    leaves_of,
    map_leaves,
    relisted,
)

# Takes the counter, if there is one, and the carried locals. Gives what they hold at the end of the body.
Body = Callable[[Value | None, Locals], Locals]


def loop(function: Function, count: Value | None, initial: Locals, body: Body) -> Locals:
    """Run `body` `count` times, or while the first local is true, and give the final locals."""
    place, checks = function.place, len(function.final_checks)
    function.budget.walk(tuple(initial.values()))
    try:
        return _loop(function, count, {name: _template(name, each) for name, each in initial.items()}, body)
    except CompileError as error:
        error.place = error.place or function.place
        if not any(map(_is_list_of_numbers, initial.values())):
            raise
        # The body may need a list of numbers as one tensor.
        del function.final_checks[checks:]
        function.at(place)
        try:
            templates = {
                name: _Carry(name, each) if _is_list_of_numbers(each) else _template(name, each)
                for name, each in initial.items()
            }
            return _loop(function, count, templates, body)
        except CompileError:
            raise error from None


def _is_list_of_numbers(value: Any) -> bool:
    return isinstance(value, tuple) and len(value) > 0 and holds_only_numbers(value)


class _Carry:
    """A number or tensor that goes round a loop. One that starts as a number has yet to settle its type."""

    def __init__(self, name: str, initial: Any) -> None:
        self.name, self.initial = name, initial
        self.weak = is_weak(initial)
        self.type = TensorType.of(own_dtype(initial), own_shape(initial))
        self.constant = is_number(initial)  # so far, the body has only bound it to that number again

    def settle(self, final: Any) -> bool:
        """Adapt to what the body gave. True if nothing had to change."""
        self.constant = self.constant and is_same(self.initial, final)
        if not (isinstance(final, Tensor) or holds_only_numbers(final)):
            raise self._changes(final)
        dtype, shape = own_dtype(final), own_shape(final)
        if is_weak(final) and shape in ((), self.type.shape) and not outranks(dtype, self.type.dtype):
            return True
        if self.type == TensorType.of(dtype, shape) and not self.weak:
            return True
        if not (is_weak(self.initial) and self.type.shape in ((), shape) and self._may_become(dtype)):
            raise self._changes(final)
        self.weak, self.type = is_weak(final), TensorType.of(dtype, shape)
        return False

    def _may_become(self, dtype: str) -> bool:
        """The start must survive, and once the type is a tensor's it only widens, so that it settles."""
        if not self.weak:
            return wider(self.type.dtype, dtype) == dtype
        return not outranks(self.type.dtype, dtype) or (is_number(self.initial) and self.initial in (0, 1))

    def converted(self, function: Function, value: Any) -> Value:
        return function.broadcast(as_value(function, value, self.type.dtype), self.type.shape)

    def _changes(self, final: Any) -> CompileError:
        return _changed(self.name, describe(self.type.dtype, self.type.shape), final)


class _Fixed:
    """What a loop cannot carry, so that its body must leave it as it is."""

    def __init__(self, value: Any) -> None:
        self.value = value


def _template(name: str, value: Any) -> Any:
    if isinstance(value, tuple):
        return relisted(value, [_template(name, each) for each in value])
    return _Carry(name, value) if is_number(value) or isinstance(value, Tensor) else _Fixed(value)


def _loop(function: Function, count: Value | None, templates: Locals, body: Body) -> Locals:
    place, checks = function.place, len(function.final_checks)
    carries = [leaf for leaf in leaves_of(tuple(templates.values())) if isinstance(leaf, _Carry)]

    def filled(values: Sequence[Value], final: bool) -> Locals:
        tensors = {
            each: Tensor(value, Strength.WEAK if each.weak else Strength.STRONG)
            for each, value in zip(carries, values)
        }

        def fill(leaf: _Carry | _Fixed) -> Any:
            if isinstance(leaf, _Fixed):
                return leaf.value
            return leaf.initial if final and leaf.constant else tensors[leaf]

        return {name: map_leaves(fill, template) for name, template in templates.items()}

    while True:  # the body is built again until the types of the carries settle
        counter = [] if count is None else [TensorType.of("i64")]
        scope = Scope(Block(arg_types=[*counter, *(each.type for each in carries)]), takes_states=True)
        with function.within(scope):
            arguments = scope.block.args
            outcome = body(arguments[0] if counter else None, filled(arguments[len(counter) :], False))
            function.at(place)
            finals = [leaf for name in templates for leaf in _matched(name, templates[name], outcome[name])]
            settled = [each.settle(final) for each, final in zip(carries, finals)]
            if all(settled):
                cells = [cell for cell in scope.arguments if cell in scope.written]
                values = [each.converted(function, final) for each, final in zip(carries, finals)]
                function.insert(YieldOp(*values, *(scope.written[cell] for cell in cells)))
                break
        scope.block.drop_all_references()
        del function.final_checks[checks:]

    starts = [each.converted(function, each.initial) for each in carries]
    for cell, argument in scope.arguments.items():
        if cell not in scope.written:  # only read, so the body can use the value from outside
            assert isinstance(argument, BlockArgument)
            argument.replace_all_uses_with(function.read(cell))
            scope.block.erase_arg(argument)
    starts += map(function.read, cells)
    op = WhileOp(starts, scope.block) if count is None else ForOp(count, starts, scope.block)
    results = function.insert(op)
    for cell, value in zip(cells, results[len(carries) :]):
        function.write(cell, value)
    return filled(results, True)


def _matched(name: str, template: Any, final: Any) -> list[Any]:
    """What the body gave for each carry in the template. The rest must not have changed."""
    if isinstance(final, Unusable):
        raise CompileError(f"'{name}' {final.reason}", hint=final.hint)
    if isinstance(template, _Carry):
        return [final]
    if isinstance(template, _Fixed):
        if not is_same(template.value, final):
            raise _changed(name, describe_value(template.value), final)
        return []
    if not isinstance(final, tuple) or not are_alike(template, final):
        raise _changed(name, describe_value(template), final)
    return [leaf for pair in zip(template, final) for leaf in _matched(name, *pair)]


def _changed(name: str, before: str, final: Any) -> CompileError:
    if before == describe_value(final):  # as for a sparse matrix
        return CompileError(f"a run-time loop cannot change '{name}', {before}", hint="write 'unroll for'")
    return CompileError(
        f"'{name}' is {before} before this loop, but {describe_value(final)} at the end of its body",
        hint="a run-time loop keeps each variable's type; 'unroll for' lets it change",
    )
