"""The schedule for elementwise work: a vector loop along the innermost dimension that can fill one."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from math import prod

from mlgraph.dialects.base import nested_ops, ops_of
from mlgraph.dialects.index import Index, Symbol, unflatten
from mlgraph.dialects.kernel import KernelOp
from mlgraph.transforms.kernel.accesses import accesses, index_in_full, joined, split_dimension
from mlgraph.transforms.kernel.costs import work_of
from mlgraph.transforms.kernel.extents import Count
from mlgraph.transforms.lower.cpu.lanes import lane_among, varying_along
from mlgraph.transforms.lower.cpu.segments import segments_of
from mlgraph.transforms.lower.cpu.tasks import GRAIN, Task, ceil_div

TRANSPOSED_BLOCK = 32  # so that the cache lines of a strided operand last until the next row
LONGEST_UNROLLED = 4  # points
MOST_COPIED_OPS = 400  # in all the copies of a body, since each costs the C compiler time


def lower_map(kernel: KernelOp) -> None:
    task, (point,), ops = Task(kernel), kernel.domain, ops_of(kernel.block)
    dimensions = split_dimension(point, kernel.block)
    position, lane = {point: joined(dimensions)}, lane_among(dimensions)
    work = point.type.size * work_of(kernel.block)
    copies = MOST_COPIED_OPS // len(list(nested_ops(kernel.block))) if work >= GRAIN else 1
    # Written out, a short dimension inside the lane's makes the accesses whole vectors again.
    inner = dimensions[dimensions.index(lane) + 1 :]
    limits = task.limits(point, dimensions)
    inner = (
        inner if _points(inner) <= min(LONGEST_UNROLLED, copies) and not any(map(limits.bound, inner)) else []
    )
    outer = [each for each in dimensions if each not in (lane, *inner)]
    length, rows, tasks = lane.type.size, _points(outer), task.count_for(work)
    segments = segments_of(kernel.block, position, lane) if copies > _points(inner) else [range(length)]

    indices = [index_in_full(op).substitute(position) for op in accesses(kernel.block)]
    across = [x for x in outer for each in indices if each.stride(x) == 1 and (each.stride(lane) or 0) > 16]
    outer.sort(key=lambda each: each in across[:1])
    width = min(length, TRANSPOSED_BLOCK if across else 64 * ceil_div(length, 64 * ceil_div(tasks, rows)))
    blocks = ceil_div(length, width)
    row_share = min(rows, max(ceil_div(rows * blocks, tasks), TRANSPOSED_BLOCK if across else 1))
    block_share = ceil_div(blocks, ceil_div(tasks, ceil_div(rows, row_share)))
    varying = varying_along(kernel.block, position, [lane, *inner])
    shared = [op for op in ops if op.results and op.results[0] not in varying]
    each_point = [op for op in ops if not op.results or op.results[0] in varying]

    row_part, block_part = task.numbered(ceil_div(rows, row_share), ceil_div(blocks, block_share))
    extent = limits.along(lane)
    stop, block_count = extent.index(), extent.over(width).index()
    with (
        task.loop(block_share, limit=block_count - block_part * block_share) as step,
        task.share(row_part, row_share, outer, limits.along) as coordinates,
    ):
        task.indices[point] = position[point].substitute(coordinates | dict.fromkeys([lane, *inner], Index()))
        task.copy_all(shared)
        for segment in segments:
            with _vector_loop(task, segment, (block_part * block_share + step) * width, width, stop) as along:
                for number in range(_points(inner)):
                    within = dict(zip(inner, unflatten(Index(number), [x.type.size for x in inner])))
                    task.indices[point] = position[point].substitute(coordinates | within | {lane: along})
                    task.copy_all(each_point)
    task.finish("map")


def _points(dimensions: Sequence[Symbol]) -> int:
    return prod(each.type.size for each in dimensions)


@contextmanager
def _vector_loop(task: Task, segment: range, start: Index, width: int, extent: Index) -> Iterator[Index]:
    """Over the part of a segment that lies in a block and within the extent, with the segment's bounds."""
    if extent.terms:
        low = Count.of(task, start).at_least(segment.start) - segment.start
        high = (Count.of(task, start) + width).at_most(Count.of(task, extent)).at_most(segment.stop)
        with task.span(low.scalar, (high - segment.start).scalar, len(segment), "vector") as offset:
            yield offset + segment.start
    elif not start.terms:
        with task.loop(len(segment), "vector") as offset:
            yield offset + segment.start
    elif segment.start == 0:
        with task.loop(width, "vector", Index(len(segment)) - start) as offset:
            yield task.named(start + offset, len(segment))
    else:
        first = task.apply("maximum", task.evaluate(start - segment.start), task.literal(0, "i64"))
        stop = task.at_most(len(segment), start + (width - segment.start))
        with task.span(first, stop, len(segment), "vector") as offset:
            yield offset + segment.start
