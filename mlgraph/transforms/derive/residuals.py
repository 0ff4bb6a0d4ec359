"""Decides what a backward block saves from its forward block, and what it computes again.

A saved value costs memory, and in a loop it does so for every iteration. Say that the backward block reads
`h = tanh(x @ w)` and `h * h`. Then `h` is saved, and the square is computed again from it.

The forward values that the backward block reads are taken in program order. One is computed again if

1. its op is a constant, or only rearranges an operand that is no larger; or
2. at most `RECOMPUTE_DEPTH` cheap ops in a row give it from values at hand. Those are the values from
   outside the block, the free ones, those decided earlier, any of a sixteenth of its size or less, and any
   widened half that is no larger, since it is the half that is then saved. On the way from one, an
   elementary function counts as cheap.

A small slice is saved all the same, if taking it again could make a loop keep the whole tensor.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping

from xdsl.ir import Block, Operation

from mlgraph.dialects.base import Op, arguments_of, block_of, captures, clone, erase, ops_of
from mlgraph.dialects.elementwise import COSTLY, MODERATE
from mlgraph.dialects.locations import in_gradient
from mlgraph.dialects.tensor import (
    BroadcastOp,
    CastOp,
    ConstantOp,
    EmptyOp,
    GatherOp,
    IdentityOp,
    IotaOp,
    MapOp,
    PadOp,
    ReshapeOp,
    SliceOp,
    TransposeOp,
    WindowOp,
)
from mlgraph.dialects.tensor.control import Loop
from mlgraph.dialects.tensor.movement import without_reshapes
from mlgraph.dialects.tensor.ops import Primitive, half_behind
from mlgraph.dialects.tensor.padding import is_padding_mask
from mlgraph.dialects.types import AnyValue, Value

# Their operands are never larger than their results, so it is the operands that are saved.
_NEVER_SAVED = (ConstantOp, IotaOp, EmptyOp, IdentityOp, ReshapeOp, TransposeOp, BroadcastOp, WindowOp, PadOp)
RECOMPUTE_DEPTH = 8
MOST_HANDED_ON = 128  # values that a block may save, besides 16 for each operand in it


class Residuals:
    """The backward block is built using the forward block's values directly. This then parts the two."""

    def __init__(self, forward: Block, backward: Block, free: Collection[Value] = ()) -> None:
        """`free` holds the forward values that the backward block can have at no cost."""
        self._forward, self._backward, self._free = forward, backward, set(free)
        self.needed: list[Value] = []  # from the forward block: free ones, and those to save
        self._recomputed: list[Op] = []
        self._decided: set[Value] = set()
        remove_unused(backward)
        used = set(captures([backward]))
        # In program order, so that a value saved for its own sake also serves those computed from it.
        for value in (*arguments_of(forward), *(result for op in ops_of(forward) for result in op.results)):
            if value in used:
                self._save_or_recompute(value)

    @property
    def saved(self) -> list[Value]:
        return [value for value in self.needed if value not in self._free]

    @property
    def outgrow_their_block(self) -> bool:
        """Each level of calls hands on all that its callees save, so the count can double with each level."""
        operands = sum(len(op.operands) for op in self._forward.walk())
        return len(self.saved) > MOST_HANDED_ON + 16 * operands

    def connect(self, substitutes: Mapping[Value, Value], before: Operation) -> None:
        """Give the backward block its own value for each needed one, ahead of its op `before`."""
        values: dict[AnyValue, AnyValue] = dict(substitutes)
        for op in self._recomputed:
            copy = clone(op, values)
            copy.location = in_gradient(op.location)
            self._backward.insert_op_before(copy, before)
        for user in self._backward.walk():
            if any(operand in values for operand in user.operands):
                user.operands = [values.get(operand, operand) for operand in user.operands]

    def _save_or_recompute(self, value: Value) -> None:
        if value in self._decided or block_of(value) is not self._forward:
            return
        op = value.owner
        if value not in self._free and (
            _is_never_saved(op) or self._is_at_hand(value, RECOMPUTE_DEPTH, value.type.bytes)
        ):
            assert isinstance(op, Op)
            for operand in op.inputs:
                self._save_or_recompute(operand)
            self._recomputed.append(op)
        else:
            self.needed.append(value)
        self._decided.add(value)

    def _is_at_hand(self, value: Value, depth: int, at_stake: int) -> bool:
        """Whether cheap ops give the value from what the backward block has anyway, or from fewer bytes."""
        if 0 < value.type.bytes <= (at_stake if half_behind(value) else at_stake // 16):
            return True
        if value in self._decided or value in self._free or block_of(value) is not self._forward:
            return True
        op = value.owner
        if isinstance(op, SliceOp | GatherOp) and self._would_keep_whole(op):
            return False
        cheap = (
            op.function.cost <= (COSTLY if _is_made_of_halves(value) else MODERATE)
            if isinstance(op, MapOp)
            else isinstance(op, CastOp | SliceOp | GatherOp)
        )
        cheap = cheap and not is_padding_mask(op)
        if not isinstance(op, Op) or not depth or not (cheap or _is_never_saved(op)):
            return False
        return all(self._is_at_hand(operand, depth - cheap, at_stake) for operand in op.inputs)

    def _would_keep_whole(self, part: SliceOp | GatherOp) -> bool:
        """Whether taking a small part again could make some loop save all of a tensor in each iteration."""
        whole = without_reshapes(part.x)
        if 4 * part.type.size > whole.type.size or whole in self._decided:
            return False
        home = block_of(whole)
        while home and not isinstance(home.parent_op(), Loop):
            home = home.parent_block()
        return home is not None or not isinstance(self._forward.parent_op(), Loop)


def _is_never_saved(op: object) -> bool:
    """To save a tensor with its padding cleared would take the time of its bounds."""
    return isinstance(op, _NEVER_SAVED) or is_padding_mask(op)


def _is_made_of_halves(value: Value, depth: int = 4) -> bool:
    """Whether it is elementwise work in f32 on a widened half, as inside an activation."""
    op = value.owner
    if isinstance(op, MapOp) and value.type.dtype == "f32" and depth:
        return any(_is_made_of_halves(operand, depth - 1) for operand in op.inputs)
    return half_behind(value) is not None


def remove_unused(block: Block) -> None:
    """The rules compute derivatives for operands that have no gradient, and those must not be saved for."""
    for op in reversed(ops_of(block)):
        if isinstance(op, Primitive) and not op.value.uses:
            erase(op)
