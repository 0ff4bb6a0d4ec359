"""Moves each mask of padding as late as it can go, to the op that needs the zeros.

    transpose(cleared(x)) @ y      =>      cleared(transpose(x)) @ cleared(y)

That op skips them, and fusion never stores a mask. A value between the two might be stored, and its
padding would then have to be filled.
"""

from __future__ import annotations

from collections.abc import Sequence

from mlgraph.core.elements import is_half
from mlgraph.dialects.base import Op, clone, replace
from mlgraph.dialects.elementwise import IN_EXTENT, IS_NEEDED
from mlgraph.dialects.tensor import BroadcastOp, Builder, CastOp, ContractOp, MapOp, ReshapeOp, TransposeOp
from mlgraph.dialects.tensor.ops import uniform_value
from mlgraph.dialects.tensor.padding import Axes, Mask, axes_of, mask_of, masked
from mlgraph.dialects.types import Value


def delay_masks(op: Op) -> None:
    if isinstance(op, ReshapeOp | TransposeOp | BroadcastOp):
        _move_behind(op, 0, axes_of(op), is_any_fill=True)
    elif _keeps_zeros(op):
        _move_behind(op, 0, Axes.of_elements(op.value.type.size))
    elif isinstance(op, ContractOp):
        _mask_both_sides(op)
        _move_behind(op, 0, Axes.of_product(op, 0))


def _keeps_zeros(op: Op) -> bool:
    """A gradient of 0 stays 0. So does the rounded copy of a product's operand, which is stored."""
    if isinstance(op, CastOp):
        return is_half(op.type.dtype)
    return isinstance(op, MapOp) and op.fn.data == "chain"


def _masks_on(value: Value) -> list[tuple[Mask, float, Value]]:
    """From the outermost: each mask, its fill, and what it is applied to."""
    found = []
    while (mask := mask_of(op := value.owner)) and isinstance(op, MapOp):
        if (fill := uniform_value(op.inputs[2])) is None:
            break
        found.append((mask, fill, value := op.inputs[1]))
    return found


def _move_behind(op: Op, number: int, axes: Axes, is_any_fill: bool = False) -> None:
    masks = _masks_on(op.inputs[number])
    is_zero = all(fill == 0 for _, fill, _ in masks)
    if not (is_any_fill or is_zero) or not any(axes.moved([x.extent]) and not x.is_hint for x, _, _ in masks):
        return
    builder, operand = Builder.replacing(op), masks[-1][2]
    late: list[tuple[Mask, float]] = []
    for mask, fill, _ in reversed(masks):
        if moved := axes.moved([mask.extent]):
            late.append((mask._replace(extent=moved[0]), fill))
        elif late and not is_zero:
            return  # the two would change places
        else:
            operand = _masked(builder, operand, [(mask, fill)])
    copy = clone(op, {})
    copy.operands[number] = operand
    replace(op, [_masked(builder, builder.add(copy), late)])


def _masked(builder: Builder, x: Value, masks: Sequence[tuple[Mask, float]]) -> Value:
    for mask, fill in masks:
        x = masked(builder, x, mask.extent, IS_NEEDED if mask.is_hint else IN_EXTENT, fill)
    return x


def _mask_both_sides(op: ContractOp) -> None:
    """Under `vmap` only one side of a product is sure to be cleared along the depth."""
    rank = len(op.type.shape)
    depths = Axes(op.left.type.shape, op.right.type.shape, {rank - 1: rank - 2})
    for side, axes in enumerate((depths, depths.inverse)):
        own, other = (
            [x.extent for x, fill, _ in _masks_on(op.inputs[n]) if not x.is_hint and fill == 0]
            for n in (side, 1 - side)
        )
        for extent in axes.moved(own):
            if extent not in other:
                op.operands[1 - side] = masked(Builder.replacing(op), op.inputs[1 - side], extent)
