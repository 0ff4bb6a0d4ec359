"""Finds the operation that made a NaN, by running on the reference device with a label on each such element.

Labels travel as the elements do. So a NaN that is dropped on the way, such as the side of a `where` that is
not chosen, accuses nobody: only the labels that reach a result or a state count. Infinities are labelled
too, since they are what most NaNs are made from.

Labels pass between ranks with the elements. The rank that made a NaN raises the error, for all of them.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from math import prod
from typing import Any, NamedTuple

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from mlgraph.core.elements import Array, has_floats
from mlgraph.core.errors import Place, RunError
from mlgraph.core.signature import SIZE_PREFIX, VECTOR_PREFIX, value_of
from mlgraph.core.symbols import graph_of
from mlgraph.dialects.base import Op
from mlgraph.dialects.locations import is_backward, place_of
from mlgraph.dialects.sizes import RunTimeSizes
from mlgraph.dialects.tensor import (
    ArgReduceOp,
    CallLike,
    CastOp,
    CollectiveOp,
    CompositeOp,
    CustomOp,
    ForOp,
    MapOp,
    PadOp,
    ReduceOp,
    Scan,
)
from mlgraph.dialects.tensor.control import Loop
from mlgraph.dialects.tensor.ops import uniform_value
from mlgraph.dialects.types import Value
from mlgraph.exec.ranks.group import AbandonedError
from mlgraph.exec.reference.derivatives import HiddenDerivativeFinder, swallowed
from mlgraph.exec.reference.interpreter import ReferenceExecutable, is_leaf
from mlgraph.exec.reference.labels import Labelled, exchanged, inherited, labels_of, with_labels

# 0 marks a finite element. Each kind of label counts down from its own top, so that where labels meet, the
# earliest of the gravest kind wins.
_SPAN = 1 << 22
_INFINITY, _GIVEN_NAN, _MADE_NAN = _SPAN, 2 * _SPAN, 3 * _SPAN


class _Event(NamedTuple):
    """How an element came not to be finite."""

    rank: int
    text: str
    place: Place | None = None
    calls: Sequence[tuple[str, Place]] = ()
    is_in_loop: bool = False
    cause: _Event | None = None  # of an infinite operand


class _Charge(NamedTuple):
    """A NaN that has reached a result or a state."""

    kind: int
    event: _Event
    target: str


class NanFinder(ReferenceExecutable):
    def __init__(self, module: ModuleOp, *program: Any) -> None:
        super().__init__(module, *program)
        self._derivatives = HiddenDerivativeFinder(module, *program)
        self._shapes = RunTimeSizes.of(module).shapes

    def outcome(self, arguments: Sequence[Any]) -> list[Array]:
        self._events: dict[int, _Event] = {}
        self._counts = dict.fromkeys((_INFINITY, _GIVEN_NAN, _MADE_NAN), 0)
        self._context: list[tuple[Op, int]] = []  # the calls and loops that are under way, outermost first
        self._swallowed: tuple[int, Op] | None = None  # the first NaN that became a bool or an integer
        self._may_hide_derivatives = False
        self._received: list[Sequence[Array]] = []
        entry = self.entry
        given = {name: array for (name, _), array in zip(entry.arguments, arguments)}
        labelled = [self._argument(name, given) for name in given]
        states = zip(entry.read_states, arguments[len(given) :])
        labelled += [self._given(f"the state '{name}'", array) for name, array in states]
        try:
            outcome = super().outcome(labelled)
        except RunError as error:
            if self._swallowed:
                error.hint = self._swallowing(*self._swallowed, with_place=True)
            raise
        targets = ["the result"] * len(entry.returned) + [
            f"the state '{name}'" for name in entry.written_states
        ]
        labels = [int(labels_of(each).max(initial=0)) for each in outcome]
        worst, charge = max(labels, default=0), None
        if worst > _INFINITY:
            charge = _Charge(_kind_of(worst), self._events[worst], targets[labels.index(worst)])
        self._press(charge)
        if self._swallowed:
            warnings.warn(self._swallowing(*self._swallowed), stacklevel=1)
        if self._may_hide_derivatives:
            self._derivatives.warn(arguments, self._received)
        return outcome

    def _press(self, own: _Charge | None) -> None:
        """Raise the gravest charge of any rank, on the ranks that it accuses."""
        if charges := list(filter(None, self._group.share(own, "the search for NaNs"))):
            gravest = max(each.kind for each in charges)
            mine = (each for each in charges if each.kind == gravest and each.event.rank == self._group.rank)
            charge = next(mine, None)
            raise self._error(charge.event, charge.target) if charge else AbandonedError

    def collective(self, op: CollectiveOp, operands: Sequence[Array]) -> Sequence[Array]:
        self._received.append(results := super().collective(op, operands))
        labels = [each.labels if isinstance(each, Labelled) else None for each in operands]
        events = {int(n): self._events[int(n)] for x in labels if x is not None for n in np.unique(x) if n}
        everyones = [
            labels if rank == self._group.rank else self._adopted(*theirs)
            for rank, theirs in enumerate(self._group.share((labels, events), "the labels of NaNs"))
        ]

        def labelled(operand: Array, result: Array, counterparts: Sequence[Array | None]) -> Array:
            if not has_floats(result) or np.isfinite(result).all():
                return result
            given = [np.zeros(operand.shape, np.float32) if x is None else x for x in counterparts]
            return self._with_own_labels(op, operands, result, exchanged(op, given, self._group.rank))

        return list(map(labelled, operands, results, zip(*everyones)))

    def _adopted(self, labels: Sequence[Array | None], events: dict[int, _Event]) -> list[Array | None]:
        """Another rank's labels, as new ones of this rank's in the same order."""
        theirs = sorted(events)
        own = [self._record(_kind_of(label), events[label]) for label in reversed(theirs)]
        table = np.array([0, *reversed(own)], np.float32)
        return [None if each is None else table[np.searchsorted([0, *theirs], each)] for each in labels]

    def iteration(
        self, loop: Op, number: int, arguments: Sequence[Any], values: dict[Value, Array]
    ) -> list[Array]:
        with self._within(loop, number):
            return super().iteration(loop, number, arguments, values)

    def evaluate(self, op: Op, operands: list[Array], values: dict[Value, Array]) -> Sequence[Array]:
        if not is_leaf(op):
            with self._within(op) if isinstance(op, CallLike) else nullcontext():
                return super().evaluate(op, operands, values)
        self._may_hide_derivatives |= bool(swallowed(op, operands).any())
        results = super().evaluate(op, [np.asarray(each) for each in operands], values)
        return [self._labelled(op, operands, each) for each in results]

    @contextmanager
    def _within(self, op: Op, number: int = 0) -> Iterator[None]:
        self._context.append((op, number))
        yield
        self._context.pop()

    def _argument(self, name: str, given: Mapping[str, Any]) -> Array | None:
        sizes = {x.removeprefix(SIZE_PREFIX): int(y) for x, y in given.items() if _is_size(x, y)}
        own = name.removeprefix(VECTOR_PREFIX)
        shape = [value_of(size, sizes) or 0 for size in self._shapes.get(own, ())]
        return self._given(f"the argument '{own}'", given[name], shape)

    def _given(self, name: str, array: Array | None, shape: Sequence[int] = ()) -> Array | None:
        """With a shape, the array is a vector that starts with a tensor of that shape."""
        if array is None or not has_floats(array) or np.isfinite(array).all():
            return array
        labels = np.zeros(array.shape, np.float32)
        for kind, word, found in (
            (_INFINITY, "inf", np.isinf(array)),
            (_GIVEN_NAN, "a NaN", np.isnan(array)),
        ):
            if found.any():
                true = found[: prod(shape)].reshape(*shape, *found.shape[1:]) if shape else found
                text = f"{name} already held {word}{_at(_first(true))}"
                labels[found] = self._record(kind, _Event(self._group.rank, text))
        return with_labels(array, labels)

    def _labelled(self, op: Op, operands: Sequence[Array], result: Array) -> Array:
        if not has_floats(result):
            worst = max(
                (int(each.labels.max()) for each in operands if isinstance(each, Labelled)), default=0
            )
            if worst > _GIVEN_NAN and not self._swallowed and not _is_deliberate_test(op, operands):
                composites = (outer for outer, _ in self._context if isinstance(outer, CompositeOp))
                self._swallowed = worst, next(composites, op)
            return result
        if np.isfinite(result).all():
            return result
        return self._with_own_labels(op, operands, result, inherited(op, operands))

    def _with_own_labels(self, op: Op, operands: Sequence[Array], result: Array, passed: Any) -> Array:
        """What is not finite, and has not been passed a label that explains it, is this op's doing."""
        labels = np.where(np.isfinite(result), 0, passed).astype(np.float32)
        nan = _MADE_NAN if operands and not isinstance(op, PadOp) else _GIVEN_NAN
        fresh = (_INFINITY, np.isinf(result) & (labels == 0)), (nan, np.isnan(result) & (labels <= _INFINITY))
        for kind, found in fresh:
            if found.any():
                index = _first(found)
                event = self._event(op, operands, result, index)
                labels[found] = self._record(kind, event._replace(cause=self._events.get(int(labels[index]))))
        return with_labels(result, labels)

    def _record(self, kind: int, event: _Event) -> int:
        label = kind - min(self._counts[kind], _SPAN - 1)
        self._counts[kind] += 1
        self._events[label] = event
        return label

    def _event(self, op: Op, operands: Sequence[Array], result: Array, index: tuple[int, ...]) -> _Event:
        what = _name_of(op)
        if isinstance(op, MapOp | CastOp):
            what += f"({', '.join(f'{each[index].item():.6g}' for each in operands)})"
        made = "a NaN" if np.isnan(result[index]) else f"{result[index]:g}"
        text = (
            f"{what} {'made' if operands else 'is'} {made}{_at(index)}"
            + ", in the gradient" * is_backward(op)
        )
        calls: list[tuple[str, Place]] = []
        origin = place_of(op)
        for outer, number in reversed(self._context):
            place = place_of(outer)
            if isinstance(outer, CompositeOp):  # one decomposition serves many places, and is not the user's
                origin, calls = place, []
            elif isinstance(outer, CallLike):
                name = graph_of(outer.callee.data)
                calls += [(name, place)] if place else []
            else:
                line = f" on line {place.line}" if place else ""
                text += f", in iteration {_forward_iteration(outer, number)} of the loop{line}"
        is_in_loop = any(isinstance(outer, Loop) for outer, _ in self._context)
        return _Event(self._group.rank, text, origin, calls, is_in_loop)

    @staticmethod
    def _error(event: _Event, target: str) -> RunError:
        notes = [f"it reaches {target}"]
        if event.is_in_loop:
            notes[0] += "; iterations count from 0"
        if cause := event.cause:
            text = cause.text + f", on rank {cause.rank}" * (cause.rank != event.rank)
            notes.insert(0, f"the infinity is from {cause.place}: {text}" if cause.place else text)
        return RunError(event.text, event.place, "\n        ".join(notes), event.calls)

    def _swallowing(self, label: int, op: Op, with_place: bool = False) -> str:
        event, place = self._events[label], place_of(op)
        start = "" if event.place is None else f"at {event.place}, " if with_place else f"{event.place}: "
        line = f" on line {place.line}" if place else ""
        text = event.text + f", on rank {event.rank}" * (self._group.size > 1)
        return f"{start}{text}; '{_name_of(op)}'{line} then turned it into an ordinary value"


def _is_size(name: str, array: Array | None) -> bool:
    return name.startswith(SIZE_PREFIX) and array is not None


def _kind_of(label: int) -> int:
    return -(-label // _SPAN) * _SPAN


def _first(found: Array) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(found.argmax(), found.shape)))


def _at(index: tuple[int, ...]) -> str:
    return f" at {list(index)}" * bool(index)


def _name_of(op: Op) -> str:
    if isinstance(op, MapOp):
        return "multiply" if op.fn.data in ("chain", "strong_multiply") else op.fn.data
    if isinstance(op, CustomOp):
        return f"the kernel {op.symbol.data}"
    if isinstance(op, CompositeOp):
        return op.symbol.data
    if isinstance(op, ReduceOp | CollectiveOp):
        return op.kind.data
    if isinstance(op, ArgReduceOp):
        return f"arg{op.kind.data}"
    if isinstance(op, Scan):
        return f"cum{op.reduction}"
    name = op.name.partition(".")[2]
    return {"contract": "a matrix product", "constant": "a constant"}.get(name, name.replace("_", " "))


def _is_deliberate_test(op: Op, operands: Sequence[Array]) -> bool:
    """`isnan` and its kin compare with the value itself or with inf, and derivatives make tests too."""
    if not isinstance(op, MapOp):
        return False
    return is_backward(op) or op.inputs[0] is op.inputs[-1] or any(np.isinf(each).all() for each in operands)


def _forward_iteration(loop: Op, number: int) -> int:
    """A gradient's loop runs backwards, which it shows by taking its counter from the last one."""
    if not isinstance(loop, ForOp) or (count := uniform_value(loop.count)) is None:
        return number
    counter: Value = loop.counter
    while mirrors := [
        op
        for op in (use.operation for use in counter.uses)
        if isinstance(op, MapOp) and op.fn.data == "subtract" and is_backward(op)
        if uniform_value(op.inputs[0]) == count - 1
    ]:
        counter, number = mirrors[0].value, count - 1 - number
    return number
