"""Rounds the operands of `f32` products, where the option `precision` lets it and tensor cores gain by it.

    %y = contract(%x, transpose(%w))    =>    %x16 = cast(%x, bf16);  %w16 = cast(%w, bf16)
                                              %y = contract(cast(%x16, f32), cast(transpose(%w16), f32))

That is a product of halves, as `mlg-decompose` writes one. It comes after differentiation, so the gradient's
products are rounded like any other, and nothing else is. Each cast then moves towards the source: out of
loops, across calls, and beneath views, where `w` and `w.T` share one copy. So a producer stores halves, and a
value that is saved only for the gradient's products takes half the memory.

No type holds `tf32`. Its rounding is a part of the product, whose schedule asks `rounding_of`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

from xdsl.dialects.builtin import ModuleOp
from xdsl.rewriter import Rewriter as InPlace

from mlgraph.dialects.base import Op, arguments_of
from mlgraph.dialects.module import Options, all_ops, functions_of
from mlgraph.dialects.tensor import (
    BroadcastOp,
    Builder,
    CallOp,
    CastOp,
    ContractOp,
    ConvolutionOp,
    ForOp,
    FuncOp,
    ReshapeOp,
    TransposeOp,
    WhileOp,
)
from mlgraph.dialects.tensor.builder import is_exact
from mlgraph.dialects.tensor.control import CallLike, yielded
from mlgraph.dialects.tensor.movement import View
from mlgraph.dialects.tensor.ops import half_behind
from mlgraph.dialects.types import Value
from mlgraph.transforms.base import Pass, Run
from mlgraph.transforms.tensor.dead_code import remove_dead_code
from mlgraph.transforms.tensor.halves import cast_the_half
from mlgraph.transforms.tensor.rewriter import Rewriter, Rule
from mlgraph.transforms.tensor.simplify.control import hoist_invariants

SHORTEST_SIDE = 16  # a narrower product waits for memory
LEAST_TERMS = 1 << 17  # a smaller one takes no longer than its launch

_Rearrangement = ReshapeOp | TransposeOp | BroadcastOp


def rounding_of(op: ContractOp | ConvolutionOp, options: Options) -> str | None:
    """The format that a product's operands are to be rounded to, if any."""
    if options.precision == "exact" or not options.target.has_tensor_cores or is_exact(op):
        return None
    if isinstance(op, ContractOp):
        _, rows, columns, depth = op.sizes
    else:
        geometry = op.geometry
        rows, columns, depth = geometry.outputs, geometry.images * geometry.positions, geometry.depth
    left, right = map(_half_under, op.inputs)
    if left and left == right:  # tensor cores take them as they are
        return None
    gains = min(rows, columns, depth) >= SHORTEST_SIDE and op.type.size * depth >= LEAST_TERMS
    return options.precision if gains and (op.type.dtype, op.type.device) == ("f32", "gpu") else None


def _half_under(x: Value) -> str | None:
    while isinstance(x.owner, View):
        x = x.owner.source
    return half.type.dtype if (half := half_behind(x)) else None


def is_only_narrowed(value: Value, dtype: str) -> bool:
    """Whether every reader casts it to a type first, so that it may as well have that type."""
    return all(
        (isinstance(op, CastOp) and op.type.dtype == dtype)
        or (isinstance(op, _Rearrangement) and is_only_narrowed(op.value, dtype))
        for op in (use.operation for use in value.uses)
    )


class RoundOperands(Pass):
    """Under `precision="bf16"`, casts the operands of a GPU's `f32` products and convolutions."""

    name = "mlg-round-operands"
    accepts = ("placed",)

    def run(self, module: ModuleOp, run: Run) -> None:
        if run.options.precision == "exact":
            return
        for op in list(all_ops(module)):
            if isinstance(op, ContractOp | ConvolutionOp) and (format_ := rounding_of(op, run.options)):
                run.remark("rewrite", f"precision={format_}", op)
                if format_ == "bf16":
                    builder = Builder.replacing(op)
                    op.operands = [builder.cast(builder.cast(x, "bf16"), "f32") for x in op.inputs]
        rules = (
            Rule(None, (CastOp,), cast_the_half),
            Rule(None, (CastOp,), _narrow_before_view),
            Rule("hoist-invariants", (ForOp, WhileOp), hoist_invariants),
        )
        has_moved = run.options.precision == "bf16"
        while has_moved:
            Rewriter(rules, run).rewrite_module(module)
            remove_dead_code(module)
            has_moved = _narrow_across_calls(module)


def _narrow_before_view(rewriter: Rewriter, op: CastOp) -> Value | None:
    view = op.x.owner
    if (op.x.type.dtype, op.type.dtype) != ("f32", "bf16") or not isinstance(view, _Rearrangement):
        return None
    return rewriter.retyped(view, [rewriter.cast(view.x, "bf16")], "bf16")


def _narrow_across_calls(module: ModuleOp) -> bool:
    """Give the type `bf16` to each parameter and result that is only read as that. Says whether any was."""
    functions = functions_of(module)
    sites: dict[FuncOp, list[CallLike]] = {}
    for op in all_ops(module):
        if isinstance(op, CallLike):
            sites.setdefault(functions[op.callee.data], []).append(op)
    moves = [
        _narrow_signature(function, calls)
        for function, calls in sites.items()
        if all(isinstance(each, CallOp) for each in calls)
    ]
    return any(moves)


def _narrow_signature(function: FuncOp, calls: Sequence[CallLike]) -> bool:
    block, has_moved = function.block, False
    assert block.last_op is not None
    for number, parameter in enumerate(arguments_of(block)):
        if _can_be_half([parameter]):
            _define_as_half(parameter, Builder(block, block.first_op).like(function))
            for call in calls:
                call.operands[number] = Builder.replacing(call).cast(call.inputs[number], "bf16")
            has_moved = True
    for number, results in enumerate(zip(*(call.outputs for call in calls))):
        if _can_be_half(results):
            end = block.last_op
            returned = yielded(block)[number]
            source = returned.owner if isinstance(returned.owner, Op) else function
            end.operands[number] = Builder(block, end).like(source).cast(returned, "bf16")
            for call, result in zip(calls, results):
                assert call.parent is not None
                _define_as_half(result, Builder(call.parent, call.next_op).like(call))
            has_moved = True
    return has_moved


def _can_be_half(values: Sequence[Value]) -> bool:
    is_read = any(each.uses for each in values)
    return is_read and all(each.type.dtype == "f32" and is_only_narrowed(each, "bf16") for each in values)


def _define_as_half(value: Value, after: Builder) -> None:
    """Its readers get a cast back to `f32`, which cancels with theirs."""
    half = cast(Value, InPlace.replace_value_with_new_type(value, value.type.typed("bf16")))
    wide = after.cast(half, "f32")
    half.replace_uses_with_if(wide, lambda use: use.operation is not wide.owner)
