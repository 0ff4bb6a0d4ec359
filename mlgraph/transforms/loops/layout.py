"""Decides whether a loop is worth one kernel, and its shape: which rows, what is unrolled, what lives where.

Work is counted as `work_of` counts it, in cheap operations. Every choice gives the same values, but for the
order of a sum's terms.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal

from mlgraph.core.elements import item_size
from mlgraph.core.target import Target
from mlgraph.dialects.base import Op, nested_ops
from mlgraph.dialects.gpu import WARP, threads_for
from mlgraph.dialects.kernel import ConvertOp, Indexed, LoadOp, ProductOp, ReductionOp, StoreOp
from mlgraph.dialects.types import Buffer
from mlgraph.transforms.kernel.costs import operations_in, steps_of
from mlgraph.transforms.loops.nest import (
    Declined,
    Launch,
    Loop,
    Scope,
    Step,
    controls_in,
    launches_in,
    line_of,
    trips,
    walk,
    written_by,
)
from mlgraph.transforms.loops.rows import Rows, Search

# What is written out. Each operation costs the compilers about 0.2 ms.
MOST_UNROLLED_POINTS = 64
MOST_UNROLLED_STEPS = 16  # of a reduction or a product
MOST_UNROLLED_OPERATIONS = 2400  # in the whole body
LONGEST_SELECTION = 4  # registers among which a run-time index chooses

FEWEST_LANES = 8  # rows. Fewer do better side by side in one row's registers.
LARGEST_COPIED = 256  # elements of a row that are worth copying into the kernel's own memory
LARGEST_PRIVATE = {"core": 1 << 16, "lane": 1 << 13, "thread": 1 << 10, "block": 40 << 10}  # bytes of a row
MOST_BUFFERS = 240  # each may come twice, and a GPU launch can pass 512

LAUNCH_WORK = {"cpu": 300, "gpu": 2000}  # that one core, or one thread, does in the time that a launch takes
DECISION_LAUNCHES = 4  # that it costs a GPU to ask the host which way to go
MOST_LANE_WORK = 1 << 14  # of a row's iteration. Beyond it, tiled products and long rows do better apart.
MOST_LOOPED_WORK = 1 << 14  # of an iteration without rows. Beyond it, the launches cost next to nothing.

LONGEST_CHUNK, SHORTEST_CHUNK = 1 << 22, 1 << 12  # of one worker: about a millisecond, and a microsecond
CHUNK_OF_ALL_ROWS = {"cpu": 1 << 28, "gpu": 1 << 37}  # tens of milliseconds

Worker = Literal["core", "lane", "thread", "block"]  # what runs one row


def is_unrolled(op: Op) -> bool:
    """Of a reduction or a product."""
    assert isinstance(op, ReductionOp | ProductOp)
    steps = steps_of(op)
    return steps <= MOST_UNROLLED_STEPS and steps * operations_in(op.block) <= 8 * MOST_UNROLLED_STEPS


def inner_loops(launch: Launch) -> list[Op]:
    """The reductions and products that stay loops."""
    return [
        op
        for op in nested_ops(launch.block)
        if isinstance(op, ReductionOp | ProductOp) and not is_unrolled(op)
    ]


class Layout:
    """A written buffer lives in `registers`, or in an array that is `local` to its row, or else stays put."""

    def __init__(self, loop: Loop, rows: Rows, worker: Worker) -> None:
        self.loop, self.rows, self.worker = loop, rows, worker
        self.device = "cpu" if worker in ("core", "lane") else "gpu"
        self.written = written_by(loop)
        self.scratch = {each for step in walk(loop) if isinstance(step, Scope) for each in step.temporaries}
        self.unrolled = self._choose_unrolled()
        self.registers: set[Buffer] = set()
        self.local: list[Buffer] = []
        self._choose_homes()

    def work(self, *body: Step) -> int:
        """Of one row."""
        return 1 + sum(times * self.rows.points_of(each) * each.work for each, times in trips(*body))

    @property
    def chunk_work(self) -> int:
        """That a row does in one launch."""
        share = CHUNK_OF_ALL_ROWS[self.device] // self.rows.total
        return min(LONGEST_CHUNK * self.threads, max(SHORTEST_CHUNK, share))

    @property
    def threads(self) -> int:
        """That share a row."""
        most = max(map(self.rows.points_of, launches_in(self.loop)))
        return threads_for(most) if self.worker == "block" else 1

    @property
    def private_bytes(self) -> int:
        return sum(self.rows.size_of(each) * item_size(each.type.dtype) for each in self.local)

    def _choose_unrolled(self) -> set[Launch]:
        def size(launch: Launch) -> int:
            return self.rows.points_of(launch) * (1 + launch.operations)

        unrolled, budget = set(), MOST_UNROLLED_OPERATIONS
        for launch in sorted(launches_in(self.loop), key=size):
            points = self.rows.points_of(launch)
            if points > 1 and (
                points > MOST_UNROLLED_POINTS or size(launch) > budget or self._is_shared_out(launch)
            ):
                continue
            if points == 1 or not inner_loops(launch):
                unrolled.add(launch)
                budget -= size(launch)
        return unrolled

    def _is_shared_out(self, launch: Launch) -> bool:
        """Whether one row's points are better spread over threads or vector lanes."""
        points = self.rows.points_of(launch)
        return self.worker == "block" or (
            self.worker == "core" and points >= 8 and points * launch.work > 512
        )

    def _choose_homes(self) -> None:
        looked_up: set[Buffer] = set()  # at an index that is data
        looped_over: set[Buffer] = set()
        read = set(controls_in(self.loop))
        for launch in launches_in(self.loop):
            loops = inner_loops(launch)
            for op, buffer in launch.accesses:
                is_in_loop = launch not in self.unrolled or any(each.is_ancestor(op) for each in loops)
                if is_in_loop and (isinstance(op, StoreOp) or self.rows.size_of(buffer) > 1):
                    looped_over.add(buffer)
                if _is_looked_up(op):
                    looked_up.add(buffer)
                if isinstance(op, LoadOp) or op.combine:
                    read.add(buffer)
        for buffer in self.written:
            size = self.rows.size_of(buffer)
            is_shared = self.rows.total > 1 and buffer not in self.rows.strides
            most = LONGEST_SELECTION if buffer in looked_up else MOST_UNROLLED_POINTS
            is_worth_copying = self.worker != "core" and size <= LARGEST_COPIED and buffer not in looked_up
            if buffer not in looped_over and size <= most:
                self.registers.add(buffer)
            elif buffer in self.scratch or (is_shared and buffer in read) or is_worth_copying:
                self.local.append(buffer)


def _is_looked_up(op: Indexed) -> bool:
    sources = [each.owner for each in op.inputs[op.LEADING :]]
    return any(isinstance(x, ConvertOp) or (isinstance(x, Indexed) and _is_looked_up(x)) for x in sources)


def choose_layout(loop: Loop, target: Target) -> Layout:
    launches = launches_in(loop)
    buffers = {*controls_in(loop), *(each for launch in launches for each in launch.buffers.values())}
    devices = {each.type.device for each in buffers}
    if not launches or loop.control == 0:
        raise Declined("it does nothing")
    if len(devices) > 1:
        raise Declined("it has work on both devices")
    search, has_rows = Search(loop), False
    for layout in _candidates(loop, search, devices == {"gpu"}, target):
        if _fits(layout) and _pays(layout, target):
            if len(buffers - layout.scratch) > MOST_BUFFERS:
                raise Declined(f"it uses more than {MOST_BUFFERS} tensors")
            return layout
        has_rows |= layout.rows.total > 1
    if has_rows or not search.obstacle:
        raise Declined("its iterations are large enough to run well as they are")
    raise Declined(f"{line_of(search.obstacle.op)} mixes its rows, and the body is too large to run as one")


def _candidates(loop: Loop, search: Search, on_gpu: bool, target: Target) -> Iterator[Layout]:
    """The most promising first."""
    for rows in (*search.rows(2 if on_gpu else FEWEST_LANES), Rows(1, {})):
        if on_gpu:
            layouts = Layout(loop, rows, "thread"), Layout(loop, rows, "block")
            yield from sorted(layouts, key=lambda each: _time_on_gpu(each, target))
        else:
            yield Layout(loop, rows, "lane" if rows.total > 1 else "core")


def _fits(layout: Layout) -> bool:
    """In the worker's memory. And a chunk is whole iterations, so a loop inside must not outlast one."""
    body = layout.loop.body
    is_nested = any(isinstance(each, Loop) for each in walk(*body))
    is_too_long = is_nested and layout.work(*body) > layout.chunk_work
    return layout.private_bytes <= LARGEST_PRIVATE[layout.worker] and not is_too_long


def _pays(layout: Layout, target: Target) -> bool:
    rows, counts = layout.rows, list(trips(*layout.loop.body))
    launches = sum(times for _, times in counts)
    # A shared launch is repeated by every row.
    if rows.total > 1 and any(
        x not in rows.strides and x not in layout.unrolled and x.points > WARP for x, _ in counts
    ):
        return False
    if layout.worker == "lane":
        return sum(rows.points_of(each) * each.work for each, _ in counts) <= MOST_LANE_WORK
    looped = sum(
        times * -(-x.points // layout.threads) * x.work for x, times in counts if x not in layout.unrolled
    )
    if rows.total == 1 and looped > MOST_LOOPED_WORK:
        return False
    if layout.worker == "core":
        scalar = sum(times * each.points * each.work for each, times in counts if inner_loops(each))
        return scalar <= launches * LAUNCH_WORK["cpu"]
    if (
        layout.worker == "thread"
        and len(layout.unrolled) == len(counts)
        and rows.total >= target.busy_threads
    ):
        return True  # the same arithmetic as before, without the memory
    launches += DECISION_LAUNCHES * len(controls_in(layout.loop))
    return _time_on_gpu(layout, target) <= launches * LAUNCH_WORK["gpu"]


def _time_on_gpu(layout: Layout, target: Target) -> float:
    """Of one iteration, as the work of one thread. A block also waits for its memory after each launch."""
    threads, wait = layout.threads, 64 * (layout.worker == "block")
    counts = trips(*layout.loop.body)
    work = sum(times * (-(-layout.rows.points_of(x) // threads) * x.work + wait) for x, times in counts)
    return work * max(1, layout.rows.total * threads / target.busy_threads)
