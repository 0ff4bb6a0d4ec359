"""The functions on compile-time lists. States pass through them as states."""

from __future__ import annotations

from typing import Any

from mlgraph.core.elements import is_integer
from mlgraph.core.errors import CompileError
from mlgraph.core.messages import Message
from mlgraph.dialects.tensor import AssertOp
from mlgraph.frontend.tensors.conversion import as_int, as_list, as_value, length_of
from mlgraph.frontend.tensors.function import Function
from mlgraph.frontend.tensors.indexing import items_of
from mlgraph.frontend.tensors.sizes import as_seen, size_in
from mlgraph.frontend.tensors.values import (
    Builtin,
    Cell,
    ElementType,
    Range,
    Record,
    SparseMatrix,
    Strength,
    Tensor,
    describe_value,
    is_number,
    map_leaves,
)


def length(function: Function, items: Any) -> Any:
    if isinstance(items, Tensor | Cell | SparseMatrix) and items.shape:
        return as_seen(function, items.shape[0])
    if isinstance(items, Tensor | Cell):
        raise CompileError(Message("a scalar has no length, and this is {}", describe_value(items)))
    if isinstance(items, range):
        return length_of(items)
    return len(items if isinstance(items, str) else as_list(items))


def range_(function: Function, start: Any, stop: Any = None, step: Any = 1) -> range | Range:
    def bound(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return as_int(value, "a bound of a range")
        if value.stands_for is not None:
            return value
        if value.shape or not is_integer(value.dtype):
            raise CompileError(
                Message("a bound of a range must be an integer scalar, not {}", describe_value(value))
            )
        if value.dtype == "u64":
            fits = function.map("less", value.value, 2**63)
            function.insert(AssertOp(fits, "a bound of a range must fit in i64"))
        return Tensor(as_value(function, value, "i64"))

    bounds = [bound(each) for each in ((0, start, step) if stop is None else (start, stop, step))]
    if bounds[2] == 0:
        raise CompileError("the step of a range cannot be 0")
    return range(*bounds) if all(map(is_number, bounds)) else Range(*bounds)


def zip_(function: Function, *lists: Any) -> tuple[Any, ...]:
    pairs = tuple(zip(*(items_of(function, each) for each in lists)))
    function.budget.spend(len(pairs) / 4)
    return pairs


def enumerate_(function: Function, items: Any, start: Any = 0) -> tuple[Any, ...]:
    first, count = as_int(start, "the start"), as_int(length(function, items), "the number of items")
    return zip_(function, range(first, first + count), items)


def record(function: Function, /, **items: Any) -> Record:
    """A list whose items also have names."""
    return Record.of(list(items), list(items.values()))


def leaves(function: Function, items: Any) -> tuple[Any, ...]:
    """The items of nested lists, as one flat list."""
    function.budget.walk(items)
    found, pending = [], [items]
    while pending:
        item = pending.pop()
        if isinstance(item, tuple):
            pending += reversed(item)
        else:
            found.append(item)
    return tuple(found)


def with_leaves(function: Function, like: Any, items: Any) -> Any:
    """The inverse of `leaves`."""
    remaining = iter(items)
    return map_leaves(lambda _: next(remaining), like)


def is_made_of_numbers(function: Function, value: Any) -> bool:
    """A number, or a run-time value that is made of numbers and loop indices alone."""
    return is_number(value) or (isinstance(value, Tensor) and value.strength is not Strength.STRONG)


BUILTINS = (
    Builtin("len", length, takes_states=True),
    Builtin("range", range_),
    Builtin("zip", zip_, takes_states=True),
    Builtin("enumerate", enumerate_, takes_states=True),
    Builtin("record", record, takes_states=True),
    Builtin("leaves", leaves, takes_states=True),
    Builtin("_with_leaves", with_leaves, takes_states=True),
    Builtin("_is_list", lambda function, value: isinstance(value, tuple | range), takes_states=True),
    Builtin("_is_made_of_numbers", is_made_of_numbers),
    Builtin("_default_float", lambda function: ElementType(function.default_float)),
    Builtin("_is_size", lambda function, value: size_in(value) is not None, takes_states=True),
    Builtin("_is_number", lambda function, value: is_number(value), takes_states=True),
)
