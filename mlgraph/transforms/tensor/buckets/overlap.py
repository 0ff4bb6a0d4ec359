"""Moves each collective up behind the last costly op that it needs, with the elementwise work between them.

It passes no other collective, so every rank keeps the same order.
"""

from __future__ import annotations

from heapq import heappop, heappush

from xdsl.ir import Block

from mlgraph.dialects.base import Op, ops_of
from mlgraph.dialects.tensor import CastOp, CollectiveOp, ConcatenateOp, ConstantOp, MapOp
from mlgraph.dialects.tensor.movement import View
from mlgraph.transforms.base import move_before
from mlgraph.transforms.tensor.effects import Exchanges

_CHEAP = View | MapOp | CastOp | ConcatenateOp | ConstantOp


def start_early(block: Block, exchanges: Exchanges) -> None:
    ops = ops_of(block)
    unmoved: dict[object, int] = {op: place for place, op in enumerate(ops)}
    previous: Op | None = None  # the last op that exchanges
    settled = -1  # the place in `ops` that it follows, or has
    for op in filter(exchanges.first_in, ops):
        if not isinstance(op, CollectiveOp):
            previous, settled = op, unmoved[op]
            continue
        moving, pending = list[Op](), [-unmoved[op]]  # a heap, with the latest first
        while pending and (place := -heappop(pending)) > settled:
            if (needed := ops[place]) not in unmoved:
                continue
            if needed is not op and not isinstance(needed, _CHEAP):
                previous, settled = needed, place
                break
            moving.append(needed)
            del unmoved[needed]
            for operand in needed.inputs:
                if operand.owner in unmoved:
                    heappush(pending, -unmoved[operand.owner])
        for each in moving:
            block.detach_op(each)
        anchor = previous.next_op if previous else block.first_op
        for each in reversed(moving):
            move_before(each, anchor)
        previous = op
