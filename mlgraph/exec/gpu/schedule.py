"""Flattens a plan into batches of GPU work, and what the host must do between them.

Calls are expanded and loops of known length are written out, so that a batch is as long as it can be. A GPU
runs on after a check fails, with 0 for a bad index, so the host looks at the failure record before anything
that could not be taken back: the first write to a state, and a custom kernel, which an `assert` may protect.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple, TypeAlias

from mlgraph.plan import Branch, Buffer, Call, Copy, Launch, Plan, Repeat, Step, While, walk

LONGEST_UNROLLED = 4096  # launches in a loop that is written out in full
LOOP_BATCH = 256  # launches, of several iterations, in each batch of a longer loop


class Work(NamedTuple):
    """A launch or a copy. Its buffers are the entry's parameters, and offsets from the start of the arena."""

    step: Launch | Copy
    buffers: tuple[Buffer, ...]


class Batch:
    """Work that the GPU does without the host."""

    def __init__(self, works: Sequence[Work]) -> None:
        self.works = works
        buffers = {buffer for work in {id(each): each for each in works}.values() for buffer in work.buffers}
        self.parameters = sorted({each.at for each in buffers if each.space == "parameter"})
        self.varying_parameters = sorted({x.at for x in buffers if x.space == "parameter" and x.size < 0})
        self.can_fail = any(each.space == "failure" for each in buffers)


class OnHost(NamedTuple):
    """A CPU kernel, or a copy that touches the host's memory."""

    work: Work


class Loop(NamedTuple):
    """Repeats a number of times, or as often as a buffer says, or while one holds true."""

    control: int | Buffer
    is_while: bool
    body: Sequence[Item]


class Choice(NamedTuple):
    condition: Buffer
    then: Sequence[Item]
    otherwise: Sequence[Item]


class Settle:
    """Wait for the checks that are in flight, and stop if one has failed."""


Item: TypeAlias = Batch | OnHost | Loop | Choice | Settle


class Schedule(NamedTuple):
    trial: Sequence[Item]  # may fail or be interrupted, and writes no state
    commit: Sequence[Item]


class _Frame(NamedTuple):
    parameters: Sequence[Buffer] | None  # None for the entry
    offsets: Mapping[str, int]

    def resolve(self, buffer: Buffer) -> Buffer:
        if buffer.space == "arena":
            return buffer._replace(at=buffer.at + self.offsets[buffer.device])
        if buffer.space == "parameter" and self.parameters is not None:
            return self.parameters[buffer.at]
        return buffer


def schedule_of(plan: Plan) -> Schedule:
    flattener = _Flattener(plan)
    items = list(
        flattener.flatten(plan.functions[-1].steps, _Frame(None, dict.fromkeys(plan.arena_bytes, 0)))
    )
    first = next((n for n, item in enumerate(items) if flattener.writes_state(item)), len(items))
    if not flattener.can_fail:  # the batch that the first write falls in need not be cut
        while first and isinstance(items[first - 1], Work):
            first -= 1
    return Schedule(_batched(items[:first]), _batched(items[first:]))


def _batched(items: Sequence[Item | Work]) -> list[Item]:
    batched: list[Item] = []
    for is_work, group in groupby(items, lambda item: isinstance(item, Work)):
        members = list(group)
        batched += [each for each in members if not isinstance(each, Work)]
        if is_work:
            batched.append(Batch([each for each in members if isinstance(each, Work)]))
    return batched


class _Flattener:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self.can_fail = any(
            buffer.space == "failure" and buffer.device == "gpu"
            for function in plan.functions
            for step in walk(function.steps)
            if isinstance(step, Launch)
            for buffer in step.buffers
        )

    def flatten(self, steps: Sequence[Step], frame: _Frame) -> Iterator[Item | Work]:
        for step in steps:
            if isinstance(step, Launch | Copy):
                yield from self._work(step, frame)
            elif isinstance(step, Call):
                offsets = {device: frame.offsets[device] + at for device, at in step.frame.items()}
                inner = _Frame([frame.resolve(each) for each in step.buffers], offsets)
                yield from self.flatten(self._plan.functions[step.function].steps, inner)
            elif isinstance(step, Branch):
                then, otherwise = (_batched(list(self.flatten(each, frame))) for each in step[1:3])
                yield Choice(frame.resolve(step.condition), then, otherwise)
            else:
                yield from self._loop(step, frame)

    def _work(self, step: Launch | Copy, frame: _Frame) -> Iterator[Item | Work]:
        if isinstance(step, Copy):
            work = Work(step, (frame.resolve(step.source), frame.resolve(step.target)))
            yield work if step.source.device == step.target.device == "gpu" else OnHost(work)
            return
        work, kernel = Work(step, tuple(map(frame.resolve, step.buffers))), self._plan.kernels[step.kernel]
        if kernel.device == "cpu":
            yield OnHost(work)
        elif kernel.gemm or all(kernel.grid):
            if self.can_fail and kernel.is_users:
                yield Settle()
            yield work

    def _loop(self, step: Repeat | While, frame: _Frame) -> Iterator[Item | Work]:
        control, body = step[0], list(self.flatten(step.body, frame))
        if isinstance(control, Buffer):
            yield Loop(frame.resolve(control), isinstance(step, While), _batched(body))
        elif not all(isinstance(each, Work) for each in body):
            yield Loop(control, False, _batched(body))
        elif control * len(body) <= LONGEST_UNROLLED:
            yield from body * control if body else ()
        else:
            together = max(1, LOOP_BATCH // len(body))
            yield Loop(control // together, False, _batched(body * together))
            yield from body * (control % together)

    def writes_state(self, item: Item | Work) -> bool:
        if isinstance(item, Work):
            written = self._plan.kernels[item.step.kernel].written if isinstance(item.step, Launch) else (1,)
            buffers = [item.buffers[number] for number in written]
            return any(x.space == "parameter" and self._plan.bindings[x.at].role == "state" for x in buffers)
        return any(map(self.writes_state, _inside(item)))


def _inside(item: Item) -> Sequence[Item | Work]:
    if isinstance(item, Batch):
        return item.works
    if isinstance(item, OnHost):
        return item[:]
    if isinstance(item, Loop):
        return item.body
    return [*item.then, *item.otherwise] if isinstance(item, Choice) else []


def buffers_in(items: Sequence[Item | Work]) -> Iterator[Buffer]:
    for item in items:
        if isinstance(item, Work):
            yield from item.buffers
            continue
        if isinstance(item, Loop | Choice) and isinstance(control := item[0], Buffer):
            yield control
        yield from buffers_in(_inside(item))
