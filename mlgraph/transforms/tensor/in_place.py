"""Which operands an op would like to overwrite, as far as that shows before bufferization."""

from __future__ import annotations

from mlgraph.dialects.base import Op
from mlgraph.dialects.tensor import CallOp, ScatterOp, UpdateOp
from mlgraph.dialects.tensor.control import Loop
from mlgraph.dialects.tensor.movement import without_reshapes
from mlgraph.dialects.types import Value


def overwritten_by(op: Op) -> list[Value]:
    if isinstance(op, UpdateOp | ScatterOp):
        return [without_reshapes(op.x)]
    if isinstance(op, Loop):
        return list(map(without_reshapes, op.initial))
    if isinstance(op, CallOp):  # any operand that could come back as a result
        types = {result.type for result in op.results}
        return [without_reshapes(each) for each in op.inputs if each.type in types]
    return []
