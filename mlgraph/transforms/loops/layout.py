"""The shape of a loop's kernel, given its rows and what runs each: what is unrolled, and what lives where."""

from __future__ import annotations

from functools import cached_property
from typing import Literal

from mlgraph.core.elements import item_size
from mlgraph.dialects.base import Op, nested_ops
from mlgraph.dialects.gpu import WARP, threads_for
from mlgraph.dialects.kernel import ConvertOp, Indexed, LoadOp, LocalOp, ProductOp, ReductionOp, StoreOp
from mlgraph.dialects.types import Buffer
from mlgraph.transforms.kernel.costs import operations_in, steps_of
from mlgraph.transforms.loops.nest import (
    Launch,
    Loop,
    Step,
    controls_in,
    launches_in,
    temporaries_in,
    trips,
    written_by,
)
from mlgraph.transforms.loops.rows import Rows

# What is written out. Code is counted in cheap operations, each of which costs the compilers about 0.3 ms.
MOST_UNROLLED_POINTS = 36
MOST_UNROLLED_STEPS, LARGEST_UNROLLED_SUM = 32, 192  # of a reduction or a product, and its code
LARGEST_UNROLLED = 1600  # the code of the whole body
LONGEST_SELECTION = 4  # registers among which a run-time index chooses
LARGEST_COPIED = 256  # elements of a row that are worth copying into the kernel's own memory

# Work is counted in cheap operations.
BARRIER_WORK = 64
LONGEST_CHUNK, SHORTEST_CHUNK = 1 << 21, 1 << 11  # of one worker: about a millisecond, and a microsecond
CHUNK_OF_ALL_ROWS = {"cpu": 1 << 27, "gpu": 1 << 36}  # tens of milliseconds

Worker = Literal["core", "lane", "thread", "block"]  # what runs one row


def is_unrolled(op: ReductionOp | ProductOp) -> bool:
    steps = steps_of(op)
    return (
        steps <= MOST_UNROLLED_STEPS
        and steps * operations_in(op.block, weighted=True) <= LARGEST_UNROLLED_SUM
    )


def inner_loops(launch: Launch) -> list[Op]:
    """The reductions and products that stay loops."""
    return [op for op in launch.sums if not is_unrolled(op)]


class Layout:
    """A written buffer lives in `registers`, or in an array that is `local` to its row, or else stays put."""

    def __init__(self, loop: Loop, rows: Rows, worker: Worker) -> None:
        self.loop, self.rows, self.worker = loop, rows, worker
        self.device = "cpu" if worker in ("core", "lane") else "gpu"
        self.launches, self.written = launches_in(loop), written_by(loop)
        self.scratch = temporaries_in(loop)
        self.unrolled = self._choose_unrolled()
        self.registers: set[Buffer] = set()
        self.local: list[Buffer] = []
        self._choose_homes()

    def work(self, *body: Step) -> int:
        """Of a row's busiest worker."""
        return 1 + sum(times * self.depth(each) for each, times in trips(*body))

    def depth(self, launch: Launch) -> int:
        """The same for one launch. A block also waits at a barrier."""
        wait = BARRIER_WORK * (self.worker == "block")
        if self.shares_steps(launch):
            return wait + launch.work // self.step_sharers + 4 * self.step_sharers * len(launch.sums)
        is_in_registers = launch in self.unrolled and not inner_loops(launch)
        each = 2 + launch.code if is_in_registers else launch.work
        return wait * (not is_in_registers) + -(-self.rows.points_of(launch) // self.threads) * each

    @property
    def chunk_work(self) -> int:
        """That a worker does in one launch."""
        share = CHUNK_OF_ALL_ROWS[self.device] // (self.rows.total * self.threads)
        return min(LONGEST_CHUNK, max(SHORTEST_CHUNK, share))

    @cached_property
    def threads(self) -> int:
        """That share a row."""
        return threads_for(max(map(self.rows.points_of, self.launches))) if self.worker == "block" else 1

    @property
    def step_sharers(self) -> int:
        """The threads or the vector lanes that keep a partial result each."""
        return WARP if self.worker == "block" else 8

    @property
    def private_bytes(self) -> int:
        """Of one row's arrays: its locals, those that its launches had already, and partial results."""
        kept = [op.value for x in self.launches for op in nested_ops(x.block) if isinstance(op, LocalOp)]
        partials = sum(len(op.results) for x in filter(self.shares_steps, self.launches) for op in x.sums)
        arrays = (self.rows.size_of(each) * item_size(each.type.dtype) for each in (*self.local, *kept))
        return sum(arrays) + 8 * self.step_sharers * partials

    def shares_steps(self, launch: Launch) -> bool:
        """Whether a block's threads or a core's lanes share a launch's long reductions, lacking points."""
        is_alone = self.worker in ("block", "core") and self.rows.points_of(launch) == 1
        loops = inner_loops(launch) if is_alone else []
        return bool(loops) and all(isinstance(op, ReductionOp) and not op.order for op in loops)

    def _choose_unrolled(self) -> set[Launch]:
        def size(launch: Launch) -> int:
            return self.rows.points_of(launch) * (1 + launch.code)

        unrolled, budget = set(), LARGEST_UNROLLED
        for launch in sorted(self.launches, key=size):
            if self.rows.points_of(launch) == 1:
                unrolls = self.worker != "block" or not inner_loops(launch) or self.shares_steps(launch)
            else:
                unrolls = (
                    size(launch) <= budget and not inner_loops(launch) and not self._is_shared_out(launch)
                )
                budget -= size(launch) * unrolls
            if unrolls:
                unrolled.add(launch)
        return unrolled

    def _is_shared_out(self, launch: Launch) -> bool:
        """Whether one row's points are too many to write out, or do better in threads or vector lanes."""
        points = self.rows.points_of(launch)
        is_costly = points >= 4 and launch.code >= 3 * launch.operations > 0  # such as `exp`, or a division
        if self.worker == "core":
            return is_costly or (points >= 8 and points * launch.work > 512) or points > MOST_UNROLLED_POINTS
        return self.worker == "block" or points > (8 if is_costly else MOST_UNROLLED_POINTS)

    def _choose_homes(self) -> None:
        looked_up: set[Buffer] = set()  # at an index that is data
        looped_over: set[Buffer] = set()
        read = set(controls_in(self.loop))
        for launch in self.launches:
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
