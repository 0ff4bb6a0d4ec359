"""A plan's steps as the words that runtime.h describes, for this process or for an export."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import NamedTuple, TypeAlias

from mlgraph.core.plan import Branch, Buffer, Call, Copy, Launch, Plan, Repeat, Save, Step, While

Kind = IntEnum("Kind", "END LAUNCH COPY REPEAT WHILE BRANCH CALL SAVE COMMIT", start=0)
FIXED, FRAME, RECORD, PARAMETERS = range(4)  # the first bases

Word: TypeAlias = int | str  # in an export, an address is an expression in C


class Launchable(NamedTuple):
    address: Word
    tasks: int
    leading: tuple[int, ...] = ()  # buffers that it takes before the launch's, counted from the fixed base


class Links(NamedTuple):
    """Where the host has put what the steps refer to. Memory is counted from the fixed base."""

    constants: Sequence[int]
    failure: int
    launchable: Callable[[Launch, int], Launchable]  # given the step's timer too
    device: str = "cpu"  # that has the arena


class Code:
    """The words of every function, with the entry's last."""

    def __init__(self, plan: Plan, links: Links, commits: bool) -> None:
        self._links = links
        self.words: list[Word] = []
        self.starts: list[int] = []
        self.timed_steps: list[Launch | Copy] = []
        for function in plan.functions:
            self.starts.append(len(self.words))
            is_entry = function is plan.functions[-1]
            self.words += self._body(function.steps, plan.undo.steps if commits and is_entry else None)

    def _buffers(self, *buffers: Buffer) -> list[int]:
        return [word for each in buffers for word in self._buffer(each)]

    def _buffer(self, buffer: Buffer) -> tuple[int, int]:
        if buffer.space in ("arena", "record"):
            return FRAME if buffer.space == "arena" else RECORD, buffer.at
        if buffer.space == "parameter":
            return PARAMETERS + buffer.at, 0
        return FIXED, self._links.constants[buffer.at] if buffer.space == "constant" else self._links.failure

    def _body(self, steps: Sequence[Step], commit: int | None = None) -> list[Word]:
        encoded = [*map(self._step, steps), (Kind.END, [])]
        if commit is not None:
            encoded.insert(commit, (Kind.COMMIT, []))
        return [word for kind, words in encoded for word in (kind, 2 + len(words), *words)]

    def _step(self, step: Step) -> tuple[int, Sequence[Word]]:
        if isinstance(step, Launch | Copy):
            self.timed_steps.append(step)
            timer = len(self.timed_steps) - 1
            if isinstance(step, Copy):
                tasks = 1 + (step.source.size >> 17)
                return Kind.COPY, [timer, step.source.size, tasks, 2, *self._buffers(*step[:2])]
            address, tasks, leading = self._links.launchable(step, timer)
            words = [*(word for each in leading for word in (FIXED, each)), *self._buffers(*step.buffers)]
            return Kind.LAUNCH, [timer, address, tasks, len(words) // 2, *words]
        if isinstance(step, Repeat):
            times = step.times
            count = [max(times, 0), FIXED, 0] if isinstance(times, int) else [-1, *self._buffer(times)]
            return Kind.REPEAT, [*count, *self._body(step.body)]
        if isinstance(step, While):
            return Kind.WHILE, [*self._buffer(step.condition), step.condition.size, *self._body(step.body)]
        if isinstance(step, Branch):
            then, otherwise = self._body(step.then), self._body(step.otherwise)
            return Kind.BRANCH, [*self._buffer(step.condition), len(then), *then, *otherwise]
        if isinstance(step, Save):
            return Kind.SAVE, [*self._buffer(step.state), *(step.record or [0] * 4), *self._body(step.body)]
        assert isinstance(step, Call)
        bases = [FIXED, 0, FRAME, step.frame[self._links.device], FIXED, 0, *self._buffers(*step.buffers)]
        return Kind.CALL, [self.starts[step.function], len(bases) // 2, *bases]
