"""The run-time extents of a kernel's loops, from its hints.

A hint is an `inside` that `skips`. The body is right without it, so a schedule takes what it can use. If it
keeps to a hint exactly, the masks that test the same can go, and `assuming_hints` gives it such a body.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from operator import mul
from types import MappingProxyType
from typing import NamedTuple

from xdsl.ir import Block

from mlgraph.dialects.attributes import Text
from mlgraph.dialects.base import Op, arguments_of, nested_ops, ops_of
from mlgraph.dialects.index import Index, Symbol, Variable, flatten, unflatten
from mlgraph.dialects.kernel import ApplyOp, ConvertOp, EvaluateOp, InsideOp, is_hint
from mlgraph.dialects.types import IndexType, Scalar, ScalarType
from mlgraph.transforms.kernel.accesses import index_in_full, joined, split_for
from mlgraph.transforms.kernel.builder import KernelBuilder, truth_of

ASSUMED = Text("assumed")
_NEUTRAL = MappingProxyType({"add": 0, "subtract": 0, "multiply": 1, "floor_divide": 1})


def hints_in(block: Block) -> list[InsideOp]:
    return [op for op in ops_of(block) if isinstance(op, InsideOp) and op.skips]


def has_hints(block: Block) -> bool:
    return any(map(is_hint, nested_ops(block)))


def has_gaps(hints: Iterable[InsideOp], variable: Variable) -> bool:
    """Whether padding comes between the needed values of an index, and not only after them."""
    return any(each.index.stride(variable) is None for each in hints)


class Count:
    """A kernel's integer that is never negative, with a bound. What is known at compile time is folded."""

    def __init__(self, builder: KernelBuilder, value: int | Scalar, most: int | None = None) -> None:
        self._builder, self._value = builder, value
        self.most = value if isinstance(value, int) else most or 0

    @staticmethod
    def of(builder: KernelBuilder, index: Index) -> Count:
        return Count(builder, builder.evaluate(index) if index.terms else index.constant, index.bounds[1])

    @property
    def is_known(self) -> bool:
        return isinstance(self._value, int)

    @property
    def scalar(self) -> Scalar:
        return self._builder.literal(self._value, "i64") if isinstance(self._value, int) else self._value

    def index(self, most: int | None = None) -> Index:
        """`most` is a better bound, if the caller knows one."""
        if isinstance(self._value, int):
            return Index(self._value)
        return self._builder.as_index(self._value, 1 + (self.most if most is None else most))

    def _with(self, fn: str, other: Count | int, known: int, most: int) -> Count:
        other = other if isinstance(other, Count) else Count(self._builder, other)
        if other.is_known and other.most == _NEUTRAL.get(fn):
            return self
        if self.is_known and other.is_known:
            return Count(self._builder, known)
        return Count(self._builder, self._builder.apply(fn, self.scalar, other.scalar), most)

    def __add__(self, other: Count | int) -> Count:
        return self._with("add", other, *[self.most + _most(other)] * 2)

    def __sub__(self, other: Count | int) -> Count:
        return self._with("subtract", other, self.most - _most(other), self.most)

    def __mul__(self, other: Count | int) -> Count:
        return self._with("multiply", other, *[self.most * _most(other)] * 2)

    def __floordiv__(self, other: Count | int) -> Count:
        known = self.most // max(1, _most(other))
        return self._with("floor_divide", other, known, self.most if _varies(other) else known)

    def over(self, other: Count | int) -> Count:
        """Divided, and rounded up."""
        quotient = (self + (other - 1)) // other
        return Count(self._builder, quotient._value, min(quotient.most, self.most))

    def at_most(self, other: Count | int) -> Count:
        return self._with("minimum", other, *[min(self.most, _most(other))] * 2)

    def at_least(self, other: Count | int) -> Count:
        return self._with("maximum", other, *[max(self.most, _most(other))] * 2)


def _most(number: Count | int) -> int:
    return number.most if isinstance(number, Count) else number


def _varies(number: Count | int) -> bool:
    return isinstance(number, Count) and not number.is_known


class _Limit(NamedTuple):
    """Holds while `position < size * scale`."""

    hint: InsideOp
    position: Index
    scale: int


def copy_of(builder: KernelBuilder, size: Scalar) -> Scalar:
    """A hint's size, read or computed again where the builder stands."""
    assert isinstance(size.owner, Op)
    for operand in size.owner.inputs:
        if isinstance(operand.type, ScalarType):
            copy_of(builder, operand)
    builder.copy(size.owner)
    return builder.values[size]


class Limits:
    """What some hints say of a nest of dimensions, inside loops whose indices the builder has."""

    def __init__(
        self,
        builder: KernelBuilder,
        hints: Iterable[InsideOp],
        point: Mapping[Variable, Index],
        dimensions: Sequence[Symbol],
    ) -> None:
        """`point` gives the variables of the hints' block in terms of the dimensions."""
        self._builder, self._dimensions, self._limits = builder, dimensions, list[_Limit]()
        at = builder.indices | dict(point)
        for hint in hints:
            if all(each in at for each in hint.inputs[1:]):
                index, scale = (hint.index.substitute(at) // hint.scale.data).undivided()
                strides = [index.stride(each) for each in dimensions]
                if any(strides) and all(each is not None and each >= 0 for each in strides):
                    self._limits.append(_Limit(hint, index, scale))

    @staticmethod
    def of(
        builder: KernelBuilder, hints: Iterable[InsideOp], variable: Variable, dimensions: Sequence[Symbol]
    ) -> Limits:
        """For one variable, which is cut into the dimensions."""
        return Limits(builder, hints, {variable: joined(dimensions)}, dimensions)

    def bound(self, dimension: Symbol) -> bool:
        return any(each.position.mentions(dimension) for each in self._limits)

    def along(self, dimension: Symbol) -> Count:
        """How many steps are needed, at whichever point of the other dimensions needs most."""
        builder, steps = self._builder, Count(self._builder, dimension.type.size)
        for hint, index, scale in self._limits:
            if stride := index.stride(dimension):
                start = index.substitute(dict.fromkeys(self._dimensions, Index()))
                room = Count(builder, copy_of(builder, hint.size), 2**62) * scale - Count.of(builder, start)
                steps = room.at_least(0).over(stride).at_most(steps)
                if sum(map(index.mentions, self._dimensions)) == 1:
                    builder.kept_to.add(hint)
        return steps

    def limit(self, dimension: Symbol) -> Index:
        return self.along(dimension).index()


class Packed:
    """The points within the extents of some dimensions, numbered without gaps."""

    def __init__(
        self, builder: KernelBuilder, dimensions: Sequence[Symbol], extents: Sequence[Count]
    ) -> None:
        self._builder, self._dimensions, self._extents = builder, dimensions, extents
        self.count: Count = reduce(mul, extents) if extents else Count(builder, 1)
        self.is_in_order = all(each.is_known for each in extents[1:])  # so each point keeps its number

    @staticmethod
    def along(builder: KernelBuilder, hints: Sequence[InsideOp], variable: Variable) -> Packed:
        """Of one index of a kernel, with any others that the hints mention known already."""
        hints = [each for each in hints if variable in each.inputs]
        dimensions = split_for(variable, [each.index for each in hints])
        limits = Limits.of(builder, hints, variable, dimensions)
        return Packed(builder, dimensions, list(map(limits.along, dimensions)))

    def coordinates(self, number: Index) -> dict[Symbol, Index]:
        builder, point, end = self._builder, list[Index](), len(self._dimensions)
        sizes = [each.type.size for each in self._dimensions]
        for axis in reversed(range(1, end)):
            if not (extent := self._extents[axis]).is_known:
                inner = unflatten(number, [2**62, *sizes[axis + 1 : end]])
                own = Count.of(builder, inner[0])
                outer = own // extent
                point[:0] = (own - outer * extent).index(sizes[axis] - 1), *inner[1:]
                number, end = outer.index(reduce(mul, sizes[:axis]) - 1), axis
        point[:0] = unflatten(number, sizes[:end])
        return {x: builder.named(index, x.type.size) for x, index in zip(self._dimensions, point)}

    def position(self, number: Index) -> Index:
        if self.is_in_order:
            return number
        return flatten(list(self.coordinates(number).values()), [x.type.size for x in self._dimensions])


def assuming_hints(block: Block) -> Block | None:
    """A copy without the masks that its hints make idle, if there are any. Those hints are marked."""
    if not any(isinstance(op, InsideOp) and not op.skips for op in nested_ops(block)):
        return None
    copier = _Assumer(Block(arg_types=block.arg_types))
    for old, new in zip(arguments_of(block), arguments_of(copier.block)):
        copier.bind(old, new)
    copier.copy_all(ops_of(block))
    return copier.block if assumed_in(copier.block) else None


def assumed_in(block: Block) -> set[Op]:
    return {op for op in nested_ops(block) if isinstance(op, InsideOp) and op.skips == ASSUMED}


class _Assumer(KernelBuilder):
    def __init__(self, block: Block) -> None:
        super().__init__(block)
        self._hints: dict[tuple[Scalar, Index], InsideOp] = {}  # only its own block has a hint's variables

    def copy(self, op: Op) -> None:
        if isinstance(op, InsideOp):
            self._copy_test(op)
        elif isinstance(op, ApplyOp) and op.fn.data == "where" and truth_of(self.values[op.inputs[0]]):
            self.bind(op.value, self.values[op.inputs[1]])
        elif (
            isinstance(op, ConvertOp)
            and isinstance(op.value.type, IndexType)
            and isinstance(source := self.values[op.x].owner, EvaluateOp)
            and 0 <= source.index.bounds[0] <= source.index.bounds[1] < op.value.type.size
        ):
            self.indices[op.value] = source.index
        else:
            super().copy(op)

    def _copy_test(self, op: InsideOp) -> None:
        size, index = self.values[op.size], op.index.substitute(self.indices)
        test = InsideOp(size, index, op.scale.data, op.skips)
        key = size, index_in_full(test) // op.scale.data
        if not op.skips and key in self._hints:
            self._hints[key].properties["skips"] = ASSUMED
            test.drop_all_references()
            self.bind(op.value, self.literal(True, "bool"))
            return
        self.bind(op.value, self.add(test))
        if op.skips:
            self._hints[key] = test
