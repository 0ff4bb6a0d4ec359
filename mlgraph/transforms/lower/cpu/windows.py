"""The schedule for elementwise work that reads neighbouring elements, as pooling does: whole vectors only.

The C compiler leaves a loop scalar if it has a strided load under a guard, and on a short row the scalar
ends take longer than all the vectors between them. So this reads ahead:

    for %i in 56 { y[%i] = if 2 %i - 1 >= 0 { x[2 %i - 1] } else { fill } ... }
    =>
    for %i in 64, as a vector { row[%i] = where(2 %i - 1 >= 0, x[2 %i - 1], fill) ... }
    for %i in 56, as a vector { y[%i] = row[%i] }

What is read beyond a row or a guard belongs to another row, and is thrown away. That is safe if

1. the body has no loops, checks or indices that come from data, and stores nothing under a guard;
2. every index moves evenly along the row, so that one test finds whether all of a row's loads are inside
   their buffers. The few rows that fail it, at a tensor's two ends, run the body as it was.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import partial, reduce
from math import lcm, prod
from typing import NamedTuple

from mlgraph.core.target import Target
from mlgraph.dialects.base import Op, nested_ops, ops_of
from mlgraph.dialects.index import Index, Symbol, Variable
from mlgraph.dialects.kernel import (
    ApplyOp,
    ConvertOp,
    EvaluateOp,
    GuardOp,
    Indexed,
    InsideOp,
    KernelOp,
    LiteralOp,
    LoadOp,
    RoutineOp,
    StoreOp,
    WithinOp,
    YieldOp,
    work_in,
    yielded,
)
from mlgraph.dialects.types import Buffer, Scalar, ScalarType
from mlgraph.transforms.kernel.accesses import index_in_full, joined, split_dimension
from mlgraph.transforms.kernel.costs import work_of
from mlgraph.transforms.kernel.extents import Count
from mlgraph.transforms.lower.cpu.segments import segments_of
from mlgraph.transforms.lower.cpu.tasks import GRAIN, Task, ceil_div

WIDEST_STRIDE = 4  # that is loaded as whole vectors, and the most points that a step takes
SHORT_ROW = 128  # steps. On a longer row the ends hardly count
SHORTEST_VECTOR = 8  # lanes. What is left of a loop runs one step at a time
LIGHT_BODY = 16  # cheap operations
WIDEST_BLOCK = 256  # steps that are tested together
MOST_COPIED_OPS = 1000  # in all the copies of a body


class Run(NamedTuple):
    """Loads that differ only by a constant."""

    buffer: Buffer
    start: Index
    stride: int


class Row:
    """A kernel's innermost dimension, in steps of `period` points, and its indices at each of those."""

    def __init__(self, kernel: KernelOp) -> None:
        (point,) = kernel.domain
        indexed = [op for op in nested_ops(kernel.block) if isinstance(op, Indexed)]
        *self.outer, column = split_dimension(point, kernel.block)
        if self.outer and column.type.size <= WIDEST_STRIDE:
            column = Symbol(self.outer.pop().type.size * column.type.size)
        self.column, self.length = column, column.type.size
        self.position = joined([*self.outer, column])
        self.indices = {op: index_in_full(op).substitute({point: self.position}) for op in indexed}
        quotients = (each for index in self.indices.values() for each in index.quotients())
        self.period = lcm(*(each.divisor for each in quotients if each.numerator.mentions(column)))
        self.steps = ceil_div(self.length, self.period)
        self.step = Symbol(self.steps)
        self.phases = [self._in_phase(n) for n in range(self.period if self.period <= WIDEST_STRIDE else 0)]

    def _in_phase(self, phase: int) -> dict[Indexed, Index]:
        column = {self.column: Index.of(self.step) * self.period + phase}
        return {op: index.substitute(column) for op, index in self.indices.items()}

    def runs(self) -> dict[Run, set[int]]:
        """With the offsets that each has."""
        found: dict[Run, set[int]] = defaultdict(set)
        for op, index in (each for phase in self.phases for each in phase.items()):
            if isinstance(op, LoadOp):
                found[self.run_of(op, index)].add(index.constant)
        return found

    def run_of(self, op: LoadOp, index: Index) -> Run:
        stride = index.stride(self.step) or 0
        return Run(op.buffer, index - Index.of(self.step) * stride - index.constant, stride)


def row_of_windows(kernel: KernelOp) -> Row | None:
    """None, unless the schedule is safe, and gains."""
    ops = list(nested_ops(kernel.block))
    sizes = {op.size for op in ops if isinstance(op, InsideOp)}
    loaded = [op.buffer for op in ops if isinstance(op, LoadOp) and op.value not in sizes]
    has_guards = any(isinstance(op, GuardOp) for op in ops)
    is_large = kernel.domain[0].type.size * work_of(kernel.block) >= GRAIN
    if not (is_large and loaded) or not (has_guards or len(set(loaded)) < len(loaded)):
        return None
    if not all(_can_run_ahead(op, kernel) for op in ops) or any(map(_is_scalar, ops)):
        return None
    row = Row(kernel)
    indices = (index for phase in row.phases for index in phase.values())
    if not row.phases or row.steps < 4 or any(index.stride(row.step) is None for index in indices):
        return None
    if any(isinstance(op, StoreOp) and index.stride(row.column) != 1 for op, index in row.indices.items()):
        return None
    runs = row.runs()
    if len(ops) * row.period > MOST_COPIED_OPS or not all(0 <= run.stride <= WIDEST_STRIDE for run in runs):
        return None
    if any(_is_often_outside(run, offsets, row) for run, offsets in runs.items()):
        return None
    return row if _gains(kernel, row, has_guards) else None


def _gains(kernel: KernelOp, row: Row, has_guards: bool) -> bool:
    """Over the `map` schedule, which cuts a row into segments, and wastes no lanes."""
    runs, segments = row.runs(), segments_of(kernel.block, {kernel.domain[0]: row.position}, row.column)
    is_masked = has_guards and len(segments) == 1
    is_strided = any(run.stride > 1 for run in runs)
    ends = sum(len(each) % SHORTEST_VECTOR for each in segments)
    has_ends = ends > 0 or row.steps % SHORTEST_VECTOR > 0
    is_ragged = row.steps <= (SHORT_ROW if has_guards else SHORT_ROW // 2) and (is_masked or has_ends)
    if not any(run.stride and len(offsets) > 1 for run, offsets in runs.items()):  # it reads no neighbours
        return is_ragged and row.period > 1
    if row.length % row.period or (has_guards and is_strided):  # `map` would be scalar
        return True
    if is_strided or row.period > 1 or row.steps < 2 * SHORTEST_VECTOR:
        return is_ragged
    # Only the ends would be scalar. A single step, or those of a light body, cost less than the wasted lanes.
    return is_ragged and ends != 1 and work_of(kernel.block) > LIGHT_BODY


def _is_often_outside(run: Run, offsets: set[int], row: Row) -> bool:
    """As the loads of a concatenation's pieces are, or of a table that is no longer than a row."""
    (low, high), size = run.start.bounds, run.buffer.type.size
    beyond = max(0, -low - min(offsets)) + max(0, high + max(offsets) + run.stride * row.steps - size)
    if not run.stride and not beyond:
        return False
    return 8 * (beyond + run.stride * min(row.steps, WIDEST_BLOCK)) > size


def _is_scalar(op: Op) -> bool:
    """Whether the op takes each lane in turn, so that the wasted ones are not free."""
    return isinstance(op, ApplyOp) and op.fn.data in ("floor_divide", "remainder")


def _can_run_ahead(op: Op, kernel: KernelOp) -> bool:
    if isinstance(op, StoreOp):
        return op.parent is kernel.block and not op.combine
    if isinstance(op, ConvertOp):
        return isinstance(op.value.type, ScalarType)
    return isinstance(op, LiteralOp | ApplyOp | LoadOp | EvaluateOp | WithinOp | InsideOp | GuardOp | YieldOp)


def lower_windows(kernel: KernelOp, row: Row, target: Target) -> None:
    task, (point,) = Task(kernel), kernel.domain
    lanes = min(target.vector_bytes // 4, 1 << (row.steps - 1).bit_length())
    width = lanes * ceil_div(row.steps, lanes * ceil_div(row.steps, WIDEST_BLOCK))
    block = Symbol(ceil_div(row.steps, width))
    dimensions = [*row.outer, block]
    count = prod(each.type.size for each in dimensions)
    share = ceil_div(count, task.count_for(point.type.size * work_of(kernel.block)))
    limits = task.limits(point, [*row.outer, row.column])

    def extent(dimension: Symbol) -> Count:
        return (
            limits.along(row.column).over(width * row.period)
            if dimension is block
            else limits.along(dimension)
        )

    (part,) = task.numbered(ceil_div(count, share))
    never = task.convert(
        task.add(RoutineOp("mlg_opaque", [task.literal(0, "i64")], [ScalarType("i64")])), "bool"
    )
    with task.share(part, share, dimensions, extent) as coordinates:
        writer = _BlockWriter(task, row, coordinates, coordinates[block] * width, width, never)
        for is_inside in task.branch(writer.loads_are_inside()):
            if is_inside:
                writer.write_ahead(ops_of(kernel.block))
                continue
            with task.loop(writer.columns, limit=writer.remaining) as offset:
                column = task.named(writer.first * row.period + offset, row.length)
                task.indices[point] = row.position.substitute(coordinates | {row.column: column})
                task.copy_all(ops_of(kernel.block))
    task.finish("windows")


class _BlockWriter:
    """Writes `width` steps of one row, from the `first`."""

    def __init__(
        self,
        task: Task,
        row: Row,
        coordinates: Mapping[Variable, Index],
        first: Index,
        width: int,
        never: Scalar,
    ) -> None:
        self._task, self._row, self._coordinates = task, row, coordinates
        self._width, self._never = width, never
        self.first, self.columns = first, min(row.length, width * row.period)
        self.remaining = first * -row.period + row.length
        self._runs = row.runs()
        self._loaded: dict[tuple[Run, int], Scalar] = {}

    def _at(self, index: Index, step: Index) -> Index:
        return index.substitute({**self._coordinates, self._row.step: step})

    def _offsets(self, run: Run) -> Sequence[int]:
        """gcc leaves the last vector's worth scalar, unless strided loads leave no gaps."""
        offsets: list[int] = []
        for offset in sorted(self._runs[run]):
            if not offsets or offset > offsets[-1]:
                offsets += range(offset, offset + max(1, run.stride))
        return offsets

    def loads_are_inside(self) -> Scalar:
        tests = []
        for run in self._runs:
            offsets = self._offsets(run)
            extent = run.stride * (self._width - 1) + offsets[-1] - offsets[0]
            start = self._at(run.start, Index()) + self.first * run.stride + offsets[0]
            tests.append(self._task.add(WithinOp(start, max(0, run.buffer.type.size - extent))))
        return reduce(partial(self._task.apply, "and"), tests)

    def write_ahead(self, ops: Sequence[Op]) -> None:
        task, row, size = self._task, self._row, self._width * self._row.period
        stores = [op for op in ops if isinstance(op, StoreOp)]
        kept = {op: task.local(op.buffer.type.dtype, size) for op in stores if row.length % size}
        with task.loop(self._width, "vector") as lane:
            step = self.first + lane
            self._load_all(step)
            for phase, indices in enumerate(row.phases):
                self._compute((op for op in ops if op not in stores), indices, step)
                for op in stores:
                    place = (
                        (kept[op], lane * row.period + phase)
                        if kept
                        else (task.values[op.buffer], self._at(indices[op], step))
                    )
                    task.store(task.values[op.inputs[0]], *place)
        for op, local in kept.items():
            with task.loop(self.columns, "vector", self.remaining) as offset:
                start = self._at(row.phases[0][op], self.first)
                task.store(task.load(local, offset), task.values[op.buffer], start + offset)

    def _load_all(self, step: Index) -> None:
        """A load that only fills a gap stays, behind a choice that the C compiler cannot see through."""
        task = self._task
        for run, used in self._runs.items():
            start = self._at(run.start, step) + step * run.stride
            for offset in self._offsets(run):
                value = task.load(task.values[run.buffer], start + offset)
                if offset not in used:
                    offset = min(used)
                    value = task.apply("where", self._never, value, self._loaded[run, offset])
                self._loaded[run, offset] = value

    def _compute(self, ops: Iterable[Op], indices: Mapping[Indexed, Index], step: Index) -> None:
        task = self._task
        for op in ops:
            if isinstance(op, LoadOp):
                task.bind(op.value, self._loaded[self._row.run_of(op, indices[op]), indices[op].constant])
            elif isinstance(op, WithinOp):
                low, high = indices[op].bounds
                if (always := low >= 0 and high < op.size.data) or high < 0 or low >= op.size.data:
                    task.bind(op.value, task.literal(always, "bool"))
                else:
                    task.bind(op.value, self._within(self._at(indices[op], step), op.size.data))
            elif isinstance(op, InsideOp):
                task.bind(
                    op.value,
                    task.add(InsideOp(task.values[op.size], self._at(indices[op], step), op.scale.data)),
                )
            elif isinstance(op, EvaluateOp):
                if isinstance(op.value.type, ScalarType):
                    task.bind(op.value, task.add(EvaluateOp(self._at(indices[op], step), op.value.type)))
            elif isinstance(op, GuardOp):
                for side in op.blocks:
                    self._compute(work_in(side), indices, step)
                for result, *sides in zip(op.results, *map(yielded, op.blocks)):
                    task.bind(result, self._choice(op.condition, *(task.values[x] for x in sides)))
            else:
                task.copy(op)

    def _within(self, index: Index, size: int) -> Scalar:
        """In 32 bits where they do, so that the test fills no more vectors than the data."""
        task, dtype = self._task, "u32" if max(size, *map(abs, index.bounds)) < 2**31 else "u64"
        return task.apply("less", task.convert(task.evaluate(index), dtype), task.literal(size, dtype))

    def _choice(self, condition: Scalar, inside: Scalar, outside: Scalar) -> Scalar:
        """One test at a time, since gcc is slow to make a mask of a flag that all lanes share."""
        if isinstance(op := condition.owner, ApplyOp) and op.fn.data == "and":
            return self._choice(op.inputs[0], self._choice(op.inputs[1], inside, outside), outside)
        return self._task.apply("where", self._task.values[condition], inside, outside)
