"""How a tensor of scores lies: the reshapes and transposes that lead to it from `[batch, query, key]`."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import numpy as np

from mlgraph.core.elements import Shape
from mlgraph.dialects.index import Index, Symbol, flatten, unflatten
from mlgraph.dialects.tensor import BroadcastOp, Builder
from mlgraph.dialects.types import Value


@dataclass(frozen=True, eq=False)
class Layout:
    """The keys keep an axis to themselves, so the same steps fit a tensor with any other size along it."""

    shape: Shape
    key_axis: int
    point: tuple[Symbol, ...]  # a batch, a query and a key
    position: Index  # of that point
    before: Layout | None = None
    order: tuple[int, ...] | None = None  # if the last step is a transpose

    @staticmethod
    def of_frame(frame: Shape) -> Layout:
        point = tuple(map(Symbol, frame))
        return Layout(frame, 2, point, flatten([Index.of(each) for each in point], frame))

    def transposed(self, order: tuple[int, ...]) -> Layout:
        shape, at = tuple(self.shape[axis] for axis in order), unflatten(self.position, self.shape)
        position = flatten([at[axis] for axis in order], shape)
        return Layout(shape, order.index(self.key_axis), self.point, position, self, order)

    def reshaped(self, shape: Shape) -> Layout:
        """It stays as it is if the shape splits the keys or merges them. Only elementwise work may follow."""
        keys = prod(self.shape[: self.key_axis]), self.shape[self.key_axis]
        axis = next((n for n, size in enumerate(shape) if (prod(shape[:n]), size) == keys), None)
        return self if axis is None else Layout(shape, axis, self.point, self.position, self)

    def batches_among(self, count: int) -> list[int] | None:
        """Cut the tensor into so many. For each of the frame's batches, the one that holds it whole."""
        numbers = np.arange(count).repeat(prod(self.with_keys(1)) // count).reshape(self.with_keys(1))
        layout = self
        while layout.before:
            undone = numbers.transpose(np.argsort(layout.order)) if layout.order else numbers
            numbers, layout = undone.reshape(layout.before.with_keys(1)), layout.before
        return numbers[:, 0, 0].tolist() if (numbers == numbers[:, :1]).all() else None

    def with_keys(self, size: int) -> Shape:
        return (*self.shape[: self.key_axis], size, *self.shape[self.key_axis + 1 :])

    def from_frame(self, builder: Builder, x: Value) -> Value:
        if self.before is None:
            return x
        earlier = self.before.from_frame(builder, x)
        if self.order:
            return builder.transpose(earlier, self.order)
        return builder.reshape(earlier, self.with_keys(x.type.shape[2]))

    def to_frame(self, builder: Builder, x: Value) -> Value:
        if self.before is None:
            return x
        if self.order:
            x = builder.transpose(x, [self.order.index(axis) for axis in range(len(self.order))])
        else:
            x = builder.reshape(x, self.before.with_keys(x.type.shape[self.key_axis]))
        return self.before.to_frame(builder, x)


class Laid(NamedTuple):
    """A tensor that meets the scores element by element."""

    value: Value
    layout: Layout

    @property
    def is_per_query(self) -> bool:
        op, has_key_axis = self.value.owner, self.value.type.shape == self.layout.shape
        return has_key_axis and isinstance(op, BroadcastOp) and op.x.type.shape[self.layout.key_axis] == 1

    def in_frame(self, builder: Builder) -> Value:
        """As `[batch, query, key]`, or with one key if it is the same for all."""
        op = self.value.owner
        if isinstance(op, BroadcastOp) and self.is_per_query:
            x = builder.broadcast(op.x, self.layout.with_keys(1))
        else:
            x = builder.reshape(self.value, self.layout.shape)
        return self.layout.to_frame(builder, x)
