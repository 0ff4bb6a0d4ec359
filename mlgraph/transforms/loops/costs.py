"""Picks the layout for a loop's kernel, or finds that none would beat a launch for each kernel.

Sinking saves launches and trips to memory, and gives small kernels threads. It loses the schedules that make
a large kernel fast: tiles, and vectors along a long row. Work is counted as `work_of` counts it. The CPU's
limits are where the two were measured to break even. The GPU's are estimates.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import chain

from mlgraph.core.target import Target
from mlgraph.dialects.base import Op
from mlgraph.dialects.kernel import ProductOp
from mlgraph.transforms.kernel.accesses import index_in_full, joined
from mlgraph.transforms.kernel.costs import steps_of
from mlgraph.transforms.loops.layout import Layout, inner_loops
from mlgraph.transforms.loops.nest import (
    Declined,
    Launch,
    Loop,
    Scope,
    controls_in,
    launches_in,
    line_of,
    pausing_loops,
    trips,
    walk,
)
from mlgraph.transforms.loops.rows import FEWEST_LANES, Rows, Search

LARGEST_PRIVATE = {"core": 1 << 16, "lane": 1 << 13, "thread": 1 << 10, "block": 32 << 10}  # bytes of a row
MOST_BUFFERS = 200  # each may come twice, and a GPU launch can pass 512

LAUNCH_WORK = {"cpu": 300, "gpu": 2000}  # that one core, or one thread, does in the time that a launch takes
DECISION_LAUNCHES = 4  # that it costs a GPU to ask the host which way to go
MOST_LOOPED_WORK = 1 << 14  # of an iteration without rows. Beyond it, the launches cost next to nothing.
MOST_LANE_POINTS = 128  # of a row in one launch, or steps of a reduction. More fill vectors well enough.
MOST_LANE_WORK = 1 << 11  # of a row, in the launches that stay loops
MOST_LANE_PRODUCTS = 100  # a row's multiplications by matrices that all rows share. Tiles do more faster.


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
        if layout.private_bytes <= LARGEST_PRIVATE[layout.worker] and _pays(layout, target):
            if _outlasts_a_chunk(layout):
                raise Declined("the loop inside it is long enough to be launched alone")
            if len(buffers - layout.scratch) > MOST_BUFFERS:
                raise Declined(f"it uses more than {MOST_BUFFERS} tensors")
            return layout
        has_rows |= layout.rows.total > 1
    too_large = f"it is too large to gain on one {'block' if devices == {'gpu'} else 'core'}"
    if _would_pause_apart(loop):
        raise Declined(f"{too_large}, and it nests a while for each row with another loop")
    if has_rows or not search.obstacle:
        raise Declined("its kernels are large enough to run faster apart")
    raise Declined(f"{too_large}, and {line_of(search.obstacle.op)} mixes its rows")


def _would_pause_apart(loop: Loop) -> bool:
    """A chunk notes one place at which all rows paused, but rows with flags would each reach their own."""
    loops = pausing_loops(loop)
    return len(loops) > 1 and any(each.flags for each in loops)


def _candidates(loop: Loop, search: Search, on_gpu: bool, target: Target) -> Iterator[Layout]:
    """The most promising first."""
    fewest = 2 if on_gpu else _fewest_lanes(launches_in(loop))
    for rows in chain(() if _would_pause_apart(loop) else search.rows(fewest), [Rows(1, {})]):
        if on_gpu:
            layouts = Layout(loop, rows, "thread"), Layout(loop, rows, "block")
            yield from sorted(layouts, key=lambda each: _time_on_gpu(each, target))
        else:
            yield Layout(loop, rows, "lane" if rows.total > 1 else "core")


def _fewest_lanes(launches: Sequence[Launch]) -> int:
    """With fewer rows, each would hold so much that the launches do better apart."""
    products = (x.points * steps_of(op) for x in launches for op in x.sums if _is_tiled(x, op))
    largest = max(each.points for each in launches)
    return max(FEWEST_LANES, -(-largest // MOST_LANE_POINTS), -(-sum(products) // MOST_LANE_PRODUCTS))


def _is_tiled(launch: Launch, op: Op) -> bool:
    if not isinstance(op, ProductOp):
        return False
    batch, rows, columns = (each.type.size for each in launch.domain)
    return tiles_well(batch, rows, columns, steps_of(op))


def tiles_well(batch: int, rows: int, columns: int, depth: int) -> bool:
    """Whether a product is by one matrix that all rows share, and not a tiny one."""
    return batch < FEWEST_LANES < max(min(rows, columns), depth)


def _outlasts_a_chunk(layout: Layout) -> bool:
    """A kernel cannot pause in an inner loop of known length."""
    scopes = (
        x for x in walk(layout.loop) if isinstance(x, Scope) and any(isinstance(y, Loop) for y in walk(x))
    )
    return any(layout.work(each) > layout.chunk_work for each in scopes)


def _pays(layout: Layout, target: Target) -> bool:
    if layout.worker == "lane":
        return _pays_in_lanes(layout)
    counts = list(trips(*layout.loop.body))
    launches = sum(times for _, times in counts)
    looped = [(x, times) for x, times in counts if x not in layout.unrolled or inner_loops(x)]
    if layout.rows.total == 1 and sum(times * layout.depth(x) for x, times in looped) > MOST_LOOPED_WORK:
        return False
    if layout.worker == "core":
        scalar = sum(times * layout.depth(x) * _scalar_share(layout, x) for x, times in looped)
        return scalar <= launches * LAUNCH_WORK["cpu"]
    if layout.worker == "thread" and not looped and layout.rows.total >= target.busy_threads:
        return True  # the same arithmetic as before, without the memory
    launches += DECISION_LAUNCHES * len(controls_in(layout.loop))
    return _time_on_gpu(layout, target) <= launches * LAUNCH_WORK["gpu"]


def _pays_in_lanes(layout: Layout) -> bool:
    looped = (layout.rows.points_of(x) * x.work for x in layout.launches if x not in layout.unrolled)
    steps = (steps_of(op) for each in layout.launches for op in each.sums)
    return sum(looped) <= MOST_LANE_WORK and max(steps, default=0) <= MOST_LANE_POINTS


def _scalar_share(layout: Layout, launch: Launch) -> float:
    """How much of a launch's work a lone core does for lack of vectors. Gathered ones save little."""
    dimensions = layout.rows.dimensions_of(launch)
    if layout.shares_steps(launch):
        return 0.25  # one vector of partial results, where its own schedule has several
    if inner_loops(launch) or not dimensions:
        return 1
    point = launch.point_at(joined(dimensions))
    strides = [index_in_full(op).substitute(point).stride(dimensions[-1]) for op, _ in launch.accesses]
    return 0 if set(strides) <= {-1, 0, 1} else 0.75


def _time_on_gpu(layout: Layout, target: Target) -> float:
    """Of one iteration, as the work of one thread."""
    waves = max(1, layout.rows.total * layout.threads / target.busy_threads)
    flags = sum(layout.rows.size_of(x.flags) for x in pausing_loops(layout.loop) if x.flags)  # all test each
    return (layout.work(*layout.loop.body) + flags) * waves
