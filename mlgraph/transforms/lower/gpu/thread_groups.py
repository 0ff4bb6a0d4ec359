"""Chooses how threads share the reductions of a kernel, from its shapes and the size of the GPU."""

from __future__ import annotations

from collections.abc import Sequence
from math import gcd
from typing import NamedTuple

from mlgraph.core.target import Target
from mlgraph.dialects.base import ops_of
from mlgraph.dialects.gpu import WARP
from mlgraph.dialects.index import Index, Symbol
from mlgraph.dialects.kernel import KernelOp, LocalOp, ReductionOp
from mlgraph.transforms.kernel.accesses import accesses, index_in_full, joined, split_dimension
from mlgraph.transforms.kernel.costs import steps_of
from mlgraph.transforms.lower.gpu.lanes import vector_length
from mlgraph.transforms.lower.gpu.thread import ceil_div, power_of_two

LONGEST_RUN = 32  # steps for one thread: they fit its registers, and an f32 sum of them loses little
LARGEST_GROUP = 1024
SHORTEST_RUN = 4  # and so many pay for its part in combining the results


class ThreadGroup(NamedTuple):
    """The threads that share a point's reductions. Member `m` takes steps `m`, `m + size`, and so on."""

    schedule: str
    size: int
    stride: int = 1  # from one member to the next. The threads between them have the next points.
    points: int = 1  # that a thread takes at once, as a vector
    steps: int = 1  # likewise


def thread_group_for(kernel: KernelOp, reductions: Sequence[ReductionOp], target: Target) -> ThreadGroup:
    (point,) = kernel.domain
    dimensions = split_dimension(point, kernel.block)
    points, inner, widest = point.type.size, dimensions[-1].type.size, min(4, vector_length(kernel.block))
    keeps_rows = any(isinstance(op, LocalOp) for op in ops_of(kernel.block))
    if any(op.inputs for op in reductions):
        if keeps_rows or any(op.order for op in reductions):
            return ThreadGroup("sparse", 1)
        # Neighbouring columns of the dense side share their row of the sparse one.
        columns = inner if len(dimensions) > 1 else 1
        width = gcd(widest, columns)
        stride = min(WARP, power_of_two(columns // width))
        size = power_of_two(ceil_div(sum(map(steps_of, reductions)), SHORTEST_RUN))
        return ThreadGroup("sparse", min(size, WARP // stride), stride, points=width)

    lengths = [op.variable.type.size for op in reductions]
    length, along_rows = max(lengths), _is_contiguous_along_reductions(kernel, reductions)
    if any(op.order for op in reductions):
        return ThreadGroup("scan", 1, steps=gcd(widest, *lengths) if along_rows else 1)
    is_large = points * length >= target.busy_threads * LONGEST_RUN
    if along_rows:
        width = gcd(widest, *lengths)
        run = (
            SHORTEST_RUN
            if not is_large
            else LONGEST_RUN
            if length <= WARP * LONGEST_RUN
            else LONGEST_RUN // 2
        )
        size = max(min(WARP, power_of_two(length // width)), min(256, power_of_two(ceil_div(length, run))))
        size = max(size, power_of_two(ceil_div(length, LONGEST_RUN)))
        return ThreadGroup("rows", min(size, LARGEST_GROUP), steps=width)
    size = min(WARP, power_of_two(length // (LONGEST_RUN // 2 if is_large else SHORTEST_RUN)))
    width = gcd(widest, inner) if points * size >= 4 * target.busy_threads and not keeps_rows else 1
    return ThreadGroup("columns", size, min(WARP, 512 // size, power_of_two(points // width)), points=width)


def _is_contiguous_along_reductions(kernel: KernelOp, reductions: Sequence[ReductionOp]) -> bool:
    """Whether fewer accesses jump about when neighbouring threads take neighbouring steps, and not points."""
    (point,) = kernel.domain
    outer = split_dimension(point, kernel.block)
    along = across = 0
    for reduction in reductions:
        inner = split_dimension(reduction.variable, reduction.block, {point: joined(outer)})
        for op in accesses(reduction.block):
            position = {point: joined(outer), reduction.variable: joined(inner)}
            if _slides(index_in_full(op).substitute(position), outer[-1], inner[-1]):
                return inner[-1].type.size > outer[-1].type.size  # both are runs, so take the longer
            index = op.index.substitute(position)
            along += index.stride(inner[-1]) not in (-1, 0, 1)
            across += index.stride(outer[-1]) not in (-1, 0, 1)
    return along <= across or point.type.size == 1


def _slides(index: Index, point: Symbol, step: Symbol) -> bool:
    """Whether neighbouring points read windows that overlap."""
    across, along = abs(index.stride(point) or 0), abs(index.stride(step) or 0)
    return 0 < across < along * step.type.size and 0 < along < across * point.type.size
