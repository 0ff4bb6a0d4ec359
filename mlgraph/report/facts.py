"""The report's content, as plain data, read from the plan that runs. The text and the page show only this."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

from mlgraph.core.collectives import collective_of
from mlgraph.core.elements import item_size
from mlgraph.core.errors import Place
from mlgraph.core.messages import readable_bytes
from mlgraph.core.plan import (
    Branch,
    Call,
    Copy,
    Launch,
    Origin,
    Plan,
    Record,
    Repeat,
    Save,
    Step,
    While,
    walk,
)
from mlgraph.core.signature import HIDDEN_STATES
from mlgraph.core.symbols import graph_of
from mlgraph.report.collectives import collectives_of, is_collective
from mlgraph.report.measurement import Measurement
from mlgraph.report.terminal import counted, readable_seconds

Facts = dict[str, Any]

# Round figures, not measurements. They rank kernels and tell whether a GPU could pay for its launches.
_CPU_BYTES_A_SECOND, _CPU_OPERATIONS_A_SECOND = 20e9, 50e9
_GPU_CALL_SECONDS, _GPU_LAUNCH_SECONDS, _BUS_BYTES_A_SECOND = 20e-6, 3e-6, 20e9

_UNORDERED = (
    "floats are added at repeated indices in no fixed order, so the last bits may vary from run to run"
)


class Subject(NamedTuple):
    """The call that a report is about."""

    graph: str
    arguments: str
    device: str
    file: str
    texts: Mapping[str, str]
    interpreted: bool = False  # the reference interpreter runs in place of the plan
    ranks: int = 1


def facts_of(plan: Plan, subject: Subject, measurement: Measurement | None) -> Facts:
    counts: list[tuple[Any, int]] = list(_run_counts(plan))
    saves = [(step, runs) for step, runs in counts if isinstance(step, Save)]
    launches = _launches(plan)
    steps = [step for function in plan.functions for step in walk(function.steps)]
    is_fixed = not any(
        isinstance(step, While | Branch) or (isinstance(step, Repeat) and not isinstance(step.times, int))
        for step in steps
    )
    collectives = collectives_of(plan, ((step, runs, None) for step, runs in counts))
    if measurement and not subject.interpreted:
        collectives = collectives_of(plan, ((x.step, x.runs, x.seconds) for x in measurement.timings))
        counts = [(each.step, each.runs) for each in measurement.timings if each.step]
        launches, is_fixed = sum(runs for step, runs in counts if _is_kernel(plan, step)), True
    copies = [(step, runs) for step, runs in counts if isinstance(step, Copy)]
    kernels = _kernels(plan, counts)
    facts: Facts = {
        "graph": subject.graph,
        "arguments": subject.arguments,
        "file": subject.file,
        "device": "reference" if subject.interpreted else subject.device,
        "ranks": max([subject.ranks, *(each["ranks"] for each in collectives)]),
        "bounds": [{"size": each.size, "bound": each.most} | _located(each.place) for each in plan.bounds],
        "kernels": list(kernels.values()),
        "collectives": collectives,
        "launches": launches,
        "launches_exact": is_fixed,
        "transfers": [_copy(*each) for each in copies if each[0].source.device != each[0].target.device],
        "copies": [_copy(*each) for each in copies if each[0].source.device == each[0].target.device]
        + [_whole_copy(step, runs) for step, runs in saves if not step.record],
        "saves": [_save(step, step.record, runs) for step, runs in saves if step.record],
        "log_bytes": sum(each.size for each in plan.undo.logs.values()),
        "arena_bytes": sum(plan.arena_bytes.values()),
        "live_peak_bytes": sum(plan.live_peak_bytes.values()),
        "state_bytes": sum(
            prod(each.shape) * item_size(each.dtype) for each in plan.states if not _is_generator(each.name)
        ),
        **_remarks(plan),
    }
    facts["warnings"] += [
        {"message": _UNORDERED} | _located(step.origins[-1].place if step.origins else None)
        for step, _ in counts
        if isinstance(step, Launch) and plan.kernels[step.kernel].schedule == "unordered scatter"
    ]
    facts["too_small_for_gpu"] = _is_too_small_for_gpu(plan, facts)
    if measurement:
        facts["profile"] = _profile(plan, measurement, kernels)
    return {"verdict": _verdict(facts), **facts}


def cost(kernel: Facts) -> float:
    return float(kernel["seconds"]) if "seconds" in kernel else _estimated_seconds(kernel)


def _estimated_seconds(kernel: Facts) -> float:
    once = max(kernel["bytes"] / _CPU_BYTES_A_SECOND, kernel["operations"] / _CPU_OPERATIONS_A_SECOND)
    return float(once * kernel["launches"])


def _verdict(facts: Facts) -> str:
    devices = Counter(each["device"] for each in facts["kernels"])
    where = {"cpu": "the CPU", "gpu": "the GPU", "emulator": "the GPU emulator"}.get(facts["device"])
    time = f" in {readable_seconds(facts['profile']['seconds'])} a call" if "profile" in facts else ""
    if where is None:
        where = f"the slow reference interpreter{time}; compiled, it would have"
    elif facts["device"] == "cpu" or not devices["cpu"]:
        where += f"{time}:"
    elif devices["gpu"]:
        where += f"{time}, except for {counted(devices['cpu'], 'kernel')} on the CPU:"
    else:
        where = f"the CPU{time}, with nothing on {where}:"
    transfers = sum(each["times"] for each in facts["transfers"])
    parts = [
        counted(len(facts["kernels"]), "kernel"),
        counted(facts["launches"], "launch") + " (or as the data decides)" * (not facts["launches_exact"]),
        counted(transfers, "transfer") if transfers else "no transfers",
        f"{readable_bytes(facts['arena_bytes'])} of temporaries" + " at the bounds" * bool(facts["bounds"]),
    ]
    if facts["ranks"] > 1:
        times = sum(each["times"] for each in facts["collectives"])
        parts.insert(
            2, f"{counted(times, 'collective') if times else 'no collectives'} on {facts['ranks']} ranks"
        )
    if facts["state_bytes"]:
        parts.append(f"{readable_bytes(facts['state_bytes'])} of state")
    return f"{facts['graph']} runs on {where} {', '.join(parts)}."


def _run_counts(plan: Plan) -> Iterator[tuple[Launch | Copy | Save, int]]:
    """How often each step runs in one call. Both sides of a branch count, and a run-time loop counts once."""
    calls = Counter({len(plan.functions) - 1: 1})

    def visit(steps: Sequence[Step], times: int) -> Iterator[tuple[Launch | Copy | Save, int]]:
        for step in steps:
            if isinstance(step, Launch | Copy):
                yield step, times
            elif isinstance(step, Save):
                yield step, times
                yield from visit(step.body, times)
            elif isinstance(step, Call):
                calls[step.function] += times
            elif isinstance(step, Branch):
                yield from visit(step.then + step.otherwise, times)
            else:
                yield from visit(step.body, times * _iterations(step))

    for number in reversed(range(len(plan.functions))):  # callers come after their callees
        yield from visit(plan.functions[number].steps, calls[number])


def _launches(plan: Plan) -> int:
    """Of a branch, the longer side counts."""
    totals: list[int] = []

    def total(steps: Sequence[Step]) -> int:
        return sum(map(one, steps))

    def one(step: Step) -> int:
        if isinstance(step, Repeat | While | Save):
            return total(step.body) * _iterations(step)
        if isinstance(step, Branch):
            return max(total(step.then), total(step.otherwise))
        return totals[step.function] if isinstance(step, Call) else int(_is_kernel(plan, step))

    for function in plan.functions:
        totals.append(total(function.steps))
    return totals[-1]


def _is_kernel(plan: Plan, step: Step) -> bool:
    return isinstance(step, Launch) and not is_collective(plan, step)


def _iterations(loop: Repeat | While | Save) -> int:
    return max(loop.times, 0) if isinstance(loop, Repeat) and isinstance(loop.times, int) else 1


def _kernels(plan: Plan, counts: Iterable[tuple[Launch | Copy, int]]) -> dict[int, Facts]:
    """By their numbers in the plan."""
    launches: Counter[int] = Counter()
    origins: dict[int, set[tuple[str, int, bool]]] = defaultdict(set)
    for step, runs in counts:
        if isinstance(step, Launch):
            launches[step.kernel] += runs
            origins[step.kernel].update(map(_line_of, step.origins))
    return {
        number: {
            "name": kernel.name,
            "device": kernel.device,
            "kind": kernel.schedule,
            "library_call": (call := kernel.library_call) and f"{call.library}.{call.function}",
            "lines": sorted({line for _, line, _ in origins[number]}),
            "sources": [dict(zip(("file", "line", "gradient"), each)) for each in sorted(origins[number])],
            "launches": launches[number],
            "bytes": kernel.traffic,
            "operations": kernel.operations,
            "work_varies": kernel.work_varies,
            "grid": list(kernel.grid),
            "block": list(kernel.block),
        }
        for number, kernel in enumerate(plan.kernels)
        if not collective_of(kernel)
    }


def _line_of(origin: Origin) -> tuple[str, int, bool]:
    return origin.place.file, origin.place.line, origin.backward


def _located(place: Place | None) -> Facts:
    return {"file": place and place.file, "line": place and place.line}


def _copy(step: Copy, runs: int) -> Facts:
    return {
        "bytes": step.source.size if step.source.size >= 0 else None,
        **_located(step.origins[0].place if step.origins else None),
        "why": step.why,
        "from": step.source.device,
        "to": step.target.device,
        "times": runs,
    }


def _whole_copy(step: Save, runs: int) -> Facts:
    why = "the state must survive a failure or an interrupt, and much of it is written"
    return _copy(Copy(step.state, step.state, why, step.origins), min(runs, 1))


def _save(step: Save, record: Record, runs: int) -> Facts:
    place = step.origins[0].place if step.origins else None
    return {"bytes": record.rows * record.row_bytes, **_located(place), "times": runs}


def _is_generator(state: str) -> bool:
    return state in HIDDEN_STATES


def _remarks(plan: Plan) -> Facts:
    by_topic = defaultdict(list)
    for remark in plan.remarks:
        by_topic[remark.topic].append(remark)
    # The inliner looks at a function more than once, and its last word stands.
    calls = {each.subject: each for each in plan.remarks if each.topic in ("inlined", "kept")}
    rewrites = defaultdict(list)
    for each in by_topic["rewrite"]:
        rewrites[each.subject].append(each.place)
    in_place = {each.subject for each in by_topic["in place"]}
    return {
        "calls": [
            {
                "graph": graph_of(name),
                "function": name,
                "inlined": each.topic == "inlined",
                "why": each.detail,
            }
            | _located(each.place)
            for name, each in calls.items()
        ],
        "rewrites": [
            {"name": name, "places": len(places), "lines": sorted({each.line for each in places if each})}
            for name, places in sorted(rewrites.items(), key=lambda each: -len(each[1]))
        ],
        "unfused": [
            {"what": each.subject, "why": each.detail} | _located(each.place) for each in by_topic["unfused"]
        ],
        "derivatives": [{"what": each.subject} | _located(each.place) for each in by_topic["derivative"]],
        "missing_libraries": [{"what": x.subject} | _located(x.place) for x in by_topic["library"]],
        "loops": [
            {"one_kernel": each.topic == "sunk", "gradient": each.subject == "gradient", "why": each.detail}
            | _located(each.place)
            for each in plan.remarks
            if each.topic in ("sunk", "not sunk")
        ],
        "states": [
            {"name": name, "in_place": name in in_place}
            for name in plan.written_states
            if not _is_generator(name)
        ],
        "warnings": [
            {"message": f"{each.subject}; {each.detail}"} | _located(each.place)
            for each in {each.subject: each for each in reversed(by_topic["warning"])}.values()
        ],
    }


def _is_too_small_for_gpu(plan: Plan, facts: Facts) -> bool:
    """Whether launching and moving the arguments would take a GPU longer than the work takes a CPU."""
    passed = sum(
        abs(prod(each.type.shape)) * item_size(each.type.dtype)
        for each in plan.bindings
        if each.role != "state"
    )
    overhead = _GPU_CALL_SECONDS + _GPU_LAUNCH_SECONDS * facts["launches"] + passed / _BUS_BYTES_A_SECOND
    return bool(overhead > sum(map(_estimated_seconds, facts["kernels"])))


def _profile(plan: Plan, measurement: Measurement, kernels: Mapping[int, Facts]) -> Facts:
    """Also gives each kernel its time, which its lines share evenly, or in a loop by their work."""
    lines: dict[tuple[str | None, int | None], list[float]] = defaultdict(lambda: [0.0, 0.0])
    by_kernel: dict[int, float] = defaultdict(float)
    # A loop's own line only keeps the books, so it takes no share of the work that it is fused with.
    loops = (step for each in plan.functions for step in walk(each.steps) if isinstance(step, Repeat | While))
    headers = {origin.place for loop in loops for origin in loop.origins}
    for step, origins, seconds, _ in measurement.timings:
        if isinstance(step, Launch) and step.kernel in kernels:
            by_kernel[step.kernel] += seconds
        own = [each for each in origins if each.place not in headers] or origins
        weights: dict[tuple[str | None, int | None, bool], int] = dict.fromkeys(map(_line_of, own), 1)
        if isinstance(step, Launch) and any(step.weights):
            weights = dict(zip(map(_line_of, origins), step.weights))
        for (file, line, backward), weight in (weights or {(None, None, False): 1}).items():
            lines[file, line][backward] += seconds * weight / max(1, sum(weights.values()))
    for number, seconds in by_kernel.items():
        kernel = kernels[number]
        per_nanosecond = kernel["launches"] / seconds / 1e9 if seconds else 0.0
        kernel["seconds"] = seconds
        for rate, work in (("gb_per_second", "bytes"), ("gflop_per_second", "operations")):
            kernel[rate] = None if kernel["work_varies"] or plan.bounds else kernel[work] * per_nanosecond
    passes: dict[str, float] = defaultdict(float)
    for name, seconds in plan.pass_seconds:
        passes[name] += seconds
    return {
        "seconds": measurement.seconds,
        "repeats": measurement.repeats,
        "forward_seconds": sum(each[0] for each in lines.values()),
        "backward_seconds": sum(each[1] for each in lines.values()),
        "copy_seconds": sum(each.seconds for each in measurement.timings if isinstance(each.step, Copy)),
        "collective_seconds": sum(x.seconds for x in measurement.timings if is_collective(plan, x.step)),
        "lines": [
            {"file": file, "line": line, "forward_seconds": forward, "backward_seconds": backward}
            for (file, line), (forward, backward) in sorted(lines.items(), key=lambda each: -sum(each[1]))
            if forward or backward
        ],
        "compile_seconds": dict(passes),
    }
