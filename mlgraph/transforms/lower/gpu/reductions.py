"""The schedule for kernels with reductions: a group of threads for each point.

Members combine their partial results in a fixed order, by shuffles within a warp and through shared memory
between warps, so the bits never change from run to run. A member takes the same steps in every reduction,
so it keeps its own part of a row in registers.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial, reduce

from mlgraph.core.elements import item_size
from mlgraph.dialects.base import Op, ops_of, replace
from mlgraph.dialects.gpu import WARP, ShuffleOp
from mlgraph.dialects.index import Index, Symbol
from mlgraph.dialects.kernel import KernelOp, LoadOp, LocalOp, ReductionOp, ScanStepOp, StoreOp
from mlgraph.dialects.types import Buffer, Scalar
from mlgraph.transforms.base import Run
from mlgraph.transforms.kernel.accesses import accesses
from mlgraph.transforms.kernel.builder import Carried, writes_memory
from mlgraph.transforms.kernel.combiners import Combiner, Totals, combiners_of
from mlgraph.transforms.kernel.extents import hints_in
from mlgraph.transforms.lower.gpu.extents import any_of
from mlgraph.transforms.lower.gpu.lanes import Lanes, lane_at
from mlgraph.transforms.lower.gpu.thread import Thread, ceil_div, power_of_two
from mlgraph.transforms.lower.gpu.thread_groups import LONGEST_RUN, ThreadGroup, thread_group_for

SMALLEST_BLOCK = 128
KEPT_BYTES = 384  # of rows in one thread's registers, and no more than KEPT_BLOCK_BYTES in a block's
KEPT_BLOCK_BYTES = 128 << 10


def lower_reductions(kernel: KernelOp, reductions: Sequence[ReductionOp], run: Run) -> None:
    group = thread_group_for(kernel, reductions, run.options.target)
    if run.allows("keep-rows") and group.schedule in ("rows", "columns"):
        _keep_repeated_loads(kernel, reductions, group)
    _Member(kernel, group).write(ops_of(kernel.block))


def _keep_repeated_loads(kernel: KernelOp, reductions: Sequence[ReductionOp], group: ThreadGroup) -> None:
    """What several reductions load at the same step is loaded by the first, and kept in a local."""
    steps = {size: Index.of(Symbol(size)) for size in (op.variable.type.size for op in reductions)}
    alike: dict[tuple[Buffer, Index], list[tuple[ReductionOp, LoadOp]]] = {}
    for reduction in reductions:
        for op in ops_of(reduction.block):
            if (
                isinstance(op, LoadOp)
                and op.buffer in kernel.buffers
                and op.index.mentions(reduction.variable)
            ):
                index = op.index.substitute({reduction.variable: steps[reduction.variable.type.size]})
                alike.setdefault((op.buffer, index), []).append((reduction, op))
    hints = {
        op: {
            (x.size, x.index.substitute({op.variable: steps[op.variable.type.size]}), x.scale)
            for x in hints_in(op.block)
        }
        for op in reductions
    }
    room = min(KEPT_BYTES, KEPT_BLOCK_BYTES // (group.size * group.stride)) * group.size // group.points
    room -= sum(op.value.type.bytes for op in ops_of(kernel.block) if isinstance(op, LocalOp))
    for (reduction, first), *later in alike.values():
        dtype, length = first.value.type.dtype, reduction.variable.type.size
        later = [each for each in later if hints[reduction] <= hints[each[0]]]  # a skipped step keeps nothing
        if not later or length * item_size(dtype) > room or length > LONGEST_RUN * group.size:
            continue
        room -= length * item_size(dtype)
        kernel.block.insert_op_before(row := LocalOp(dtype, length), reductions[0])
        reduction.block.insert_op_after(StoreOp(first.value, row.value, Index.of(reduction.variable)), first)
        for other, op in later:
            other.block.insert_op_before(load := LoadOp(row.value, Index.of(other.variable)), op)
            replace(op, load.results)


class _Member:
    def __init__(self, kernel: KernelOp, group: ThreadGroup) -> None:
        (point,) = kernel.domain
        vectors, span = point.type.size // group.points, group.size * group.stride
        threads = max(span, WARP, min(SMALLEST_BLOCK, power_of_two(vectors * group.size)))  # whole groups
        per_block = threads // group.size
        self._group, self._thread = group, Thread(kernel, ceil_div(vectors, per_block), threads)
        thread = self._thread
        points = per_block * group.points
        thread.leave_unless(thread.needs(kernel.block, {point: thread.block_id * points + any_of(points)}))
        cluster, self._member, neighbour = thread.coordinates(
            thread.id, (threads // span, group.size, group.stride)
        )
        self._leader = cluster * span + neighbour
        number = thread.block_id * per_block + cluster * group.stride + neighbour
        self._has_point = number, vectors
        if vectors % per_block:  # spare threads meet at the barriers too, so they follow the last point
            last = thread.apply("minimum", thread.evaluate(number), thread.literal(vectors - 1, "i64"))
            number = thread.as_index(last, vectors)
        self._lanes = Lanes.along(thread, point, number * group.points, group.points)
        self._points = {point: number * group.points + any_of(group.points)}
        self._is_needed = thread.needs(kernel.block, self._points)
        self._exchanges: dict[tuple[str, int], Buffer] = {}  # in shared memory

    def write(self, ops: Sequence[Op]) -> None:
        thread, lanes, group = self._thread, self._lanes, self._group
        end = max(number for number, op in enumerate(ops) if isinstance(op, ReductionOp)) + 1
        for op in ops[:end]:
            if isinstance(op, ReductionOp):
                self._reduction(op, lanes)
            elif isinstance(op, LocalOp):
                size = ceil_div(op.value.type.size, group.size * group.steps) * group.steps
                lanes.bind(op.value, [thread.local(op.value.type.dtype, size) for _ in lanes])
            elif writes_memory(op):
                self._write_once([op])
            else:
                lanes.write([op])
        overwritten = {op.buffer for op in ops[end:] if isinstance(op, StoreOp)}
        if group.size > 1 and any(op.buffer in overwritten for op in accesses(ops[end - 1].block)):
            thread.barrier()
        if ops[end:]:
            self._write_once(ops[end:])
        thread.finish(group.schedule)

    def _write_once(self, ops: Sequence[Op]) -> None:
        with self._thread.inside(self._has_point, (self._member, 1)), self._thread.provided(self._is_needed):
            self._lanes.write(ops)

    def _reduction(self, reduction: ReductionOp, outer: Lanes) -> None:
        thread, group = self._thread, self._group
        if any(len(set(outer.values(limit))) > 1 for limit in reduction.inputs):
            for lane in outer:
                self._reduction(reduction, Lanes(thread, [lane]))
            return
        count = len(outer) * group.steps
        partials = {x: [x.identities(thread) for _ in range(count)] for x in combiners_of(reduction)}
        scans = {
            op: {x: [x.identities(thread) for _ in outer] for x in combiners_of(op)}
            for op in ops_of(reduction.block)
            if isinstance(op, ScanStepOp)
        }
        carried = [
            totals for each in (partials, *scans.values()) for sets in each.values() for totals in sets
        ]
        with (
            thread.inside(self._has_point, carrying=carried),
            thread.provided(self._is_needed, carried),
            self._steps(reduction, outer, carried) as (step, trip),
            thread.provided(self._needs_steps(reduction, step), carried),
        ):
            offsets = list(range(group.steps)) * len(outer)
            lanes = Lanes(
                thread,
                (lane_at(lane, {reduction.variable: step + n}) for lane in outer for n in range(group.steps)),
            )
            if group.size > 1:
                for lane, offset in zip(lanes, offsets):
                    lane.relocate = partial(_in_slot, trip * group.steps + offset)
            for op in ops_of(reduction.block):
                if isinstance(op, ScanStepOp):
                    _accumulate(lanes, scans[op])
                else:
                    lanes.write([op])
            _accumulate(lanes, partials)
        for combiner, sets in partials.items():
            for number, lane in enumerate(outer):
                own = sets[number * group.steps : (number + 1) * group.steps]
                totals = self._combined(reduce(partial(combiner.combine, thread), own), combiner)
                lane.values.update(zip(combiner.results, totals))

    def _needs_steps(self, reduction: ReductionOp, first: Index) -> Scalar | None:
        steps = {reduction.variable: first + any_of(self._group.steps)}
        return self._thread.needs(reduction.block, self._points | steps)

    @contextmanager
    def _steps(self, reduction: ReductionOp, outer: Lanes, carried: Carried) -> Iterator[tuple[Index, Index]]:
        """Loop over this member's steps. Gives the step, and how many trips came before."""
        thread, group, length = self._thread, self._group, reduction.variable.type.size
        if not reduction.inputs:
            vectors = length // group.steps
            trips = ceil_div(vectors, group.size)
            mode = "unroll" if trips * group.steps <= LONGEST_RUN else None
            needed = thread.needed_steps(reduction.block, reduction.variable, self._points)
            limit = (
                None if mode else needed.over(group.size * group.steps).index()
            )  # registers need constants
            with thread.loop(trips, mode, limit, carried) as trip:
                number = trip * group.size + self._member
                with thread.inside((number, vectors), carrying=carried):
                    yield number * group.steps, trip
            return
        start, stop = (outer.values(limit)[0] for limit in reduction.inputs)
        if group.size == 1:
            with thread.span(start, stop, length, carrying=carried) as step:
                yield step, step
            return
        first = thread.as_index(start, length + 1) + self._member
        ahead = thread.evaluate(thread.as_index(stop, length + 1) - first + (group.size - 1))
        count = thread.apply("floor_divide", ahead, thread.literal(group.size, "i64"))
        with thread.span(thread.literal(0, "i64"), count, length, carrying=carried) as trip:
            yield thread.named(first + trip * group.size, length), trip

    def _combined(self, totals: Totals, combiner: Combiner) -> Totals:
        """The whole group's result, which every member gets."""
        thread, group = self._thread, self._group
        span, distance = group.size * group.stride, group.stride
        while distance < min(span, WARP):
            totals = combiner.combine(thread, totals, [thread.add(ShuffleOp(x, distance)) for x in totals])
            distance *= 2
        if span <= WARP:
            return totals
        keys = [(total.type.dtype, number) for number, total in enumerate(totals)]
        if any(key in self._exchanges for key in keys):
            thread.barrier()  # the last results have been read
        for key, total in zip(keys, totals):
            if key not in self._exchanges:
                self._exchanges[key] = thread.shared(total.type.dtype, thread.threads)
            thread.store(total, self._exchanges[key], thread.id)
        thread.barrier()
        totals = combiner.identities(thread)
        with thread.loop(span // WARP, "unroll", carrying=[totals]) as warp:
            parts = [thread.load(self._exchanges[key], self._leader + warp * WARP) for key in keys]
            totals[:] = combiner.combine(thread, totals, parts)
        return totals


def _accumulate(lanes: Lanes, totals: Mapping[Combiner, Sequence[Totals]]) -> None:
    """Take in each lane's terms. With fewer sets of totals than lanes, neighbours share one in turn."""
    for combiner, sets in totals.items():
        for number, lane in enumerate(lanes):
            own = sets[number * len(sets) // len(lanes)]
            own[:] = combiner.accumulate(lane, own)
            lane.values.update(zip(combiner.results, own))


def _in_slot(slot: Index, _local: Buffer, _: Index) -> Index:
    return slot
