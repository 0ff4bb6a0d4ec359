"""The tensor primitives that move elements and compute nothing."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from xdsl.irdl import irdl_op_definition, prop_def, traits_def, var_operand_def

from mlgraph.core.elements import Array, Shape, is_float
from mlgraph.core.sizes import larger
from mlgraph.dialects.attributes import Elements, Int, Ints, Text
from mlgraph.dialects.base import Op, operand_of
from mlgraph.dialects.elementwise import REDUCTIONS
from mlgraph.dialects.tensor.ops import UNKNOWN, Indexing, IndexLimit, Primitive
from mlgraph.dialects.tensor.traits import PureUnlessVariable
from mlgraph.dialects.types import TensorType, Value

DISTINCT = "mlg.distinct"  # on a scatter that repeats an index only for an element that nothing reads


class View(Primitive):
    """Each element of the result is an element of `x`. Fusion turns these into index arithmetic."""

    @property
    def source(self) -> Value:
        return self.inputs[0]


@irdl_op_definition
class ReshapeOp(View):
    """The same elements in the same row-major order.

    1. The result has as many elements as the operand, of the same type.
    """

    name = "mlg_tensor.reshape"
    traits = traits_def(PureUnlessVariable())
    x = operand_of(TensorType)

    def __init__(self, x: Value, shape: Sequence[int]) -> None:
        self.define([x], [x.type.shaped(tuple(shape))])

    def evaluate(self, *operands: Array) -> Array:
        return operands[0].reshape(self.type.shape)

    def verify_(self) -> None:
        self.require(self.x.type.size == self.type.size, "the number of elements must stay the same")
        self.require_result(self.x.type.shaped(self.type.shape))


@irdl_op_definition
class BroadcastOp(View):
    """Repeat the operand along its axes of size 1.

    1. The result has the operand's rank and element type, and its sizes wherever they are not 1.
    """

    name = "mlg_tensor.broadcast"
    traits = traits_def(PureUnlessVariable())
    x = operand_of(TensorType)

    def __init__(self, x: Value, shape: Sequence[int]) -> None:
        self.define([x], [x.type.shaped(tuple(shape))])

    def evaluate(self, *operands: Array) -> Array:
        return np.broadcast_to(operands[0], self.type.shape)

    def verify_(self) -> None:
        old, new = self.x.type.shape, self.type.shape
        self.require(
            len(old) == len(new) and all(size in (1, target) for size, target in zip(old, new)),
            f"cannot broadcast {self.x.type.short()} to {self.type.short()}",
        )
        self.require_result(self.x.type.shaped(new))


@irdl_op_definition
class TransposeOp(View):
    """Axis `i` of the result is axis `order[i]` of the operand.

    1. `order` names each axis once.
    """

    name = "mlg_tensor.transpose"
    traits = traits_def(PureUnlessVariable())
    x = operand_of(TensorType)
    order = prop_def(Ints)

    def __init__(self, x: Value, order: Sequence[int]) -> None:
        self.define([x], [self._infer(x, order)], order=Ints(tuple(order)))

    @staticmethod
    def _infer(x: Value, order: Sequence[int]) -> Any:
        sizes = dict(enumerate(x.type.shape))
        return x.type.shaped(tuple(sizes.get(axis, 1) for axis in order))

    def evaluate(self, *operands: Array) -> Array:
        return operands[0].transpose(self.order.data)

    def verify_(self) -> None:
        self.require(sorted(self.order.data) == list(range(len(self.x.type.shape))), "name each axis once")
        self.require_result(self._infer(self.x, self.order.data))


class Sliced(Indexing):
    """An op on a strided part of its first operand.

    Along axis `a`, position `i` of the part is `starts[a] + i * steps[a]`, plus a run-time offset if `a`
    is in `axes`.
    """

    starts = prop_def(Ints)
    steps = prop_def(Ints)
    axes = prop_def(Ints)

    @property
    def run_time_offsets(self) -> dict[int, Value]:
        axes = self.axes.data
        return dict(zip(axes, self.inputs[len(self.inputs) - len(axes) :]))

    @property
    def part_shape(self) -> Shape:
        raise NotImplementedError

    def index_limits(self) -> Iterator[IndexLimit]:
        first_offset = len(self.inputs) - len(self.axes.data)
        for operand, axis in enumerate(self.axes.data, first_offset):
            if length := self.part_shape[axis]:
                last = self.starts.data[axis] + max(0, (length - 1) * self.steps.data[axis])
                yield IndexLimit(operand, self.inputs[0].type.shape[axis] - last, "offset")

    def same_part(self, other: Sliced) -> bool:
        return (
            self.part_shape == other.part_shape
            and self.properties == other.properties
            and self.run_time_offsets == other.run_time_offsets
        )

    def numpy_index(self, offsets: Sequence[Array]) -> tuple[Any, ...]:
        moved = dict(zip(self.axes.data, map(int, offsets)))
        slices = []
        for axis, (start, step, size) in enumerate(zip(self.starts.data, self.steps.data, self.part_shape)):
            first = start + moved.get(axis, 0)
            end = first + size * step
            slices.append(slice(first, end if end >= 0 else None, step) if size else slice(0))
        return (*slices, ...)

    def verify_part(self, offsets: Sequence[Value]) -> None:
        whole, part = self.inputs[0].type.shape, self.part_shape
        starts, steps, axes = self.starts.data, self.steps.data, self.axes.data
        self.require(
            len(whole) == len(part) == len(starts) == len(steps), "give a start and step for each axis"
        )
        self.require(all(steps), "a step cannot be 0")
        self.require(
            len(set(axes) & set(range(len(whole)))) == len(axes) == len(offsets), "one offset an axis"
        )
        self.require(all(each.type.data[:2] == ("i64", ()) for each in offsets), "an offset is an i64 scalar")
        for size, length, start, step in zip(whole, part, starts, steps):
            inside = 0 <= start < size and 0 <= start + (length - 1) * step < size
            self.require(inside or not length, "the slice leaves the tensor")


def _geometry(starts: Sequence[int], steps: Sequence[int], offsets: dict[int, Value]) -> dict[str, Any]:
    return {"starts": Ints(tuple(starts)), "steps": Ints(tuple(steps)), "axes": Ints(tuple(offsets))}


@irdl_op_definition
class SliceOp(Sliced, View):
    """A strided part of the operand: along each axis, from its start in its steps.

    1. There is a start and a step other than 0 for each axis, and an `i64` scalar offset for each of `axes`.
    2. The part lies inside the operand. Offsets are not negative. The op does not check them.
    """

    name = "mlg_tensor.slice"
    x = operand_of(TensorType)
    offsets = var_operand_def(TensorType)

    def __init__(
        self,
        x: Value,
        starts: Sequence[int],
        steps: Sequence[int],
        shape: Sequence[int],
        offsets: dict[int, Value] | None = None,
    ) -> None:
        offsets = offsets or {}
        self.define(
            [x, *offsets.values()], [x.type.shaped(tuple(shape))], **_geometry(starts, steps, offsets)
        )

    @property
    def part_shape(self) -> Shape:
        return self.type.shape

    def evaluate(self, *operands: Array) -> Any:
        return operands[0][self.numpy_index(operands[1:])]

    def verify_(self) -> None:
        self.verify_part(self.inputs[1:])
        self.require_result(self.x.type.shaped(self.type.shape))


@irdl_op_definition
class UpdateOp(Sliced):
    """The first operand, with the part that `slice` would take replaced by the second.

    1. The constraints of `slice` hold, and both operands have the result's element type.
    """

    name = "mlg_tensor.update"
    x = operand_of(TensorType)
    part = operand_of(TensorType)
    offsets = var_operand_def(TensorType)

    def __init__(
        self,
        x: Value,
        part: Value,
        starts: Sequence[int],
        steps: Sequence[int],
        offsets: dict[int, Value] | None = None,
    ) -> None:
        offsets = offsets or {}
        self.define([x, part, *offsets.values()], [x.type], **_geometry(starts, steps, offsets))

    @property
    def written(self) -> Value:
        return self.part

    @property
    def part_shape(self) -> Shape:
        return tuple(self.part.type.shape)

    def evaluate(self, *operands: Array) -> Array:
        result = operands[0].copy()
        result[self.numpy_index(operands[2:])] = operands[1]
        return result

    def verify_(self) -> None:
        self.verify_part(self.inputs[2:])
        self.require(self.part.type.dtype == self.type.dtype, "the part must have the tensor's element type")
        self.require_result(self.x.type)


@irdl_op_definition
class WindowOp(View):
    """Sliding windows. `axis` becomes two: element `[i, j]` is the operand's `i * step + j * dilation`.

    1. `step`, `dilation` and the size of a window are positive, and every window lies inside the operand.
    """

    name = "mlg_tensor.window"
    traits = traits_def(PureUnlessVariable())
    x = operand_of(TensorType)
    axis = prop_def(Int)
    step = prop_def(Int)
    dilation = prop_def(Int)

    def __init__(self, x: Value, axis: int, size: int, step: int = 1, dilation: int = 1) -> None:
        type_ = self._infer(x, axis, size, step, dilation)
        self.define([x], [type_], axis=Int(axis), step=Int(step), dilation=Int(dilation))

    @staticmethod
    def _infer(x: Value, axis: int, size: int, step: int, dilation: int) -> Any:
        shape = x.type.shape
        if not (0 <= axis < len(shape) and step):
            return UNKNOWN
        count = larger(0, (shape[axis] - (size - 1) * dilation - 1) // step + 1)
        return x.type.shaped((*shape[:axis], count, size, *shape[axis + 1 :]))

    def evaluate(self, *operands: Array) -> Any:
        axis = self.axis.data
        count, size = self.type.shape[axis : axis + 2]
        positions = np.arange(count)[:, None] * self.step.data + np.arange(size) * self.dilation.data
        return np.take(operands[0], positions, axis)

    def verify_(self) -> None:
        axis, step, dilation = self.axis.data, self.step.data, self.dilation.data
        self.require_axis(axis, self.x.type.shape)
        self.require(step > 0 and dilation > 0, "the step and the dilation must be positive")
        self.require_axis(axis + 1, self.type.shape)
        self.require(self.type.shape[axis + 1] > 0, "a window cannot be empty")
        self.require_result(self._infer(self.x, axis, self.type.shape[axis + 1], step, dilation))


@irdl_op_definition
class PadOp(Primitive):
    """The operand inside a tensor of `fill`: along each axis, element `i` lands at `start + i * step`.

    1. There is a start and a positive step for each axis, and the operand lands inside the result.
    """

    name = "mlg_tensor.pad"
    traits = traits_def(PureUnlessVariable())
    x = operand_of(TensorType)
    starts = prop_def(Ints)
    steps = prop_def(Ints)
    fill = prop_def(Elements)

    def __init__(
        self, x: Value, starts: Sequence[int], steps: Sequence[int], shape: Sequence[int], fill: float = 0
    ) -> None:
        self.define(
            [x],
            [x.type.shaped(tuple(shape))],
            starts=Ints(tuple(starts)),
            steps=Ints(tuple(steps)),
            fill=Elements.of(fill, x.type.dtype),
        )

    def evaluate(self, *operands: Array) -> Array:
        result = np.full(self.type.shape, self.fill.array[0])
        places = zip(self.starts.data, self.steps.data, operands[0].shape)
        result[tuple(slice(start, start + size * step, step) for start, step, size in places)] = operands[0]
        return result

    def verify_(self) -> None:
        lists = (self.starts.data, self.steps.data, self.x.type.shape, self.type.shape)
        self.require(len(set(map(len, lists))) == 1, "give a start and step for each axis")
        for start, step, length, size in zip(*lists):
            inside = start >= 0 and step > 0 and start + (length - 1) * step < size
            self.require(inside, "the operand must land inside the result")
        self.require((self.fill.dtype, self.fill.array.size) == (self.type.dtype, 1), "fill is one element")
        self.require_result(self.x.type.shaped(self.type.shape))


@irdl_op_definition
class ConcatenateOp(Primitive):
    """The operands, end to end along an axis.

    1. There is at least one operand, and they differ only in their size along `axis`.
    """

    name = "mlg_tensor.concatenate"
    traits = traits_def(PureUnlessVariable())
    pieces = var_operand_def(TensorType)
    axis = prop_def(Int)

    def __init__(self, pieces: Sequence[Value], axis: int) -> None:
        total = sum(sum(piece.type.shape[axis : axis + 1]) for piece in pieces)
        self.define(pieces, [resized(pieces[0].type, axis, [total]) if pieces else UNKNOWN], axis=Int(axis))

    @property
    def starts(self) -> list[int]:
        sizes = [piece.type.shape[self.axis.data] for piece in self.inputs]
        return [0, *np.cumsum(sizes[:-1], dtype=int).tolist()]

    def evaluate(self, *operands: Array) -> Array:
        return np.concatenate(operands, self.axis.data)

    def verify_(self) -> None:
        axis = self.axis.data
        self.require(self.inputs, "there must be an operand")
        first = self.inputs[0].type
        for piece in self.inputs:
            self.require_axis(axis, piece.type.shape)
            agrees = resized(piece.type, axis, []) == resized(first, axis, [])
            self.require(agrees, f"cannot join {first.short()} and {piece.type.short()} along axis {axis}")
        self.require_result(resized(first, axis, [sum(each.type.shape[axis] for each in self.inputs)]))


@irdl_op_definition
class GatherOp(Indexing):
    """NumPy's `take`: `axis` is replaced by the axes of `indices`.

    1. The indices are `i64`, and lie inside the axis. The op does not check them.
    """

    name = "mlg_tensor.gather"
    x = operand_of(TensorType)
    indices = operand_of(TensorType)
    axis = prop_def(Int)

    def __init__(self, x: Value, indices: Value, axis: int) -> None:
        self.define([x, indices], [resized(x.type, axis, indices.type.shape)], axis=Int(axis))

    def index_limits(self) -> Iterator[IndexLimit]:
        yield IndexLimit(1, self.x.type.shape[self.axis.data], "index")

    def evaluate(self, *operands: Array) -> Any:
        return np.take(operands[0], operands[1], self.axis.data)

    def verify_(self) -> None:
        self.require_axis(self.axis.data, self.x.type.shape)
        self.require(self.indices.type.dtype == "i64", "the indices must be i64")
        self.require_result(resized(self.x.type, self.axis.data, self.indices.type.shape))


@irdl_op_definition
class ScatterOp(Indexing):
    """The first operand, with `updates` stored where `gather` would read. `set` keeps the last of repeats.

    1. The constraints of `gather` hold, and `updates` has the type of its result.
    2. `kind` is `set`, `sum` or `max`. A sum is not of `bool`.
    """

    name = "mlg_tensor.scatter"
    x = operand_of(TensorType)
    indices = operand_of(TensorType)
    updates = operand_of(TensorType)
    axis = prop_def(Int)
    kind = prop_def(Text)

    def __init__(self, x: Value, indices: Value, updates: Value, axis: int, kind: str) -> None:
        self.define([x, indices, updates], [x.type], axis=Int(axis), kind=Text(kind))

    @property
    def written(self) -> Value:
        return self.updates

    def index_limits(self) -> Iterator[IndexLimit]:
        yield IndexLimit(1, self.x.type.shape[self.axis.data], "index")

    def evaluate(self, *operands: Array) -> Array:
        result, indices, updates = operands[0].copy(), operands[1], operands[2]
        where: Any = (*[slice(None)] * self.axis.data, indices.ravel())
        updates = updates.reshape(resized(self.type, self.axis.data, [indices.size]).shape)
        if self.kind.data == "set":
            result[where] = updates
            return result
        totals = result.astype(np.float64) if is_float(self.type.dtype) else result
        REDUCTIONS[self.kind.data].numpy.at(totals, where, updates.astype(totals.dtype))
        return totals.astype(result.dtype)

    def verify_(self) -> None:
        self.require_axis(self.axis.data, self.x.type.shape)
        self.require(self.indices.type.dtype == "i64", "the indices must be i64")
        self.require(self.kind.data in ("set", "sum", "max"), f"unknown kind '{self.kind.data}'")
        self.require((self.kind.data, self.type.dtype) != ("sum", "bool"), "cannot add bool")
        expected = resized(self.x.type, self.axis.data, self.indices.type.shape)
        self.require(self.updates.type == expected, f"the updates must be {expected.short()}")
        self.require_result(self.x.type)


def resized(type_: TensorType, axis: int, sizes: Sequence[int]) -> TensorType:
    """The type with one axis replaced by any number of them."""
    return type_.shaped((*type_.shape[:axis], *sizes, *type_.shape[axis + 1 :]))


def without_reshapes(value: Value) -> Value:
    while isinstance(value.owner, ReshapeOp):
        value = value.owner.source
    return value


def users_of(value: Value) -> Iterator[Op]:
    """The ops that take a value, under any shape."""
    for use in value.uses:
        if isinstance(op := use.operation, ReshapeOp):
            yield from users_of(op.value)
        elif isinstance(op, Op):
            yield op
