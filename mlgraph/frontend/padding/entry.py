"""How tensors with run-time sizes pass between the caller and the entry.

Each goes as a vector with room for its bounds, which starts with its true elements in row-major order. An
argument's memory may end behind those, so nothing reads it but one gather that stays among them.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import Any

from xdsl.dialects.builtin import UnitAttr

from mlgraph.core.signature import Formula
from mlgraph.core.sizes import Atom, Size, bound_of, is_static
from mlgraph.dialects.base import add_argument
from mlgraph.dialects.tensor import EmptyOp, GatherOp, ScatterOp
from mlgraph.dialects.tensor.movement import DISTINCT
from mlgraph.dialects.types import Value
from mlgraph.frontend.padding.layouts import (
    Factors,
    Padded,
    joined,
    normal,
    padded_shape,
    plain_layout,
    room_for,
    static_tail,
)
from mlgraph.frontend.padding.padder import Padder


def formula_for(size: int) -> Formula:
    """Of a size in an argument's type, where the only derived atoms are quotients."""

    def of_atom(atom: Atom) -> Formula:
        return ("//", formula_for(atom.operands[0]), formula_for(atom.operands[1])) if atom.fn else atom.name

    def chained(symbol: str, parts: Sequence[Formula]) -> Formula:
        return reduce(lambda left, right: (symbol, left, right), parts)

    if not isinstance(size, Size):
        return size
    if size.atom:
        return of_atom(size.atom)
    return chained("+", [chained("*", [*map(of_atom, x), *[n] * (n != 1 or not x)]) for x, n in size.terms])


def received(b: Padder, argument: Value) -> Padded:
    """Adds the argument to the entry."""
    layout = plain_layout(argument.type.shape)
    if is_static(argument.type.shape):
        return Padded(add_argument(b.block, argument.type), layout)
    factors = joined(layout)
    vector = add_argument(b.block, argument.type.shaped((room_for(factors),)))
    if not vector.type.size:
        return Padded(b.reshape(vector, padded_shape(layout)), layout)
    rows, run = _in_rows(factors)
    positions = b.cleared(Padded(b.true_positions(rows), (rows,))).value
    gathered = b.add(GatherOp(b.reshape(vector, [room_for(rows), run]), positions, 0))
    return b.trimmed(Padded(b.reshape(gathered, padded_shape(layout)), layout))


def returned(b: Padder, results: Sequence[Value], structure: Any) -> tuple[list[Value], Any]:
    """The results, followed by their run-time sizes; and how they nest."""
    sizes: dict[int, int] = {}

    def described(size: int) -> object:
        return [len(results) + sizes.setdefault(size, len(sizes))] if isinstance(size, Size) else size

    def nesting(item: Any) -> Any:
        if isinstance(item, list):
            return list(map(nesting, item))
        if type(item) is not int or is_static(shape := results[item].type.shape):
            return item
        formulas, bounds = [str(size) for size in shape], [bound_of(size) for size in shape]
        return {"vector": item, "shape": list(map(described, shape)), "formulas": formulas, "bounds": bounds}

    values = [b.padded[x].value if is_static(x.type.shape) else _as_vector(b, b.padded[x]) for x in results]
    structure = nesting(structure)
    return [*values, *map(b.size, sizes)], structure


def _as_vector(b: Padder, x: Padded) -> Value:
    """Each row goes to its true position, and the padding to one more. A gather would have to divide."""
    factors, value = joined(x.layout), b.trimmed(x).value
    if is_static(factors[1:]) or not value.type.size:
        return b.reshape(value, [value.type.size])
    rows, run = _in_rows(factors)
    count = room_for(rows)
    positions = b.cleared(Padded(b.true_positions(rows), (rows,)), fill=count).value
    start = b.add(EmptyOp(value.type.shaped((count + 1, run))))
    scatter = ScatterOp(start, positions, b.reshape(value, [count, run]), 0, "set")
    scatter.attributes[DISTINCT] = UnitAttr()
    return b.reshape(b.add(scatter), [(count + 1) * run])


def _in_rows(factors: Factors) -> tuple[Factors, int]:
    """The factors of the runs of elements that have no padding among them, and the length of one."""
    run = static_tail(factors)
    return normal([*factors[:-1], factors[-1] // run]), run
