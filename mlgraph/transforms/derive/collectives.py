"""The derivatives of collectives, and their batches.

What `grad` differentiates is the sum of every rank's target. So each collective's gradient is its transpose
over all the ranks: a sum for a sum, and `sum_scatter` for `all_gather`. Ties for a maximum share evenly.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from mlgraph.core.collectives import ALL_GATHER, ALL_MAX, ALL_SUM, SUM_SCATTER
from mlgraph.core.errors import CompileError
from mlgraph.dialects.locations import place_of
from mlgraph.dialects.tensor import Builder, CollectiveOp
from mlgraph.dialects.types import Value
from mlgraph.transforms.derive.adjoints import Adjoints
from mlgraph.transforms.derive.reductions import attains
from mlgraph.transforms.derive.rows import Rows

_TRANSPOSES = {ALL_SUM: ALL_SUM, ALL_GATHER: SUM_SCATTER, SUM_SCATTER: ALL_GATHER}


def pull_back_collective(op: CollectiveOp, gradients: Mapping[int, Value], adjoints: Adjoints) -> None:
    wanted = {number: each for number, each in gradients.items() if op.inputs[number] in adjoints.active}
    if not wanted:
        return
    role = _role(op, "gradient", list(wanted))
    if op.kind.data == ALL_MAX:
        tied = [attains(adjoints, op.inputs[number], op.outputs[number]) for number in wanted]
        shares = _sums_over_ties(adjoints, op, list(wanted.values()), tied, role)
        results: Sequence[Value] = [adjoints.map("where", *pair, 0) for pair in zip(tied, shares)]
    else:
        transpose = CollectiveOp(_TRANSPOSES[op.kind.data], list(wanted.values()), op.ranks.data, role)
        results = adjoints.insert(transpose)
    for number, gradient in zip(wanted, results):
        adjoints.accumulate(op.inputs[number], gradient)


def collective_tangents(
    op: CollectiveOp, copy: CollectiveOp, tangents: Mapping[int, Value], builder: Builder
) -> Sequence[Value]:
    """Of the results with these numbers, from those of the operands."""
    role = _role(op, "tangent", list(tangents))
    if op.kind.data != ALL_MAX:
        return builder.insert(CollectiveOp(op.kind.data, list(tangents.values()), op.ranks.data, role))
    tied = [attains(builder, copy.inputs[number], copy.outputs[number]) for number in tangents]
    terms = [builder.map("where", *pair, 0) for pair in zip(tied, tangents.values())]
    return _sums_over_ties(builder, op, terms, tied, role)


def batch_collective(op: CollectiveOp, rows: Rows) -> Sequence[Value]:
    """One exchange serves all the rows."""
    if rows.mask is not None:
        raise CompileError(
            "under vmap, a collective cannot stand in a branch or a loop that only some rows run",
            place_of(op),
            "move it out of the branch, and choose with where(...)",
        )

    def exchanged_axes(x: Value) -> Value:
        return rows.transpose(x, [1, 0, *range(2, len(x.type.shape))])

    kind, varies = op.kind.data, [each in rows.varying for each in op.inputs]
    operands = [
        exchanged_axes(rows.stacked(x)) if own and kind == SUM_SCATTER else rows.copy_of(x)
        for x, own in zip(op.inputs, varies)
    ]
    results = rows.insert(CollectiveOp(kind, operands, op.ranks.data, op.role.data if op.role else ""))
    return [exchanged_axes(x) if own and kind == ALL_GATHER else x for x, own in zip(results, varies)]


def _sums_over_ties(
    builder: Builder, op: CollectiveOp, terms: Sequence[Value], tied: Sequence[Value], role: str
) -> list[Value]:
    """The sum of each term over the ranks, divided by how many of them attain the maximum."""
    wide = list(map(builder.widened, terms))
    flags = [builder.cast(flag, term.type.dtype) for flag, term in zip(tied, wide)]
    sums = builder.insert(CollectiveOp(ALL_SUM, [*wide, *flags], op.ranks.data, role))
    shares = [builder.map("divide", total, count) for total, count in zip(sums, sums[len(terms) :])]
    return [builder.cast(share, term.type.dtype) for share, term in zip(shares, terms)]


def _role(op: CollectiveOp, derivative: str, numbers: Sequence[int]) -> str:
    """Only the same derivatives of collectives that have met may meet. See `pairing`."""
    return f"{derivative} {','.join(map(str, numbers))}" + (f" of {op.role.data}" if op.role else "")
