"""The memory that a model's calls need only while they run. They take turns, so one lot serves them all."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import TYPE_CHECKING
from weakref import WeakSet

from mlgraph.exec.memory import aligned_empty, untouched

if TYPE_CHECKING:
    from mlgraph.exec.gpu.interface import Gpu, GpuArray

Allocate = Callable[[int], tuple[object, int]]  # gives what owns some bytes, and their address


class Lease(ctypes.Structure):
    """As in binding.c. A call sets `address` to 0 while it has the memory, and keeps `owner` alive.

    So a call from a signal's handler, or in a forked child, finds none and gets its own.
    """

    _fields_ = (("address", ctypes.c_int64), ("owner", ctypes.py_object))


class Need:
    """Keeps an arena at least this large for as long as it lives."""

    def __init__(self, size: int) -> None:
        self.size = size


class Arena:
    """As large as its largest need. It moves when that has changed, and another is reserved."""

    def __init__(self, allocate: Allocate) -> None:
        self.lease, self.size = Lease(0, ()), 0
        self._allocate = allocate
        self._needs: WeakSet[Need] = WeakSet()

    def reserve(self, size: int) -> Need:
        largest = max(size, self._largest())
        if largest != self.size or not self.lease.address:
            self._renew(largest)
        self._needs.add(need := Need(size))
        return need

    def provide(self) -> None:
        if not self.lease.address:
            self._renew(self._largest())

    def take(self) -> tuple[object, int]:
        self.provide()
        lease = self.lease
        taken, lease.address = (lease.owner, lease.address), 0
        return taken

    def give_back(self, owner: object, address: int) -> None:
        if self.lease.owner is owner:
            self.lease.address = address

    def _largest(self) -> int:
        return max((each.size for each in self._needs), default=0)

    def _renew(self, size: int) -> None:
        # The old memory goes first, since there may be no room for both. To ctypes, None would leave it be.
        self.lease.address, self.lease.owner = 0, ()
        self.lease.owner, address = self._allocate(max(size, 1))
        self.size, self.lease.address = size, address


class Paused(ctypes.Structure):
    """As in binding.c. While a call on the CPU lets signals' handlers run, how to take back its writes."""

    _fields_ = (("rewind", ctypes.PYFUNCTYPE(None, ctypes.c_void_p)), ("undo", ctypes.c_void_p))


class Workspace:
    def __init__(self) -> None:
        self.on_host = Arena(_on_host)
        self.for_bounds = Arena(_untouched)  # of plans with run-time sizes, which may use little of it
        self.spare = Arena(_untouched)  # for copies of states, should a log fill
        self.copies: dict[tuple[str, str], GpuArray] = {}  # the same for a GPU's plans, by state and device
        self.paused = Paused()
        self.rewind: Callable[[], None] | None = None  # the same for a call on the GPU
        self._on_gpu: Arena | None = None

    def on_gpu(self, gpu: Gpu) -> Arena:
        def allocate(size: int) -> tuple[object, int]:
            array = gpu.empty("u8", (size,))
            return array, gpu.address(array)

        self._on_gpu = self._on_gpu or Arena(allocate)
        return self._on_gpu

    def show_committed_state(self) -> None:
        """A signal's handler may use the model in the middle of a call, to save a checkpoint, say."""
        if self.paused.undo:
            self.paused.rewind(self.paused.undo)
        if self.rewind:
            self.rewind()


def _on_host(size: int) -> tuple[object, int]:
    array = aligned_empty("u8", (size,))
    return array, array.ctypes.data


def _untouched(size: int) -> tuple[object, int]:
    pages = untouched(size)
    return pages, pages.ctypes.data
