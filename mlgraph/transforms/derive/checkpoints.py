"""How much of a loop's gradient goes on a tape, and how much is run again. `tapes` builds what is chosen."""

from __future__ import annotations

from math import comb, isqrt
from typing import Literal, NamedTuple

from mlgraph.core.messages import readable_bytes
from mlgraph.dialects.tensor import Builder, TensorType
from mlgraph.dialects.types import Value

LONGEST_IDLE_TAPE = 4096  # layers that may go unused. A loop around this one would save them all
CACHED_TAPE_BYTES = 8 << 20  # a segment's tape that is no larger is read back from the cache
LONGEST_SEGMENT = 512  # of a loop that may well be short
FEWEST_CHECKPOINTS, MOST_CHECKPOINTS = 8, 64  # on a stack. With fewer, the time grows far faster than n log n
MOST_REPLAYS = 32  # that the schedule plans for. Beyond them it still ends


class Sizes(NamedTuple):
    layer: int  # bytes that one iteration saves
    checkpoint: int  # bytes of the carries that a replay starts from
    most: int | None  # iterations
    is_exact: bool  # whether it always runs the most


class Schedule(NamedTuple):
    way: Literal["tape", "segments", "stack"]
    sizes: Sizes
    length: int  # of the tape
    checkpoints: int = 0

    @property
    def bytes(self) -> int:
        return self.length * self.sizes.layer + self.checkpoints * self.sizes.checkpoint

    def describe(self) -> str:
        size, iterations = readable_bytes(self.bytes), f"{self.length:,} iteration{'s' * (self.length != 1)}"
        if self.way == "tape":
            return f"the loop saves {size} for {iterations}"
        checkpoints = "up to " * (self.way == "stack") + f"{self.checkpoints:,} checkpoints"
        return f"the loop replays {iterations} at a time from {checkpoints}, in {size}"


def choose_schedule(sizes: Sizes, budget: int) -> Schedule:
    """The quickest that fits the budget, or else the smallest."""
    if not sizes.layer:
        return Schedule("tape", sizes, 1)
    candidates = []
    if sizes.most is not None and (sizes.is_exact or sizes.most <= LONGEST_IDLE_TAPE):
        candidates.append(Schedule("tape", sizes, max(1, sizes.most)))
    if sizes.most and sizes.is_exact:
        smallest = isqrt(sizes.most * sizes.checkpoint // sizes.layer)
        cached = min(CACHED_TAPE_BYTES, budget // 2) // sizes.layer
        candidates += (_segments(sizes, sizes.most, each) for each in (max(smallest, cached), smallest))
    candidates.append(_stack(sizes, budget))
    return next((x for x in candidates if x.bytes <= budget), min(candidates, key=lambda each: each.bytes))


def choose_shared_schedule(sizes: Sizes, budget: int) -> Schedule:
    """For a loop with collectives. Every rank has a stack of the same depth, even if its tape would do."""
    own = choose_schedule(sizes, budget)
    return (own if own.way == "tape" else _stack(sizes, budget))._replace(checkpoints=FEWEST_CHECKPOINTS)


def _segments(sizes: Sizes, count: int, length: int) -> Schedule:
    """Equal ones if they can be, since a loop of known length makes better kernels."""
    length = max(1, min(length, count))
    nearby = range(length, max(length // 2, length - 4096), -1)
    length = next((each for each in nearby if count % each == 0), length)
    return Schedule("segments", sizes, length, -(-count // length))


def _stack(sizes: Sizes, budget: int) -> Schedule:
    sizes = sizes._replace(checkpoint=sizes.checkpoint + 8)  # with its iteration's number
    room = min(budget // 2, budget - FEWEST_CHECKPOINTS * sizes.checkpoint)
    least = sizes.checkpoint // sizes.layer  # a shorter segment would spend its time on the checkpoint
    length = max(1, min(LONGEST_SEGMENT, max(room // sizes.layer, least)))
    affordable = (budget - length * sizes.layer) // sizes.checkpoint
    depth = max(FEWEST_CHECKPOINTS, min(MOST_CHECKPOINTS, affordable))
    return Schedule(
        "stack", sizes, length, depth if sizes.most is None else min(depth, sizes.most // length + 1)
    )


def segments_to_skip(builder: Builder, segments: Value, top: Value, depth: int) -> Value:
    """How far to go from the top checkpoint before pushing the next, by Griewank's binomial schedule.

    With `f` free places, `comb(f + r, r)` segments can be reversed, with none run more than `r` times on the
    way. So take the least `r` that is enough, and leave as many segments as one place fewer can reverse.
    """

    def capacities(fewer_places: int, more_replays: int) -> Value:
        places = [max(0, depth - 1 - each - fewer_places) for each in range(depth)]
        replays = range(more_replays, more_replays + MOST_REPLAYS)
        table = [[min(comb(free + r, r), 2**62) for r in replays] for free in places]
        return builder.layer(builder.full(TensorType.of("i64", (depth, MOST_REPLAYS)), table), top)

    too_few = builder.map("less", capacities(0, 0), builder.broadcast(segments, [MOST_REPLAYS]))
    left = builder.reduce(builder.map("where", too_few, capacities(1, 1), 1), "max", [0])
    return builder.map("maximum", builder.map("subtract", segments, left), 1)
