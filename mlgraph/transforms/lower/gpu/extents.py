"""What a GPU's schedules leave out of a kernel with run-time sizes. Grids stay those of the bounds.

A vector, a tile or a k-block is skipped only if all of it is padding, and the body keeps its masks for the
rest. Such a part is an index with `any_of` in it:

    thread.needs(block, {row: top + any_of(64), column: first + any_of(64)})

The answer depends on nothing but that index, so it is the same in all threads that ask about one part. Those
of a block may therefore skip their barriers together.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TypeAlias

from mlgraph.dialects.index import Index, Quotient, Symbol, Variable
from mlgraph.dialects.kernel import InsideOp
from mlgraph.dialects.types import Scalar
from mlgraph.transforms.kernel.builder import KernelBuilder

Part: TypeAlias = Mapping[Variable, Index]


def any_of(count: int) -> Index:
    """An offset that stands for all in a range."""
    return Index.of(Symbol(count))


def offsets_in(*indices: Index) -> list[Symbol]:
    variables: list[Variable] = []
    for each in indices:
        each.freeze(variables)
    return [each for each in variables if isinstance(each, Symbol)]


def may_be_inside(builder: KernelBuilder, size: Scalar, coordinate: Index) -> Scalar:
    """False only if the coordinate is below the size at no offset.

    It is least where the part starts, unless it wraps round on the way, as `T` does in `[B * T]`.
    """
    offsets = offsets_in(coordinate)
    first, last = dict.fromkeys(offsets, Index()), {x: Index(x.type.size - 1) for x in offsets}
    answer = builder.add(InsideOp(size, *coordinate.substitute(first).undivided()))
    for term in dict.fromkeys(_falling_terms(coordinate)):
        if offsets_in(term):
            ends = (builder.evaluate(term.substitute(each)) for each in (first, last))
            answer = builder.apply("or", answer, builder.apply("not_equal", *ends))
    return answer


def _falling_terms(index: Index) -> Iterator[Index]:
    """While these stay as they are, the index grows with each of its variables."""
    for atom, factor in index.terms.items():
        if factor < 0:
            yield Index(0, {atom: 1})
        if isinstance(atom, Quotient):
            yield from _falling_terms(atom.numerator)
