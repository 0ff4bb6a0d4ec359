"""Finds the reductions over small sliding windows, which become straight code with no loop.

They stay fusion roots, unlike other short reductions, so the windows' elements are never stored. Each tap's
place is then a constant, which lets a schedule decide its padding's guards.
"""

from __future__ import annotations

from mlgraph.dialects.tensor import CastOp, MapOp, ReduceOp, WindowOp
from mlgraph.dialects.tensor.movement import View
from mlgraph.dialects.types import Value

MOST_TAPS = 16
DEEPEST = 16  # ops between a window and its reduction


def unrolled_taps(op: ReduceOp) -> int:
    """How many terms each result has, if the op is such a reduction. Otherwise 0."""
    taps = op.x.type.size // op.type.size
    return taps if taps <= MOST_TAPS and reads_windows(op.x) else 0


def reads_windows(value: Value) -> bool:
    values = {value}
    for _ in range(DEEPEST):
        sources = [x.owner for x in values if isinstance(x.owner, View | MapOp | CastOp)]
        if any(isinstance(each, WindowOp) and each.type.shape[each.axis.data + 1] > 1 for each in sources):
            return True
        values = {x for each in sources for x in each.inputs}
    return False
