"""Run-time loops and branches: which values and states flow through them, and with what types."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from xdsl.ir import Block

from mlgraph.dialects.tensor import ForOp, IfOp, TensorType, WhileOp, YieldOp
from mlgraph.dialects.types import Value
from mlgraph.elements import describe, is_float
from mlgraph.errors import CompileError
from mlgraph.frontend.conversion import as_value, common_dtype, is_weak, own_dtype
from mlgraph.frontend.function import Function, Scope
from mlgraph.frontend.values import (
    Cell,
    SparseMatrix,
    Tensor,
    Unusable,
    describe_value,
    is_number,
    leaves_of,
    map_leaves,
    relisted,
)

Locals = dict[str, Any]


def branch(
    function: Function, condition: Value, then: Callable[[], Locals], otherwise: Callable[[], Locals]
) -> Locals:
    """Elaborate both sides, and join what they bind. A name that cannot be joined becomes `Unusable`."""
    place = function.place
    scopes, sides = [], []
    for side in (then, otherwise):
        with function.within(Scope(Block(), takes_states=False)) as scope:
            sides.append(side())
        scopes.append(scope)
    function.at(place)
    given: list[list[Value]] = [[], []]

    def join(first: Any, second: Any) -> Any:
        """The common value, with a `_Chosen` wherever the two differ."""
        if _same(first, second):
            return first
        if isinstance(first, tuple) and isinstance(second, tuple) and len(first) == len(second):
            function.budget.spend(len(first))
            return relisted(first, [join(*pair) for pair in zip(first, second)])
        tensors = [each for each in (first, second) if isinstance(each, Tensor | Cell)]
        numeric = all(is_number(each) or isinstance(each, Tensor | Cell | tuple) for each in (first, second))
        shapes = {each.shape for each in tensors if not is_weak(each)}
        if numeric and len(shapes) < 2 and (tensors or (is_number(first) and is_number(second))):
            dtype, shape = common_dtype([first, second]), shapes.pop() if shapes else ()
            pair = []
            for scope, each in zip(scopes, (first, second)):
                with function.within(scope):
                    value = as_value(function, each, dtype)
                    if value.type.shape in (shape, ()):
                        pair.append(function.broadcast(value, shape))
            if len(pair) == 2:
                for values, value in zip(given, pair):
                    values.append(value)
                return _Chosen(len(given[0]) - 1, is_weak(first) and is_weak(second))
        raise CompileError(
            f"is {describe_value(first)} on one side and {describe_value(second)} on the other"
        )

    joined: Locals = {}
    absent = object()
    both = sides[0] | sides[1]
    for name in [name for name in both if sides[0].get(name, absent) is not sides[1].get(name, absent)]:
        pair = [side.get(name, Unusable("is bound on only one side")) for side in sides]
        try:
            unusable = next((each for each in pair if isinstance(each, Unusable)), None)
            if unusable and not _same(*pair):
                raise CompileError("is bound on only one side")
            joined[name] = join(*pair)
        except CompileError as error:
            joined[name] = Unusable(f"{error.message} of the run-time condition on line {place.line}")

    cells = list(scopes[0].written | scopes[1].written)
    for scope, values in zip(scopes, given):
        with function.within(scope):
            function.insert(YieldOp(*values, *map(function.read, cells)))
    results = function.insert(IfOp(condition, scopes[0].block, scopes[1].block))
    for cell, value in zip(cells, results[len(given[0]) :]):
        function.write(cell, value)

    def resolve(leaf: Any) -> Any:
        return Tensor(results[leaf.number], leaf.weak) if isinstance(leaf, _Chosen) else leaf

    return both | {
        name: value if value is sides[0].get(name) else map_leaves(resolve, value)
        for name, value in joined.items()
    }


def choose(
    function: Function, condition: Value, then: Callable[[], Any], otherwise: Callable[[], Any]
) -> Any:
    """A branch with one result."""
    place = function.place
    result = branch(function, condition, lambda: {"": then()}, lambda: {"": otherwise()})[""]
    if isinstance(result, Unusable):
        raise CompileError(f"the result {result.reason}", place)
    return result


class _Chosen:
    def __init__(self, number: int, weak: bool) -> None:
        self.number, self.weak = number, weak


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return first.value is second.value
    if isinstance(first, tuple) or is_number(first):
        return first is second or (is_number(second) and repr(first) == repr(second))
    return bool(first == second)


class _Carry:
    """A number or tensor that goes round a loop. One that starts as a number has yet to settle its type."""

    def __init__(self, name: str, initial: Any) -> None:
        self.name, self.initial = name, initial
        self.weak = is_weak(initial)
        self.type = TensorType.of(own_dtype(initial), getattr(initial, "shape", ()))
        self.constant = is_number(initial)  # so far, the body has only bound it to that number again

    def settle(self, final: Any) -> bool:
        """Adapt to what the body gave. True if nothing had to change."""
        self.constant = self.constant and _same(self.initial, final)
        if not (is_number(final) or isinstance(final, Tensor)):
            raise self.changes(final)
        dtype, shape = own_dtype(final), getattr(final, "shape", ())
        if is_weak(final) and (not self.weak or common_dtype([final, self._zero()]) == self.type.dtype):
            if is_float(dtype) and not is_float(self.type.dtype):
                raise self.changes(final)
            return True
        if self.weak:
            self.weak = is_weak(final)
            keeps_fraction = is_float(self.type.dtype) and not is_float(dtype)
            self.type = TensorType.of("f32" if keeps_fraction else dtype, shape)
            return False
        if (dtype, shape) != (self.type.dtype, self.type.shape):
            raise self.changes(final)
        return True

    def _zero(self) -> float:
        return 0.0 if is_float(self.type.dtype) else False if self.type.dtype == "bool" else 0

    def changes(self, final: Any) -> CompileError:
        before = describe(self.type.dtype, self.type.shape)
        return _changed(self.name, before, final)

    def converted(self, function: Function, value: Any) -> Value:
        return function.broadcast(as_value(function, value, self.type.dtype), self.type.shape)


def _changed(name: str, before: str, final: Any) -> CompileError:
    return CompileError(
        f"'{name}' is {before} before this loop, but {describe_value(final)} at the end of its body",
        hint="a run-time loop keeps each variable's type; 'unroll for' lets it change",
    )


def loop(
    function: Function, count: Value | None, initial: Locals, body: Callable[[Value | None, Locals], Locals]
) -> Locals:
    """Run `body` on the counter and the carried locals `count` times, or while the first local is true."""
    place = function.place

    def carry(name: str, leaf: Any) -> Any:
        return _Carry(name, leaf) if is_number(leaf) or isinstance(leaf, Tensor) else leaf

    def template_of(name: str, value: Any) -> Any:
        if isinstance(value, SparseMatrix):
            return _Fixed(value)
        return (
            relisted(value, [template_of(name, each) for each in value])
            if isinstance(value, tuple)
            else carry(name, value)
        )

    function.budget.walk(tuple(initial.values()))
    templates = {name: template_of(name, value) for name, value in initial.items()}
    carries = [leaf for leaf in leaves_of(tuple(templates.values())) if isinstance(leaf, _Carry)]

    def filled(values: Sequence[Value], final: bool) -> Locals:
        tensors = {each: Tensor(value, each.weak) for each, value in zip(carries, values)}

        def fill(leaf: Any) -> Any:
            if isinstance(leaf, _Carry):
                return leaf.initial if final and leaf.constant else tensors[leaf]
            return leaf.value if isinstance(leaf, _Fixed) else leaf

        return {name: map_leaves(fill, template) for name, template in templates.items()}

    checks = len(function.final_checks)
    while True:
        counter = [] if count is None else [TensorType.of("i64")]
        scope = Scope(Block(arg_types=[*counter, *(each.type for each in carries)]), takes_states=True)
        with function.within(scope):
            arguments = scope.block.args
            outcome = body(arguments[0] if counter else None, filled(arguments[len(counter) :], False))
            function.at(place)
            finals = [leaf for name in templates for leaf in _matched(name, templates[name], outcome[name])]
            settled = [each.settle(final) for each, final in zip(carries, finals)]
            if all(settled):
                values = [each.converted(function, final) for each, final in zip(carries, finals)]
                function.insert(
                    YieldOp(*values, *(scope.written[c] for c in scope.arguments if c in scope.written))
                )
                break
        scope.block.drop_all_references()
        del function.final_checks[checks:]

    starts = [each.converted(function, each.initial) for each in carries]
    cells = [cell for cell in scope.arguments if cell in scope.written]
    for cell, argument in scope.arguments.items():
        if cell not in scope.written:  # only read, so the body can use the value from outside
            argument.replace_all_uses_with(function.read(cell))
            scope.block.erase_arg(argument)  # type: ignore[arg-type]
    starts += map(function.read, cells)
    results = function.insert(
        WhileOp(starts, scope.block) if count is None else ForOp(count, starts, scope.block)
    )
    for cell, value in zip(cells, results[len(carries) :]):
        function.write(cell, value)
    return filled(results, True)


class _Fixed:
    """Something with tensors inside that a loop cannot carry."""

    def __init__(self, value: Any) -> None:
        self.value = value


def _matched(name: str, template: Any, final: Any) -> list[Any]:
    """What the body gave for each carry in the template. The rest must not have changed."""
    if isinstance(final, Unusable):
        raise CompileError(f"'{name}' {final.reason}", hint=final.hint)
    if isinstance(template, _Carry):
        return [final]
    if isinstance(template, tuple) and isinstance(final, tuple) and len(template) == len(final):
        return [leaf for pair in zip(template, final) for leaf in _matched(name, *pair)]
    before = template.value if isinstance(template, _Fixed) else template
    if isinstance(template, tuple) or not _same(before, final):
        raise _changed(name, describe_value(before), final)
    return []
