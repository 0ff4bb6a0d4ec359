"""Attention in `f16` or `bf16` becomes attention in `f32`, which reads its operands as they are.

    s = q @ k.T                         s = f32(q) @ f32(k).T
    e = exp(s - max(s))         =>      e = exp(s - max(s))
    y = (e / sum(e)) @ v                y = bf16((e / sum(e)) @ f32(v))

So no sum overflows, and the maximum that the program subtracts is exactly the composite's. A mask or a bias
is still computed in its own type, and is widened where it meets the scores.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from mlgraph.core.elements import is_half
from mlgraph.dialects.base import Op, erase, replace
from mlgraph.dialects.tensor import (
    BroadcastOp,
    Builder,
    CastOp,
    ContractOp,
    IdentityOp,
    MapOp,
    ReduceOp,
    ReshapeOp,
    TransposeOp,
)
from mlgraph.dialects.tensor.movement import View
from mlgraph.dialects.tensor.ops import half_behind, uniform_value
from mlgraph.dialects.tensor.padding import is_padding_mask, without_padding_masks
from mlgraph.dialects.types import Value
from mlgraph.transforms.attention.elementwise import retyped
from mlgraph.transforms.attention.layout import Laid
from mlgraph.transforms.attention.matching import Formula, Match

LARGEST_F16 = 65504
_Widenable = MapOp | CastOp | View | IdentityOp | ReduceOp | ContractOp


def half_of_weights(match: Match) -> str | None:
    """The type to which the program rounds its weights, if the composite's may be rounded to it too.

    Those are not normalised, so they fit the range of `f16` only if a row's largest exponential is 1, and
    nothing multiplies that by too much.
    """
    x = without_padding_masks(match.second.inputs[not match.weights_are_left])
    while not is_half(x.type.dtype) and isinstance(x.owner, CastOp | ReshapeOp | TransposeOp):
        x = without_padding_masks(x.owner.x)
    if x.type.dtype == "f16":
        weights, *summed = (match.readers[op].weights or Formula() for op in match.totals)
        if not match.is_shifted or any(each.op for each in summed) or _largest(weights) > LARGEST_F16:
            return None
    return x.type.dtype if is_half(x.type.dtype) else None


def _largest(weights: Formula) -> float:
    """A bound on the size of the weights, where no exponential exceeds 1."""
    if not isinstance(op := weights.op, MapOp):
        return 1
    (largest,) = (_largest(each) for each in weights.operands if isinstance(each, Formula))
    other = next(each.value for each in weights.operands if isinstance(each, Laid))
    if op.fn.data == "multiply":
        return largest * _largest_element(other)
    if op.fn.data == "divide":
        return largest / abs(divisor) if (divisor := uniform_value(other)) else math.inf
    return largest


def _largest_element(x: Value) -> float:
    if (number := uniform_value(x)) is not None:
        return float(abs(number))
    inner = _largest_element(x.owner.inputs[0]) if isinstance(x.owner, CastOp | View) else math.inf
    return min(inner, {"bool": 1, "f16": LARGEST_F16}.get(x.type.dtype, math.inf))


def widen(match: Match) -> ContractOp | None:
    """Rewrite all that leads from the first product to a reader. Gives that product, if anything changed."""
    wide: dict[Value, Value] = {}  # by the cast that stands for it in the rest of the program
    first, ops = match.first.value, [op for op in _before_readers(match) if _has_halves(op)]
    for op in ops:
        builder, dtype = Builder.replacing(op), op.value.type.dtype
        operands = [wide.get(each) or _in_f32(builder, each) for each in op.inputs]
        new_dtype = "f32" if is_half(dtype) else dtype
        if isinstance(op, CastOp):
            new = builder.cast(operands[0], new_dtype)
        else:
            new = builder.add(retyped(op, operands, new_dtype))
        if (rounded := builder.cast(new, dtype)) is not new:
            wide[rounded] = new
        first = new if op is match.first else first
        replace(op, [rounded])
    for rounded in wide:
        if not rounded.uses and isinstance(rounded.owner, Op):
            erase(rounded.owner)
    assert isinstance(first.owner, ContractOp)
    return first.owner if ops else None


def _before_readers(match: Match) -> Sequence[Op]:
    needed: set[object] = set(match.readers)
    for op in reversed(match.work):
        if op in needed:
            needed.update(each.owner for each in op.inputs)
    return [op for op in (match.first, *match.work) if op in needed]


def _has_halves(op: Op) -> bool:
    return isinstance(op, _Widenable) and any(is_half(each.type.dtype) for each in (*op.inputs, op.value))


def _in_f32(builder: Builder, x: Value) -> Value:
    """A number stays a number, and a broadcast a broadcast, since the matcher looks for those."""
    if not is_half(x.type.dtype):
        return x
    if (number := uniform_value(x)) is not None:
        return builder.full(x.type.typed("f32"), number)
    if isinstance(x.owner, BroadcastOp):
        return builder.broadcast(_in_f32(builder, x.owner.x), x.type.shape)
    return builder.cast(x, "f32")


def narrowest(builder: Builder, x: Value) -> Value:
    """The same numbers in a half type, if they are views of a cast from one."""
    op = x.owner
    if isinstance(op, View) and (source := narrowest(builder, op.source)) is not op.source:
        return builder.add(retyped(op, [source, *op.inputs[1:]], source.type.dtype))
    if isinstance(op, MapOp) and is_padding_mask(op) and uniform_value(op.inputs[2]) == 0:
        source = narrowest(builder, op.inputs[1])
        if source is not op.inputs[1]:
            return builder.map("where", op.inputs[0], source, builder.full(source.type, 0))
    return half_behind(x) or x
