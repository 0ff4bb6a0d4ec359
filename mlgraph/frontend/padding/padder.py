"""Builds the ops on padded tensors that all the rules share."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial, reduce
from itertools import starmap
from math import gcd, prod
from typing import Any

from xdsl.ir import Block

from mlgraph.core.elements import is_inexact
from mlgraph.core.errors import CompileError
from mlgraph.core.sizes import Atom, Size, bound_of, decided, is_static
from mlgraph.dialects.base import Op, clone
from mlgraph.dialects.elementwise import IN_EXTENT, IS_NEEDED
from mlgraph.dialects.tensor import (
    AssertOp,
    BroadcastOp,
    Builder,
    ConstantOp,
    GatherOp,
    IotaOp,
    ReshapeOp,
)
from mlgraph.dialects.tensor.movement import resized
from mlgraph.dialects.tensor.ops import uniform_value
from mlgraph.dialects.tensor.traits import is_variable
from mlgraph.dialects.types import TensorType, Value
from mlgraph.frontend.padding.layouts import (
    Factors,
    Layout,
    Padded,
    normal,
    padded_shape,
    plain,
    plain_layout,
    room_for,
    static_tail,
)

_INDEX = TensorType.of("i64")


class Padder(Builder):
    """Writes the padded form of one function."""

    def __init__(self, block: Block, has_derivatives: bool) -> None:
        super().__init__(block)
        self.has_derivatives = has_derivatives
        self.padded: dict[Value, Padded] = {}  # for each value of the old function
        self.known: ChainMap[object, Value] = ChainMap()  # sizes and masks, for as long as they are in scope

    @contextmanager
    def within(self, block: Block) -> Iterator[Block]:
        outer, self.block, self.known = self.block, block, self.known.new_child()
        yield block
        self.block, self.known = outer, self.known.parents

    def copy(self, op: Op, operands: Sequence[Value], layout: Layout) -> Padded:
        """A primitive with the same properties."""
        copy = type(op).__new__(type(op))
        copy.define(operands, [op.value.type.shaped(padded_shape(layout))], (), **op.properties)
        copy.attributes.update(op.attributes)
        return Padded(self.add(copy), layout)

    def keep(self, op: Op) -> None:
        """Copy an op that no run-time size touches."""
        copy = clone(op, {each: self.padded[each].value for each in op.inputs})
        self.block.add_op(copy)
        self.padded.update(
            (x, Padded(y, plain_layout(y.type.shape))) for x, y in zip(op.outputs, copy.outputs)
        )

    def size(self, size: int) -> Value:
        if not isinstance(size, Size):
            return self.full(_INDEX, size)
        if size not in self.known:
            self.known[size] = reduce(partial(self.map, "add"), starmap(self._term, size.terms))
        return self.known[size]

    def _term(self, atoms: Sequence[Atom], factor: int) -> Value:
        scale = [self.size(factor)] if factor != 1 or not atoms else []
        return reduce(partial(self.map, "multiply"), [*map(self._atom, atoms), *scale])

    def _atom(self, atom: Atom) -> Value:
        if atom not in self.known:
            if not atom.fn:
                raise CompileError(
                    f"the size {atom.name} is not known outside the loop or the branch that finds it",
                    hint="reduce the tensor there, or write it into one whose size is known outside",
                )
            self.known[atom] = self.map(atom.fn, *map(self.size, atom.operands))
        return self.known[atom]

    def require_equal(self, first: int, second: int, may_be_one: bool = False) -> None:
        if not decided(first, "==", second) and (key := (first, "==", second, may_be_one)) not in self.known:
            holds = self.map("equal", self.size(first), self.size(second))
            if may_be_one:
                holds = self.map("or", holds, self.map("equal", self.size(first), 1))
            self.insert(AssertOp(holds, f"the sizes {first} and {second} must be equal"))
            self.known[key] = holds

    def along(self, vector: Value, shape: Sequence[int], axis: int) -> Value:
        """A vector, repeated along the other axes of a shape."""
        return self.broadcast(self.reshape(vector, [vector.type.size, *[1] * len(shape[axis + 1 :])]), shape)

    def counting(self, count: int) -> Value:
        return self.add(IotaOp(count))

    def combined(self, fn: str, x: Value, size: int) -> Value:
        """An elementwise function of a tensor and a size."""
        return self.map(fn, x, self.broadcast(self.size(size), x.type.shape))

    def mask(self, fn: str, factors: Factors, number: int, shape: Sequence[int]) -> Value:
        """Where one of all a tensor's factors is within its extent."""
        size, bounds = factors[number], list(map(bound_of, factors))
        frame = prod(bounds[:number]), bounds[number], prod(bounds[number + 1 :])
        if (key := (fn, size, frame, tuple(shape))) not in self.known:
            if (fn, size) not in self.known:
                self.known[fn, size] = self.combined(fn, self.counting(frame[1]), size)
            self.known[key] = self.reshape(self.along(self.known[fn, size], frame, 1), shape)
        return self.known[key]

    def masks(self, fn: str, layout: Layout, axes: Iterable[int] | None = None) -> Iterator[Value]:
        factors, first = tuple(factor for axis in layout for factor in axis), 0
        wanted = range(len(layout)) if axes is None else set(axes)
        for axis, own in enumerate(layout):
            for number, factor in enumerate(own, first):
                if axis in wanted and isinstance(factor, Size):
                    yield self.mask(fn, factors, number, padded_shape(layout))
            first += len(own)

    def _masked(self, fn: str, x: Padded, axes: Iterable[int] | None, fill: Any) -> Padded:
        value = x.value
        for mask in self.masks(fn, x.layout, axes) if value.type.size else ():
            value = self.map("where", mask, value, self.full(value.type, fill))
        return Padded(value, x.layout)

    def trimmed(self, x: Padded, axes: Iterable[int] | None = None) -> Padded:
        return self._masked(IS_NEEDED, x, axes, 0)

    def cleared(self, x: Padded, axes: Iterable[int] | None = None, fill: Any = 0) -> Padded:
        """The hint in front comes after the mask in a gradient, which needs it there."""
        axes = None if axes is None else list(axes)
        return self._masked(IN_EXTENT, self.trimmed(x, axes) if self.has_gradient(x) else x, axes, fill)

    def spread(self, x: Padded, axes: Iterable[int] | None = None) -> Padded:
        """A result whose padding along some axes depends on elements that are not padding."""
        axes = None if axes is None else list(axes)
        return self.trimmed(self._masked(IN_EXTENT, x, axes, 0) if self.has_gradient(x) else x, axes)

    def has_gradient(self, x: Padded) -> bool:
        return self.has_derivatives and is_inexact(x.value.type.dtype)

    def fitted(self, x: Value, axis: int, room: int) -> Value:
        """With more padding, or with less."""
        if room < x.type.shape[axis]:
            return self.slice_axis(x, axis, 0, room)
        if not x.type.shape[axis]:
            return self.full(resized(x.type, axis, [room]), 0)
        return self.pad_axis(x, axis, 0, room)

    def taken(self, x: Padded, axis: int, positions: Value, factors: Factors) -> Padded:
        """Gather along an axis. Positions that lie outside it must be those of padding."""
        layout = replaced(x.layout, axis, factors)
        if not (room := x.value.type.shape[axis]):
            return Padded(self.full(x.value.type.shaped(padded_shape(layout)), 0), layout)
        positions = self.map("minimum", self.map("maximum", positions, 0), room - 1)
        return self.spread(Padded(self.add(GatherOp(x.value, positions, axis)), layout), [axis])

    def true_positions(self, factors: Factors) -> Value:
        """For each place of an axis, how many true elements lie before it."""
        bounds = list(map(bound_of, factors))
        if is_static(factors[1:]):
            return self.counting(prod(bounds))
        positions = self.along(self.counting(bounds[0]), bounds, 0)
        for number, factor in enumerate(factors[1:], 1):
            own = self.along(self.counting(bounds[number]), bounds, number)
            positions = self.map("add", self.combined("multiply", positions, factor), own)
        return self.reshape(positions, [prod(bounds)])

    def places(self, positions: Value, factors: Factors) -> Value:
        """The inverse of `true_positions`."""
        if is_static(factors[1:]):
            return positions
        *outer, last = factors
        rows = self.places(self.combined("floor_divide", positions, last), tuple(outer))
        within = self.combined("remainder", positions, last)
        return self.map("add", self.map("multiply", rows, bound_of(last)), within)

    def relaid(self, x: Padded, axis: int, factors: Factors) -> Padded:
        """The same elements, with one axis laid out anew. Its size is checked if it is written otherwise."""
        if (old := x.layout[axis]) == factors:
            return x
        self.require_equal(prod(old), prod(factors))
        layout = replaced(x.layout, axis, factors)
        if is_static(old[1:]) and is_static(factors[1:]):
            return Padded(self.fitted(x.value, axis, room_for(factors)), layout)
        run = gcd(static_tail(old), static_tail(factors)) or 1  # elements that move together
        source, target = (normal([*x[:-1], x[-1] // run]) if run > 1 else x for x in (old, factors))
        rows = (*x.layout[:axis], source, plain(run), *x.layout[axis + 1 :])
        positions = self.places(self.true_positions(target), source)
        moved = self.taken(Padded(self.reshape(x.value, padded_shape(rows)), rows), axis, positions, target)
        return Padded(self.reshape(moved.value, padded_shape(layout)), layout)

    def laid(self, old: Value, layout: Layout) -> Padded:
        """A value of the old function, in a given layout. What only repeats is made again, and not moved."""
        x = self.padded[old]
        if x.layout == layout:
            return x
        op = old.owner
        if (
            isinstance(op, BroadcastOp) or (isinstance(op, ConstantOp) and op.is_uniform)
        ) and not is_variable(old):
            for own, wanted in zip(x.layout, layout):
                self.require_equal(prod(own), prod(wanted))
            return self.repeated(op.x, layout) if isinstance(op, BroadcastOp) else self.copy(op, [], layout)
        for axis, factors in enumerate(layout):
            x = self.relaid(x, axis, factors)
        return x

    def repeated(self, old: Value, layout: Layout) -> Padded:
        """Broadcast a value of the old function. A size that is at most 1 counts as 1."""
        sizes = list(zip(old.type.shape, map(prod, layout)))
        axes = [axis for axis, (own, wanted) in enumerate(sizes) if bound_of(own) == 1 and own != wanted]
        for own, wanted in (sizes[axis] for axis in axes):
            if own != 1:
                self.require_equal(own, wanted, may_be_one=True)
        x = self.laid(old, tuple(plain(sizes[n][0]) if n in axes else x for n, x in enumerate(layout)))
        result = Padded(self.broadcast(x.value, padded_shape(layout)), layout)
        return (
            self._masked(IN_EXTENT, result, axes, 0)
            if self.has_gradient(x) and not _is_number(old)
            else result
        )

    def plainly(self, old: Value, axes: Iterable[int] | None = None) -> Padded:
        """A value of the old function, with its elements at their true positions along some axes or all."""
        layout, shape = self.padded[old].layout, old.type.shape
        wanted = range(len(shape)) if axes is None else set(axes)
        return self.laid(old, tuple(plain(shape[n]) if n in wanted else x for n, x in enumerate(layout)))

    def shared_layout(self, values: Sequence[Value], shape: Sequence[int]) -> Layout:
        """For operands that meet along these first axes: that of one which is not plain, so that it stays."""
        layouts = [self.padded[each].layout for each in values]

        def of_axis(axis: int, size: int) -> Factors:
            own = (x[axis] for x in layouts if x[axis] != plain(size) and prod(x[axis]) == size)
            return next(own, plain(size))

        return tuple(of_axis(*each) for each in enumerate(shape))


def replaced(layout: Layout, axis: int, *factors: Factors) -> Layout:
    return (*layout[:axis], *factors, *layout[axis + 1 :])


def _is_number(value: Value) -> bool:
    """Whether it is a constant, under any shape, by which no derivative is taken."""
    op = value.owner
    is_number = _is_number(op.x) if isinstance(op, ReshapeOp) else uniform_value(value) is not None
    return is_number and not is_variable(value)
