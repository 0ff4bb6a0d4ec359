"""Finds attention in a program, and gives it a name, so that its scores need never be stored.

    z = scale(q @ k.T)                      o, m, l = attention(q, k, v)
    e = exp(z - max(z))             =>      y = o * (exp(m - m) / l)
    y = (e / sum(e)) @ v

The composite gives the maximum `m` of the logits, and both the sum `l` and the product `o` of `exp(z - m)`.
Whatever the program does to all the weights of a query alike is done to `o` and `l` afterwards, as it was
written. So there is one rule for every spelling of a softmax, and each keeps its own NaNs and zeros.

`matching` reads the program, `halves` widens it to `f32`, `composites` builds the op with its gradient, and
`elementwise` the functions inside it. `operands` picks what it stores of masks and biases, once `arguments`
and `diagonals` have made that small. The schedules are in `implement/attention`.
"""

from __future__ import annotations

from functools import partial
from typing import ClassVar

from xdsl.dialects.builtin import ModuleOp

from mlgraph.core.elements import is_float
from mlgraph.dialects.base import Op, replace
from mlgraph.dialects.elementwise import IN_EXTENT, IS_NEEDED
from mlgraph.dialects.module import all_ops, entry_of, functions_of, keep_used_functions
from mlgraph.dialects.tensor import Builder, ContractOp, GatherOp, IdentityOp, TensorType
from mlgraph.dialects.tensor.derivatives import Derivative
from mlgraph.dialects.tensor.padding import Extents
from mlgraph.dialects.types import Value
from mlgraph.transforms.attention.arguments import calls_among, recompute_arguments
from mlgraph.transforms.attention.composites import Composites
from mlgraph.transforms.attention.diagonals import read_by_diagonals
from mlgraph.transforms.attention.halves import half_of_weights, narrowest, widen
from mlgraph.transforms.attention.matching import Match, Refusal, Scores, keys_after, match_attention, name_of
from mlgraph.transforms.attention.operands import is_large, operands_of
from mlgraph.transforms.attention.padding import mask_padding, padding_of, with_masks
from mlgraph.transforms.base import Pass, Run, move_before
from mlgraph.transforms.tensor.dead_code import remove_dead_code
from mlgraph.transforms.tensor.shifts import shift_for

# Tiles pay from so many keys, if there are so many scores in all. Fewer stay in the cache as they are.
WORTHWHILE = ((64, 1 << 22), (256, 1 << 19), (2048, 1 << 13))


class FindAttention(Pass):
    """Turns a product, a softmax and a second product into an `attention` composite, if they are large."""

    name = "mlg-find-attention"
    accepts = ("tensor",)
    switches: ClassVar[dict[str, str]] = {
        "fuse-attention": "compute attention a block at a time, without storing its scores",
        "skip-blocks": "leave out the blocks of attention's scores that a mask empties",
    }

    def run(self, module: ModuleOp, run: Run) -> None:
        if not run.allows("fuse-attention"):
            return
        ops, entry, functions = list(all_ops(module)), entry_of(module), functions_of(module)
        has_derivatives, count = any(isinstance(op, Derivative) for op in ops), len(functions)
        calls = calls_among(ops)
        for op in ops:
            if not (isinstance(op, ContractOp) and op.parent and (keys := _keys_of(op))):
                continue
            try:
                match = match_attention(op, keys, has_derivatives)
                _require_gain(match)
                padding_of(match)  # which may refuse, before anything is changed
                half = half_of_weights(match)
                if widened := widen(match):
                    op, match = widened, match_attention(widened, keys, has_derivatives)
                for shrink in (partial(recompute_arguments, calls=calls), read_by_diagonals):
                    if shrink(match.tensors, match.frame):
                        match = match_attention(op, keys, has_derivatives)
                extents = padding_of(match)
            except Refusal as refusal:
                run.remark("unfused", "attention", op, str(refusal))
            else:
                run.remark("rewrite", "fuse-attention", op)
                _remark_on_operands(match, run)
                mask_padding(match, extents)
                _rewrite(match, extents, Composites(match, functions, half), has_derivatives)
        if len(functions) > count:
            keep_used_functions(module, entry, functions)
            remove_dead_code(module)


def is_worthwhile(scores: int, keys: int, width: int) -> bool:
    """Wide heads need more keys, since their time goes to the products, which the gradient repeats."""
    is_large = any(keys >= fewest and scores >= total for fewest, total in WORTHWHILE)
    return is_large and keys >= width * max(1, width // 64)


def _keys_of(op: ContractOp) -> int | None:
    return keys_after(op) if is_float(op.type.dtype) and min(op.sizes) > 0 else None


def _require_gain(match: Match) -> None:
    keys, scores = match.frame[2], match.first.type.size
    width = max(match.first.sizes[3], match.second.type.size * keys // scores)
    if not match.second.type.size or not is_worthwhile(scores, keys, width):
        raise Refusal(f"its {scores:,} scores over {keys:,} keys cost little to store")


def _remark_on_operands(match: Match, run: Run) -> None:
    _, queries, keys = match.frame
    for value in operands_of(match.tensors, match.frame):
        op, has_all_pairs = value.owner, is_large(value, match.frame) and value.type.size >= queries * keys
        if has_all_pairs and isinstance(op, Op) and op.inputs:
            why = f"'{name_of(op)}' makes {value.type.short()}, which is stored whole"
            run.remark("unfused", "attention's mask or bias", op, why)


def _rewrite(match: Match, extents: Extents, composites: Composites, has_derivatives: bool) -> None:
    """The composite stands where the last reader did. What needs the results of the others follows it."""
    *earlier, last = match.work
    builder = Builder.replacing(last)
    builder.location = match.first.location
    q, k, v = _operands(builder, match)
    masked = partial(with_masks, builder, match, extents)
    # A schedule leaves the gradients of padding unwritten, and a query with no weights has one of NaN.
    clearing = [IN_EXTENT] if has_derivatives else []
    q, k, v = masked(q, clearing), masked(k, clearing, of_keys=True), masked(v, clearing, of_keys=True)
    output, top, *sums = builder.insert(composites.attention(q, k, v, has_derivatives))
    top = builder.add(IdentityOp(top, "stop_gradient"))
    output, sums = masked(output, [*clearing, IS_NEEDED]), [masked(each, [IS_NEEDED]) for each in sums]
    for op in earlier:
        move_before(op, last)

    totals = dict(zip(match.totals, [output, *sums]))
    for op, scores in match.readers.items():
        builder = Builder.replacing(op)
        if op in totals:
            result = _rescaled(builder, totals[op], scores, top, sums[0])
        else:
            result = _shifted(builder, top, scores)
        replace(op, [builder.reshape(scores.layout.from_frame(builder, result), op.type.shape)])


def _operands(builder: Builder, match: Match) -> tuple[Value, Value, Value]:
    """Each as `[batch, tokens, width]`, in the type that it is stored in."""
    first, second, (batches, queries, keys) = match.first, match.second, match.frame
    q, k = narrowest(builder, first.left), builder.swap_last(narrowest(builder, first.right))
    q, k = (k, q) if match.keys_are_rows else (q, k)
    own, *_, depth = first.sizes
    q = builder.broadcast(builder.reshape(q, (own, 1, queries, depth)), (own, batches // own, queries, depth))

    v = second.right if match.weights_are_left else builder.swap_last(second.left)
    v = builder.reshape(narrowest(builder, v), (second.sizes[0], *v.type.shape[-2:]))
    layout = match.readers[second].layout
    if (order := layout.batches_among(second.sizes[0])) != list(range(batches)):  # in another order, or fewer
        v = builder.add(GatherOp(v, builder.full(TensorType.of("i64", (batches,)), order), 0))
    return builder.reshape(q, (batches, queries, depth)), builder.reshape(k, (batches, keys, depth)), v


def _shifted(builder: Builder, x: Value, scores: Scores) -> Value:
    for shift in scores.shifts:
        x = builder.map("subtract", x, shift.in_frame(builder))
    return x


def _rescaled(builder: Builder, total: Value, scores: Scores, top: Value, first_sum: Value) -> Value:
    """From a total of the composite's weights, that of the program's."""
    factor = builder.map("exp", _shifted(builder, shift_for(builder, top), scores))
    chosen: Value | None = None  # by all the conditions since the row last could have become NaN
    for kind, operand in scores.steps:
        x = operand.in_frame(builder) if operand else builder.map("multiply", factor, first_sum)
        if kind in ("multiply", "divide"):
            factor, chosen = builder.map(kind, factor, x), None
            continue
        x = builder.map("equal", x, x) if kind == "clear" else builder.map("xor", x, kind == "drop")
        if x.type.shape != factor.type.shape:
            chosen = x if chosen is None else builder.map("and", chosen, x)
            x = builder.reshape(builder.reduce(chosen, "max", [2]), factor.type.shape)
        factor = builder.map("where", x, factor, 0)
        total = builder.map("where", builder.broadcast(x, total.type.shape), total, 0)
    return builder.map("multiply", total, builder.broadcast(factor, total.type.shape))
