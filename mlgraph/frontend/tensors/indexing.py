"""NumPy's indexing, as a slice followed by at most one gather, and its inverse for updates."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

from mlgraph.core.elements import Shape, is_integer
from mlgraph.core.errors import CompileError
from mlgraph.core.messages import Message
from mlgraph.core.sizes import Size, bound_of, static_shape
from mlgraph.dialects.tensor import (
    CheckIndexOp,
    GatherOp,
    ScatterOp,
    SliceOp,
    UpdateOp,
)
from mlgraph.dialects.types import Value
from mlgraph.frontend import limits
from mlgraph.frontend.tensors.conversion import (
    as_index,
    as_int,
    as_list,
    as_size,
    as_stored,
    as_value,
    common_shape,
)
from mlgraph.frontend.tensors.differences import constant_difference
from mlgraph.frontend.tensors.function import Function
from mlgraph.frontend.tensors.masks import with_masks_as_indices
from mlgraph.frontend.tensors.promotion import combine, own_dtype
from mlgraph.frontend.tensors.sizes import may_hold, size_value
from mlgraph.frontend.tensors.slices import clamped_part
from mlgraph.frontend.tensors.values import Cell, Tensor, describe_value, leaves_of


class Selection:
    """The part of a tensor that a subscript selects."""

    def __init__(self, function: Function, x: Value, items: Sequence[Any]) -> None:
        self._function, self._x = function, x
        if any(isinstance(item, tuple) and _are_tensors(item) for item in items):
            hint = "write 'i, j = nonzero(mask)' and x[i, j], or x[mask]; for one axis, use stack(...)"
            raise CompileError("a list of tensors is not an index", hint=hint)
        items = with_masks_as_indices(function, x, items)
        self._starts, self._steps = [0] * len(x.type.shape), [1] * len(x.type.shape)
        self._sizes = list(x.type.shape)
        self._offsets: dict[int, Value] = {}
        self._indices: dict[int, Value] = {}  # for the axes that integer tensors index

        advanced = any(
            isinstance(item, tuple | range) or (isinstance(item, Tensor) and item.shape) for item in items
        )
        # A slice cannot take one element of an empty axis, but a gather can fail at run time as it should.
        advanced = advanced or (0 in self._sizes and any(isinstance(item, Tensor) for item in items))
        picks = [
            n for n, item in enumerate(items) if not (item is None or item is ... or isinstance(item, slice))
        ]
        adjacent = not picks or picks[-1] - picks[0] == len(picks) - 1
        shape: list[int] = []
        axis, position = 0, 0
        for item in self._expanded(items):
            if item is None:
                shape.append(1)
                continue
            if isinstance(item, slice):
                self._slice(axis, item)
                shape.append(self._sizes[axis])
            elif advanced:
                position = position if self._indices or not adjacent else len(shape)
                self._indices[axis] = checked_indices(function, item, x, axis)
            else:
                self._pick(axis, item)
            axis += 1
        self._axis = min(self._indices, default=0) if adjacent else 0
        if self._indices:
            shape[position:position] = common_shape(list(self._indices.values()))
        self.shape = tuple(shape)

    def read(self, x: Value) -> Value:
        """From the tensor itself, or from the same one in another element type."""
        value = self._function.add(SliceOp(x, self._starts, self._steps, self._sizes, self._offsets))
        if self._indices:
            value = self._function.add(GatherOp(self._merged(value), self._flat_indices(), self._axis))
        return self._function.reshape(value, self.shape)

    def write(self, new: Any, add: bool = False) -> Value:
        """The whole tensor with the part replaced, or with `add`, added to at every repeat of an index."""
        function = self._function
        part = as_stored(function, new, self._x.type.dtype, self.shape, "this part of the tensor")
        if self._indices:
            old = function.add(SliceOp(self._x, self._starts, self._steps, self._sizes, self._offsets))
            merged, indices = self._merged(old), self._flat_indices()
            sizes = merged.type.shape
            part = function.reshape(
                part, (*sizes[: self._axis], *indices.type.shape, *sizes[self._axis + 1 :])
            )
            kind = "set" if not add else "max" if part.type.dtype == "bool" else "sum"
            part = function.add(ScatterOp(merged, indices, part, self._axis, kind))
            part = function.reshape(part, [self._sizes[axis] for axis in self._order])
            part = function.transpose(part, [self._order.index(axis) for axis in range(len(self._order))])
        part = function.reshape(part, self._sizes)
        return function.add(UpdateOp(self._x, part, self._starts, self._steps, self._offsets))

    @property
    def may_repeat(self) -> bool:
        return bool(self._indices)

    @property
    def _order(self) -> list[int]:
        """The axes, with the indexed ones side by side."""
        others = [axis for axis in range(len(self._sizes)) if axis not in self._indices]
        return [*others[: self._axis], *self._indices, *others[self._axis :]]

    def _merged(self, value: Value) -> Value:
        value = self._function.transpose(value, self._order)
        shape, end = value.type.shape, self._axis + len(self._indices)
        return self._function.reshape(
            value, (*shape[: self._axis], prod(shape[self._axis : end]), *shape[end:])
        )

    def _flat_indices(self) -> Value:
        function, shape = self._function, common_shape(list(self._indices.values()))
        (_, flat), *rest = ((axis, function.broadcast(each, shape)) for axis, each in self._indices.items())
        for axis, indices in rest:
            flat = function.map("add", function.map("multiply", flat, self._times(axis, shape)), indices)
        return flat

    def _times(self, axis: int, shape: Shape) -> Value | int:
        size, function = self._sizes[axis], self._function
        return function.broadcast(size_value(function, size), shape) if isinstance(size, Size) else size

    def _expanded(self, items: Sequence[Any]) -> list[Any]:
        dots = [n for n, item in enumerate(items) if item is ...]
        missing = len(self._sizes) - sum(item is not None and item is not ... for item in items)
        if len(dots) > 1:
            raise CompileError("a subscript can hold '...' only once")
        if missing < 0:
            raise CompileError(Message("too many indices for {}", self._x.type))
        at = dots[0] if dots else len(items)
        return [*items[:at], *[slice(None)] * missing, *items[at + 1 :]]

    def _pick(self, axis: int, item: Any) -> None:
        _require_integers(item)
        if isinstance(item, Tensor) or (isinstance(self._sizes[axis], Size) and item < 0):
            self._offsets[axis] = checked_indices(self._function, item, self._x, axis)
        else:
            self._starts[axis] = _wrapped(self._function, item, self._x, axis)
        self._sizes[axis] = 1

    def _slice(self, axis: int, item: slice) -> None:
        size = self._sizes[axis]
        step = 1 if item.step is None else as_int(item.step, "the step of a slice")
        if step == 0:
            raise CompileError("the step of a slice cannot be 0")
        ends = [_as_end(each) for each in (item.start, item.stop)]
        if isinstance(size, int) and not any(isinstance(each, Tensor | Size) for each in ends):
            positions = range(size)[ends[0] : ends[1] : step]
            self._sizes[axis] = len(positions)
            self._starts[axis] = positions[0] if positions else 0
            self._steps[axis] = step if len(positions) > 1 else 1
        elif (distance := _fixed_distance(self._function, ends)) is not None:
            self._fixed_length(axis, item, step, distance)
        else:
            start, self._sizes[axis] = clamped_part(self._function, size, ends[0], ends[1], step)
            self._steps[axis] = step
            if isinstance(start, int):
                self._starts[axis] = start
            else:
                self._offsets[axis] = start

    def _fixed_length(self, axis: int, item: slice, step: int, distance: int) -> None:
        """As in `x[i:i + n]`. The length is part of the type, so a slice that would be cut short fails."""
        function, size = self._function, self._sizes[axis]
        start, stop = (as_value(function, bound, "i64") for bound in (item.start, item.stop))
        length = len(range(0, distance, step))
        span = (length - 1) * abs(step) if length else 0
        if span >= bound_of(size) and length:
            raise CompileError(Message("this slice is longer than axis {} of {}", axis, self._x.type))
        self._sizes[axis], self._steps[axis] = length, step
        if length:
            if "u64" in (own_dtype(item.start), own_dtype(item.stop)):  # which never counts from the end
                start, stop = as_index(function, item.start), as_index(function, item.stop)
            message = f"a slice of {length} from index {{}} leaves axis {axis} of {self._x.type.describe()}"
            lowest = start if step > 0 else function.map("subtract", start, span)
            # With both bounds negative it counts from the end. One too far back stays as it is.
            is_too_far = function.map("less", lowest, size_value(function, -size))
            wrapped = function.map(
                "where", is_too_far, lowest, function.map("add", lowest, size_value(function, size))
            )
            lowest = function.map(
                "where", function.map("less", stop if step > 0 else start, 0), wrapped, lowest
            )
            self._starts[axis] = 0 if step > 0 else span
            self._offsets[axis] = function.add(CheckIndexOp(lowest, 0, size - span, message))


def _are_tensors(items: Sequence[Any]) -> bool:
    return bool(items) and all(isinstance(each, Tensor) and each.shape for each in items)


def _as_end(end: Any) -> Any:
    """A slice's bound: None, an integer, a run-time size or a tensor."""
    if not isinstance(end, Tensor) or end.stands_for is not None:
        return None if end is None else as_size(end, "a slice's bound")
    _require_integers(end)
    if end.shape:
        raise CompileError(Message("a slice's bound must be a scalar, but it is {}", describe_value(end)))
    return end


def _fixed_distance(function: Function, ends: Sequence[Any]) -> int | None:
    if not all(isinstance(x, Tensor | int) for x in ends) or not any(isinstance(x, Tensor) for x in ends):
        return None
    start, stop = (as_value(function, each, "i64") for each in ends)
    return constant_difference(stop, start)


def subscripted(function: Function, x: Any, items: Sequence[Any]) -> Tensor:
    own = as_value(function, x)
    selection, dtype = Selection(function, own, items), own.type.dtype
    return combine(
        [x], dtype, lambda each: selection.read(own if each == dtype else as_value(function, x, each))
    )


def items_of(function: Function, value: Any) -> Sequence[Any]:
    """The items of a list, the letters of a string, or the rows of a tensor."""
    if isinstance(value, str):
        return tuple(value)
    if not (isinstance(value, Tensor | Cell) and value.shape):
        return as_list(value)
    hint = "go through its rows at run time, with 'for i in range(len(x))'"
    static_shape(value.shape[:1], "the number of rows to go through")
    limits.within(value.shape[0], limits.OPERATIONS // 2, "the number of rows to write out", hint)
    return [subscripted(function, value, [row]) for row in range(value.shape[0])]


def checked_indices(function: Function, indices: Any, x: Value, axis: int) -> Value:
    """Indices into an axis of `x`, checked and counted from the start."""
    _require_integers(indices)
    if not isinstance(indices, Tensor):
        for number in leaves_of(tuple(indices) if isinstance(indices, range) else indices):
            if not isinstance(number, Tensor):
                _wrapped(function, number, x, axis)
    size = x.type.shape[axis]
    message = f"index {{}} is out of range for axis {axis} of {x.type.describe()}"
    return function.add(CheckIndexOp(as_index(function, indices), -size, size, message))


def _wrapped(function: Function, index: int, x: Value, axis: int) -> int:
    size: int = x.type.shape[axis]
    message = Message("index {} is out of range for axis {} of {}", index, axis, x.type)
    if not may_hold(function, max(index, -1 - index), "<", size, message):
        raise CompileError(message)
    return index if index >= 0 else index + size


def _require_integers(item: Any) -> None:
    dtype = own_dtype(item)
    if dtype == "bool":
        raise CompileError("this must be an integer, but it is bool", hint="nonzero(mask) gives positions")
    if not is_integer(dtype) and item != ():
        hint = "convert it with cast(i, i64)" if isinstance(item, Tensor) else "'/' gives a float: use '//'"
        raise CompileError(
            Message("an index must be an integer, but this is {}", describe_value(item)), hint=hint
        )
