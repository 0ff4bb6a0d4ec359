"""The op through which processes exchange tensors."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from xdsl.irdl import irdl_op_definition, opt_prop_def, prop_def, traits_def, var_operand_def, var_result_def
from xdsl.traits import MemoryWriteEffect

from mlgraph.core.collectives import ALL_GATHER, ALL_MAX, KINDS, SUM_SCATTER
from mlgraph.core.elements import Array, is_complex, widened
from mlgraph.dialects.attributes import Int, Ints, Text
from mlgraph.dialects.base import Op
from mlgraph.dialects.tensor.traits import AllocatesResults
from mlgraph.dialects.types import TensorType, Value


@irdl_op_definition
class CollectiveOp(Op):
    """Combines each operand with its counterparts in the other processes, of which there are `ranks` in all.

    `all_sum` and `all_max` reduce element by element, and `all_gather` stacks along a new first axis.
    `sum_scatter` is its transpose: each rank gets its own layer of the sum. Halves are summed in `f32`.

    Every rank must reach the same collectives in the same order, or the call fails on all of them. So the op
    is never merged or removed. Two are the same if they agree in kind, types and `role`, which says how
    derivatives pass through them, or which derivative they are.
    `readiness` orders the operands by when they are expected, with 0 for unknown.
    `mlg-bucket-collectives` leaves one operand, which holds so many `tensors`, and digests the rest as `tag`.

    1. `kind` is one of those four, and `ranks` is positive.
    2. There is a result for each operand, and at least one. No operand is complex, or of unknown size.
    3. The operands of `sum_scatter` have a first axis of `ranks`. No sum is of `bool`.
    4. `readiness` has a number for each operand. `tag` and `tensors` come together, with a single operand.
    """

    name = "mlg_tensor.collective"
    traits = traits_def(MemoryWriteEffect(), AllocatesResults())
    parts = var_operand_def(TensorType)
    combined = var_result_def(TensorType)
    kind = prop_def(Text)
    ranks = prop_def(Int)
    role = opt_prop_def(Text)
    readiness = opt_prop_def(Ints)
    tag = opt_prop_def(Int)
    tensors = opt_prop_def(Int)

    def __init__(self, kind: str, operands: Sequence[Value], ranks: int, role: str = "") -> None:
        self.define(
            operands,
            [_result_type(kind, each.type, ranks) for each in operands],
            kind=Text(kind),
            ranks=Int(ranks),
            role=Text(role) if role else None,
        )

    def evaluate(self, counterparts: Sequence[Array], rank: int) -> Array:
        """One result on one rank, from that operand on each."""
        stack, kind = np.stack(counterparts), self.kind.data
        if kind == ALL_GATHER:
            return stack
        if kind == ALL_MAX:
            return _largest(stack)
        total = np.asarray(widened(stack).sum(axis=0)).astype(stack.dtype)
        return np.asarray(total[rank]) if kind == SUM_SCATTER else total

    def verify_(self) -> None:
        kind, ranks, types = self.kind.data, self.ranks.data, [each.type for each in self.inputs]
        self.require(kind in KINDS, f"the kind must be one of {', '.join(KINDS)}")
        self.require(ranks > 0, "'ranks' must be positive")
        self.require(types, "there must be an operand")
        for each in types:
            self.require(not is_complex(each.dtype), "the operands must be real")
            self.require(each.size >= 0, "the operands' sizes must be known")
            self.require(each.dtype != "bool" or kind in (ALL_MAX, ALL_GATHER), "bools have no sum")
            self.require(kind != SUM_SCATTER or each.shape[:1] == (ranks,), "give a layer for each rank")
        expected = [_result_type(kind, each, ranks) for each in types]
        self.require([each.type for each in self.outputs] == expected, "the results have the wrong types")
        self.require(
            not self.readiness or len(self.readiness.data) == len(types), "give each operand's readiness"
        )
        self.require(
            bool(self.tag) == bool(self.tensors) and (not self.tag or len(types) == 1),
            "a bucket has 'tag', 'tensors' and one operand",
        )


def _largest(stack: Array) -> Array:
    """NumPy's choice between 0 and -0 depends on their order."""
    wide = widened(stack)
    top = wide.max(axis=0)
    if wide.dtype.kind == "f":
        top = np.where((top == 0) & ~np.signbit(wide).all(axis=0), 0, top)
    return np.asarray(top).astype(stack.dtype)


def _result_type(kind: str, operand: TensorType, ranks: int) -> TensorType:
    if kind == ALL_GATHER:
        return operand.shaped((ranks, *operand.shape))
    return operand.shaped(operand.shape[1:]) if kind == SUM_SCATTER else operand
