"""The schedule for reductions with neighbouring points of the domain in vector lanes.

Each straight part of the body becomes a vector loop over a block of points, and the reductions go outside
those: column sums, short rows, scans, scatters, sparse products.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from itertools import chain
from math import prod

from xdsl.ir import Block

from mlgraph.dialects.base import Op, ops_of
from mlgraph.dialects.index import Index, Symbol
from mlgraph.dialects.kernel import (
    Indexed,
    KernelOp,
    LocalOp,
    ReductionOp,
    ScanStepOp,
)
from mlgraph.dialects.types import AnyValue, IndexValue
from mlgraph.transforms.kernel.accesses import joined, split_dimension
from mlgraph.transforms.kernel.combiners import combiners_of
from mlgraph.transforms.kernel.costs import steps_of, work_of
from mlgraph.transforms.kernel.extents import Limits, hints_in
from mlgraph.transforms.lower.cpu.partials import Partials
from mlgraph.transforms.lower.cpu.strips import Strip
from mlgraph.transforms.lower.cpu.tasks import Task, ceil_div

WIDEST_BLOCK = 256  # points that go through the reductions together
KEPT_ELEMENTS = 16384  # in all the locals of a block


def lower_across_lanes(kernel: KernelOp) -> None:
    task, (point,) = Task(kernel), kernel.domain
    dimensions = split_dimension(point, kernel.block)
    position = {point: joined(dimensions)}
    reductions = [op for op in ops_of(kernel.block) if isinstance(op, ReductionOp)]
    lane = lane_among(dimensions)
    if any(op.inputs for op in reductions):  # all the lanes must take the same steps
        varying = varying_along(kernel.block, position, dimensions[-1:])
        fixed = not any(limit in varying for op in reductions for limit in op.inputs)
        lane = dimensions[-1] if fixed else Symbol(1)
    outer = [each for each in dimensions if each is not lane]
    length, rows = lane.type.size, prod(each.type.size for each in outer)

    tasks, limits = task.count_for(point.type.size * work_of(kernel.block)), task.limits(point, dimensions)
    width = min(length, 64 * ceil_div(length, 64 * ceil_div(tasks, rows)))
    kept = sum(op.value.type.size for op in ops_of(kernel.block) if isinstance(op, LocalOp))
    width = min(width, WIDEST_BLOCK, max(16, KEPT_ELEMENTS // max(1, kept) // 16 * 16))
    width = next((each for each in range(width, width // 2, -16) if length % each == 0), width)
    blocks = ceil_div(length, width)
    row_share = min(rows, ceil_div(rows * blocks, tasks))
    block_share = ceil_div(blocks, ceil_div(tasks, ceil_div(rows, row_share)))

    row_part, block_part = task.numbered(ceil_div(rows, row_share), ceil_div(blocks, block_share))
    extent = limits.along(lane)
    stop = extent.index()
    with task.loop(block_share, limit=extent.over(width).index() - block_part * block_share) as step:
        start = (block_part * block_share + step) * width
        with task.share(row_part, row_share, outer, limits.along) as coordinates:

            def place(offset: Index) -> None:
                along = task.named(start + offset, length)
                task.indices[point] = position[point].substitute(coordinates | {lane: along})

            limit = stop - start if length % width or stop.terms else None
            varying = varying_along(kernel.block, position, [lane])
            _Reducer(task, width, limit, place, varying).write(ops_of(kernel.block))
    task.finish("lanes")


def lane_among(dimensions: Sequence[Symbol]) -> Symbol:
    """The innermost that can fill a vector, or else the longest."""
    return max(reversed(dimensions), key=lambda each: min(each.type.size, 8))


def varying_along(block: Block, position: dict[IndexValue, Index], lanes: Sequence[Symbol]) -> set[AnyValue]:
    """The values that differ from lane to lane."""
    varying: set[AnyValue] = set()

    def varies(op: Op) -> bool:
        if isinstance(op, Indexed) and any(map(op.index.substitute(position).mentions, lanes)):
            return True
        inner = any([varies_and_notes(each) for nested in op.blocks for each in ops_of(nested)])  # noqa: C419
        return (
            inner or isinstance(op, LocalOp | ReductionOp | ScanStepOp) or not varying.isdisjoint(op.inputs)
        )

    def varies_and_notes(op: Op) -> bool:
        if result := varies(op):
            varying.update(op.results)
        return result

    for op in ops_of(block):
        varies_and_notes(op)
    return varying


class _Reducer(Strip):
    def __init__(
        self,
        task: Task,
        width: int,
        limit: Index | None,
        place: Callable[[Index], None],
        varying: set[AnyValue],
    ) -> None:
        super().__init__(task, width, limit, place, varying)
        self._totals: dict[Op, list[Partials]] = {}  # of the scans

    def write(self, ops: Sequence[Op], finish: Callable[[Index], None] | None = None) -> None:
        straight: list[Op] = []
        for op in ops:
            if isinstance(op, ReductionOp):
                self._straight_line(straight, None)
                self._reduction(op)
                straight = []
            elif isinstance(op, LocalOp):
                self._task.bind(
                    op.value, self._task.local(op.value.type.dtype, op.value.type.size * self._width)
                )
            else:
                straight.append(op)
        self._straight_line(straight, finish)

    def _copy(self, op: Op, lane: Index) -> None:
        task = self._task
        if isinstance(op, ScanStepOp):
            for each in self._totals[op]:
                task.values.update(zip(each.combiner.results, each.accumulate(lane)))
        else:
            super()._copy(op, lane)

    def _reduction(self, reduction: ReductionOp) -> None:
        task, width = self._task, self._width
        partials = [Partials(task, each, width, steps_of(reduction)) for each in combiners_of(reduction)]
        scans = [op for op in ops_of(reduction.block) if isinstance(op, ScanStepOp)]
        self._totals = {op: [Partials(task, each, width, 0) for each in combiners_of(op)] for op in scans}
        if partials or scans:
            with task.loop(width, "vector") as lane:
                for each in chain(partials, *self._totals.values()):
                    each.clear(lane)

        def accumulate(lane: Index) -> None:
            for each in partials:
                each.accumulate(lane)

        with ExitStack() as loops:
            if reduction.inputs:
                limits = [task.values[each] for each in reduction.inputs]
                task.indices[reduction.variable] = loops.enter_context(
                    task.span(limits[0], limits[1], reduction.variable.type.size)
                )
            else:
                dimensions = split_dimension(reduction.variable, reduction.block, task.indices)
                hints = [each for each in hints_in(reduction.block) if each.value not in self._varying]
                stops = list(map(Limits.of(task, hints, reduction.variable, dimensions).limit, dimensions))
                steps = [
                    loops.enter_context(task.loop(x.type.size, limit=y)) for x, y in zip(dimensions, stops)
                ]
                task.indices[reduction.variable] = joined(dimensions, steps)
            self.write(ops_of(reduction.block), accumulate)
        for each in partials:
            self._arrays.update(zip(each.combiner.results, each.arrays))
