"""The masks of what lies past a run-time size, as passes read and make them. See `frontend/padding`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from math import prod
from typing import NamedTuple

from mlgraph.core.elements import Shape
from mlgraph.dialects.elementwise import IN_EXTENT, IS_NEEDED
from mlgraph.dialects.index import Index
from mlgraph.dialects.tensor.builder import Builder
from mlgraph.dialects.tensor.movement import BroadcastOp, ReshapeOp, TransposeOp
from mlgraph.dialects.tensor.ops import CastOp, ContractOp, IotaOp, MapOp, uniform_value
from mlgraph.dialects.types import Value


class Extent(NamedTuple):
    """The elements whose coordinate along one axis is below `size`, an i64. It holds under any reshape.

    The axis is `bound` long, and a step along it is `stride` elements in row-major order. A `bound` of 1
    would not say which axis is meant, so such a mask is left an ordinary `where`.
    """

    size: Value
    stride: int
    bound: int

    def coordinate(self, position: Index) -> Index:
        return position // self.stride % self.bound


Extents = tuple[Extent, ...]


class Mask(NamedTuple):
    extent: Extent
    is_hint: bool  # so that what lies outside may be anything


class Axes(NamedTuple):
    """How the axes of one shape are some of another's. An axis may be cut short on the way."""

    source: Shape
    target: Shape
    pairs: Mapping[int, int]

    @staticmethod
    def of_elements(count: int) -> Axes:
        """Where each element keeps its position."""
        return Axes((count,), (count,), {0: 0})

    @staticmethod
    def of_product(op: ContractOp, side: int) -> Axes:
        """From one operand to the result: all its axes but the depth."""
        shape = op.inputs[side].type.shape
        return Axes(shape, op.type.shape, {n: n for n in range(len(shape)) if n != len(shape) - 1 - side})

    @property
    def inverse(self) -> Axes:
        return Axes(self.target, self.source, {new: old for old, new in self.pairs.items()})

    def moved(self, extents: Iterable[Extent]) -> Extents:
        """Those that lie along one of these axes, in the target's terms."""
        found = []
        for count, stride, bound in extents:
            for old, new in self.pairs.items():
                step, rest = divmod(stride, prod(self.source[old + 1 :]))
                size, new_size = self.source[old], self.target[new]
                if rest or not step or size % (step * bound):
                    continue
                if size == new_size or (size == step * bound and new_size % step == 0):
                    own = bound if size == new_size else new_size // step
                    found.append(Extent(count, step * prod(self.target[new + 1 :]), own))
        return tuple(each for each in found if each.bound > 1)


def axes_of(op: ReshapeOp | TransposeOp | BroadcastOp) -> Axes:
    """From a view's operand to its result."""
    old, new = op.x.type.shape, op.type.shape
    if isinstance(op, ReshapeOp):
        return Axes.of_elements(op.type.size)
    if isinstance(op, TransposeOp):
        return Axes(old, new, {axis: number for number, axis in enumerate(op.order.data)})
    return Axes(old, new, {axis: axis for axis, size in enumerate(old) if size == new[axis]})


def inside(builder: Builder, extent: Extent, like: Value, fn: str = IN_EXTENT) -> Value:
    """The condition of a mask."""
    size, stride, bound = extent
    positions = builder.add(IotaOp(bound, size.type.device))
    vector = builder.map(fn, positions, builder.broadcast(builder.reshape(size, ()), [bound]))
    frame = like.type.size // (bound * stride), bound, stride
    return builder.reshape(builder.broadcast(builder.reshape(vector, (bound, 1)), frame), like.type.shape)


def masked(builder: Builder, x: Value, extent: Extent, fn: str = IN_EXTENT, fill: float = 0) -> Value:
    return builder.map("where", inside(builder, extent, x, fn), x, builder.full(x.type, fill))


def mask_of(op: object) -> Mask | None:
    """If the op is a `where` that chooses its first side within an extent."""
    is_choice = isinstance(op, MapOp) and op.fn.data == "where" and op.type.size
    return _mask(op.inputs[0]) if is_choice and isinstance(op, MapOp) else None


def is_padding_mask(op: object) -> bool:
    """Whether it is such a `where`, which only fills the padding with a number."""
    return isinstance(op, MapOp) and bool(mask_of(op)) and uniform_value(op.inputs[2]) is not None


def without_padding_masks(value: Value) -> Value:
    while is_padding_mask(op := value.owner) and isinstance(op, MapOp):
        value = op.inputs[1]
    return value


def cleared_outside(value: Value, fill: object) -> Extents:
    """The extents outside of which masks make the value that number."""
    op = value.owner
    if isinstance(op, ReshapeOp | TransposeOp | BroadcastOp):
        return axes_of(op).moved(cleared_outside(op.x, fill))
    if isinstance(op, CastOp) and fill == 0:
        return cleared_outside(op.x, fill)
    if not isinstance(op, MapOp):
        return ()
    if op.fn.data == "multiply" and fill == 0 and (first := cleared_outside(op.inputs[0], fill)):
        return tuple(each for each in cleared_outside(op.inputs[1], fill) if each in first)
    if (mask := mask_of(op)) and not mask.is_hint and uniform_value(op.inputs[2]) == fill:
        return mask.extent, *cleared_outside(op.inputs[1], fill)
    return ()


def _mask(condition: Value) -> Mask | None:
    op = condition.owner
    if isinstance(op, ReshapeOp | TransposeOp | BroadcastOp):
        mask = _mask(op.x)
        moved = axes_of(op).moved([mask.extent]) if mask else ()
        return mask._replace(extent=moved[0]) if mask and moved else None
    if not (isinstance(op, MapOp) and op.fn.data in (IN_EXTENT, IS_NEEDED)):
        return None
    positions, count = op.inputs
    while isinstance(view := count.owner, ReshapeOp | BroadcastOp):
        count = view.source
    while isinstance(positions.owner, ReshapeOp):
        positions = positions.owner.x
    if count.type.size != 1 or op.type.size == 1 or not isinstance(positions.owner, IotaOp):
        return None
    return Mask(Extent(count, 1, op.type.size), op.fn.data == IS_NEEDED)
