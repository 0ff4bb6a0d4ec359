"""`nonzero`, and subscripts that are bool."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from xdsl.dialects.builtin import UnitAttr

from mlgraph.core.errors import CompileError
from mlgraph.core.messages import Message
from mlgraph.core.sizes import bound_of
from mlgraph.dialects.tensor import EmptyOp, IotaOp, ScatterOp
from mlgraph.dialects.tensor.movement import DISTINCT
from mlgraph.dialects.types import Value
from mlgraph.frontend.tensors.conversion import as_value
from mlgraph.frontend.tensors.function import Function
from mlgraph.frontend.tensors.promotion import own_dtype
from mlgraph.frontend.tensors.sizes import cut_to, may_hold, new_size, size_value
from mlgraph.frontend.tensors.values import Tensor


def nonzero(function: Function, mask: Value) -> list[Value]:
    """For each axis, the positions of the true elements, in row-major order."""
    shape, room = mask.type.shape, bound_of(mask.type.size)
    if not shape:
        raise CompileError("a scalar has no positions", hint="give it an axis, as in mask[None]")
    flags = function.reshape(mask, [mask.type.size])
    ones = function.cast(flags, "i64")
    count = new_size(function, "count", function.reduce(ones, "sum", [0]), room)
    # Each true element goes to its number among them. The false ones go to a first place, which is cut off.
    places = function.map("where", flags, function.scan(ones, "sum", 0), 0)
    start = function.add(EmptyOp(ones.type.shaped((room + 1,))))
    scatter = ScatterOp(start, places, function.add(IotaOp(flags.type.size)), 0, "set")
    scatter.attributes[DISTINCT] = UnitAttr()
    found = function.add(scatter)
    rest, positions = cut_to(function, function.slice_axis(found, 0, 1, room), (count,)), []
    for size in shape[:0:-1]:
        divisor = function.broadcast(size_value(function, size), [count])
        positions.append(function.map("remainder", rest, divisor))
        rest = function.map("floor_divide", rest, divisor)
    return [rest, *reversed(positions)]


def with_masks_as_indices(function: Function, x: Value, items: Sequence[Any]) -> Sequence[Any]:
    """A subscript's items, with the positions of its true elements in the place of each mask."""
    masks = {n: as_value(function, item) for n, item in enumerate(items) if _is_mask(item)}
    if not masks:
        return items
    ranks = [
        len(masks[n].type.shape) if n in masks else int(item not in (None, ...))
        for n, item in enumerate(items)
    ]
    missing = len(x.type.shape) - sum(ranks)
    if missing < 0:
        raise CompileError(Message("too many indices for {}", x.type))
    indices, axis = [], 0
    for number, item in enumerate(items):
        if (mask := masks.get(number)) is None:
            indices.append(item)
        else:
            message = Message("the mask {} does not fit {}, from axis {} on", mask.type, x.type, axis)
            for own, size in zip(mask.type.shape, x.type.shape[axis:]):
                if not may_hold(function, own, "==", size, message):
                    raise CompileError(message)
            indices += map(Tensor, nonzero(function, mask))
        axis += missing if item is ... else ranks[number]
    return indices


def _is_mask(item: Any) -> bool:
    has_axes = bool(item.shape) if isinstance(item, Tensor) else isinstance(item, tuple) and item != ()
    return has_axes and own_dtype(item) == "bool"
