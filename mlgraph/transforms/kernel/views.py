"""Where in its operand each movement op finds an element: flat positions to flat positions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate
from math import prod
from operator import mul
from typing import NamedTuple

from mlgraph.core.elements import Shape
from mlgraph.dialects.index import Index, flatten, unflatten
from mlgraph.dialects.tensor import BroadcastOp, ConcatenateOp, PadOp, ReshapeOp, TransposeOp, WindowOp
from mlgraph.dialects.tensor.movement import Sliced, View
from mlgraph.dialects.types import Value

MOST_DIVISIONS = 32  # in one index. Each view that mixes axes multiplies their number.

# Gives an index for the integer tensor's element at a position, which lies in range(size).
IndexOf = Callable[[Value, Index, int], Index]
Bound = tuple[Index, int]  # holds where the index lies in range(size)


class Position(Index):
    """A flat position that remembers its coordinates, since dividing it cannot always find them again."""

    __slots__ = ("point", "shape")

    def __init__(self, point: Sequence[Index], shape: Sequence[int]) -> None:
        flat = flatten(point, shape)
        super().__init__(flat.constant, flat.terms)
        self.point, self.shape = point, shape


def _point_at(position: Index, shape: Sequence[int]) -> list[Index]:
    """Where the position's own shape has a cut between the same elements, each side is divided alone."""
    if not isinstance(position, Position) or not prod(shape):
        return unflatten(position, shape)
    cuts = {size: end for end, size in enumerate(accumulate(position.shape, mul), 1)}
    point: list[Index] = []
    start = 0
    for axis, size in enumerate(accumulate(shape, mul), 1):
        if end := cuts.get(size):
            part = flatten(position.point[start:end], position.shape[start:end])
            point, start = point + unflatten(part, shape[len(point) : axis]), end
    return point + [Index()] * (len(shape) - len(point))


def in_source(op: View, position: Index, index_of: IndexOf) -> Index:
    if isinstance(op, ReshapeOp):
        return position
    if isinstance(op, Sliced):
        return in_whole(op, position, index_of)
    shape = op.source.type.shape
    point = _point_at(position, op.type.shape)
    if isinstance(op, BroadcastOp):
        point = [each if size > 1 else Index() for each, size in zip(point, shape)]
    elif isinstance(op, TransposeOp):
        point = [point[op.order.data.index(axis)] for axis in range(len(shape))]
    elif isinstance(op, WindowOp):
        axis = op.axis.data
        point[axis : axis + 2] = [point[axis] * op.step.data + point[axis + 1] * op.dilation.data]
    return Position(point, shape)


def in_whole(op: Sliced, position: Index, index_of: IndexOf) -> Index:
    """From a position in the part that is sliced or updated."""
    whole, part = op.inputs[0].type.shape, op.part_shape
    point = [
        each * step + start
        for each, start, step in zip(_point_at(position, part), op.starts.data, op.steps.data)
    ]
    for axis, offset in op.run_time_offsets.items():
        last = op.starts.data[axis] + max(0, (part[axis] - 1) * op.steps.data[axis])
        point[axis] += index_of(offset, Index(), whole[axis] - last)
    return Position(point, whole)


def in_indexed(whole: Shape, axis: int, indices: Value, position: Index, index_of: IndexOf) -> Index:
    """From a position in what a gather reads or a scatter writes."""
    before, after = prod(whole[:axis]), prod(whole[axis + 1 :])
    outer, middle, inner = _point_at(position, (before, indices.type.size, after))
    return Position([outer, index_of(indices, middle, whole[axis]), inner], (before, whole[axis], after))


class Guarded(NamedTuple):
    """A point of a tensor, which is there only where some bounds hold."""

    tensor: Value
    point: list[Index]
    bounds: list[Bound]

    def position(self, name: Callable[[Index, int], Index]) -> Index:
        """`name` gives a variable for a coordinate under its guard, so that its bounds are known below."""
        shape = self.tensor.type.shape
        return Position(
            [x if is_within(x, size) else name(x, size) for x, size in zip(self.point, shape)], shape
        )


def in_padded(op: PadOp, position: Index) -> Guarded:
    point: list[Index] = []
    bounds: list[Bound] = []
    axes = zip(_point_at(position, op.type.shape), op.starts.data, op.steps.data, op.x.type.shape)
    for (each, start, step, size), padded in zip(axes, op.type.shape):
        point.append((each - start) // step)
        if size < padded:
            bounds += (point[-1], size), ((each - start) % step, 1)
    return Guarded(op.x, point, [bound for bound in bounds if not is_within(*bound)])


def in_pieces(op: ConcatenateOp, position: Index) -> list[Guarded]:
    """The pieces that a position may fall in."""
    axis, point = op.axis.data, _point_at(position, op.type.shape)
    found = []
    for piece, start in zip(op.inputs, op.starts):
        along, size = point[axis] - start, piece.type.shape[axis]
        if along.bounds[1] >= 0 and along.bounds[0] < size:
            found.append(Guarded(piece, [*point[:axis], along, *point[axis + 1 :]], [(along, size)]))
    return found


def in_concatenation(op: ConcatenateOp, piece: Value, start: int, position: Index) -> Index:
    point = _point_at(position, piece.type.shape)
    point[op.axis.data] += start
    return Position(point, op.type.shape)


def is_within(index: Index, size: int) -> bool:
    low, high = index.bounds
    return low >= 0 and high < size
