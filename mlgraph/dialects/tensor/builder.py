"""Builds tensor ops at one point in a block, giving each the current location and pin."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from math import prod
from typing import Self

from xdsl.dialects.builtin import UNKNOWN_LOC, LocationAttr, UnitAttr
from xdsl.ir import Block, Operation

from mlgraph.core.elements import is_half
from mlgraph.dialects.attributes import Text
from mlgraph.dialects.base import Op
from mlgraph.dialects.tensor.convolution import ConvolutionOp
from mlgraph.dialects.tensor.movement import (
    BroadcastOp,
    PadOp,
    ReshapeOp,
    SliceOp,
    TransposeOp,
    UpdateOp,
    resized,
)
from mlgraph.dialects.tensor.ops import (
    CastOp,
    ConstantOp,
    ContractOp,
    CumsumOp,
    EmptyOp,
    MapOp,
    ReduceOp,
    ScanOp,
)
from mlgraph.dialects.types import AnyValue, TensorType, Value

PIN = "mlg.pin"  # on any op: the device that an `on` block asked for
EXACT = "mlg.exact"  # on a product that the program did not write as one, which `precision` leaves alone


def pin_of(op: Operation) -> str | None:
    pin = op.attributes.get(PIN)
    return pin.data if isinstance(pin, Text) else None


def is_exact(op: Operation) -> bool:
    return EXACT in op.attributes


class Builder:
    """The shape helpers here add no op where none is needed."""

    def __init__(self, block: Block, before: Operation | None = None) -> None:
        self.block = block
        self.before = before
        self.location: LocationAttr = UNKNOWN_LOC
        self.pin: str | None = None
        self.is_exact = False

    @classmethod
    def replacing(cls, op: Operation) -> Builder:
        assert op.parent is not None
        return cls(op.parent, op).like(op)

    def like(self, op: Operation) -> Self:
        self.location, self.pin, self.is_exact = op.location, pin_of(op), is_exact(op)
        return self

    @contextmanager
    def exactly(self, is_wanted: bool = True) -> Iterator[None]:
        """No option lets the operands of the products that are built meanwhile be rounded."""
        outer, self.is_exact = self.is_exact, self.is_exact or is_wanted
        try:
            yield
        finally:
            self.is_exact = outer

    def inside(self, block: Block) -> Builder:
        builder = Builder(block)
        builder.location, builder.pin, builder.is_exact = self.location, self.pin, self.is_exact
        return builder

    def insert(self, op: Operation) -> Sequence[AnyValue]:
        op.location = self.location
        if self.pin:
            op.attributes[PIN] = Text(self.pin)
        if self.is_exact and isinstance(op, ContractOp | ConvolutionOp):
            op.attributes[EXACT] = UnitAttr()
        if self.before is None:
            self.block.add_op(op)
        else:
            self.block.insert_op_before(op, self.before)
        return op.results

    def add(self, op: Operation) -> Value:
        return self.insert(op)[0]

    def full(self, type_: TensorType, values: object) -> Value:
        return self.add(ConstantOp(values, type_))

    def map(self, fn: str, *operands: Value | float) -> Value:
        """An elementwise function. A number takes the type of the last tensor among the operands."""
        like = next(each for each in reversed(operands) if not isinstance(each, int | float))
        values = [self.full(like.type, each) if isinstance(each, int | float) else each for each in operands]
        return self.add(MapOp(fn, *values))

    def cast(self, x: Value, dtype: str) -> Value:
        return x if x.type.dtype == dtype else self.add(CastOp(x, dtype))

    def widened(self, x: Value) -> Value:
        """Halves in f32, and any other tensor as it is."""
        return self.cast(x, "f32") if is_half(x.type.dtype) else x

    def retyped(self, op: Op, operands: Sequence[Value], dtype: str) -> Value:
        """A primitive like this one, on operands of another element type."""
        types = [op.outputs[0].type.typed(dtype)]
        return self.add(
            type(op).create(operands=operands, result_types=types, properties=dict(op.properties))
        )

    def reshape(self, x: Value, shape: Sequence[int]) -> Value:
        return x if x.type.shape == tuple(shape) else self.add(ReshapeOp(x, shape))

    def broadcast(self, x: Value, shape: Sequence[int]) -> Value:
        """NumPy's `broadcast_to`."""
        x = self.reshape(x, (1,) * (len(shape) - len(x.type.shape)) + x.type.shape)
        return x if x.type.shape == tuple(shape) else self.add(BroadcastOp(x, shape))

    def transpose(self, x: Value, order: Sequence[int]) -> Value:
        return x if list(order) == sorted(order) else self.add(TransposeOp(x, order))

    def swap_last(self, x: Value) -> Value:
        rank = len(x.type.shape)
        return self.transpose(x, [*range(rank - 2), rank - 1, rank - 2])

    def reduce(self, x: Value, kind: str, axes: Sequence[int]) -> Value:
        return self.add(ReduceOp(x, kind, axes)) if axes else x

    def scan(self, x: Value, kind: str, axis: int) -> Value:
        return self.add(CumsumOp(x, axis) if kind == "sum" else ScanOp(x, kind, axis))

    def slice_axis(self, x: Value, axis: int, start: int, size: int, step: int = 1) -> Value:
        if (start, size, step) == (0, x.type.shape[axis], 1):
            return x
        return self.add(SliceOp(x, *_along(x, axis, start, step), resized(x.type, axis, [size]).shape))

    def pad_axis(self, x: Value, axis: int, start: int, size: int, step: int = 1, fill: float = 0) -> Value:
        if size == x.type.shape[axis]:
            return x
        return self.add(PadOp(x, *_along(x, axis, start, step), resized(x.type, axis, [size]).shape, fill))

    def layer(self, stack: Value, index: Value) -> Value:
        """`stack[index]`, for an index that is trusted."""
        _, *shape = stack.type.shape
        return self.reshape(self.add(SliceOp(stack, *_along(stack, 0, 0, 1), (1, *shape), {0: index})), shape)

    def with_layer(self, stack: Value, index: Value, layer: Value) -> Value:
        layer = self.reshape(layer, (1, *layer.type.shape))
        return self.add(UpdateOp(stack, layer, *_along(stack, 0, 0, 1), {0: index}))

    def empty_stack(self, count: int, like: Value) -> Value:
        return self.add(EmptyOp(like.type.shaped((count, *like.type.shape))))

    def move_axis(self, x: Value, source: int, destination: int) -> Value:
        order = [axis for axis in range(len(x.type.shape)) if axis != source]
        return self.transpose(x, [*order[:destination], source, *order[destination:]])

    def flip(self, x: Value, axis: int) -> Value:
        size = x.type.shape[axis]
        return self.slice_axis(x, axis, size - 1, size, -1) if size > 1 else x

    def einsum(
        self, left: Value, left_axes: Sequence[object], right: Value, right_axes: Sequence[object],
        kept: Sequence[object],
    ) -> Value:  # fmt: skip
        """Contract two tensors with labelled axes. Every label is kept or is on both sides."""
        sizes = dict(zip(left_axes, left.type.shape)) | dict(zip(right_axes, right.type.shape))
        batch = [axis for axis in kept if axis in left_axes and axis in right_axes]
        rows = [axis for axis in left_axes if axis not in right_axes]
        columns = [axis for axis in right_axes if axis not in left_axes]
        summed = [axis for axis in left_axes if axis not in kept]

        def matrices(x: Value, axes: Sequence[object], *groups: list[object]) -> Value:
            order = [axes.index(axis) for group in (batch, *groups) for axis in group]
            shape = [sizes[axis] for axis in batch] + [
                prod(sizes[axis] for axis in group) for group in groups
            ]
            return self.reshape(self.transpose(x, order), shape)

        operands = matrices(left, left_axes, rows, summed), matrices(right, right_axes, summed, columns)
        axes = batch + rows + columns
        product = self.reshape(self.add(ContractOp(*operands)), [sizes[axis] for axis in axes])
        return self.transpose(product, [axes.index(axis) for axis in kept])


def _along(x: Value, axis: int, start: int, step: int) -> tuple[list[int], list[int]]:
    starts, steps = [0] * len(x.type.shape), [1] * len(x.type.shape)
    starts[axis], steps[axis] = start, step
    return starts, steps
