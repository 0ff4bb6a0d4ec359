"""The ops that can fail a call."""

from __future__ import annotations

from xdsl.irdl import (
    irdl_op_definition,
    prop_def,
    result_def,
    traits_def,
)
from xdsl.traits import (
    MemoryWriteEffect,
)

from mlgraph.dialects.attributes import Int, Text
from mlgraph.dialects.base import Op, operand_of
from mlgraph.dialects.types import TensorType, Value


@irdl_op_definition
class AssertOp(Op):
    """Fails the call with `message` unless every element of the operand is true.

    1. The operand is `bool`.
    """

    name = "mlg_tensor.assert"
    traits = traits_def(MemoryWriteEffect())
    condition = operand_of(TensorType)
    message = prop_def(Text)

    def __init__(self, condition: Value, message: str) -> None:
        self.define([condition], message=Text(message))

    def verify_(self) -> None:
        self.require(self.condition.type.dtype == "bool", "the condition must be bool")


@irdl_op_definition
class CheckIndexOp(Op):
    """Fails the call unless every index lies in `range(low, size)`. Negative ones have `size` added.

    In `message`, `{}` stands for the offending index.

    1. The operand and the result are `i64`, of one shape. `size` is not negative, and `low` is 0 or `-size`.
    """

    name = "mlg_tensor.check_index"
    traits = traits_def(MemoryWriteEffect())
    indices = operand_of(TensorType)
    low = prop_def(Int)
    size = prop_def(Int)
    message = prop_def(Text)
    result = result_def(TensorType)

    def __init__(self, indices: Value, low: int, size: int, message: str) -> None:
        self.define([indices], [indices.type], low=Int(low), size=Int(size), message=Text(message))

    def verify_(self) -> None:
        self.require(self.indices.type.dtype == "i64", "the indices must be i64")
        self.require(self.indices.type == self.value.type, "the result must have the operand's type")
        self.require(0 <= self.size.data < 2**63, "the size must be an i64, and not negative")
        self.require(self.low.data in (0, -self.size.data), "low must be 0 or -size")
