"""Bounds an index by run-time sizes, so that `x[i]` in `for i in range(len(x))` needs no check."""

from __future__ import annotations

from xdsl.ir import Block

from mlgraph.core.sizes import decided
from mlgraph.dialects.tensor import ForOp, MapOp
from mlgraph.dialects.tensor.ops import uniform_value
from mlgraph.dialects.types import Value
from mlgraph.frontend.tensors.sizes import SizeOp

DEEPEST = 8  # ops between an index and its loop's counter


def is_in_range(index: Value, size: int) -> bool:
    ends = _ends(index, DEEPEST)
    return bool(ends and decided(ends[0], ">=", 0) and decided(ends[1], "<", size))


def _ends(value: Value, depth: int) -> tuple[int, int] | None:
    """The least and the greatest that an i64 scalar can be, each a size."""
    op = value.owner
    if value.type.shape or value.type.dtype != "i64" or not depth:
        return None
    if isinstance(op, SizeOp):
        return op.size.data, op.size.data
    if (number := uniform_value(value)) is not None:
        return number, number
    if isinstance(op, Block) and isinstance(loop := op.parent_op(), ForOp) and value is loop.counter:
        count = _ends(loop.count, depth - 1)
        return (0, count[1] - 1) if count else None
    if not isinstance(op, MapOp) or op.fn.data not in ("add", "subtract", "multiply"):
        return None
    left, right = (_ends(each, depth - 1) for each in op.inputs)
    if not (left and right):
        return None
    if op.fn.data == "add":
        return left[0] + right[0], left[1] + right[1]
    if op.fn.data == "subtract":
        return left[0] - right[1], left[1] - right[0]
    if (factor := uniform_value(op.inputs[1])) is None:
        return None
    return (left[0] * factor, left[1] * factor) if factor >= 0 else (left[1] * factor, left[0] * factor)
