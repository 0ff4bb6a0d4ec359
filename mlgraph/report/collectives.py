"""What a call exchanges with the other ranks. A start and its wait are one collective, not kernels."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from mlgraph.core.collectives import WAIT, collective_of
from mlgraph.core.plan import Launch, Plan


def is_collective(plan: Plan, step: object) -> bool:
    return isinstance(step, Launch) and collective_of(plan.kernels[step.kernel]) is not None


def collectives_of(plan: Plan, steps: Iterable[tuple[object, int, float | None]]) -> list[dict[str, Any]]:
    """`steps` come in the order of the plan, each with how often it ran, and for how long if it was timed."""
    found: list[dict[str, Any]] = []
    started: dict[object, dict[str, Any]] = {}  # by their buffers
    for step, runs, seconds in steps:
        if not isinstance(step, Launch) or not (call := collective_of(kernel := plan.kernels[step.kernel])):
            continue
        if call.function != WAIT:
            place, is_backward = step.origins[0] if step.origins else (None, False)
            started[step.buffers] = {
                "kind": call.function,
                "device": kernel.device,
                "ranks": call.arguments["ranks"],
                "tensors": call.arguments["tensors"],
                "bytes": kernel.traffic,
                "times": runs,
                "file": place and place.file,
                "line": place and place.line,
                "gradient": is_backward,
            }
            found.append(started[step.buffers])
        if seconds is not None and (facts := started.get(step.buffers)):
            facts["seconds"] = facts.get("seconds", 0.0) + seconds
    return found
