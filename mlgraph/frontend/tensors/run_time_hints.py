"""What to do about a run-time value where the compiler must know it."""

from __future__ import annotations

from mlgraph.dialects.types import Value
from mlgraph.frontend.tensors.differences import computed_from

RANK_COUNT = "ranks"  # the name that the result of `ranks()` has in the IR

_RANKS_HINT = (
    "ranks() is a run-time value: for a size, use a const that the job sets, or len(all_gather(0)) in a graph"
)


def hint_for(usual: str, *values: Value) -> str:
    return _RANKS_HINT if any(each.name_hint == RANK_COUNT for each in computed_from(*values)) else usual
