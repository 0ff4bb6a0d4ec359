"""Cuts a loop where the guards of pads and concatenations change, so that its long parts need none."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import pairwise

from xdsl.ir import Block

from mlgraph.dialects.base import nested_ops
from mlgraph.dialects.index import Index, Symbol, Variable
from mlgraph.dialects.kernel import WithinOp
from mlgraph.transforms.scalars import index_in_full

SHORTEST_SEGMENT = 32  # steps. Over fewer, masking every vector costs less than a ragged end.
MOST_SEGMENTS = 3  # that are long. Each is another copy of the body.


def segments_of(
    block: Block, position: Mapping[Variable, Index], along: Symbol, step: int = 1
) -> list[range]:
    """Parts that cover the whole steps along a dimension, in order."""
    count = along.type.size // step
    cuts = {0, count}
    for op in nested_ops(block):
        if isinstance(op, WithinOp) and set((index := index_in_full(op).substitute(position)).terms) == {
            along
        }:
            factor = index.terms[along]
            for limit in (0, op.size.data):
                gap = limit - index.constant
                change = -(-gap // factor) if factor > 0 else gap // factor + 1
                cuts |= {min(max(each, 0), count) for each in (change // step, -(-change // step))}
    parts = sorted((range(*ends) for ends in pairwise(sorted(cuts))), key=len)
    long = [each for each in parts[-MOST_SEGMENTS:] if len(each) * step >= SHORTEST_SEGMENT]
    kept = {0, count, *(end for each in long for end in (each.start, each.stop))}
    return [range(*ends) for ends in pairwise(sorted(kept))]
