"""Measures a call on a copy of the state."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from mlgraph.api.arguments import Arguments
from mlgraph.api.engine import Engine
from mlgraph.api.source import Request
from mlgraph.report.measurement import Measurement, Timing, measure

if TYPE_CHECKING:
    from mlgraph.core.plan import Plan


def profile(engine: Engine, request: Request, arguments: Arguments) -> tuple[Plan, Measurement]:
    rehearsal = engine.runner.rehearsal()
    executable: Any = rehearsal.executable(request)
    plan = engine.planner.plan(request)  # only now, since a card that fails its proof gets another
    arrays = arguments.arrays(executable.inputs, executable.takes_gpu_arrays)
    written = [rehearsal.store.states[name] for name in plan.written_states]
    originals = [each.on_host().copy() for each in written]

    def wait() -> None:
        """A call with no results returns before the GPU has finished."""
        if engine.device.target == "gpu":
            with engine.device.gpu.session():
                engine.device.gpu.synchronize()

    def reset() -> None:
        """Every run is the same call: the next step of a program may do other work, or fail."""
        for stored, value in zip(written, originals):
            was_on_gpu = "gpu" in stored.current
            stored.assign(value)
            if was_on_gpu:
                stored.on_gpu()
        wait()

    def run() -> None:
        executable.run(arrays)
        wait()

    def timed() -> Sequence[Timing]:
        if engine.device.kind == "reference":
            return [
                Timing(None, origins, seconds, 1) for origins, seconds in executable.seconds_by_origin(arrays)
            ]
        return [Timing(step, step.origins, seconds, runs) for step, seconds, runs in executable.timed(arrays)]

    return plan, measure(reset, run, timed)
