"""Measures a call on a copy of the state. Ranks do so together, one run at a time."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from mlgraph.api.arguments import Arguments
from mlgraph.api.engine import Engine
from mlgraph.api.source import Request
from mlgraph.report.measurement import Measurement, Timing, measure

T = TypeVar("T")


class Rehearsal:
    """A call that is ready to run. `activity` is what the other ranks must be doing too."""

    def __init__(self, engine: Engine, request: Request, arguments: Arguments, activity: str) -> None:
        self._engine, self._activity = engine, activity
        runner = engine.runner.rehearsal()
        self._executable: Any = runner.executable(request)
        self.plan = engine.planner.plan(request)  # only now, since a card that fails its proof gets another
        self._arrays = arguments.arrays(self._executable.inputs, self._executable.takes_gpu_arrays)
        self._written = [runner.store.states[name] for name in self.plan.written_states]
        self._originals = [each.on_host().copy() for each in self._written]

    def measure(self) -> Measurement:
        return measure(
            partial(self._afresh, self._plain), partial(self._afresh, self._timed), self._all_agree
        )

    def _plain(self) -> float:
        start = time.perf_counter()
        self._executable.run(self._arrays)
        self._wait()
        return time.perf_counter() - start

    def _timed(self) -> Sequence[Timing]:
        if self._engine.device.kind == "reference":
            lines = self._executable.seconds_by_origin(self._arrays)
            return [Timing(None, origins, seconds, 1) for origins, seconds in lines]
        steps = self._executable.timed(self._arrays)
        return [Timing(step, step.origins, seconds, runs) for step, seconds, runs in steps]

    def _all_agree(self, goes_on: bool) -> bool:
        return all(self._engine.group.everyones(self._activity, goes_on))

    def _afresh(self, run: Callable[[], T]) -> T:
        """Every run is the same call: the next step of a program may do other work, or fail."""
        group = self._engine.group

        def reset_and_run() -> T:
            with self._engine.serving():
                for stored, value in zip(self._written, self._originals):
                    was_on_gpu = "gpu" in stored.current
                    stored.assign(value)
                    if was_on_gpu:
                        stored.on_gpu()
                self._wait()
                group.meet("the start of a run", 1)  # or a collective's time would include the reset
                return run()

        return group.together(self._activity, reset_and_run)

    def _wait(self) -> None:
        """A call with no results returns before the GPU has finished."""
        device = self._engine.device
        if device.target == "gpu":
            with device.gpu.session():
                device.gpu.synchronize()
