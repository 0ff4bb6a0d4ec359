"""Runs a plan that has work on a GPU. The host launches batches, takes decisions and runs CPU kernels."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np

from mlgraph.core.elements import NUMPY_TYPES, Array
from mlgraph.core.errors import InputError, RunError
from mlgraph.core.plan import Buffer, Copy, Launch, Plan, While, walk
from mlgraph.core.signature import Dense
from mlgraph.core.sizes import is_static
from mlgraph.exec.cpu.native import Native
from mlgraph.exec.executable import Executable, failure
from mlgraph.exec.gpu.batches import Batches
from mlgraph.exec.gpu.buffers import Buffers
from mlgraph.exec.gpu.interface import Action, Gpu
from mlgraph.exec.gpu.peers import Peers
from mlgraph.exec.gpu.schedule import Batch, Conditional, Item, Loop, OnHost, Saving, Wait, Work, schedule_of
from mlgraph.exec.gpu.shortcut import Shortcut
from mlgraph.exec.gpu.undo_log import UndoLog
from mlgraph.exec.interrupts import Hold, came_after_commit, postponed, raise_postponed
from mlgraph.exec.memory import out_of_memory
from mlgraph.exec.ranks.group import Group
from mlgraph.exec.storage.store import Store
from mlgraph.exec.workspace import Workspace

CHECK_EVERY = 64  # iterations of a loop

_HostLaunch = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3, ctypes.c_int64, ctypes.c_int64)


class GpuExecutable(Executable):
    takes_gpu_arrays = True

    def __init__(
        self,
        plan: Plan,
        store: Store,
        gpu: Gpu,
        native: Callable[[], Native],
        workspace: Workspace,
        threads: int,
        group: Group,
    ) -> None:
        self.plan, self.structure = plan, plan.structure
        self._gpu, self._store, self._workspace, self._threads = gpu, store, workspace, threads
        self._schedule = schedule_of(plan)
        items = self._items = [*self._schedule.undoable, *self._schedule.commit]
        replays = any(not isinstance(each, Batch) or len(each.works) > 1 for each in items)
        if any(each.device == "cpu" for each in plan.kernels):
            self._host_kernels = native().kernels(plan, threads)
            self._host_launch = partial(_HostLaunch(("mlg_launch", native().runtime)), native().pool)
        with self._session():
            self._buffers = Buffers(plan, items, store, gpu, workspace, replays)
            self._batches = Batches(plan, gpu, self._buffers)
            self._readback = gpu.pinned(16 + _control_bytes(plan))  # the failure record, and then a control
        self._undo_log = UndoLog(plan, store, gpu, self._buffers, workspace)
        self.inputs = self._buffers.inputs
        # A custom kernel may run after a state is written, so where its faults are caught, copies are kept.
        can_fault = gpu.survives_faults and any(each.custom_name for each in plan.kernels)
        self._at_risk = [store.states[name] for name in plan.written_states if can_fault]
        self._group = group
        self._peers = Peers(plan, gpu, group, self._batches) if group.size > 1 else None
        # The ranks' last meeting comes as late as the call can still be taken back.
        self._concludes_last = can_fault or not plan.written_states
        self._signals: Hold | None = None  # while a call may yet be stopped
        self._has_pending_checks = False  # launched since the failure record was last read
        self._timings: list[tuple[Launch | Copy, Callable[[], float]]] | None = None

    def run(self, arguments: Mapping[str, Any], keep_on_device: bool = False) -> Sequence[Any]:
        if not self._at_risk:
            return self._call(arguments, keep_on_device)
        originals = [state.on_host().copy() for state in self._at_risk]
        try:
            return self._call(arguments, keep_on_device)
        except BaseException as error:
            # A rank that waits for the last meeting has written its states, and may hear of any fault there.
            if isinstance(error, RunError) or (self._peers and not came_after_commit(error)):
                for state, original in zip(self._at_risk, originals):
                    state.assign(original)
            raise

    def _call(self, arguments: Mapping[str, Any], keep_on_device: bool) -> Sequence[Any]:
        if postponed:
            raise_postponed()
        if self._signals:
            raise InputError(
                "a signal's handler repeated the call that it had interrupted on the GPU",
                hint="let the handler set a flag, and make the call afterwards",
            )
        with Hold(commits=True) as signals, self._session():
            try:
                self._signals = signals
                self._buffers.take_arenas()
                if self._has_pending_checks:  # the last call was interrupted
                    self._clear_failure()
                results = self._buffers.bind(arguments, keep_on_device)
                if self.plan.written_states or self._peers:
                    signals.start()
                self._run(self._schedule.undoable)
                self._check_for_failure()
                self._let_handlers_run()
                self._signals = None
                if self._peers:
                    self._commit_together(self._peers)
                else:
                    self._run(self._schedule.commit)
            except BaseException:
                if self._peers:
                    self._peers.keep_promises()
                self._undo_log.undo()
                raise
            finally:
                self._signals = None
                self._undo_log.clear()
                self._buffers.give_back_arenas()
            return self._buffers.deliver(results, keep_on_device)

    def _commit_together(self, peers: Peers) -> None:
        commit = self._schedule.commit
        if self._concludes_last:
            self._run(commit)
            peers.conclude()
            return
        for item in commit:
            if isinstance(item, Batch):
                self._batches.prepared(item)  # which may find that a library is missing
        peers.conclude()
        self._run(commit)

    def _let_handlers_run(self) -> None:
        """Only between two items is the undo log true to the states."""
        if self._signals and self._signals.arrived:
            with self._undo_log.paused():
                self._signals.run_handlers()
            self._buffers.bind_states()

    def shortcut(self, parameters: Sequence[tuple[str, Dense]], keep_on_device: bool) -> Shortcut | None:
        batch = self._items[0] if len(self._items) == 1 else None
        if not keep_on_device or not isinstance(batch, Batch) or batch.can_fail or self._at_risk:
            return None
        if self._peers or any(each.device == "cpu" for each in self.plan.bindings):
            return None
        if self._buffers.true_shapes or not all(is_static(each.shape) for _, each in parameters):
            return None
        replay = partial(self._batches.replay, batch)
        return Shortcut(self.plan, parameters, self._store, self._gpu, self._buffers, self._workspace, replay)

    def timed(self, arguments: Mapping[str, Any]) -> list[tuple[Launch | Copy, float, int]]:
        """Run once. For each launch and copy: the seconds that it took in all, and how often it ran."""
        steps = [x for each in self.plan.functions for x in walk(each.steps) if isinstance(x, Launch | Copy)]
        seconds: dict[int, list[float]] = {id(step): [] for step in steps}
        self._timings = []
        try:
            self.run(arguments)
            with self._session():
                self._gpu.synchronize()
                for step, elapsed in self._timings:
                    seconds[id(step)].append(elapsed())
        finally:
            self._timings = None
        return [(step, sum(seconds[id(step)]), len(seconds[id(step)])) for step in steps]

    @contextmanager
    def _session(self) -> Iterator[None]:
        with self._gpu.session():
            try:
                yield
            except MemoryError:
                raise out_of_memory(self.plan, "gpu", self._gpu.free_bytes()) from None

    def _run(self, items: Sequence[Item]) -> None:
        self._let_handlers_run()
        for item in items:
            if self._peers and isinstance(item, Batch) and self._peers.take_part_in(item):
                self._launch_together(item, self._peers)
            elif isinstance(item, Batch) and item.savings:
                with self._undo_log.recording(item.savings):
                    self._launch(item)
            elif isinstance(item, Batch):
                self._launch(item)
            elif isinstance(item, Saving):
                with self._undo_log.recording([item]):
                    for work in item.works:
                        self._on_host(work)
            elif isinstance(item, Loop):
                self._loop(item)
            elif isinstance(item, Conditional):
                self._run(item.then if self._read(item.condition).any() else item.otherwise)
            elif isinstance(item, OnHost):
                self._on_host(item.work)
            elif isinstance(item, Wait):
                if not self._has_pending_checks:
                    self._gpu.synchronize()
                self._look_up()
            else:
                self._check_for_failure()
            self._let_handlers_run()

    def _loop(self, loop: Loop) -> None:
        control = loop.control
        if isinstance(control, Buffer) and loop.is_while:
            done = 0
            while self._read(control).any():
                self._run(loop.body)
                if (done := done + 1) % CHECK_EVERY == 0:
                    self._look_up()
            return
        count = self._read(control).item() if isinstance(control, Buffer) else control
        for done in range(1, 1 + count):
            self._run(loop.body)
            if done % CHECK_EVERY == 0:
                self._look_up()

    def _look_up(self) -> None:
        """From long work, which a failure on any rank makes vain."""
        self._check_for_failure()
        if self._signals:
            self._group.heed_alarms()

    def _launch(self, batch: Batch) -> None:
        self._has_pending_checks |= batch.can_fail
        version = self._batches.version(batch)
        if self._timings is not None:
            for work, action in zip(batch.works, version.actions):
                self._time(work, action)
        elif version.replay:
            version.replay()
        else:
            for action in version.actions:
                action()

    def _launch_together(self, batch: Batch, peers: Peers) -> None:
        self._has_pending_checks |= batch.can_fail
        with self._undo_log.recording(batch.savings, peers.launched) if batch.savings else nullcontext():
            peers.launch(batch, None if self._timings is None else self._time)

    def _time(self, work: Work, action: Action) -> None:
        assert self._timings is not None
        self._timings.append((work.step, self._gpu.timed(action)))

    def _on_host(self, work: Work) -> None:
        self._check_for_failure()
        step, spans = work.step, [self._buffers.span(each) for each in work.buffers]
        if self._timings is not None:
            self._gpu.synchronize()
        start = time.perf_counter()
        if isinstance(step, Launch):
            kernel, tasks, leading = self._host_kernels[self.plan.kernels[step.kernel].name]
            addresses = [*leading, *(each.address for each in spans)]
            self._host_launch(kernel, (ctypes.c_void_p * len(addresses))(*addresses), tasks, self._threads)
        elif step.source.device == step.target.device:
            ctypes.memmove(spans[1].address, spans[0].address, spans[0].size)
        else:
            self._gpu.copy(spans[1].address, spans[0].address, spans[0].size)
            self._gpu.synchronize()
        if self._timings is not None:
            self._timings.append((step, partial(float, time.perf_counter() - start)))
        number, culprit = self._buffers.host_failure.tolist()
        if number:
            self._buffers.host_failure[:] = 0
            raise failure(self.plan.checks[number - 1], culprit)

    def _read(self, buffer: Buffer) -> Array:
        """A count or some flags. They mean nothing if a check has failed, so that is looked at first."""
        span, value = self._buffers.span(buffer), self._readback[16 : 16 + buffer.size]
        if buffer.device == "cpu":
            ctypes.memmove(value.ctypes.data, span.address, span.size)
        else:
            self._gpu.copy(value.ctypes.data, span.address, span.size)
            if not self._has_pending_checks:
                self._gpu.synchronize()
        self._check_for_failure()
        return value.view(NUMPY_TYPES[span.dtype])

    def _check_for_failure(self) -> None:
        if not self._has_pending_checks:
            return
        self._gpu.copy(self._readback.ctypes.data, self._buffers.failure, 16)
        self._gpu.synchronize()
        number, culprit = self._readback[:16].view(np.int64).tolist()
        if number:
            self._clear_failure()
            raise failure(self.plan.checks[number - 1], culprit)
        self._has_pending_checks = False

    def _clear_failure(self) -> None:
        self._gpu.synchronize()
        self._readback[:] = 0
        self._gpu.copy(self._buffers.failure, self._readback.ctypes.data, 16)
        self._gpu.synchronize()
        self._has_pending_checks = False


def _control_bytes(plan: Plan) -> int:
    """Enough for a count, and for the flags of any `while`."""
    steps = (step for each in plan.functions for step in walk(each.steps))
    return max([8, *(each.condition.size for each in steps if isinstance(each, While))])
