"""Keeps what a call overwrites before its commit, and puts it back if the call fails.

A graph replays with the same addresses, so a batch always writes its records to the staging area. They move
on to the log only when another batch needs that. The host knows their sizes, and so when the log is full.
"""

from __future__ import annotations

import ctypes
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from mlgraph.elements import Array
from mlgraph.exec.gpu.buffers import Buffers
from mlgraph.exec.gpu.interface import Gpu
from mlgraph.exec.gpu.schedule import Saving
from mlgraph.exec.interrupts import Hold
from mlgraph.exec.memory import aligned_empty
from mlgraph.exec.store import Store
from mlgraph.exec.workspace import Workspace
from mlgraph.plan import Plan, Record


class Journal:
    def __init__(self, plan: Plan, store: Store, gpu: Gpu, buffers: Buffers, workspace: Workspace) -> None:
        self._plan, self._store, self._gpu, self._buffers, self._workspace = (
            plan,
            store,
            gpu,
            buffers,
            workspace,
        )
        self._records: dict[str, list[tuple[int, Record, int]]] = {"cpu": [], "gpu": []}  # state, and offset
        self._used: Counter[str] = Counter()  # bytes of each log
        self._staged: Counter[str] = Counter()  # the last of those, which are still in the staging area
        self._copied: dict[int, int] = {}  # where each state that has been copied whole is

    @contextmanager
    def recording(self, savings: Sequence[Saving]) -> Iterator[None]:
        """Surrounds the launches that fill some records, all on one device."""
        device, size = savings[0].device, savings[-1].end
        savings = [each for each in savings if each.state not in self._copied]
        self._workspace.has_unsettled_rows = True
        with Hold().start():
            self._move_staged(device)
            if not size or self._used[device] + size > self._plan.undo.logs[device].size:
                for state in {each.state for each in savings}:
                    self._copy_whole(state, device)
                savings = []
            yield
            if savings:
                start = self._used[device]
                self._records[device] += [(x.state, x.record, start + x.at) for x in savings if x.record]
                self._used[device], self._staged[device] = start + size, size

    def undo(self) -> None:
        """Rows go back on the host, the latest first. A copy is later than all of its state's rows."""
        if not (self._used or self._copied):
            return
        with Hold().start():
            for state, address in self._copied.items():
                device = self._plan.bindings[state].device
                self._copy(device, self._buffers.addresses[state], address, self._buffers.sizes[state])
            for device, records in self._records.items():
                log = self._fetch_log(device)
                for state, record, at in reversed(records):
                    stored = self._store.states[self._plan.bindings[state].name]
                    _put_back(stored.on_host().reshape(-1), record, log[at:])
                    stored.current = {"cpu"}

    def clear(self) -> None:
        if self._workspace.has_unsettled_rows:
            for records in self._records.values():
                records.clear()
            for each in (self._used, self._staged, self._copied):
                each.clear()
            self._workspace.has_unsettled_rows = False

    def _copy_whole(self, state: int, device: str) -> None:
        key, size = (self._plan.bindings[state].name, device), self._buffers.sizes[state]
        copies, on_gpu = self._workspace.copies, device == "gpu"
        if key not in copies:
            copies[key] = (self._gpu.empty if on_gpu else aligned_empty)("u8", (size,))
        address = self._gpu.address(copies[key]) if on_gpu else copies[key].ctypes.data
        self._copy(device, address, self._buffers.addresses[state], size)
        self._copied[state] = address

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
