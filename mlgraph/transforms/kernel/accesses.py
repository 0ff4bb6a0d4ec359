"""Where a kernel reads and writes, and the loop nest that suits those places."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from math import gcd

from xdsl.ir import Block

from mlgraph.dialects.base import nested_ops
from mlgraph.dialects.index import Index, Symbol, Variable, flatten
from mlgraph.dialects.kernel import (
    EvaluateOp,
    Indexed,
    LoadOp,
    LocalOp,
    StoreOp,
)


def accesses(block: Block) -> list[LoadOp | StoreOp]:
    """The loads and stores of the kernel's own buffers."""
    return [
        op
        for op in nested_ops(block)
        if isinstance(op, LoadOp | StoreOp) and not isinstance(op.buffer.owner, LocalOp)
    ]


def index_in_full(op: Indexed) -> Index:
    """An op's index, with each variable that merely names an expression replaced by it."""
    owners = [each.owner for each in op.inputs[op.LEADING :]]
    named = {each.value: index_in_full(each) for each in owners if isinstance(each, EvaluateOp)}
    return op.index.substitute(named) if named else op.index


def split_dimension(
    variable: Variable, block: Block, known: dict[Variable, Index] | None = None
) -> list[Symbol]:
    """Cut a flat index into the fewest nested ones that take the divisions out of a block's indices."""
    return split_for(
        variable, (op.index.substitute(known or {}) for op in nested_ops(block) if isinstance(op, Indexed))
    )


def split_for(variable: Variable, given: Iterable[Index]) -> list[Symbol]:
    indices = {index for index in given if any(index.quotients())}
    dimensions = [Symbol(variable.type.size)]
    indices = {index.substitute({variable: Index.of(dimensions[0])}) for index in indices}
    while cuts := [
        (
            any(numerator.quotients()),
            number,
            cut,
        )  # the innermost divisions first, since they may undo the rest
        for index in indices
        for numerator, divisor in index.quotients()
        for number, dimension in enumerate(dimensions)
        if 1 < (cut := divisor // gcd(divisor, numerator.terms.get(dimension, divisor))) < dimension.type.size
        and dimension.type.size % cut == 0
    ]:
        _, number, cut = min(cuts)
        whole = dimensions[number]
        dimensions[number : number + 1] = outer, inner = Symbol(whole.type.size // cut), Symbol(cut)
        indices = {index.substitute({whole: Index.of(outer) * cut + Index.of(inner)}) for index in indices}
    return dimensions


def joined(dimensions: Sequence[Symbol], coordinates: Sequence[Index] | None = None) -> Index:
    """The flat index that `split_dimension` cut, at some coordinates or at the symbols themselves."""
    return flatten(
        coordinates or [Index.of(each) for each in dimensions], [each.type.size for each in dimensions]
    )
