"""The combiner regions of reductions and scans: how fusion writes them, and how the schedules apply them.

One loop may do several reductions, so its region holds all their combiners side by side:

    do (%sum, %most, %at, %sum', %most', %at') { ... yield(%sum + %sum', %larger, %its_place) }

`combiners_of` takes them apart again, here into a sum of one value and an argmax of two. A schedule can then
give a sum a wider accumulator, and exchange each result between threads through the same small memory.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from xdsl.ir import Block

from mlgraph.core.elements import is_float
from mlgraph.dialects.attributes import Elements
from mlgraph.dialects.base import Op, arguments_of
from mlgraph.dialects.elementwise import REDUCTIONS
from mlgraph.dialects.kernel import (
    ApplyOp,
    Combining,
    LiteralOp,
    LoadOp,
    ReductionOp,
    YieldOp,
    work_in,
    yielded,
)
from mlgraph.dialects.types import Scalar, ScalarType
from mlgraph.transforms.kernel.builder import KernelBuilder

LONGEST_DOT = 1024  # additions into one f32, which is what BLAS libraries allow themselves
LONGEST_SUM = 32  # likewise for any other sum. A pairwise one adds about as many in a row.

Totals = list[Scalar]


class Monoid(NamedTuple):
    """What to write into a combiner region."""

    identities: tuple[Elements, ...]
    combine: Callable[[KernelBuilder, Totals, Totals], Totals]


def reduction_by(kind: str, dtype: str) -> Monoid:
    reduction = REDUCTIONS[kind]
    return Monoid(
        (Elements.of(reduction.identity(dtype), dtype),),
        lambda builder, left, right: [builder.apply(reduction.function, *left, *right)],
    )


def first_extreme(kind: str, dtype: str, position_dtype: str) -> Monoid:
    """Of pairs of a value and its position. A NaN is both extremes, and a tie goes to the earlier."""
    identities = (*reduction_by(kind, dtype).identities, *reduction_by("min", position_dtype).identities)
    return Monoid(identities, partial(_more_extreme, "greater" if kind == "max" else "less"))


def _more_extreme(comparison: str, builder: KernelBuilder, left: Totals, right: Totals) -> Totals:
    def beats(x: Scalar, y: Scalar) -> Scalar:
        exceeds = builder.apply(comparison, x, y)
        return (
            builder.apply("or", exceeds, builder.apply("not_equal", x, x))
            if is_float(x.type.dtype)
            else exceeds
        )

    left_wins, right_wins = beats(left[0], right[0]), beats(right[0], left[0])
    is_earlier = builder.apply("less", right[1], left[1])
    takes_right = builder.apply("where", builder.apply("xor", left_wins, right_wins), right_wins, is_earlier)
    return [builder.apply("where", takes_right, new, old) for old, new in zip(left, right)]


def region_of(*monoids: Monoid) -> tuple[Block, list[Elements]]:
    """The combiner and the identities, for an op that does all of these at once."""
    identities = [identity for each in monoids for identity in each.identities]
    builder = KernelBuilder(Block(arg_types=[ScalarType(each.dtype) for each in identities] * 2))
    arguments = arguments_of(builder.block)
    left, right = arguments[: len(identities)], arguments[len(identities) :]
    totals: Totals = []
    for each in monoids:
        own = slice(len(totals), len(totals) + len(each.identities))
        totals += each.combine(builder, list(left[own]), list(right[own]))
    if totals:
        builder.insert(YieldOp(*totals))
    return builder.block, identities


class Combiner:
    """The part of an op's combiner that gives some of its results, and needs no others."""

    def __init__(self, op: Combining, numbers: Sequence[int], ops: Sequence[Op]) -> None:
        def own(values: Sequence[Scalar]) -> Totals:
            return [values[number] for number in numbers]

        self.terms, self.results = own(op.terms), own(op.outputs)
        self._left, self._right = (
            own(arguments_of(op.combiner)),
            own(arguments_of(op.combiner)[len(op.results) :]),
        )
        self._ops, self._combined = ops, own(yielded(op.combiner))
        self._identities = [op.identities.data[number] for number in numbers]
        self.is_sum = (
            len(numbers) == len(ops) == 1
            and _applies(self._combined[0], "add")
            and set(ops[0].inputs) == {*self._left, *self._right}
        )
        self.factors = _factors(self.terms[0]) if self.is_sum and isinstance(op, ReductionOp) else ()
        self.is_dot = bool(self.factors)

    def running_dtypes(self, additions: int) -> list[str]:
        """An f32 sum runs in f64, and so is as accurate as a pairwise one, unless it is short."""
        is_long_sum = self.is_sum and additions > (LONGEST_DOT if self.is_dot else LONGEST_SUM)
        return ["f64" if is_long_sum and x.type.dtype == "f32" else x.type.dtype for x in self.terms]

    def identities(self, builder: KernelBuilder) -> Totals:
        return [builder.add(LiteralOp(each)) for each in self._identities]

    def combine(self, builder: KernelBuilder, left: Sequence[Scalar], right: Sequence[Scalar]) -> Totals:
        if self.is_sum:  # in any type
            return [builder.apply("add", *left, *right)]
        builder.values.update(zip([*self._left, *self._right], [*left, *right]))
        builder.copy_all(self._ops)
        return [builder.values[each] for each in self._combined]

    def accumulate(self, builder: KernelBuilder, totals: Sequence[Scalar]) -> Totals:
        """The totals with one more step's terms, which the builder has copied."""
        if self.factors and totals[0].type == self.terms[0].type:
            return [builder.apply("fma", *(builder.values[each] for each in self.factors), *totals)]
        terms = [builder.convert(builder.values[x], total.type.dtype) for x, total in zip(self.terms, totals)]
        return self.combine(builder, totals, terms)


def combiners_of(op: Combining) -> list[Combiner]:
    count, ops = len(op.results), work_in(op.combiner)
    # What each value is made from: the numbers of terms, and ops.
    sources: dict[Scalar, set[int | Op]] = {
        x: {number % count} for number, x in enumerate(arguments_of(op.combiner))
    }
    for each in ops:
        sources[each.value] = {each}.union(*(sources[x] for x in each.inputs))
    parts: list[set[int | Op]] = []
    for number, total in enumerate(yielded(op.combiner)):
        part = sources[total] | {number}
        parts = [
            *(each for each in parts if each.isdisjoint(part)),
            part.union(*filter(part.intersection, parts)),
        ]
    return [
        Combiner(op, [number for number in range(count) if number in part], [x for x in ops if x in part])
        for part in parts
    ]


def _applies(value: Scalar, fn: str) -> bool:
    return isinstance(value.owner, ApplyOp) and value.owner.fn.data == fn


def _factors(term: Scalar) -> Sequence[Scalar]:
    """None, unless a sum of these is a dot product. A sum of values that are merely scaled is not."""
    op = term.owner
    if not (isinstance(op, ApplyOp) and op.fn.data == "multiply" and is_float(term.type.dtype)):
        return ()

    def varies(factor: Scalar) -> bool:
        source = factor.owner
        is_fixed = isinstance(source, LiteralOp) or (isinstance(source, LoadOp) and len(source.inputs) == 1)
        return source.parent is op.parent and not is_fixed

    return op.inputs if all(map(varies, op.inputs)) else ()
