"""Reads a loop of the schedule as a tree that one kernel could run: calls expanded, and copies as kernels."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import TypeAlias

from xdsl.ir import Block

from mlgraph.core import collectives
from mlgraph.dialects import buffer as steps
from mlgraph.dialects.attributes import Text
from mlgraph.dialects.base import Op, arguments_of, clone, nested_ops, ops_of
from mlgraph.dialects.index import Index, Variable, unflatten
from mlgraph.dialects.kernel import ConvolveOp, KernelOp, LoadOp, LoopOp, ProductOp, ReductionOp, StoreOp
from mlgraph.dialects.locations import place_of
from mlgraph.dialects.types import Buffer, BufferType, IndexType
from mlgraph.transforms.kernel.accesses import accesses
from mlgraph.transforms.kernel.builder import KernelBuilder
from mlgraph.transforms.kernel.costs import operations_in, points_in, work_of

MOST_LAUNCHES = 256  # in one body, with its calls written out


class Declined(Exception):
    """Why a loop stays a loop of launches."""


def line_of(op: Op) -> str:
    place = place_of(op)
    return f"line {place.line}" if place else "one step"


class Launch:
    def __init__(self, op: Op, block: Block, buffers: Sequence[Buffer]) -> None:
        self.op, self.block = op, block
        self.buffers: dict[Buffer, Buffer] = dict(zip(arguments_of(block), buffers))  # by the block's names
        self.domain = arguments_of(block)[len(buffers) :]
        self.points = points_in(self.domain)

    @cached_property
    def accesses(self) -> list[tuple[LoadOp | StoreOp, Buffer]]:
        return [(op, self.buffers[op.buffer]) for op in accesses(self.block)]

    @cached_property
    def work(self) -> int:
        """At one point."""
        return work_of(self.block)

    @cached_property
    def operations(self) -> int:
        """At one point."""
        return operations_in(self.block)

    @cached_property
    def code(self) -> int:
        """Of one point, written out."""
        return operations_in(self.block, weighted=True)

    @cached_property
    def sums(self) -> list[ReductionOp | ProductOp]:
        return [op for op in nested_ops(self.block) if isinstance(op, ReductionOp | ProductOp)]

    def point_at(self, position: Index) -> dict[Variable, Index]:
        return dict(zip(self.domain, unflatten(position, [each.type.size for each in self.domain])))


@dataclass(eq=False)
class Scope:
    """Steps that take a bounded time, and the temporaries that live and die within them."""

    body: Sequence[Step]
    temporaries: Sequence[Buffer]


@dataclass(eq=False)
class Loop:
    control: int | Buffer  # a count, or a condition
    is_while: bool
    body: Sequence[Step]

    @property
    def flags(self) -> Buffer | None:
        """The condition, if it has one for each of several rows."""
        return self.control if not isinstance(self.control, int) and self.control.type.size > 1 else None


@dataclass(eq=False)
class Branch:
    control: Buffer
    then: Sequence[Step]
    otherwise: Sequence[Step]

    @property
    def body(self) -> Sequence[Step]:
        return [*self.then, *self.otherwise]


Step: TypeAlias = Launch | Scope | Loop | Branch


def walk(*body: Step) -> Iterator[Step]:
    for step in body:
        yield step
        if not isinstance(step, Launch):
            yield from walk(*step.body)


def launches_in(*body: Step) -> list[Launch]:
    return [step for step in walk(*body) if isinstance(step, Launch)]


def trips(*body: Step, times: int = 1) -> Iterator[tuple[Launch, int]]:
    """How often each launch runs. Both sides of a branch count, and a run-time loop counts once."""
    for step in body:
        if isinstance(step, Launch):
            yield step, times
        else:
            count = step.control if isinstance(step, Loop) and isinstance(step.control, int) else 1
            yield from trips(*step.body, times=times * count)


def is_unbounded(*body: Step) -> bool:
    return any(isinstance(step, Loop) and not isinstance(step.control, int) for step in walk(*body))


def pausing_loops(*body: Step) -> list[Loop]:
    return [each for each in walk(*body) if isinstance(each, Loop) and is_unbounded(each)]


def temporaries_in(*body: Step) -> set[Buffer]:
    return {each for step in walk(*body) if isinstance(step, Scope) for each in step.temporaries}


def written_by(*body: Step) -> list[Buffer]:
    stores = (buffer for x in launches_in(*body) for op, buffer in x.accesses if isinstance(op, StoreOp))
    return list(dict.fromkeys(stores))


def controls_in(*body: Step) -> list[Buffer]:
    controls = (step.control for step in walk(*body) if isinstance(step, Loop | Branch))
    return [each for each in controls if not isinstance(each, int)]


def _used_by(*body: Step) -> set[Buffer]:
    return {*controls_in(*body), *(each for x in launches_in(*body) for each in x.buffers.values())}


class Reader:
    """What the body declares is cloned, and stands nowhere until the kernel turns out to need it."""

    def __init__(self, kernels: Mapping[str, KernelOp], procedures: Mapping[str, steps.ProcedureOp]) -> None:
        self._kernels, self._procedures = kernels, procedures
        self._launches = 0
        self.copied_states: dict[Buffer, None] = {}  # whose saves must go ahead of the kernel

    def loop(self, op: steps.RepeatOp | steps.RepeatWhileOp, names: dict[Buffer, Buffer]) -> Loop:
        times = op.times if isinstance(op, steps.RepeatOp) else None
        control = max(0, times.data) if times else names.get(op.inputs[0], op.inputs[0])
        if not isinstance(control, int) and not control.type.size:  # a batch of no rows
            return Loop(0, False, [])
        return Loop(control, isinstance(op, steps.RepeatWhileOp), self._block(op.block, names))

    def _block(self, block: Block, names: dict[Buffer, Buffer]) -> list[Step]:
        body: list[Step] = []
        temporaries: list[Buffer] = []
        for op in ops_of(block):
            if isinstance(op, steps.TemporaryOp):
                temporaries.append(clone(op, names).value)
            elif isinstance(op, steps.DataOp):
                clone(op, names)
            else:
                body += self._steps(op, names)
        runs = [(key, list(run)) for key, run in groupby(body, is_unbounded)]
        used = [_used_by(*run) for _, run in runs]
        users = Counter(buffer for each in used for buffer in each)
        return [
            step
            for (key, run), own in zip(runs, used)
            for step in (run if key else [Scope(run, [x for x in temporaries if x in own and users[x] == 1])])
        ]

    def _steps(self, op: Op, names: dict[Buffer, Buffer]) -> list[Step]:
        buffers = [names.get(each, each) for each in op.inputs]
        if isinstance(op, steps.RepeatOp | steps.RepeatWhileOp):
            return [self.loop(op, names)]
        if isinstance(op, steps.BranchOp):
            return [Branch(buffers[0], *(self._block(each, names) for each in op.blocks))]
        if isinstance(op, steps.InvokeOp):
            callee = self._procedures[op.callee.data].block
            return self._block(callee, dict(zip(arguments_of(callee), buffers)))
        if isinstance(op, steps.SaveOp) and not op.block.args:
            self.copied_states[buffers[0]] = None
            return []
        if isinstance(op, steps.SaveOp):
            raise Declined(f"{line_of(op)} logs the rows that it changes in a large state")
        self._launches += 1
        if self._launches > MOST_LAUNCHES:
            raise Declined(f"its body has more than {MOST_LAUNCHES} kernels")
        if isinstance(op, steps.LaunchOp):
            return [Launch(op, _body_of(self._kernels[op.kernel.data], op), buffers)]
        if not isinstance(op, steps.CopyOp):
            raise Declined(f"it holds a {op.name}")
        return [Launch(op, _copier(op.target.type), buffers)] if op.target.type.size else []


def _body_of(kernel: KernelOp, launch: Op) -> Block:
    if kernel.custom_name:
        raise Declined(f"{line_of(launch)} runs the custom kernel {kernel.custom_name.data}")
    if kernel.schedule == Text(collectives.LIBRARY):
        raise Declined(f"{line_of(launch)} needs the other ranks")
    if kernel.work_varies or any(each.type.size < 0 for each in kernel.buffers):
        raise Declined(f"{line_of(launch)} has a sparse product")
    if (
        kernel.schedule
        or kernel.holds
        or any(isinstance(op, LoopOp | ConvolveOp) for op in nested_ops(kernel.block))
    ):
        raise Declined(
            f"{line_of(launch)} has a schedule of its own, for {kernel.symbol.data.rpartition('_')[0]}"
        )
    return kernel.block


def _copier(type_: BufferType) -> Block:
    builder = KernelBuilder(Block(arg_types=[type_, type_, IndexType(type_.size)]))
    source, target, point = arguments_of(builder.block)
    builder.store(builder.load(source, Index.of(point)), target, Index.of(point))
    return builder.block
