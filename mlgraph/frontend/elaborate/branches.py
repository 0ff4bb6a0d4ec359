"""Run-time branches: which values and states flow out of them, and with what types."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from xdsl.ir import Block

from mlgraph.core.elements import Shape
from mlgraph.core.errors import CompileError
from mlgraph.core.messages import Message
from mlgraph.core.sizes import bound_of, is_static
from mlgraph.dialects.base import block_of
from mlgraph.dialects.tensor import EmptyOp, IfOp, YieldOp
from mlgraph.dialects.types import Value
from mlgraph.frontend.tensors.conversion import as_value
from mlgraph.frontend.tensors.function import Function, Scope
from mlgraph.frontend.tensors.promotion import common_dtype, form_of, is_weak
from mlgraph.frontend.tensors.sizes import NewSizeOp, cut_to, found_size, size_value
from mlgraph.frontend.tensors.values import (
    Cell,
    Closure,
    Form,
    Locals,
    Range,
    SparseMatrix,
    Tensor,
    Unusable,
    are_alike,
    describe_value,
    holds_only_numbers,
    is_number,
    is_state,
    map_leaves,
    relisted,
)

UNREAD = object()  # what a side binds to a name that nothing will read if that side ran


def branch(
    function: Function, condition: Value, then: Callable[[], Locals], otherwise: Callable[[], Locals]
) -> Locals:
    """Elaborate both sides, and join what they bind."""
    place = function.place
    scopes, sides = [], []
    for side in (then, otherwise):
        with function.within(Scope(Block(), takes_states=False)) as scope:
            sides.append(side())
        scopes.append(scope)
    function.at(place)
    return join(function, condition, scopes, sides)


def choose(
    function: Function, condition: Value, then: Callable[[], Any], otherwise: Callable[[], Any]
) -> Any:
    """A branch with one result."""
    return as_result(branch(function, condition, lambda: {"": then()}, lambda: {"": otherwise()})[""])


def as_result(joined: Any) -> Any:
    if isinstance(joined, Unusable):
        raise CompileError(Message("the result {}", joined.reason))
    return joined


def join(function: Function, condition: Value, scopes: Sequence[Scope], sides: Sequence[Locals]) -> Locals:
    """End two blocks, and make a branch of them. A name that cannot be joined becomes `Unusable`."""
    outputs, line = _Outputs(function, scopes), function.place.line
    joined: Locals = {}
    absent = Unusable("is bound on only one side")
    both = sides[0] | sides[1]
    for name in both:
        first, second = sides[0].get(name, absent), sides[1].get(name, absent)
        try:
            if first is not second:
                joined[name] = outputs.common(first, second)
        except CompileError as error:
            joined[name] = Unusable(Message("{} of the run-time condition on line {}", error.message, line))

    # States come first, since the first result that starts as a tensor is the one that takes its buffer.
    cells = list(scopes[0].written | scopes[1].written)
    for scope, values in zip(scopes, outputs.yielded):
        with function.within(scope):
            function.insert(YieldOp(*map(function.read, cells), *values))
    results = function.insert(IfOp(condition, scopes[0].block, scopes[1].block))
    for cell, value in zip(cells, results):
        function.write(cell, value)

    def resolve(leaf: Any) -> Any:
        if not isinstance(leaf, _Output):
            return leaf
        first = len(cells) + leaf.first
        return leaf.form.holding(iter(results[first : first + len(leaf.form.dtypes)]))

    return both | {
        name: value if value is sides[0].get(name) else map_leaves(resolve, value)
        for name, value in joined.items()
    }


def _differ_only_at_run_time(first: Shape, second: Shape) -> bool:
    return len(first) == len(second) and all(a == b or not is_static((a, b)) for a, b in zip(first, second))


@dataclass(frozen=True)
class _Output:
    """Stands for a tensor until the branch that gives it is made."""

    first: int  # among the branch's results for locals
    form: Form


class _Outputs:
    """Collects what the two sides yield."""

    def __init__(self, function: Function, scopes: Sequence[Scope]) -> None:
        self._function, self._scopes = function, scopes
        self.yielded: tuple[list[Value], list[Value]] = [], []

    def common(self, first: Any, second: Any) -> Any:
        """The value after the branch, with an `_Output` wherever it must be yielded."""
        if first is UNREAD or second is UNREAD:
            side, value = (1, second) if first is UNREAD else (0, first)
            return map_leaves(lambda leaf: self._from_one_side(leaf, side), value)
        if is_same(first, second):
            return first
        if isinstance(first, Unusable) or isinstance(second, Unusable):
            raise CompileError("is bound on only one side")
        if is_state(first) and is_state(second):
            raise CompileError(f"names the state {first.name} on one side and {second.name} on the other")
        if isinstance(first, SparseMatrix) and isinstance(second, SparseMatrix):
            raise CompileError("is another sparse matrix on each side: multiply inside the two sides instead")
        if isinstance(first, Closure) and isinstance(second, Closure):
            raise CompileError("is another function on each side")
        if isinstance(first, tuple) and isinstance(second, tuple) and are_alike(first, second):
            self._function.budget.spend(len(first))
            return relisted(first, [self.common(*pair) for pair in zip(first, second)])
        if output := self._from_both_sides(first, second):
            return output
        raise CompileError(
            Message("is {} on one side and {} on the other", describe_value(first), describe_value(second))
        )

    def _from_both_sides(self, *pair: Any) -> _Output | None:
        function = self._function
        tensors = [each for each in pair if isinstance(each, Tensor | Cell)]
        numeric = all(isinstance(each, Tensor | Cell) or _is_numeric(each) for each in pair)
        shapes = {each.shape for each in tensors if each.shape or not is_weak(each)}
        if numeric and len(shapes) > 1 and _differ_only_at_run_time(*shapes):
            return self._from_both_sides(*self._with_chosen_sizes(pair))
        if not numeric or len(shapes) > 1 or not (tensors or all(map(is_number, pair))):
            return None
        form = form_of(pair, common_dtype(pair, function.default_float), shapes.pop() if shapes else ())
        sides = []
        for scope, each in zip(self._scopes, pair):
            with function.within(scope):
                values = [as_value(function, each, dtype) for dtype in form.dtypes]
                if values[0].type.shape not in (form.shape, ()):
                    return None
                sides.append([function.broadcast(value, form.shape) for value in values])
        return self._add(form, sides)

    def _with_chosen_sizes(self, pair: Sequence[Tensor | Cell]) -> list[Tensor]:
        """Where the sides differ in a run-time size, the result has a new one, which each side gives."""
        function, tensors = self._function, []
        sizes = zip(pair[0].shape, pair[1].shape)
        shape = tuple(
            a if a == b else found_size(function, "size", max(map(bound_of, (a, b)))) for a, b in sizes
        )
        for scope, each in zip(self._scopes, pair):
            with function.within(scope):
                for own, size in zip(each.shape, shape):
                    if own != size:
                        function.insert(NewSizeOp(size_value(function, own), size))
                tensors.append(function.value_of(each).mapped(lambda x: cut_to(function, x, shape)))
        return tensors

    def _from_one_side(self, leaf: Any, side: int) -> Any:
        if isinstance(leaf, Range):
            raise CompileError("is a run-time range on one side")
        if not isinstance(leaf, Tensor) or block_of(leaf.value) is not self._scopes[side].block:
            return leaf
        with self._function.within(self._scopes[1 - side]):
            unread = [self._function.add(EmptyOp(each)) for each in leaf.form.types]
        return self._add(leaf.form, [unread, leaf.values] if side else [leaf.values, unread])

    def _add(self, form: Form, sides: Sequence[Sequence[Value]]) -> _Output:
        output = _Output(len(self.yielded[0]), form)
        for yielded, values in zip(self.yielded, sides):
            yielded += values
        return output


def _is_numeric(value: Any) -> bool:
    return is_number(value) or (isinstance(value, tuple) and all(map(holds_only_numbers, value)))


def is_same(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return first.value is second.value
    if isinstance(first, tuple) or is_number(first):
        return first is second or (is_number(second) and repr(first) == repr(second))
    return bool(first == second)
