"""The schedules in which no thread needs another's result: maps, transposes and scatters."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from mlgraph.core.elements import is_float
from mlgraph.core.target import Target
from mlgraph.dialects.base import ops_of
from mlgraph.dialects.gpu import BLOCK, WARP
from mlgraph.dialects.index import Index, Symbol
from mlgraph.dialects.kernel import KernelOp, LoadOp, ReductionOp, StoreOp
from mlgraph.transforms.kernel.accesses import accesses, joined, split_dimension
from mlgraph.transforms.lower.gpu.extents import any_of
from mlgraph.transforms.lower.gpu.lanes import Lanes, vector_length
from mlgraph.transforms.lower.gpu.thread import Thread, ceil_div

SMALL_BLOCK = 64  # spreads a little work over more multiprocessors
TILE = 32
MOST_TILES = 4  # in shared memory at once


def lower_map(kernel: KernelOp, target: Target) -> None:
    """Each thread takes one vector of points. The last few threads take the points that are left over."""
    (point,), ops = kernel.domain, ops_of(kernel.block)
    dimensions = split_dimension(point, kernel.block)
    for across in dimensions[:-1]:
        if loads := _transposed_loads(kernel, dimensions, across):
            _lower_transpose(kernel, dimensions, across, loads)
            return
    width = vector_length(kernel.block) if point.type.size >= target.busy_threads else 1
    vectors, rest = divmod(point.type.size, width)
    thread, number = one_thread_each(kernel, vectors + rest, target)

    def write(start: Index, count: int) -> None:
        with thread.provided(thread.needs(kernel.block, {point: start + any_of(count)})):
            Lanes.along(thread, point, start, count).write(ops)

    with thread.inside((number, vectors)):
        write(number * width, width)
    if rest:
        with thread.inside((number - vectors, rest)):
            write(number + vectors * (width - 1), 1)
    thread.finish("map")


def lower_scatter(kernel: KernelOp, reduction: ReductionOp, target: Target) -> None:
    """Each thread takes one update, in the order in which the updates lie in memory."""
    (point,) = kernel.domain
    dimensions = split_dimension(point, kernel.block)
    stores = [op for op in accesses(reduction.block) if isinstance(op, StoreOp)]
    last, split = dimensions[-1], {point: joined(dimensions)}
    inner = last.type.size if all(op.index.substitute(split).stride(last) == 1 for op in stores) else 1
    shape = point.type.size // inner, reduction.variable.type.size, inner
    thread, number = one_thread_each(kernel, prod(shape), target)
    with thread.inside((number, prod(shape))):
        before, thread.indices[reduction.variable], after = thread.coordinates(number, shape)
        row = before * inner + after
        with thread.provided(thread.needs(reduction.block, {point: row})):
            lanes = Lanes.along(thread, point, row, 1)
            for op in ops_of(kernel.block):
                lanes.write(ops_of(reduction.block) if op is reduction else [op])
    rounds = any(
        op.combine and op.combine.data in ("sum", "prod") and is_float(op.buffer.type.dtype) for op in stores
    )
    thread.finish("unordered scatter" if rounds else "scatter")


def one_thread_each(kernel: KernelOp, count: int, target: Target) -> tuple[Thread, Index]:
    threads = min(BLOCK if count >= target.busy_threads else SMALL_BLOCK, ceil_div(count, WARP) * WARP)
    thread = Thread(kernel, ceil_div(count, threads), threads)
    return thread, thread.named(thread.block_id * threads + thread.id, thread.blocks * threads)


def _transposed_loads(kernel: KernelOp, dimensions: Sequence[Symbol], across: Symbol) -> list[LoadOp]:
    """The loads that are contiguous along `across`, and far apart along the innermost dimension."""
    (point,), along = kernel.domain, dimensions[-1]
    if min(across.type.size, along.type.size) < TILE // 2:
        return []
    return [
        op
        for op in ops_of(kernel.block)
        if isinstance(op, LoadOp)
        and op.inputs[1:] == (point,)
        and (index := op.index.substitute({point: joined(dimensions)})).stride(across) == 1
        and abs(index.stride(along) or 0) >= TILE // 2
    ][:MOST_TILES]


def _lower_transpose(
    kernel: KernelOp, dimensions: Sequence[Symbol], across: Symbol, loads: Sequence[LoadOp]
) -> None:
    """A block reads square tiles along their rows and uses them along their columns, so both coalesce."""
    (point,), along = kernel.domain, dimensions[-1]
    steps = [TILE if each in (across, along) else 1 for each in dimensions]
    counts = [ceil_div(each.type.size, step) for each, step in zip(dimensions, steps)]
    thread = Thread(kernel, prod(counts), BLOCK)
    corner = {
        each: coordinate * step
        for each, coordinate, step in zip(dimensions, thread.coordinates(thread.block_id, counts), steps)
    }
    square = {each: corner[each] + any_of(step) for each, step in zip(dimensions, steps)}
    thread.leave_unless(thread.needs(kernel.block, {point: joined(dimensions).substitute(square)}))
    pitch = TILE + 1  # so that a column lies in 32 different banks
    tiles = {op: thread.shared(op.value.type.dtype, TILE * pitch) for op in loads}
    first_row, fast = thread.coordinates(thread.id, (BLOCK // TILE, TILE))

    def move_to(across_offset: Index, along_offset: Index) -> list[tuple[Index, int]]:
        at = corner | {across: corner[across] + across_offset, along: corner[along] + along_offset}
        thread.indices[point] = joined(dimensions).substitute(at)
        return [(at[each], each.type.size) for each in (across, along)]

    with thread.loop(TILE * TILE // BLOCK, "unroll") as trip:
        slow = trip * (BLOCK // TILE) + first_row
        with thread.inside(*move_to(fast, slow)):
            for op, tile in tiles.items():
                thread.copy(op)
                thread.store(thread.values[op.value], tile, slow * pitch + fast)
    thread.barrier()
    with thread.loop(TILE * TILE // BLOCK, "unroll") as trip:
        slow = trip * (BLOCK // TILE) + first_row
        with thread.inside(*move_to(slow, fast)):
            for each in ops_of(kernel.block):
                if isinstance(each, LoadOp) and each in tiles:
                    thread.bind(each.value, thread.load(tiles[each], fast * pitch + slow))
                else:
                    thread.copy(each)
    thread.finish("transpose")
