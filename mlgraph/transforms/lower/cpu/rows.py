"""The schedule for reductions along contiguous rows: one row at a time, with vector lanes along it."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack

from mlgraph.dialects.base import Op, ops_of
from mlgraph.dialects.elementwise import COSTLY, FUNCTIONS
from mlgraph.dialects.index import Index
from mlgraph.dialects.kernel import (
    ApplyOp,
    ConvertOp,
    KernelOp,
    LiteralOp,
    LoadOp,
    ReductionOp,
    StoreOp,
)
from mlgraph.dialects.types import ScalarType
from mlgraph.transforms.kernel.accesses import accesses, index_in_full, joined, split_dimension
from mlgraph.transforms.kernel.combiners import combiners_of
from mlgraph.transforms.kernel.costs import work_of
from mlgraph.transforms.kernel.extents import Limits, hints_in
from mlgraph.transforms.lower.cpu.flags import FLAG_LANES, WideFlags, needs_flag_lanes
from mlgraph.transforms.lower.cpu.lanes import lane_among
from mlgraph.transforms.lower.cpu.partials import Partials
from mlgraph.transforms.lower.cpu.segments import segments_of
from mlgraph.transforms.lower.cpu.tasks import Task, ceil_div

SHORTEST_ROW = 16
FEWEST_FINISHED, MOST_FINISHED = 16, 4096  # rows of a task, whose epilogue can run in vector lanes


def suits_rows(kernel: KernelOp) -> bool:
    """Whether more of the accesses are contiguous along the reductions than across them."""
    reductions = [op for op in ops_of(kernel.block) if isinstance(op, ReductionOp)]
    if any(op.order or op.inputs for op in reductions):
        return False
    (point,) = kernel.domain
    outer = split_dimension(point, kernel.block)
    along = across = 0.0
    for reduction in reductions:
        inner = split_dimension(reduction.variable, reduction.block, {point: joined(outer)})
        if inner[-1].type.size < SHORTEST_ROW and lane_among(outer).type.size > inner[-1].type.size:
            return False
        for op in accesses(reduction.block):
            index = index_in_full(op).substitute({point: joined(outer), reduction.variable: joined(inner)})
            along += _load_cost(index.stride(inner[-1]))
            across += _load_cost(index.stride(outer[-1]))
            if (
                index.stride(inner[-1]) == index.stride(outer[-1]) == 1
            ):  # a sliding window: take its longer side
                along += inner[-1].type.size < outer[-1].type.size
    return along <= across or outer[-1].type.size < 4


def _load_cost(stride: int | None) -> float:
    """A part of complex numbers is every other element, which takes a shuffle and no load for each lane."""
    return 0 if stride in (0, 1) else 0.25 if stride == 2 else 1


def lower_along_rows(kernel: KernelOp) -> None:
    task, (point,) = Task(kernel), kernel.domain
    dimensions, rows = split_dimension(point, kernel.block), point.type.size
    share, limits = (
        ceil_div(rows, task.count_for(rows * work_of(kernel.block))),
        task.limits(point, dimensions),
    )
    (part,) = task.numbered(ceil_div(rows, share))
    ops = ops_of(kernel.block)
    fills_vectors = len(dimensions) == 1 and FEWEST_FINISHED <= share <= MOST_FINISHED
    epilogue = _costly_epilogue(ops) if fills_vectors and not limits.bound(dimensions[0]) else []
    head = ops[: len(ops) - len(epilogue)]
    made = {result for op in head for result in op.results}
    passed = {x: task.local(x.type.dtype, share) for op in epilogue for x in op.inputs if x in made}
    with task.share(part, share, dimensions, limits.along) as coordinates:
        row = task.indices[point] = joined(dimensions).substitute(coordinates)
        for op in head:
            if isinstance(op, ReductionOp):
                _reduction(task, op)
            else:
                task.copy(op)
        for value, local in passed.items():
            task.store(task.values[value], local, row - part * share)
    if epilogue:
        with task.loop(share, "vector", part * -share + rows) as lane:
            task.indices[point] = part * share + lane
            task.values.update((value, task.load(local, lane)) for value, local in passed.items())
            task.copy_all(epilogue)
    task.finish("rows")


def _costly_epilogue(ops: Sequence[Op]) -> Sequence[Op]:
    """What follows the last reduction, such as an activation, if it is worth doing for many rows at once."""
    last = max(number for number, op in enumerate(ops) if isinstance(op, ReductionOp))
    epilogue, made = ops[last + 1 :], {result for op in ops[: last + 1] for result in op.results}
    is_costly = any(isinstance(op, ApplyOp) and FUNCTIONS[op.fn.data].cost >= COSTLY for op in epilogue)
    is_plain = all(isinstance(op, ApplyOp | ConvertOp | LiteralOp | LoadOp | StoreOp) for op in epilogue)
    needs_scalars = all(isinstance(x.type, ScalarType) for op in epilogue for x in op.inputs if x in made)
    return epilogue if is_costly and is_plain and needs_scalars else []


def _reduction(task: Task, op: ReductionOp) -> None:
    *outer, inner = dimensions = split_dimension(op.variable, op.block, task.indices)
    length, limits = inner.type.size, Limits.of(task, hints_in(op.block), op.variable, dimensions)
    # Several vectors of partial results, so that each addition need not wait for the last.
    lanes = 64 if length >= 512 and work_of(op.block) < 16 else 32 if length >= 64 else 16
    if length >= FLAG_LANES and needs_flag_lanes(op.block):
        lanes = FLAG_LANES
    lanes = min(lanes, 1 << (length - 1).bit_length()) if op.results else length
    partials = [Partials(task, each, lanes, op.variable.type.size // lanes) for each in combiners_of(op)]
    if partials:
        with task.loop(lanes, "vector") as lane:
            for each in partials:
                each.clear(lane)
    segments = segments_of(op.block, task.indices | {op.variable: joined(dimensions)}, inner, lanes)
    body = WideFlags(task, op.block, lanes)

    def vector_loop(coordinates: list[Index], start: Index, count: int, limit: Index | None = None) -> None:
        def place(lane: Index) -> None:
            step = start + lane if limit is None else task.named(start + lane, length)
            task.indices[op.variable] = joined(dimensions, [*coordinates, step])

        with body.loop(count, place, limit) as lane:
            for each in partials:
                each.accumulate(lane)

    with ExitStack() as loops:
        extent, stops = limits.along(inner), list(map(limits.limit, outer))
        whole_steps = (extent // lanes).index()
        coordinates = [loops.enter_context(task.loop(x.type.size, limit=y)) for x, y in zip(outer, stops)]
        for segment in segments if op.results or extent.is_known else ():
            with task.loop(len(segment), limit=whole_steps - segment.start) as step:
                vector_loop(coordinates, (step + segment.start) * lanes, lanes)
        if not extent.is_known:
            done = whole_steps * lanes if op.results else Index()
            vector_loop(coordinates, done, lanes, extent.index() - done)
        elif length % lanes:
            vector_loop(coordinates, Index(length - length % lanes), length % lanes)
    for each in partials:
        for result, total in zip(each.combiner.results, each.fold() if lanes > 1 else each.load(Index())):
            task.bind(result, task.convert(total, result.type.dtype))
