"""The primitives that move elements."""

from __future__ import annotations

from math import prod
from typing import Any

from mlgraph.core.elements import is_inexact
from mlgraph.core.errors import CompileError, MissingError
from mlgraph.core.messages import Message
from mlgraph.core.sizes import bound_of, decided, may_be_alike, static_shape
from mlgraph.dialects.tensor import (
    CheckIndexOp,
    ConcatenateOp,
    GatherOp,
    PadOp,
    ReshapeOp,
    TransposeOp,
    WindowOp,
)
from mlgraph.dialects.tensor.movement import resized
from mlgraph.dialects.tensor.ops import uniform_value
from mlgraph.dialects.types import Value
from mlgraph.frontend import limits
from mlgraph.frontend.tensors.conversion import (
    as_axes,
    as_axis,
    as_index,
    as_int,
    as_ints,
    as_shape,
    as_size,
    as_sizes,
    as_stored,
    as_value,
    can_spread,
    own_shape,
    through,
)
from mlgraph.frontend.tensors.function import Function
from mlgraph.frontend.tensors.indexing import checked_indices, items_of, subscripted
from mlgraph.frontend.tensors.masks import nonzero
from mlgraph.frontend.tensors.products import transposed
from mlgraph.frontend.tensors.promotion import combine, common_dtype, own_dtype
from mlgraph.frontend.tensors.sizes import as_seen, cut_to, may_hold, new_size, padded
from mlgraph.frontend.tensors.values import Builtin, SparseMatrix, Tensor, describe_value


def as_tensor(function: Function, x: Any) -> Tensor:
    """Unlike `array`, this leaves floats free to take the type that they meet."""
    return through(function, x, function.fresh)


def reshape(function: Function, x: Any, shape: Any) -> Tensor:
    def reshaped(value: Value) -> Value:
        sizes = as_sizes(shape)
        known = prod(size for size in sizes if size != -1)
        filled = tuple(value.type.size // known if size == -1 and known != 0 else size for size in sizes)
        message = Message("cannot reshape {} to {}", value.type, list(sizes))
        is_shape = sizes.count(-1) < 2 and not any(decided(size, "<", 0) for size in filled)
        if not is_shape or not may_hold(function, prod(filled), "==", value.type.size, message):
            raise CompileError(message)
        return function.add(ReshapeOp(value, as_shape(function, filled)))

    return through(function, x, reshaped)


def transpose(function: Function, x: Any, axes: Any = None) -> Any:
    def reordered(value: Value) -> Value:
        rank = len(value.type.shape)
        order = tuple(reversed(range(rank))) if axes is None else as_axes(axes, rank)
        if len(order) != rank:
            raise CompileError(Message("{} does not name every axis of {}", list(order), value.type))
        return function.add(TransposeOp(value, order))

    return transposed(x) if isinstance(x, SparseMatrix) and axes is None else through(function, x, reordered)


def broadcast_to(function: Function, x: Any, shape: Any) -> Tensor:
    def broadcast(value: Value) -> Value:
        old, sizes = value.type.shape, as_shape(function, shape)
        if len(old) > len(sizes) or not all(map(can_spread, old[::-1], sizes[::-1])):
            raise CompileError(Message("cannot broadcast {} to {}", value.type, list(sizes)))
        return function.fresh(function.broadcast(value, sizes))

    return through(function, x, broadcast)


def concatenate(function: Function, tensors: Any, axis: Any = 0) -> Tensor:
    items = items_of(function, tensors)
    if not items:
        raise MissingError("there is nothing to join")
    return combine(
        items,
        common_dtype(items, function.default_float),
        lambda dtype: _concatenated(function, [as_value(function, item, dtype) for item in items], axis),
    )


def _concatenated(function: Function, pieces: list[Value], axis: Any) -> Value:
    if axis is None:
        pieces, axis = [function.reshape(piece, [piece.type.size]) for piece in pieces], 0
    first = pieces[0].type
    axis = as_axis(axis, len(first.shape))
    for piece in pieces:
        others = (resized(each, axis, []).shape for each in (piece.type, first))
        if len(piece.type.shape) != len(first.shape) or not may_be_alike(*others):
            raise CompileError(Message("cannot join {} and {} along axis {}", first, piece.type, axis))
    return function.add(ConcatenateOp(pieces, axis))


def pad_with(function: Function, x: Any, widths: Any, fill: Any) -> Tensor:
    value = as_value(function, x)
    pairs = [as_shape(function, pair) for pair in widths]
    static_shape((before for before, _ in pairs), "the width in front")
    shape = [before + size + after for (before, after), size in zip(pairs, value.type.shape)]
    number = uniform_value(as_stored(function, fill, value.type.dtype, (), "the padding"))
    if number is None:
        raise CompileError("the value to pad with must be a number known at compile time")
    return function.tensor(PadOp(value, [before for before, _ in pairs], [1] * len(shape), shape, number))


def windows(function: Function, x: Any, axis: Any, size: Any, step: Any, dilation: Any) -> Tensor:
    value, sizes = as_value(function, x), as_ints((size, step, dilation), "the size of a window")
    axis = as_axis(axis, len(value.type.shape))
    if min(sizes) < 1:
        raise CompileError("a window's size, stride and dilation must be positive")
    limits.within(max(sizes), limits.ELEMENTS, "this size")
    message = Message("a window of {} does not fit axis {} of {}", size, axis, value.type)
    if not may_hold(function, (size - 1) * dilation, "<", value.type.shape[axis], message):
        raise CompileError(message)
    return function.tensor(WindowOp(value, axis, *sizes))


def check_indices(function: Function, indices: Any, x: Any, axis: Any) -> Tensor:
    return Tensor(checked_indices(function, indices, as_value(function, x), axis))


def check_labels(function: Function, labels: Any, classes: Any) -> None:
    """Unlike an index, a class number does not count from the end."""
    if is_inexact(own_dtype(labels)):
        raise CompileError(Message("class numbers must be integers, not {}", describe_value(labels)))
    classes = as_size(classes)
    message = f"the label {{}} is out of range for {classes} classes"
    function.add(CheckIndexOp(as_index(function, labels), 0, classes, message))


def gather(function: Function, x: Any, indices: Any, axis: Any) -> Tensor:
    """`take` for indices that are known to be in range."""
    positions = as_value(function, indices, "i64")
    return through(function, x, lambda value: function.add(GatherOp(value, positions, axis)))


def slice_axis(function: Function, x: Any, axis: Any, start: Any, stop: Any, step: Any = 1) -> Tensor:
    before = [slice(None)] * as_axis(axis, len(own_shape(x)))
    return subscripted(function, x, [*before, slice(start, stop, step)])


def positions_of(function: Function, a: Any) -> tuple[Tensor, ...]:
    return tuple(map(Tensor, nonzero(function, function.cast(as_value(function, a), "bool"))))


def to_bounds(function: Function, x: Any, fill: Any = 0, axes: Any = None) -> Tensor:
    """A run-time size becomes its bound, for work that needs a static one."""
    return through(
        function, x, lambda value: padded(function, value, fill, as_axes(axes, len(value.type.shape)))
    )


def from_bounds(function: Function, x: Any, shape: Any) -> Tensor:
    return through(function, x, lambda value: cut_to(function, value, as_sizes(shape)))


def counted(function: Function, count: Any, bound: Any) -> Any:
    """A run-time size, from an integer that is known to lie between 0 and another size."""
    return as_seen(
        function, new_size(function, "count", as_value(function, count, "i64"), bound_of(as_size(bound)))
    )


def sizes_of(function: Function, value: Any) -> tuple[Any, ...]:
    return tuple(as_seen(function, each) for each in as_sizes(value, "a size or count"))


BUILTINS = (
    Builtin("_to_bounds", to_bounds),
    Builtin("_from_bounds", from_bounds),
    Builtin("_counted", counted),
    Builtin("_bound", lambda function, size: bound_of(as_size(size))),
    Builtin("_size", lambda function, value, what: as_seen(function, as_size(value, what))),
    Builtin("_sizes", sizes_of),
    Builtin("nonzero", positions_of),
    Builtin("reshape", reshape),
    Builtin("transpose", transpose),
    Builtin("broadcast_to", broadcast_to),
    Builtin("concatenate", concatenate),
    Builtin("_as_tensor", as_tensor),
    Builtin("_pad", pad_with),
    Builtin("_windows", windows),
    Builtin("_checked", check_indices),
    Builtin("_check_labels", check_labels),
    Builtin("_gather", gather),
    Builtin("_slice_axis", slice_axis),
    Builtin("_axis", lambda function, axis, rank: as_axis(axis, rank)),
    Builtin("_axes", lambda function, axes, rank: as_axes(axes, rank)),
    Builtin("_integer", lambda function, value, what: as_int(value, what)),
    Builtin("_integers", lambda function, value, what="a size or count": as_ints(value, what)),
)
