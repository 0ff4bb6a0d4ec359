"""Builds and copies the ops inside a kernel. Fusion and both lowerings use it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice, permutations
from types import MappingProxyType

from xdsl.ir import Block
from xdsl.traits import MemoryEffectKind, has_effects

from mlgraph.dialects.attributes import Elements
from mlgraph.dialects.base import Op, arguments_of, erase, ops_of
from mlgraph.dialects.index import Index, Variable
from mlgraph.dialects.kernel import (
    ApplyOp,
    ConvertOp,
    EvaluateOp,
    FailOp,
    GuardOp,
    Indexed,
    LiteralOp,
    LoadOp,
    LocalOp,
    LoopOp,
    OnceOp,
    StoreOp,
    VoteOp,
    WhileOp,
    WithinOp,
    YieldOp,
    is_hint,
    work_in,
    yielded,
)
from mlgraph.dialects.types import AnyValue, Buffer, IndexType, Scalar, ScalarType

# Lists of values that a loop or a branch takes and yields. Each list always holds the current ones: the code
# inside assigns to its items, and afterwards they are the results.
Carried = Sequence[list[Scalar]]


class KernelBuilder:
    def __init__(self, block: Block) -> None:
        self.block = block
        self.values: dict[AnyValue, AnyValue] = {}  # what `copy` puts in place of each value
        self.indices: dict[Variable, Index] = {}  # and of each index variable
        self.relocate: Callable[[Buffer, Index], Index] = lambda _, index: index  # and of a place in a local
        self.kept_to: set[Op] = set()  # the hints past which its loops take no step

    def insert(self, op: Op) -> Sequence[AnyValue]:
        self.block.add_op(op)
        return op.results

    def add(self, op: Op) -> AnyValue:
        return self.insert(op)[0]

    def literal(self, number: object, dtype: str) -> Scalar:
        return self.add(LiteralOp(Elements.of(number, dtype)))

    def apply(self, fn: str, *operands: Scalar) -> Scalar:
        return self.add(ApplyOp(fn, *operands))

    def convert(self, x: Scalar, dtype: str) -> Scalar:
        return x if x.type.dtype == dtype else self.add(ConvertOp(x, ScalarType(dtype)))

    def as_index(self, x: Scalar, size: int) -> Index:
        """An integer that is known to lie in `range(size)`."""
        return Index.of(self.add(ConvertOp(x, IndexType(size)))) if size > 1 else Index()

    def named(self, index: Index, size: int) -> Index:
        """The index as one variable, computed once, that is known to lie in `range(size)`."""
        if not any(index.quotients()) and index.bounds[0] >= 0 and index.bounds[1] < size:
            return index
        return Index.of(self.add(EvaluateOp(index, IndexType(size)))) if size > 1 else Index()

    def evaluate(self, index: Index) -> Scalar:
        return self.add(EvaluateOp(index))

    def load(self, buffer: Buffer, index: Index) -> Scalar:
        return self.add(LoadOp(buffer, index))

    def store(self, value: Scalar, buffer: Buffer, index: Index, combine: str | None = None) -> None:
        self.insert(StoreOp(value, buffer, index, combine))

    def local(self, dtype: str, size: int) -> Buffer:
        return self.add(LocalOp(dtype, size))

    @contextmanager
    def within(self, block: Block) -> Iterator[Block]:
        outer, self.block = self.block, block
        try:
            yield block
        finally:
            self.block = outer

    @contextmanager
    def loop(
        self, size: int, mode: str | None = None, limit: Index | None = None, carrying: Carried = ()
    ) -> Iterator[Index]:
        """A loop over `range(min(size, limit))`."""
        limits = [self.evaluate(limit)] if limit is not None and limit.bounds[0] < size else []
        if size == 1 and not limits:
            yield Index()
        else:
            yield from self._loop(size, limits, mode, carrying)

    @contextmanager
    def span(
        self, start: Scalar, stop: Scalar, size: int, mode: str | None = None, carrying: Carried = ()
    ) -> Iterator[Index]:
        """A loop between two run-time integers in `range(size + 1)`."""
        yield from self._loop(size, [start, stop], mode, carrying)

    def _loop(
        self, size: int, limits: Sequence[Scalar], mode: str | None, carrying: Carried
    ) -> Iterator[Index]:
        initial = _current(carrying)
        with self.within(Block(arg_types=[IndexType(size), *(each.type for each in initial)])) as block:
            _rebind(carrying, arguments_of(block)[1:])
            yield Index.of(block.args[0])
        changed = _end_iteration(block, 1, initial, _current(carrying))
        loop = LoopOp(block, limits, mode, [initial[n] for n in changed])
        _rebind(carrying, initial, dict(zip(changed, self.insert(loop))))

    @contextmanager
    def loop_while(self, condition: list[Scalar], carrying: Carried = ()) -> Iterator[None]:
        """The condition is a carried value like the others, so the code inside must renew it."""
        carrying = [condition, *carrying]
        initial = _current(carrying)
        with self.within(Block(arg_types=[each.type for each in initial])) as block:
            _rebind(carrying, arguments_of(block))
            yield
        changed = _end_iteration(block, 0, initial, _current(carrying))
        loop = WhileOp(block, [initial[n] for n in changed])
        _rebind(carrying, initial, dict(zip(changed, self.insert(loop))))

    def branch(self, condition: Scalar, carrying: Carried = ()) -> Iterator[bool]:
        """Gives the condition's truth on each side in turn, while the code for that side is written."""
        initial, sides = _current(carrying), {}
        for truth in (True, False):
            _rebind(carrying, initial)
            with self.within(Block()) as block:
                yield truth
            sides[block] = _current(carrying)
        first, second = sides.values()
        changed = [n for n in range(len(initial)) if first[n] is not second[n]]
        for block, values in sides.items() if changed else ():
            block.add_op(YieldOp(*(values[n] for n in changed)))
        _rebind(carrying, first, dict(zip(changed, self.insert(GuardOp(condition, *sides)))))

    @contextmanager
    def when(self, condition: Scalar, carrying: Carried = ()) -> Iterator[None]:
        for truth in self.branch(condition, carrying):
            if truth:
                yield

    def copy(self, op: Op) -> None:
        """Copy an op here, through `values` and `indices`. A guard that the new bounds decide is left out."""
        if is_hint(op) or (isinstance(op, WithinOp | ApplyOp | GuardOp) and self._fold(op)):
            return
        if isinstance(op, OnceOp):
            with self.when(self.add(WithinOp(self.indices[op.point], 1))):
                self.copy_all(ops_of(op.block))
            return
        if isinstance(op, VoteOp):  # a schedule that runs points in step does not copy it
            self.bind(op.value, self.values[op.flag])
            return
        copy = type(op).__new__(type(op))
        types = [each.type for each in op.results]
        if isinstance(op, Indexed):
            rest = {name: value for name, value in op.properties.items() if name != "at"}
            assert isinstance(copy, Indexed)
            operands = [self.values[each] for each in op.inputs[: op.LEADING]]
            index = op.index.substitute(self.indices)
            if isinstance(op, LoadOp | StoreOp) and isinstance(op.buffer.owner, LocalOp):
                index = self.relocate(op.buffer, index)
            if isinstance(op, EvaluateOp) and isinstance(op.value.type, IndexType):
                self.indices[op.value] = self.named(index, op.value.type.size)
                return
            copy.define_at(operands, index, types, **rest)
        else:
            blocks = []
            for old in op.blocks:
                with self.within(Block(arg_types=old.arg_types)) as block:
                    for argument, new in zip(old.args, block.args):
                        self.bind(argument, new)
                    self.copy_all(ops_of(old))
                blocks.append(block)
            copy.define([self.values[each] for each in op.inputs], types, blocks, **op.properties)
            if isinstance(op, FailOp):
                copy.location = op.location
        for old_result, result in zip(op.results, self.insert(copy)):
            self.bind(old_result, result)

    def _fold(self, op: WithinOp | ApplyOp | GuardOp) -> bool:
        """Copy only what is left of a test or a choice, if its outcome is known."""
        if isinstance(op, WithinOp):
            low, high = op.index.substitute(self.indices).bounds
            always, never = low >= 0 and high < op.size.data, high < 0 or low >= op.size.data
            if always or never:
                self.bind(op.value, self.literal(always, "bool"))
            return always or never
        if isinstance(op, GuardOp):
            if (truth := truth_of(self.values[op.condition])) is not None:
                taken = op.blocks[not truth]
                self.copy_all(work_in(taken))
                for result, value in zip(op.results, yielded(taken)):
                    self.bind(result, self.values[value])
            return truth is not None
        if op.fn.data == "and":
            for known, other in permutations(self.values[each] for each in op.inputs):
                if (truth := truth_of(known)) is not None:
                    self.bind(op.value, other if truth else known)
                    return True
        return False

    def copy_all(self, ops: Iterable[Op]) -> None:
        for op in ops:
            self.copy(op)

    def bind(self, old: AnyValue, new: AnyValue) -> None:
        self.values[old] = new
        if isinstance(old.type, IndexType):
            self.indices[old] = Index.of(new)


def _current(carrying: Carried) -> list[Scalar]:
    return [value for values in carrying for value in values]


def _rebind(
    carrying: Carried, new: Sequence[Scalar], newer: Mapping[int, Scalar] = MappingProxyType({})
) -> None:
    remaining = (newer.get(number, each) for number, each in enumerate(new))
    for values in carrying:
        values[:] = islice(remaining, len(values))


def _end_iteration(block: Block, first: int, initial: Sequence[Scalar], final: Sequence[Scalar]) -> list[int]:
    """Yield the values that a loop changes, and give their numbers. The others need no argument.

    The arguments for all of them start at `first`. A block's very first argument always stays.
    """
    carried = arguments_of(block)[first:]
    changed = [n for n, each in enumerate(carried) if final[n] is not each or first + n == 0]
    if changed:
        block.add_op(YieldOp(*(final[n] for n in changed)))
    for n in sorted(set(range(len(carried))).difference(changed), reverse=True):
        carried[n].replace_all_uses_with(initial[n])
        block.erase_arg(carried[n])
    return changed


def truth_of(value: Scalar) -> bool | None:
    op = value.owner
    return bool(op.number.array[0]) if isinstance(op, LiteralOp) and op.number.dtype == "bool" else None


def writes_memory(op: Op) -> bool:
    return has_effects(op, MemoryEffectKind.WRITE)


def remove_unused(block: Block, keeps: Callable[[Op], bool] = writes_memory) -> None:
    for op in reversed(ops_of(block)):
        is_unused = op.results and not any(result.uses for result in op.results)
        if is_unused and not keeps(op):
            erase(op)
            continue
        for inner in op.blocks:
            remove_unused(inner, keeps)
