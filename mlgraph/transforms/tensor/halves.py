"""Makes what accumulates in half precision an `f32` op between casts.

    %y = contract(%a, %b) : bf16        =>      %y = cast(contract(cast(%a, f32), cast(%b, f32)), bf16)

So no schedule sums in a half type. Fusion never stores a widened tensor, so each kernel still reads the
halves, and converts them in registers. For that a widening cast is moved behind any view of it.
"""

from __future__ import annotations

from mlgraph.core.elements import is_half
from mlgraph.dialects.tensor import (
    ArgReduceOp,
    CastOp,
    ContractOp,
    ConvolutionOp,
    CumsumOp,
    GatherOp,
    ReduceOp,
    ReshapeOp,
    ScanOp,
    ScatterOp,
    SliceOp,
    SparseProductOp,
    TransposeOp,
    WindowOp,
)
from mlgraph.dialects.tensor.ops import Primitive, half_behind
from mlgraph.dialects.types import Value
from mlgraph.transforms.tensor.affine import are_distinct
from mlgraph.transforms.tensor.repeats import last_repeats
from mlgraph.transforms.tensor.rewriter import Rewriter, Rule

FEW_UPDATES = 1 / 4  # of a scatter's result. Then only the rows that they meet are widened


def compute_in_f32(rewriter: Rewriter, op: Primitive) -> Value | None:
    if not any(is_half(each.type.dtype) for each in op.inputs):
        return None
    operands = list(map(rewriter.widened, op.inputs))
    dtype = op.type.dtype
    return rewriter.cast(rewriter.retyped(op, operands, "f32" if is_half(dtype) else dtype), dtype)


def _scatter_in_f32(rewriter: Rewriter, op: ScatterOp) -> Value | None:
    axis, shape, dtype = op.axis.data, op.type.shape, op.type.dtype
    if op.kind.data != "sum" or not is_half(dtype) or are_distinct(op.indices, shape[axis]):
        return None
    if op.updates.type.size >= FEW_UPDATES * op.type.size:
        return compute_in_f32(rewriter, op)
    # All the repeats of an index are summed at the last one, and each then stores that total.
    indices = rewriter.reshape(op.indices, [op.indices.type.size])
    _, last = last_repeats(rewriter, indices, shape[axis])
    old = rewriter.cast(rewriter.add(GatherOp(op.x, indices, axis)), "f32")
    updates = rewriter.cast(rewriter.reshape(op.updates, old.type.shape), "f32")
    totals = rewriter.add(GatherOp(rewriter.add(ScatterOp(old, last, updates, axis, "sum")), last, axis))
    return rewriter.add(ScatterOp(op.x, indices, rewriter.cast(totals, dtype), axis, "set"))


def _widen_after_view(rewriter: Rewriter, op: Primitive) -> Value | None:
    if (half := half_behind(op.inputs[0])) is None:
        return None
    return rewriter.cast(rewriter.retyped(op, [half, *op.inputs[1:]], half.type.dtype), "f32")


def cast_the_half(rewriter: Rewriter, op: CastOp) -> Value | None:
    half = half_behind(op.x)
    return None if half is None else rewriter.cast(half, op.type.dtype)


RULES = (
    Rule(None, (ReshapeOp, TransposeOp, SliceOp, WindowOp, GatherOp), _widen_after_view),
    Rule(None, (CastOp,), cast_the_half),
    Rule(
        None,
        (ContractOp, ConvolutionOp, SparseProductOp, ReduceOp, ArgReduceOp, ScanOp, CumsumOp),
        compute_in_f32,
    ),
    Rule(None, (ScatterOp,), _scatter_in_f32),
)
