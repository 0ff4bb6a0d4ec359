"""The times that a profile measures."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from mlgraph.core.plan import Copy, Launch, Origin

_SECONDS = 0.5  # to go on measuring for
_FEWEST_RUNS, _MOST_RUNS = 3, 200


class Timing(NamedTuple):
    """One launch or copy, or one line's work on the reference device, over all its runs in one call."""

    step: Launch | Copy | None
    origins: tuple[Origin, ...]
    seconds: float
    runs: int


class Measurement(NamedTuple):
    seconds: float  # of a call without timers
    timings: Sequence[Timing]
    repeats: int


def measure(
    plain: Callable[[], float], timed: Callable[[], Sequence[Timing]], all_agree: Callable[[bool], bool]
) -> Measurement:
    """The quickest of several calls without timers, and of several with. `all_agree` asks the other ranks."""
    plain()  # the first call also touches the memory and starts the threads
    seconds: list[float] = []
    best: list[Sequence[Timing]] = []
    deadline = time.perf_counter() + _SECONDS
    while True:
        seconds.append(plain())
        best = [min([*best, timed()], key=lambda timings: sum(each.seconds for each in timings))]
        has_time = len(seconds) < _MOST_RUNS and time.perf_counter() < deadline
        if not all_agree(seconds[-1] <= 10 * _SECONDS and (has_time or len(seconds) < _FEWEST_RUNS)):
            return Measurement(min(seconds), best[0], len(seconds))
