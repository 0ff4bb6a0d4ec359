"""Writes one row's part of each launch, with every load and store sent to where the layout keeps its buffer.

A buffer in registers is a list of values. A store replaces an item, a load takes one, and the loops and
branches around them carry the lists that they change.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from itertools import chain, product
from math import prod

from xdsl.ir import Block

from mlgraph.dialects.attributes import Text
from mlgraph.dialects.base import Op, add_argument, arguments_of, ops_of
from mlgraph.dialects.buffer import CopyOp, DataOp
from mlgraph.dialects.elementwise import REDUCTIONS
from mlgraph.dialects.index import Index, Symbol, Variable, unflatten
from mlgraph.dialects.kernel import (
    ConvertOp,
    InsideOp,
    LiteralOp,
    LoadOp,
    LocalOp,
    OnceOp,
    ProductOp,
    ReductionOp,
    ScanStepOp,
    StoreOp,
    WithinOp,
    work_in,
    yielded,
)
from mlgraph.dialects.types import Buffer, BufferType, IndexType, Scalar
from mlgraph.transforms.kernel.accesses import joined, split_dimension
from mlgraph.transforms.kernel.builder import Carried, KernelBuilder
from mlgraph.transforms.kernel.combiners import Combiner, Totals, combiners_of
from mlgraph.transforms.kernel.costs import steps_of
from mlgraph.transforms.kernel.extents import Limits, hints_in
from mlgraph.transforms.loops.layout import Layout, inner_loops, is_unrolled
from mlgraph.transforms.loops.nest import Launch, trips
from mlgraph.transforms.loops.values import NumberingBuilder


class Body(NumberingBuilder):
    def __init__(self, layout: Layout) -> None:
        super().__init__(Block(arg_types=[IndexType(layout.rows.total)]))
        self.layout, self.row = layout, Index.of(self.entry.args[0])
        self.arguments: dict[Buffer, Buffer] = {}  # the kernel's name for each buffer that it is given
        self.registers: dict[Buffer, list[Scalar]] = {}
        self._rows, self._written = layout.rows, set(layout.written)
        self._arrays = {each: self.local(each.type.dtype, self._rows.size_of(each)) for each in layout.local}
        self._launch: Launch
        self._scans: dict[Op, list[tuple[Combiner, Totals]]] = {}

    def argument(self, buffer: Buffer) -> Buffer:
        if buffer not in self.arguments:
            self.arguments[buffer] = add_argument(
                self.entry, BufferType.holding(buffer.type), len(self.arguments)
            )
            if buffer not in self._written:
                self.read_only.add(self.arguments[buffer])
        return self.arguments[buffer]

    def declare(self, buffer: Buffer, size: int) -> None:
        self.registers[buffer] = [self.literal(0, buffer.type.dtype)] * size

    def copy_in(self, buffer: Buffer, source: Buffer) -> None:
        if buffer not in self._arrays:
            self.declare(buffer, self._rows.size_of(buffer))
        for index in self._own_elements(buffer):
            self.write(self.load(self.argument(source), index), buffer, index)

    def copy_out(self, buffer: Buffer) -> None:
        self._written.add(buffer)
        for index in self._own_elements(buffer):
            self.store_outside(self.read(buffer, index), buffer, index)

    def _own_dimensions(self, buffer: Buffer) -> list[Symbol]:
        stride = self._rows.strides.get(buffer, 1)
        return [Symbol(self._rows.size_of(buffer) // stride), Symbol(stride)]

    def _own_elements(self, buffer: Buffer) -> Iterator[Index]:
        for position in self._points(self._own_dimensions(buffer), buffer not in self._arrays, is_flat=True):
            yield self._rows.in_whole(buffer, self.row, position)

    def any_of(self, flags: Buffer, is_held: bool = True) -> Scalar:
        """Of this row's. Until it holds its own copy, they are where the kernel was given them."""
        found = [self.literal(False, "bool")]
        for position in self._nest(self._own_dimensions(flags), flags in self.registers, carrying=[found]):
            index = self._rows.in_whole(flags, self.row, position)
            flag = self.read(flags, index) if is_held else self.load(self.argument(flags), index)
            found[0] = self.apply("or", *found, flag)
        return found[0]

    def read(self, buffer: Buffer, index: Index) -> Scalar:
        if buffer in self._arrays:
            return self.load(self._arrays[buffer], self._rows.in_row(buffer, index))
        if buffer in self.registers:
            values = self.registers[buffer]
            first, *others = self._choices(buffer, index)
            chosen = values[first[0]]
            for number, offset in others:
                chosen = self.apply("where", self.add(WithinOp(offset, 1)), values[number], chosen)
            return chosen
        if isinstance(data := buffer.owner, DataOp) and not index.terms:
            return self.literal(data.elements.array[index.constant], buffer.type.dtype)
        return self.load(self.argument(buffer), index)

    def write(self, value: Scalar, buffer: Buffer, index: Index) -> None:
        if buffer in self._arrays:
            self.store(value, self._arrays[buffer], self._rows.in_row(buffer, index))
        elif buffer in self.registers:
            values = self.registers[buffer]
            for number, offset in self._choices(buffer, index):
                is_chosen = offset.terms and self.add(WithinOp(offset, 1))
                values[number] = self.apply("where", is_chosen, value, values[number]) if is_chosen else value
        else:
            self.store_outside(value, buffer, index)

    def store_outside(self, value: Scalar, buffer: Buffer, index: Index) -> None:
        """What all rows share, the first one stores."""
        self._written.add(buffer)
        if self._rows.total == 1 or buffer in self._rows.strides:
            self.store(value, self.argument(buffer), index)
            return
        with self.within(Block()) as block:
            self.store(value, self.argument(buffer), index)
        self.insert(OnceOp(arguments_of(self.entry)[-1], block))

    def _choices(self, buffer: Buffer, index: Index) -> list[tuple[int, Index]]:
        """The registers that an index may name, each with what is 0 if it does."""
        position = self._rows.in_row(buffer, index)
        low, high = position.bounds
        numbers = range(max(low, 0), min(high + 1, len(self.registers[buffer])))
        return [
            (number, position - number) for number in numbers or [0]
        ]  # none under a guard that never holds

    def launch(self, launch: Launch) -> None:
        self._launch = launch
        dimensions = self._rows.dimensions_of(launch)
        point = launch.point_at(self._rows.in_whole(launch, self.row, joined(dimensions)))
        limits = self._limits(launch.block, point, dimensions)
        for position in self._points(
            dimensions, launch in self.layout.unrolled, not inner_loops(launch), limits
        ):
            self.indices.update(launch.point_at(self._rows.in_whole(launch, self.row, position)))
            self.copy_all(ops_of(launch.block))

    def _limits(self, block: Block, point: Mapping[Variable, Index], dimensions: Sequence[Symbol]) -> Limits:
        """Those that are the same for all rows, which may run in step."""
        at, row = self.indices | dict(point), arguments_of(self.entry)[-1]
        hints = [x for x in hints_in(block) if not (x.index.substitute(at) // x.scale.data).mentions(row)]
        return Limits(self, hints, point, dimensions)

    def hint_rows(self) -> None:
        """If every launch skips the same rows, so may the kernel. The first row keeps what they all share."""
        found = [
            self._row_hints(x)
            for x, _ in trips(*self.layout.loop.body)
            if x in self._rows.strides and not isinstance(x.op, CopyOp)
        ]
        for size, coordinate in found[0] if found else ():
            if all((size, coordinate) in each for each in found):
                b = KernelBuilder(self.entry)
                count = b.apply("maximum", b.load(self.argument(size), Index()), b.literal(1, "i64"))
                b.insert(InsideOp(count, *coordinate.undivided(), Text("padding")))

    def _row_hints(self, launch: Launch) -> list[tuple[Buffer, Index]]:
        dimensions, found = self._rows.dimensions_of(launch), []
        point = launch.point_at(self._rows.in_whole(launch, self.row, joined(dimensions)))
        for hint in hints_in(launch.block):
            coordinate, load = hint.index.substitute(point) // hint.scale.data, hint.size.owner
            is_of_rows = coordinate.terms and not any(map(coordinate.mentions, dimensions))
            if is_of_rows and isinstance(load, LoadOp) and launch.buffers[load.buffer] not in self._written:
                found.append((launch.buffers[load.buffer], coordinate))
        return found

    def _points(
        self, dimensions: Sequence[Symbol], unrolls: bool, is_flat: bool, limits: Limits | None = None
    ) -> Iterator[Index]:
        """Independent ones. A block's threads share them out, and so do a lone core's vector lanes."""
        sizes = [each.type.size for each in dimensions]
        if self.layout.worker == "block" and not unrolls:
            for position in self._loop(prod(sizes), [], "vector", ()):
                yield joined(dimensions, list(map(self.named, unflatten(position, sizes), sizes)))
        else:
            mode = "vector" if self.layout.worker == "core" and is_flat else None
            yield from self._nest(dimensions, unrolls, mode, limits=limits)

    def _nest(
        self,
        dimensions: Sequence[Symbol],
        unrolls: bool,
        mode: str | None = None,
        carrying: Carried = (),
        limits: Limits | None = None,
    ) -> Iterator[Index]:
        if unrolls:
            for point in product(*(range(each.type.size) for each in dimensions)):
                yield joined(dimensions, list(map(Index, point)))
            return
        dimensions = [each for each in dimensions if each.type.size > 1]
        with ExitStack() as loops:
            point_in_loops = [
                loops.enter_context(
                    self.loop(
                        x.type.size,
                        mode if x is dimensions[-1] else None,
                        limits.limit(x) if limits else None,
                        carrying,
                    )
                )
                for x in dimensions
            ]
            yield joined(dimensions, point_in_loops)

    def copy(self, op: Op) -> None:
        if isinstance(op, LoadOp | StoreOp):
            self._access(op)
        elif isinstance(op, LocalOp):
            if inner_loops(self._launch):
                self._arrays[op.value] = self.local(op.value.type.dtype, op.value.type.size)
            else:
                self.declare(op.value, op.value.type.size)
        elif isinstance(op, ReductionOp):
            self._reduction(op)
        elif isinstance(op, ScanStepOp):
            self._accumulate(self._scans[op])
        elif isinstance(op, ProductOp):
            self._product(op)
        elif (known := self._known_index(op)) is not None:
            self.indices[op.value] = Index(known)
        else:
            super().copy(op)

    def _known_index(self, op: Op) -> int | None:
        """Such as one from a list of positions."""
        if not (isinstance(op, ConvertOp) and isinstance(op.value.type, IndexType)):
            return None
        source = self.values[op.x].owner
        number = int(source.number.array[0]) if isinstance(source, LiteralOp) else -1
        return number if 0 <= number < op.value.type.size else None

    def _access(self, op: LoadOp | StoreOp) -> None:
        buffer, index = self._launch.buffers.get(op.buffer, op.buffer), op.index.substitute(self.indices)
        if isinstance(op, LoadOp):
            self.values[op.value] = self.read(buffer, index)
            return
        value = self.values[op.inputs[0]]
        if op.combine:
            value = self.apply(REDUCTIONS[op.combine.data].function, self.read(buffer, index), value)
        self.write(value, buffer, index)

    def _steps(self, op: ReductionOp | ProductOp, carrying: Carried) -> Iterator[Index]:
        dimensions = split_dimension(arguments_of(op.block)[0], op.block, self.indices)
        limits = self._limits(op.block, {arguments_of(op.block)[0]: joined(dimensions)}, dimensions)
        return self._nest(dimensions, is_unrolled(op), carrying=carrying, limits=limits)

    def _reduction(self, op: ReductionOp) -> None:
        running = [self._start(each, steps_of(op)) for each in combiners_of(op)]
        scans = [each for each in ops_of(op.block) if isinstance(each, ScanStepOp)]
        self._scans = {scan: [self._start(each, 0) for each in combiners_of(scan)] for scan in scans}
        carrying = [totals for each in (running, *self._scans.values()) for _, totals in each]
        is_shared = self.layout.shares_steps(self._launch) and not is_unrolled(op)
        for step in self._shared_steps(op, running) if is_shared else self._steps(op, carrying):
            self.indices[op.variable] = step
            self.copy_all(work_in(op.block))
            self._accumulate(running)
        for combiner, totals in running:
            for result, total in zip(combiner.results, totals):
                self.values[result] = self.convert(total, result.type.dtype)

    def _start(self, combiner: Combiner, additions: int) -> tuple[Combiner, Totals]:
        return combiner, list(
            map(self.convert, combiner.identities(self), combiner.running_dtypes(additions))
        )

    def _shared_steps(self, op: ReductionOp, running: Sequence[tuple[Combiner, Totals]]) -> Iterator[Index]:
        """Each thread or lane takes some steps, and then their totals are combined."""
        steps, carrying, lanes = steps_of(op), [totals for _, totals in running], self.layout.step_sharers
        whole = [Symbol(steps)]
        needed = self._limits(op.block, {op.variable: joined(whole)}, whole).along(*whole)
        if not running:
            yield from self._loop(steps, [] if needed.is_known else [needed.scalar], "vector", ())
            return
        identities = [totals[:] for totals in carrying]
        partials = [[self.local(each.type.dtype, lanes) for each in totals] for totals in carrying]

        def keep(lane: Index) -> None:
            for total, array in zip(chain(*carrying), chain(*partials)):
                self.store(total, array, lane)

        if self.layout.worker == "block":
            with self.loop(lanes, "vector") as lane:
                with self.loop(
                    -(-steps // lanes), None, (needed.index() + (lanes - 1) - lane) // lanes, carrying
                ) as trip:
                    yield self.named(trip * lanes + lane, steps)
                keep(lane)
        else:
            with self.loop(lanes, "vector") as lane:
                keep(lane)
            for count, width, first in (
                (steps // lanes, lanes, 0),
                (1, steps % lanes, steps - steps % lanes),
            ):
                if count and width:
                    with (
                        self.loop(count, limit=needed.over(lanes).index()) as trip,
                        self.loop(width, "vector") as lane,
                    ):
                        for totals, arrays in zip(carrying, partials):
                            totals[:] = [self.load(each, lane) for each in arrays]
                        yield trip * lanes + lane + first
                        keep(lane)
        for totals, start in zip(carrying, identities):
            totals[:] = start
        with self.loop(lanes, carrying=carrying) as lane:
            for (combiner, totals), arrays in zip(running, partials):
                totals[:] = combiner.combine(self, totals, [self.load(each, lane) for each in arrays])

    def _accumulate(self, running: Sequence[tuple[Combiner, Totals]]) -> None:
        for combiner, totals in running:
            totals[:] = combiner.accumulate(self, totals)
            self.values.update(zip(combiner.results, totals))

    def _product(self, op: ProductOp) -> None:
        total = [self.literal(0, op.value.type.dtype)]
        for step in self._steps(op, [total]):
            for side in op.blocks:
                self.indices[side.args[0]] = step
                self.copy_all(work_in(side))
            total[0] = self.apply("fma", *(self.values[yielded(side)[0]] for side in op.blocks), *total)
        self.values[op.value] = total[0]
