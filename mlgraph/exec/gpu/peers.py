"""Launches the batches that hold collectives, in step with the other ranks.

A GPU waits for ever in a collective that another rank does not queue. So the hosts meet first, and a meeting
is a *promise* to queue it, whatever happens next. The meeting's tag names the batch's first collective. Its
vote digests all of them, and the way in which this rank would launch them. NCCL wants that to be alike on
all: plainly, or as graphs that were captured together.

    the votes are alike    one meeting promises the whole batch
    they differ            it promises one collective, and the ranks meet again at the next

They differ where ranks cut the same collectives into other batches, as when only one has unrolled a loop.
The caller holds signals back throughout.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from mlgraph.core.collectives import collective_of, describe_collective
from mlgraph.core.plan import Launch, Plan
from mlgraph.exec.gpu.batches import Batches, Version
from mlgraph.exec.gpu.interface import Action, Communicator, Gpu
from mlgraph.exec.gpu.schedule import Batch, Work
from mlgraph.exec.ranks.group import Group

# The ways to launch. A positive number is to replay the graphs of that capture.
_PLAINLY, _CAPTURING = 0, -1


class _Stop(NamedTuple):
    """A collective, at which the ranks may have to meet."""

    site: str
    tag: int
    onwards: int  # a digest of its tag, and those after it in the batch


class Peers:
    def __init__(self, plan: Plan, gpu: Gpu, group: Group, batches: Batches) -> None:
        self._plan, self._gpu, self._group, self._batches = plan, gpu, group, batches
        self._stops: dict[Batch, Mapping[int, _Stop]] = {}  # by their places in the batch, in order
        self._owed: deque[Action] = deque()  # promised, and not yet queued
        self._is_in_flight = False  # something was promised, and may not be done
        self._launched = 0

    def take_part_in(self, batch: Batch) -> bool:
        if batch not in self._stops:
            self._stops[batch] = _stops_in(batch, self._plan)
        return bool(self._stops[batch])

    def launched(self) -> int:
        """Of the last batch's works. It is not all of them if the ranks fell out part of the way."""
        return self._launched

    def launch(self, batch: Batch, time: Callable[[Work, Action], None] | None) -> None:
        """With `time`, each action goes through that, and none is captured."""
        self._launched, stops = 0, self._stops[batch]
        first = next(iter(stops.values()))
        communicator = self._gpu.communicator = self._gpu.communicator or self._gpu.connect(first.site)
        version = self._batches.prepared(batch)
        if time:
            timed: list[Action] = [partial(time, *each) for each in zip(batch.works, version.actions)]
            self._launch_plainly(timed, stops, self._agree(first))
            return
        version.uses += 1
        is_ripe = version.uses >= version.next_try and len(batch.works) > 1
        otherwise = _CAPTURING if is_ripe and self._batches.can_capture(batch) else _PLAINLY
        way = self._agree(first, version.capture, otherwise)
        if way == _CAPTURING:
            way = self._capture(batch, version, first, communicator)
        if way and version.replay:
            self._replay(version.replay)
            self._launched = len(batch.works)
        else:
            self._launch_plainly(version.actions, stops, way)

    def conclude(self) -> None:
        """No collective outlasts its call, so a card that fails later leaves no other waiting."""
        if self._is_in_flight:
            self._gpu.synchronize()
            self._is_in_flight = False
        self._gpu.flush()
        self._group.conclude()

    def keep_promises(self) -> None:
        """After a failure. What is sent means nothing, but lets the others come to the next meeting."""
        while self._is_in_flight:
            try:
                while self._owed:
                    self._pay()
                self._gpu.synchronize()
                self._is_in_flight = False
            except Exception as error:
                if not self._gpu.survives_faults:
                    self._group.abort(error)

    def _agree(self, stop: _Stop, capture: int = 0, otherwise: int = _PLAINLY) -> int | None:
        """The way in which all ranks will launch from here to the end of their batches, if there is one.

        If they do not hold the same graphs, they vote again without them.
        """
        return next((way for way in (capture or otherwise, otherwise) if self._meet(stop, way)), None)

    def _meet(self, stop: _Stop, choice: int) -> bool:
        self._gpu.flush()
        return self._group.meet(stop.site, stop.tag, _digest(stop.onwards, choice))

    def _capture(self, batch: Batch, version: Version, first: _Stop, communicator: Communicator) -> int:
        """Returns the way to launch. Tries grow rarer, since one rank's addresses may never settle."""
        version.next_try = 2 * version.uses
        replay = self._batches.capture(batch, version, self._stops[batch])
        if not (self._meet(first, replay is None) and replay):
            return _PLAINLY
        communicator.captures += 1
        version.replay, version.capture = replay, communicator.captures
        return version.capture

    def _replay(self, replay: Action) -> None:
        self._is_in_flight = True
        try:
            replay()
        except Exception as error:  # the others' graphs are waiting for this one, and for nothing else
            self._group.abort(error)

    def _launch_plainly(self, actions: Sequence[Action], stops: Mapping[int, _Stop], way: int | None) -> None:
        """The ranks have met for the first stop, with this outcome."""

        def promise(start: int, way: int | None) -> None:
            places = [start] if way is None else [each for each in stops if each >= start]
            self._owed.extend(actions[each] for each in places)
            self._is_in_flight = True

        promise(next(iter(stops)), way)
        for place, action in enumerate(actions):
            if place not in stops:
                action()
            else:
                if not self._owed:
                    promise(place, self._agree(stops[place]))
                self._pay()
            self._launched += 1

    def _pay(self) -> None:
        self._owed[0]()
        self._owed.popleft()


def _stops_in(batch: Batch, plan: Plan) -> dict[int, _Stop]:
    stops, onwards = {}, 0
    for place, (step, _) in reversed(list(enumerate(batch.works))):
        if isinstance(step, Launch) and (call := collective_of(plan.kernels[step.kernel])):
            onwards = _digest(onwards, tag := call.arguments["tag"])
            stops[place] = _Stop(describe_collective(call, step), tag, onwards)
    return dict(reversed(stops.items()))


def _digest(*numbers: int) -> int:
    """Python's hash of integers is the same in every process."""
    return hash(numbers) % 2**61
