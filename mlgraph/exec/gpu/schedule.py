"""Flattens a plan into batches of GPU work, and what the host must do between them.

Calls are expanded and loops of known length are written out, so that a batch is as long as it can be. A GPU
runs on after a check fails, with 0 for a bad index, so the host looks at the failure record before anything
that could not be taken back: the commit, and a custom kernel, which an `assert` may protect.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple, TypeAlias

from mlgraph.core.collectives import collective_of
from mlgraph.core.plan import (
    Branch,
    Buffer,
    Call,
    Copy,
    Launch,
    Plan,
    Record,
    Repeat,
    Save,
    Step,
    While,
    walk,
)

LONGEST_UNROLLED = 4096  # launches in a loop that is written out in full
LOOP_BATCH = 256  # launches, of several iterations, in each batch of a longer loop


class Work(NamedTuple):
    """A launch or a copy. Its buffers are the entry's parameters, and offsets from the start of the arena."""

    step: Launch | Copy
    buffers: tuple[Buffer, ...]


class Saving(NamedTuple):
    """Keeps some rows of a state, which `works` write to the staging area, or without a record all of it."""

    state: int  # a parameter of the entry
    device: str
    record: Record | None
    works: Sequence[Work]
    at: int = 0
    done_after: int = 0  # so many of its batch's works

    @property
    def end(self) -> int:
        return self.at + (self.record.size if self.record else 0)

    def staged_at(self, at: int) -> Saving:
        def moved(buffer: Buffer) -> Buffer:
            return buffer._replace(at=buffer.at + at) if buffer.space == "record" else buffer

        return self._replace(works=[Work(x.step, tuple(map(moved, x.buffers))) for x in self.works], at=at)


class Batch:
    """Work that the GPU does without the host."""

    def __init__(self, members: Sequence[Work | Saving]) -> None:
        self.works: list[Work] = []
        self.savings: list[Saving] = []
        for member in members:
            if isinstance(member, Saving):
                staged = member.staged_at(self.savings[-1].end if self.savings else 0)
                self.savings.append(staged._replace(done_after=len(self.works) + len(member.works)))
            self.works += self.savings[-1].works if isinstance(member, Saving) else [member]
        buffers = {x for work in {id(each): each for each in self.works}.values() for x in work.buffers}
        self.parameters = sorted({each.at for each in buffers if each.space == "parameter"})
        self.varying_parameters = sorted({x.at for x in buffers if x.space == "parameter" and x.size < 0})
        self.can_fail = any(each.space == "failure" for each in buffers)


class OnHost(NamedTuple):
    """A CPU kernel, or a copy that touches the host's memory."""

    work: Work


class Loop(NamedTuple):
    """Repeats a number of times, or as often as a buffer says, or while any flag in one is set."""

    control: int | Buffer
    is_while: bool
    body: Sequence[Item]


class Conditional(NamedTuple):
    condition: Buffer
    then: Sequence[Item]
    otherwise: Sequence[Item]


class FailureCheck:
    """Wait for the checks that are in flight, and stop if one has failed."""


class Wait:
    """Let the GPU catch up, so that no more than one chunk of a long loop stands in Ctrl-C's way."""


Item: TypeAlias = Batch | OnHost | Loop | Conditional | FailureCheck | Wait | Saving


class Schedule(NamedTuple):
    undoable: Sequence[Item]  # may fail or be interrupted, and saves what it overwrites in a state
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
    flattener, steps = _Flattener(plan), plan.functions[-1].steps
    entry = _Frame(None, dict.fromkeys(plan.arena_bytes, 0))
    undoable = list(flattener.flatten(steps[: plan.undo.steps], entry))
    flattener.undone = ()
    commit = list(flattener.flatten(steps[plan.undo.steps :], entry))
    # If no check is in flight, the batch that the commit falls in need not be cut, and has nothing to save.
    # A collective is as a check, since another rank may fail.
    cut, can_fail = len(undoable), flattener.can_fail or any(map(collective_of, plan.kernels))
    while cut and not can_fail and isinstance(undoable[cut - 1], Work | Saving):
        cut -= 1
    return Schedule(
        _batched(undoable[:cut]), _batched([x for x in undoable[cut:] if isinstance(x, Work)] + commit)
    )


def _needs_no_host(item: Item | Work) -> bool:
    return isinstance(item, Work) or (isinstance(item, Saving) and item.device == "gpu" and bool(item.record))


def _batched(items: Sequence[Item | Work]) -> list[Item]:
    batched: list[Item] = []
    for is_batch, group in groupby(items, _needs_no_host):
        members: list[Any] = list(group)
        batched += [Batch(members)] if is_batch else members
    return batched


class _Flattener:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self.undone = plan.undo.states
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
            elif isinstance(step, Save):
                yield from self._saving(step, frame)
            elif isinstance(step, Branch):
                then, otherwise = (_batched(list(self.flatten(each, frame))) for each in step[1:3])
                yield Conditional(frame.resolve(step.condition), then, otherwise)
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
        elif kernel.library_call or all(kernel.grid):
            if self.can_fail and kernel.custom_name:
                yield FailureCheck()
            yield work
            if kernel.is_chunk:
                yield Wait()

    def _saving(self, step: Save, frame: _Frame) -> Iterator[Saving]:
        state = frame.resolve(step.state)
        if state.space == "parameter" and state.at in self.undone:
            body: Iterator[Any] = self.flatten(step.body, frame)
            works = [each.work if isinstance(each, OnHost) else each for each in body]
            yield Saving(state.at, state.device, step.record, works)

    def _loop(self, step: Repeat | While, frame: _Frame) -> Iterator[Item | Work]:
        control, body = step[0], list(self.flatten(step.body, frame))
        if isinstance(control, Buffer):
            yield Loop(frame.resolve(control), isinstance(step, While), _batched(body))
        elif not all(map(_needs_no_host, body)):
            yield Loop(control, False, _batched(body))
        elif control * len(body) <= LONGEST_UNROLLED:
            yield from body * control if body else ()
        else:
            together = max(1, LOOP_BATCH // len(body))
            yield Loop(control // together, False, _batched(body * together))
            yield from body * (control % together)


def _inside(item: Item | Work) -> Sequence[Item | Work]:
    if isinstance(item, Batch | Saving):
        return item.works
    if isinstance(item, OnHost):
        return item[:]
    if isinstance(item, Loop):
        return item.body
    return [*item.then, *item.otherwise] if isinstance(item, Conditional) else []


def staging_bytes(items: Sequence[Item | Work], device: str) -> int:
    """The most that is written to records at once."""

    def needed_by(item: Item | Work) -> int:
        if isinstance(item, Saving):
            return item.end if item.device == device else 0
        return staging_bytes(item.savings if isinstance(item, Batch) else _inside(item), device)

    return max((needed_by(each) for each in items if not isinstance(each, Work)), default=0)


def buffers_in(items: Sequence[Item | Work]) -> Iterator[Buffer]:
    for item in items:
        if isinstance(item, Work):
            yield from item.buffers
            continue
        if isinstance(item, Loop | Conditional) and isinstance(control := item[0], Buffer):
            yield control
        yield from buffers_in(_inside(item))
