"""What each root says of the part of its work that run-time sizes leave, and so what its kernel may skip."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from math import prod
from typing import NamedTuple

from mlgraph.dialects.base import Op
from mlgraph.dialects.elementwise import REDUCTIONS
from mlgraph.dialects.index import Index
from mlgraph.dialects.tensor import (
    ArgReduceOp,
    AssertOp,
    BroadcastOp,
    CastOp,
    CheckIndexOp,
    ContractOp,
    ConvolutionOp,
    MapOp,
    ReduceOp,
    ReshapeOp,
    Scan,
    ScatterOp,
    SliceOp,
    TransposeOp,
)
from mlgraph.dialects.tensor.ops import uniform_value
from mlgraph.dialects.tensor.padding import Extent, is_padding_mask, mask_of
from mlgraph.dialects.types import Value
from mlgraph.transforms.kernel.views import Position, in_source


class Condition(NamedTuple):
    """A coordinate lies below a run-time size."""

    size: Value
    coordinate: Index


def conditions_at(extents: Iterable[Extent], position: Index) -> list[Condition]:
    return [Condition(each.size, _coordinate(each, position)) for each in extents]


def _coordinate(extent: Extent, position: Index) -> Index:
    if isinstance(position, Position):  # whose own coordinates need no division
        for axis, size in enumerate(position.shape):
            if (prod(position.shape[axis + 1 :]), size) == extent[1:]:
                return position.point[axis]
    return extent.coordinate(position)


def shared(groups: Iterable[list[Condition]]) -> list[Condition]:
    first, *others = list(groups) or [[]]
    return [each for each in dict.fromkeys(first) if all(each in other for other in others)]


def idle_terms(op: Op, number: int, position: Index) -> list[Condition]:
    """Outside of these, an element of the operand is cleared to a number that changes nothing."""
    x = op.inputs[number]
    if isinstance(op, ContractOp | ConvolutionOp | CheckIndexOp):
        return list(_cleared_to(0, x, position)) if not isinstance(op, CheckIndexOp) or op.size.data else []
    if isinstance(op, ReduceOp | ArgReduceOp | Scan | ScatterOp):
        kind = op.reduction if isinstance(op, Scan) else op.kind.data
        return (
            [] if kind == "set" else list(_cleared_to(REDUCTIONS[kind].identity(x.type.dtype), x, position))
        )
    return list(_cleared_to(True, x, position)) if isinstance(op, AssertOp) else []


def _cleared_to(number: object, value: Value, position: Index) -> Iterator[Condition]:
    op = value.owner
    if isinstance(op, ReshapeOp | TransposeOp | BroadcastOp) or (
        isinstance(op, SliceOp) and not op.axes.data
    ):
        yield from _cleared_to(number, op.x, in_source(op, position, lambda *_: Index()))
    elif isinstance(op, CastOp):
        yield from _cleared_to(number, op.x, position)
    elif isinstance(op, MapOp) and is_padding_mask(op) and uniform_value(op.inputs[2]) == number:
        mask = mask_of(op)
        assert mask is not None
        yield from conditions_at([mask.extent], position)
        yield from _cleared_to(number, op.inputs[1], position)
    elif isinstance(op, MapOp) and op.fn.data == "multiply" and number == 0:  # a narrow product, written out
        yield from shared(list(_cleared_to(0, each, position)) for each in op.inputs)
