"""Writes the loops and branches of a nest, so that one launch of it takes a bounded time.

A long or unbounded nest runs in chunks, between which the host sees failures and Ctrl-C. Each launch has
so much *fuel*, and each iteration burns some. When none is left, the innermost loop notes its label in
`paused`, and all that follows is skipped. The next launch skips all that precedes that loop, and goes on:

    while c {           while fuel > 0 and (paused == 2 or paused == 0 and c) {
      A                   if paused == 0 { A }
      while d { B }  =>   if paused == 2 { paused = 0 }
      C                   while fuel > 0 and paused == 0 and d { B }
    }                     if paused == 0 and d { paused = 2 }
                          if paused == 0 { C }
                        }

Counts and conditions are shared, so all rows pause at one place. The exception is a `while` with a flag for
each row. Rows take one only if it is the nest's one loop that can pause, so its carries are all its progress.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import nullcontext

from mlgraph.dialects.index import Index
from mlgraph.dialects.kernel import VoteOp
from mlgraph.dialects.types import Buffer, Scalar
from mlgraph.transforms.kernel.builder import Carried
from mlgraph.transforms.loops.body import Body
from mlgraph.transforms.loops.nest import (
    Branch,
    Launch,
    Loop,
    Scope,
    Step,
    is_unbounded,
    pausing_loops,
    written_by,
)


def write_bounded(body: Body, steps: Sequence[Step]) -> None:
    for step in steps:
        if isinstance(step, Launch):
            body.launch(step)
        elif isinstance(step, Scope):
            own = [each for each in step.temporaries if each in body.layout.registers]
            for each in own:
                body.declare(each, body.layout.rows.size_of(each))
            write_bounded(body, step.body)
            for each in own:
                del body.registers[each]
        elif isinstance(step, Branch):
            for truth in body.branch(body.read(step.control, Index()), _changed_by(body, step)):
                write_bounded(body, step.then if truth else step.otherwise)
        elif isinstance(step.control, int) and step.control:
            with body.loop(step.control, carrying=_changed_by(body, step)):
                write_bounded(body, step.body)


def _changed_by(body: Body, *steps: Step) -> Carried:
    return [body.registers[each] for each in written_by(*steps) if each in body.registers]


def write_until_stopped(body: Body, loop: Loop, flags: Buffer, fuel: int) -> None:
    """A chunk of a `while` whose rows stop on their own."""
    left = [body.literal(-(-fuel // body.layout.work(*loop.body)), "i64")]
    condition = [body.literal(True, "bool")]
    with body.loop_while(condition, [*_changed_by(body, loop), left]):
        write_bounded(body, loop.body)
        left[0] = body.apply("subtract", *left, body.literal(1, "i64"))
        has_fuel = body.apply("greater", *left, body.literal(0, "i64"))
        condition[0] = body.apply("and", body.add(VoteOp(body.any_of(flags))), has_fuel)


def _outside_loops(steps: Sequence[Step]) -> Iterator[Step]:
    """The bounded steps that no loop among these pays for."""
    for step in steps:
        if not is_unbounded(step):
            yield step
        elif isinstance(step, Branch):
            yield from _outside_loops(step.body)


class Chunk:
    """`progress` holds `paused`, and then for each loop the iterations that it has left."""

    def __init__(self, body: Body, loops: Sequence[Loop], progress: Buffer, fuel: int) -> None:
        self._body, self._progress, self._most_fuel = body, progress, fuel
        self._labels = {loop: label for label, loop in enumerate(loops, 1)}
        self._paused, *left = ([each] for each in body.registers[progress])
        self._left = dict(zip(loops, left))
        self._fuel = [body.literal(fuel, "i64")]

    def write(self, loop: Loop) -> Scalar:
        """Gives whether there is more to do."""
        self._loop(loop)
        self._body.registers[self._progress] = [each for (each,) in (self._paused, *self._left.values())]
        return self._apply("not_equal", *self._paused, 0)

    def _apply(self, fn: str, *operands: Scalar | int) -> Scalar:
        body = self._body
        return body.apply(fn, *(body.literal(x, "i64") if isinstance(x, int) else x for x in operands))

    def _is_running(self) -> Scalar:
        return self._apply("equal", *self._paused, 0)

    def _enters(self, steps: Sequence[Step], condition: Scalar) -> Scalar:
        """On a condition while running, and otherwise if the pause was in these steps."""
        labels = [self._labels[each] for each in pausing_loops(*steps)] or [0]
        is_inside = self._apply(
            "and",
            self._apply("greater_equal", *self._paused, labels[0]),
            self._apply("less_equal", *self._paused, labels[-1]),
        )
        return self._apply("where", self._is_running(), condition, is_inside)

    def _carried_through(self, *steps: Step) -> Carried:
        return [*_changed_by(self._body, *steps), *self._left.values(), self._fuel, self._paused]

    def _steps(self, steps: Sequence[Step], is_running: bool = False) -> None:
        body = self._body
        for step in steps:
            if not is_unbounded(step):
                with nullcontext() if is_running else body.when(self._is_running(), _changed_by(body, step)):
                    write_bounded(body, [step])
            elif isinstance(step, Branch):
                condition = self._enters(step.then, body.read(step.control, Index()))
                for truth in body.branch(condition, self._carried_through(step)):
                    self._steps(step.then if truth else step.otherwise)
            elif isinstance(step, Loop):
                self._loop(step)

    def _loop(self, loop: Loop) -> None:
        label, left, paused = self._labels[loop], self._left[loop], self._paused
        if not loop.is_while:
            left[0] = self._apply("where", self._is_running(), self._control_of(loop), *left)
        paused[0] = self._apply("where", self._apply("equal", *paused, label), 0, *paused)
        if loop.is_while or is_unbounded(*loop.body):
            self._step_by_step(loop)
        else:
            self._all_that_fit(loop)
        pauses = self._apply("and", self._is_running(), self._has_more(loop))
        paused[0] = self._apply("where", pauses, label, *paused)

    def _control_of(self, loop: Loop) -> Scalar:
        control, body = loop.control, self._body
        if isinstance(control, int):
            return body.literal(control, "i64")
        return body.any_of(control) if loop.flags else body.read(control, Index())

    def _has_more(self, loop: Loop) -> Scalar:
        return self._control_of(loop) if loop.is_while else self._apply("greater", *self._left[loop], 0)

    def _all_that_fit(self, loop: Loop) -> None:
        """A plain counted loop, which the C compiler can make the most of."""
        body, left, fuel = self._body, self._left[loop], self._fuel
        cost = body.layout.work(*loop.body)
        affordable = self._apply("floor_divide", self._apply("add", *fuel, cost - 1), cost)
        count = self._apply("maximum", self._apply("minimum", *left, affordable), 0)
        count = self._apply("where", self._is_running(), count, 0)
        most = -(-self._most_fuel // cost)
        with body.span(body.literal(0, "i64"), count, most, carrying=_changed_by(body, loop)):
            write_bounded(body, loop.body)
        left[0] = self._apply("subtract", *left, count)
        fuel[0] = self._apply("subtract", *fuel, self._apply("multiply", count, cost))

    def _step_by_step(self, loop: Loop) -> None:
        body, left, fuel = self._body, self._left[loop], self._fuel
        is_innermost = not is_unbounded(*loop.body)

        def goes_on(is_running: bool) -> Scalar:
            wanted = self._has_more(loop) if is_running else self._enters(loop.body, self._has_more(loop))
            return self._apply("and", wanted, self._apply("greater", *fuel, 0))

        def spend(budget: list[Scalar], amount: int) -> None:
            """An iteration that is resumed has paid already."""
            due = amount if is_innermost else self._apply("where", self._is_running(), amount, 0)
            budget[0] = self._apply("subtract", *budget, due)

        condition = [goes_on(False)]
        with body.loop_while(condition, self._carried_through(*loop.body)):
            spend(fuel, body.layout.work(*_outside_loops(loop.body)))
            if not loop.is_while:
                spend(left, 1)
            self._steps(loop.body, is_innermost)
            condition[0] = goes_on(is_innermost)
