"""Keeps what a call overwrites before its commit, and puts it back if the call fails.

A graph replays with the same addresses, so a batch always writes its records to the staging area. They move
on to the log only when another batch needs that. The host knows their sizes, and so when the log is full.
The caller holds signals back throughout.
"""

from __future__ import annotations

import ctypes
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from mlgraph.core.elements import Array, as_pairs
from mlgraph.core.plan import Plan, Record
from mlgraph.exec.gpu.buffers import Buffers
from mlgraph.exec.gpu.interface import Gpu, GpuArray
from mlgraph.exec.gpu.schedule import Saving
from mlgraph.exec.memory import aligned_empty
from mlgraph.exec.storage.store import Store
from mlgraph.exec.workspace import Workspace


class UndoLog:
    def __init__(self, plan: Plan, store: Store, gpu: Gpu, buffers: Buffers, workspace: Workspace) -> None:
        self._plan, self._gpu, self._buffers, self._workspace = plan, gpu, buffers, workspace
        self._states = {number: store.states[plan.bindings[number].name] for number in plan.undo.states}
        self._records: dict[str, list[tuple[int, Record, int]]] = {}  # by device: the state, and the offset
        self._used: Counter[str] = Counter()  # bytes of each log
        self._staged: Counter[str] = Counter()  # the last of those, which are still in the staging area
        self._copied: dict[int, GpuArray] = {}  # each state that has been copied whole

    @contextmanager
    def recording(
        self, savings: Sequence[Saving], launched: Callable[[], int] | None = None
    ) -> Iterator[None]:
        """Surrounds the launches that fill some records, all on one device.

        If they stop part of the way, `launched` tells how many were made.
        """
        device, size = savings[0].device, savings[-1].end
        savings = [each for each in savings if each.state not in self._copied]
        self._move_staged(device)
        if not size or self._used[device] + size > self._plan.undo.logs[device].size:
            for state in {each.state for each in savings}:
                self._copy_whole(state, device)
            savings = []
        try:
            yield
        except BaseException:
            savings = [each for each in savings if launched and each.done_after <= launched()]
            raise
        finally:
            if savings:
                start, records = self._used[device], self._records.setdefault(device, [])
                records += [(x.state, x.record, start + x.at) for x in savings if x.record]
                self._used[device], self._staged[device] = start + size, size

    def undo(self) -> None:
        """Rows go back on the host, the latest first. A copy is later than all of its state's rows."""
        for state, copy in self._copied.items():
            stored, device = self._states[state], self._plan.bindings[state].device
            target = stored.on_gpu().address if device == "gpu" else stored.on_host().ctypes.data
            self._copy(device, target, self._address(copy, device), copy.nbytes)
            stored.current = {device}
            self._gpu.synchronize()
        for device, records in self._records.items():
            log = self._fetch_log(device)
            for state, record, at in reversed(records):
                _put_back(as_pairs(self._states[state].on_host()).reshape(-1), record, log[at:])
                self._states[state].current = {"cpu"}

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Within this, whoever uses the model sees the states as they were before the call."""
        ahead: dict[int, Array] = {}

        def rewind() -> None:
            self._workspace.rewind = None
            ahead.update({number: stored.on_host().copy() for number, stored in self._states.items()})
            with self._gpu.session():
                self.undo()

        outer, self._workspace.rewind = self._workspace.rewind, rewind
        try:
            yield
        finally:
            self._workspace.rewind = outer
        for number, array in ahead.items():
            self._states[number].assign(array)

    def clear(self) -> None:
        for state, copy in self._copied.items():
            self._workspace.copies[self._key(state)] = copy
        for each in (self._records, self._used, self._staged, self._copied):
            each.clear()

    def _key(self, state: int) -> tuple[str, str]:
        return self._plan.bindings[state].name, self._plan.bindings[state].device

    def _address(self, array: GpuArray, device: str) -> int:
        return self._gpu.address(array) if device == "gpu" else int(array.ctypes.data)

    def _copy_whole(self, state: int, device: str) -> None:
        """The memory leaves the workspace meanwhile, since a signal's handler may make another call."""
        size, copy = self._buffers.sizes[state], self._workspace.copies.pop(self._key(state), None)
        if copy is None:
            copy = (self._gpu.empty if device == "gpu" else aligned_empty)("u8", (size,))
        self._copy(device, self._address(copy, device), self._buffers.addresses[state], size)
        self._copied[state] = copy

    def _move_staged(self, device: str) -> None:
        if size := self._staged.pop(device, 0):
            end = self._buffers.log(device) + self._used[device]
            self._copy(device, end - size, self._buffers.staging(device), size)

    def _fetch_log(self, device: str) -> Array:
        self._move_staged(device)
        log = aligned_empty("u8", (self._used[device],))
        self._copy(device, log.ctypes.data, self._buffers.log(device), log.size)
        self._gpu.synchronize()
        return log

    def _copy(self, device: str, target: int, source: int, size: int) -> None:
        (self._gpu.copy if device == "gpu" else ctypes.memmove)(target, source, size)


def _put_back(elements: Array, record: Record, log: Array) -> None:
    starts = log[: 8 * record.rows].view(np.int64)
    rows = (
        log[record.rows_at :][: record.rows * record.row_bytes].view(elements.dtype).reshape(record.rows, -1)
    )
    elements[starts[:, None] + np.arange(rows.shape[1])] = rows
