"""Rewrites of loops and branches."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from xdsl.ir import Block

from mlgraph.dialects.base import Op, block_of, ops_of
from mlgraph.dialects.tensor import (
    BroadcastOp,
    CompositeOp,
    ContractOp,
    ConvolutionOp,
    ForOp,
    IdentityOp,
    IfOp,
    SparseProductOp,
    WhileOp,
    YieldOp,
)
from mlgraph.dialects.tensor.aliases import may_not_run
from mlgraph.dialects.tensor.control import Loop, yielded
from mlgraph.dialects.tensor.ops import Primitive, is_argsort, uniform_value
from mlgraph.dialects.tensor.traits import is_unique
from mlgraph.dialects.types import Value
from mlgraph.transforms.base import insert_like, move_before
from mlgraph.transforms.tensor.rewriter import Rewriter, Rule
from mlgraph.transforms.tensor.simplify.contractions import feeds_contraction


def resolve_branch(rewriter: Rewriter, op: IfOp) -> Sequence[Value] | None:
    known = uniform_value(op.condition)
    if known is not None:
        block = op.blocks[0 if known else 1]
        for each in ops_of(block)[:-1]:
            _move_out(rewriter, each, op)
        return yielded(block)
    for result, first, second in zip(op.results, *map(yielded, op.blocks)):
        if first is second:
            result.replace_all_uses_with(first)
        elif first.type == op.condition.type and (uniform_value(first), uniform_value(second)) == (1, 0):
            result.replace_all_uses_with(op.condition)  # such as whether a `break` was taken
    return None


def forward_unchanged_carries(rewriter: Rewriter, op: Loop) -> None:
    """The carries that this leaves unused go with the dead code."""
    for initial, argument, final, result in zip(op.initial, op.carried, yielded(op.block), op.results):
        if final is argument or final is initial:
            argument.replace_all_uses_with(initial)
            result.replace_all_uses_with(initial)


def hoist_invariants(rewriter: Rewriter, op: Loop, has_gradients: bool = False) -> None:
    is_speculative = has_gradients and may_not_run(op)
    body = guard.then.block if isinstance(op, ForOp) and (guard := op.guard) else op.block
    for each in ops_of(body):
        if isinstance(each, BroadcastOp) and feeds_contraction(each.value):
            continue  # or the loop would carry its gradient at the size of all the product's terms
        if is_speculative and isinstance(each, CompositeOp) and not is_argsort(each):
            continue  # its gradient might not stay zero
        if _is_outside(each.inputs, (body, op.block)) and _is_harmless(each):
            if is_speculative and isinstance(each, ContractOp | ConvolutionOp | SparseProductOp):
                _mark_speculated(rewriter, each, op)
                continue
            if each.inputs:
                rewriter.note("hoist-invariants", each)
            _move_out(rewriter, each, op)


def _mark_speculated(rewriter: Rewriter, product: Primitive, loop: Loop) -> None:
    insert_like(mark := IdentityOp(product.value, "speculated"), loop)
    product.value.replace_uses_with_if(mark.value, lambda use: use.operation is not mark)
    _move_out(rewriter, product, mark)


def _is_harmless(op: Op) -> bool:
    """Whether an op may run although its loop would not have: it cannot fail, and it always ends."""
    if isinstance(op, CompositeOp):
        return all(isinstance(each, Primitive | YieldOp) for each in op.ops_run())
    return isinstance(op, Primitive) and not is_unique(op)


def _is_outside(values: Sequence[Value], blocks: Sequence[Block]) -> bool:
    return all(block_of(value) not in blocks for value in values)


def _move_out(rewriter: Rewriter, op: Op, parent: Op) -> None:
    move_before(op, parent)
    rewriter.visit(op)


def rules(has_gradients: bool) -> tuple[Rule, ...]:
    return (
        Rule("simplify-control", (IfOp,), resolve_branch),
        Rule("simplify-control", (ForOp, WhileOp), forward_unchanged_carries),
        Rule("hoist-invariants", (ForOp, WhileOp), partial(hoist_invariants, has_gradients=has_gradients)),
    )
