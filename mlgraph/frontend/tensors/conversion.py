"""Numbers and lists into tensors, tensors into one type and shape, arguments into what builtins need."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import starmap
from typing import Any

import numpy as np

from mlgraph.core.elements import (
    Shape,
    holds,
    integer_range,
    is_complex,
    is_inexact,
    is_integer,
    real_of,
    with_precision,
)
from mlgraph.core.errors import CompileError
from mlgraph.core.messages import Message, joined
from mlgraph.core.sizes import better_known, bound_of, may_equal
from mlgraph.dialects.tensor import ConcatenateOp, PartOp, TensorType
from mlgraph.dialects.types import Value
from mlgraph.frontend import limits
from mlgraph.frontend.tensors.function import Function
from mlgraph.frontend.tensors.promotion import combine, form_of, is_weak, outranks, own_dtype
from mlgraph.frontend.tensors.run_time_hints import hint_for
from mlgraph.frontend.tensors.sizes import may_hold, size_in, sizes_behind
from mlgraph.frontend.tensors.values import (
    Builtin,
    Cell,
    ElementType,
    Form,
    Range,
    Strength,
    Tensor,
    describe_value,
    is_number,
    leaves_of,
)

_RUN_TIME_HINT = (
    "a loop's index and a typed parameter are run-time values: write 'unroll for', or leave out the type"
)
_CONDITION_HINT = "use any(...) or all(...), or where(c, a, b) to choose element by element"


def own_shape(value: Any) -> Shape:
    return value.shape if isinstance(value, Tensor | Cell) else tuple(as_numbers(value).shape)


def as_value(function: Function, value: Any, dtype: str | None = None) -> Value:
    """The value as a tensor of the given element type, or of its own."""
    value = function.value_of(value) if isinstance(value, Cell) else value
    function.budget.walk(as_list(value) if isinstance(value, range) else value)
    own = own_dtype(value, function.default_float)
    dtype = dtype or own
    if isinstance(value, Tensor):
        if (size := value.stands_for) is not None and is_integer(dtype) and dtype != own:
            message, (low, high) = f"the size {size} does not fit in {dtype}", integer_range(dtype)
            if not all(may_hold(function, size, *end, message) for end in ((">=", low), ("<=", high))):
                raise CompileError(message)
        if value.twin is not None and real_of(dtype if is_inexact(dtype) else own) != "f64":
            return function.cast(value.twin, dtype)
        widens = (real_of(value.dtype), real_of(dtype)) == ("f32", "f64")
        return (function.implicit_cast if widens else function.cast)(value.value, dtype)
    if isinstance(value, tuple) and any(isinstance(leaf, Tensor) for leaf in leaves_of(value)):  # a shape
        items = [function.reshape(as_value(function, leaf, dtype), [1]) for leaf in leaves_of(value)]
        return function.reshape(function.add(ConcatenateOp(items, 0)), own_shape(value))
    if is_inexact(own) and outranks(own, dtype) and np.size(as_numbers(value)):
        return function.cast(as_value(function, value, with_precision(own, "f64")), dtype)
    numbers = as_numbers(value)
    if is_integer(dtype) and numbers.size:
        for extreme in (numbers.min(), numbers.max()):
            if not holds(dtype, extreme):
                message = Message("{} does not fit in {}", describe_value(int(extreme)), dtype)
                needs_type = dtype == "i64" and holds("u64", extreme)
                raise CompileError(
                    message, hint="give it a type, as in array(n, u64)" if needs_type else None
                )
    try:
        return function.full(TensorType.of(dtype, numbers.shape), numbers)
    except OverflowError:
        raise CompileError(f"this number is too large for {dtype}") from None


def as_index(function: Function, value: Any) -> Value:
    """Integers as i64, to count or index with. A u64 saturates, so that a huge one stays out of range."""
    if own_dtype(value) != "u64":
        return as_value(function, value, "i64")
    return function.cast(function.map("minimum", as_value(function, value), integer_range("i64")[1]), "i64")


def exact_dtype(value: Any) -> str:
    """A type that rounds and wraps none of a value's numbers, if there is one."""
    dtype = own_dtype(value, "f64")
    if isinstance(value, Tensor | Cell) or not is_integer(dtype):
        return dtype
    most = as_numbers(value).max(initial=0)
    return "u64" if holds("u64", most) and not holds(dtype, most) else dtype


def own_form(value: Any) -> Form:
    """That of a tensor, or of the weak one that holds a number or a list of numbers."""
    if isinstance(value, Tensor):
        return value.form
    dtype, shape = own_dtype(value), own_shape(value)
    return form_of([value], dtype, shape) if is_inexact(dtype) else Form(dtype, shape, Strength.WEAK)


def as_form(function: Function, value: Any, form: Form) -> Tensor:
    return form.holding(
        function.broadcast(as_value(function, value, each), form.shape) for each in form.dtypes
    )


def through(function: Function, x: Any, op: Callable[[Value], Value]) -> Tensor:
    """Apply an op that keeps the element type, and so keeps a number a number."""
    dtype = own_dtype(x, function.default_float)
    return combine([x], dtype, lambda dtype: op(as_value(function, x, dtype)))


def part_of(function: Function, z: Any, which: str) -> Any:
    """The `real` or the `imag` part. As in NumPy, a real tensor has both, in its own type."""
    if is_number(z):
        return getattr(z, which)

    def part(value: Value) -> Value:
        if is_complex(value.type.dtype):
            return function.add(PartOp(value, which))
        return function.fresh(value) if which == "real" else function.full(value.type, 0)

    return through(function, z, part)


def as_numbers(value: Any) -> Any:
    """Exact Python numbers in an array, since NumPy's own types would round or wrap them."""
    if isinstance(value, range):
        value = as_list(value)
    elif isinstance(value, tuple):
        elements = sum(length_of(each) if isinstance(each, range) else 1 for each in leaves_of(value))
        limits.within(elements, limits.LIST_LENGTH, "the length of this list")
    try:
        numbers = np.array(value, dtype=object)
    except ValueError:
        raise CompileError("the rows of this list differ in length") from None
    limits.within(numbers.ndim, limits.RANK, "the rank of this tensor")
    if isinstance(value, tuple) and any(isinstance(each, tuple | range) for each in numbers.flat):
        raise CompileError("the rows of this list differ in length")
    return numbers


def as_stored(function: Function, value: Any, dtype: str, shape: Shape, where: str) -> Value:
    """The value converted and broadcast for storing into `where`."""
    own = own_dtype(value, function.default_float)
    if outranks(own, dtype) and not (is_weak(value) and dtype == "bool" and value in (0, 1)):
        message = f"cannot store {own} into {where}, which holds {dtype}"
        raise CompileError(message, hint=conversion_hint(own, dtype))
    tensor = as_value(function, value, dtype)
    given = tensor.type.shape
    while len(given) > len(shape) and given[0] == 1:
        given = given[1:]
    if len(given) > len(shape) or not all(map(can_spread, given[::-1], shape[::-1])):
        raise CompileError(
            Message("cannot store {} into {}, which is {}", tensor.type, where, Form(dtype, shape))
        )
    return function.broadcast(function.reshape(tensor, given), shape)


def conversion_hint(own: str, dtype: str) -> str:
    if is_complex(own):
        return f"take real(z) or abs(z), or use {own} in place of {dtype}"
    return f"convert it with cast(x, {dtype})"


def common_shape(values: Sequence[Value]) -> Shape:
    shape: Shape = values[0].type.shape
    for value in values[1:]:
        if (other := value.type.shape) != shape:
            rank = max(len(shape), len(other))
            pairs = list(zip((1,) * (rank - len(shape)) + shape, (1,) * (rank - len(other)) + other))
            if not all(can_spread(a, b) or can_spread(b, a) for a, b in pairs):
                listing = joined(" and ", (each.type for each in values if each.type.shape))
                raise CompileError(Message("the shapes of {} do not broadcast", listing))
            shape = tuple(starmap(spread_size, pairs))
    return shape


def can_spread(size: int, full: int) -> bool:
    """Whether an axis may broadcast to a size. Run-time sizes that may differ are checked in each call."""
    return bound_of(size) == 1 or may_equal(size, full)


def spread_size(first: int, second: int) -> int:
    """The size that two axes broadcast to."""
    if 1 in (first, second):
        return first * second
    if (bound_of(first) == 1) != (bound_of(second) == 1):
        return second if bound_of(first) == 1 else first
    return better_known(first, second)


def as_int(value: Any, what: str) -> int:
    if isinstance(value, int):
        return int(value)
    if isinstance(value, Tensor) and value.stands_for is not None:
        value.stands_for.refuse(what)
    if isinstance(value, Tensor) and (sizes := sizes_behind(value.value)):
        raise CompileError(
            f"{what} must be known at compile time, but it depends on the run-time size {sizes[0]}",
            hint="only +, -, *, //, %, min and max of sizes give a size: ceil(N / 2) is (N + 1) // 2",
        )
    if isinstance(value, Tensor | Cell):
        message = Message(
            "{} must be known at compile time, but it is a run-time {}", what, describe_value(value)
        )
        hint = hint_for(_RUN_TIME_HINT, value.value) if isinstance(value, Tensor) else _RUN_TIME_HINT
        raise CompileError(message, hint=None if value.shape else hint)
    is_whole = isinstance(value, float) and value.is_integer()
    message = Message("{} must be an integer, but it is {}", what, describe_value(value))
    raise CompileError(message, hint="'/' always gives a float: use '//'" if is_whole else None)


def as_flag(value: Any, what: str) -> bool:
    if not isinstance(value, int):
        raise CompileError(Message("{} must be True or False, but it is {}", what, describe_value(value)))
    return bool(value)


def as_ints(value: Any, what: str) -> tuple[int, ...]:
    items = as_list(value) if isinstance(value, tuple | range) else (value,)
    return tuple(as_int(item, what) for item in items)


def as_size(value: Any, what: str = "a size") -> int:
    """An integer, or a run-time size."""
    return as_int(value, what) if (size := size_in(value)) is None or isinstance(value, bool) else size


def as_sizes(value: Any, what: str = "a size") -> tuple[int, ...]:
    return tuple(
        as_size(item, what) for item in (as_list(value) if isinstance(value, tuple | range) else [value])
    )


def as_shape(function: Function, value: Any) -> Shape:
    shape = as_sizes(value)
    if not all(may_hold(function, size, ">=", 0, f"the size {size} cannot be negative") for size in shape):
        raise CompileError(Message("a size cannot be negative, as in {}", list(shape)))
    limits.within(len(shape), limits.RANK, "the rank of this tensor")
    limits.within(max(map(bound_of, shape), default=0), limits.ELEMENTS, "this size")
    return shape


def as_axis(value: Any, rank: int) -> int:
    axis = as_int(value, "an axis")
    if not -rank <= axis < rank:
        raise CompileError(Message("axis {} does not exist in a tensor of rank {}", axis, rank))
    return axis % rank


def as_axes(value: Any, rank: int) -> tuple[int, ...]:
    """One axis, several, or None for all."""
    axes = tuple(range(rank)) if value is None else tuple(as_axis(n, rank) for n in as_ints(value, "an axis"))
    if len(set(axes)) < len(axes):
        raise CompileError("an axis is named twice")
    return axes


def as_dtype(value: Any) -> str:
    if not isinstance(value, ElementType):
        hint = "a shape is one list, as in zeros([2, 3])" if isinstance(value, int) else None
        hint = "write the type without quotes" if isinstance(value, str) else hint
        if isinstance(value, Builtin) and value.name == "complex":
            hint = "the complex element types are c64 and c128"
        raise CompileError(
            Message("expected an element type such as f32, but this is {}", describe_value(value)), hint=hint
        )
    return value.name


def as_list(value: Any) -> tuple[Any, ...]:
    if isinstance(value, range):
        limits.within(length_of(value), limits.LIST_LENGTH, "the length of this list")
        return tuple(value)
    if not isinstance(value, tuple):
        hint = None
        if isinstance(value, Range):
            hint = "its bounds are known only at run time, so only a 'for' statement can go through it"
        raise CompileError(Message("expected a list, but this is {}", describe_value(value)), hint=hint)
    return value


def length_of(numbers: range) -> int:
    """`len`, which Python refuses for a very long range."""
    return max(0, -((numbers.start - numbers.stop) // numbers.step))


def as_condition(function: Function, value: Any, hint: str = _CONDITION_HINT) -> bool | Value:
    """A compile-time truth value, or a bool scalar."""
    if not isinstance(value, Tensor | Cell):
        return bool(value)
    if value.type.size != 1:
        raise CompileError(
            Message("a condition must be a scalar, but this is {}", describe_value(value)), hint=hint
        )
    return function.reshape(as_value(function, value, "bool"), ())


def as_bool(function: Function, condition: bool | Value) -> Tensor:
    return Tensor(as_value(function, condition) if isinstance(condition, bool) else condition)
