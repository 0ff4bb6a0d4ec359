"""Run-time branches: which values and states flow out of them, and with what types."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from xdsl.ir import Block

from mlgraph.dialects.tensor import IfOp, YieldOp
from mlgraph.dialects.types import Value
from mlgraph.errors import CompileError
from mlgraph.frontend.conversion import as_value
from mlgraph.frontend.function import Function, Scope
from mlgraph.frontend.promotion import common_dtype, is_weak, strength_of
from mlgraph.frontend.values import (
    Cell,
    Locals,
    SparseMatrix,
    Strength,
    Tensor,
    Unusable,
    are_alike,
    describe_value,
    is_number,
    is_state,
    map_leaves,
    relisted,
)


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
        if is_same(first, second):
            return first
        if is_state(first) and is_state(second):
            raise CompileError(f"names the state {first.name} on one side and {second.name} on the other")
        if isinstance(first, SparseMatrix) and isinstance(second, SparseMatrix):
            raise CompileError("is another sparse matrix on each side: multiply inside the two sides instead")
        if isinstance(first, tuple) and isinstance(second, tuple) and are_alike(first, second):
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
                return _Chosen(len(given[0]) - 1, max(strength_of(first), strength_of(second)))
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
            if unusable and not is_same(*pair):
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
        return Tensor(results[leaf.number], leaf.strength) if isinstance(leaf, _Chosen) else leaf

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
    def __init__(self, number: int, strength: Strength) -> None:
        self.number, self.strength = number, strength


def is_same(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return first.value is second.value
    if isinstance(first, tuple) or is_number(first):
        return first is second or (is_number(second) and repr(first) == repr(second))
    return bool(first == second)
