"""What the compiler did with a call, read from the plan that runs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from mlgraph.plan import Branch, Call, Copy, Launch, Plan, Repeat, Step, While, walk


class Report:
    def __init__(self, plan: Plan, graph: str, device: str, texts: Mapping[str, str]) -> None:
        self._plan, self._graph, self._device = plan, graph, device

    def to_dict(self) -> dict[str, Any]:
        plan = self._plan
        steps = [step for function in plan.functions for step in walk(function.steps)]
        lines: list[set[int]] = [set() for _ in plan.kernels]
        for step in steps:
            if isinstance(step, Launch):
                lines[step.kernel].update(each.place.line for each in step.origins)
        return {
            "device": "cpu" if self._device == "reference" else self._device,
            "kernels": [
                {"name": k.name, "device": k.device, "lines": sorted(n)} for k, n in zip(plan.kernels, lines)
            ],
            "launches": sum(self._launches(plan.functions[-1].steps)),
            "transfers": [
                {
                    "bytes": step.source.size,
                    "line": step.origins[0].place.line if step.origins else None,
                    "why": step.why,
                }
                for step in steps
                if isinstance(step, Copy) and step.source.device != step.target.device
            ],
            "arena_bytes": sum(plan.arena_bytes.values()),
            "live_peak_bytes": sum(plan.live_peak_bytes.values()),
        }

    def _launches(self, steps: Sequence[Step]) -> Iterator[int]:
        for step in steps:
            if isinstance(step, Repeat | While):
                yield sum(self._launches(step.body)) * (step[0] if isinstance(step[0], int) else 1)
            elif isinstance(step, Branch):
                yield max(sum(self._launches(each)) for each in (step.then, step.otherwise))
            elif isinstance(step, Call):
                yield from self._launches(self._plan.functions[step.function].steps)
            else:
                yield isinstance(step, Launch)

    def show(self, stream: Any, everything: bool = False) -> None:
        print(self, file=stream)

    def __str__(self) -> str:
        facts = self.to_dict()
        return (
            f"{self._graph} runs on {facts['device']}: {len(facts['kernels'])} kernels, {facts['launches']} launches, "
            f"{len(facts['transfers'])} transfers, {facts['arena_bytes']:,} bytes of arena."
        )
