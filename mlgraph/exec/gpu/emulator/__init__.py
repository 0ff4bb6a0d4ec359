"""A GPU made of the CPU. It runs the same plan and CUDA text, and is strict where hardware is silent.

Work waits in a queue until the host synchronises, fresh memory is full of NaN, and a graph's streams overtake
each other wherever they may. `MLGRAPH_EMULATOR` takes `reverse`, which runs blocks and threads from the last
to the first, and `sanitize`, which compiles kernels with AddressSanitizer and UBSan and gives each buffer an
allocation of its own.
"""

from __future__ import annotations

import ctypes
import os
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from graphlib import TopologicalSorter
from math import prod
from typing import Any

import numpy as np

from mlgraph.core.elements import NUMPY_TYPES, Array, Shape, item_size
from mlgraph.core.errors import DeviceError, InputError
from mlgraph.core.plan import ALIGNMENT, Kernel
from mlgraph.exec.gpu.emulator.launcher import Module
from mlgraph.exec.gpu.interface import (
    POISON,
    Action,
    Communicator,
    EmulatedArray,
    Gpu,
    GpuArray,
    GraphNode,
    Span,
    T,
)
from mlgraph.exec.gpu.libraries import function_of
from mlgraph.exec.host import memory_bytes
from mlgraph.exec.interrupts import Hold
from mlgraph.exec.ranks.group import ALONE, Group
from mlgraph.exec.storage.cache import Cache

MODES = ("reverse", "sanitize")
LONGEST_QUEUE = 1024


class Emulator(Gpu):
    survives_faults = True

    def __init__(self, cache: Cache, group: Group = ALONE) -> None:
        modes = os.environ.get("MLGRAPH_EMULATOR", "").replace(",", " ").split()
        if unknown := set(modes) - set(MODES):
            raise InputError(f"MLGRAPH_EMULATOR takes {' and '.join(MODES)}, not '{min(unknown)}'")
        self._cache, self._group, self._libc = cache, group, ctypes.CDLL(None)
        self._reverse, self.keeps_buffers_apart = "reverse" in modes, "sanitize" in modes
        if self.keeps_buffers_apart and not hasattr(self._libc, "__asan_init"):
            hint = (
                "start Python with LD_PRELOAD=$(c++ -print-file-name=libasan.so) ASAN_OPTIONS=detect_leaks=0"
            )
            raise DeviceError("MLGRAPH_EMULATOR=sanitize needs AddressSanitizer in the process", hint=hint)
        self._queue: deque[Action] = deque()
        self._captured: list[Action] | None = None
        self._depth = 0
        self._memory = memory_bytes()

    @contextmanager
    def session(self) -> Iterator[None]:
        """Nothing runs between sessions, so each finishes the queue. After an error the last drops it."""
        self._depth += 1
        try:
            yield
            self.synchronize()
        finally:
            self._depth -= 1
            if not self._depth:
                self._queue.clear()

    def resume(self, function: Callable[[Any], T], argument: Any) -> T:
        with self.session():
            return function(argument)

    def empty(self, dtype: str, shape: Shape) -> GpuArray:
        self._refuse_capture("allocate memory")
        size, pointer = prod(shape) * item_size(dtype), ctypes.c_void_p()
        words = ctypes.c_size_t(-(-size // 4) * 4)  # an atomic on a byte swaps the whole word
        if size > self._memory or self._libc.posix_memalign(
            ctypes.byref(pointer), ctypes.c_size_t(ALIGNMENT["gpu"]), words
        ):
            raise MemoryError
        ctypes.memset(pointer, POISON, size)
        memory = (ctypes.c_char * size).from_address(pointer.value or 0)
        weakref.finalize(memory, self._libc.free, pointer).atexit = False
        return EmulatedArray(shape, NUMPY_TYPES[dtype], memoryview(memory))

    def pinned(self, size: int) -> Array:
        return np.asarray(self.empty("u8", (size,)))

    def free_bytes(self) -> int:
        return self._memory

    def owns(self, array: object) -> bool:
        return isinstance(array, EmulatedArray)

    def address(self, array: GpuArray) -> int:
        return int(array.ctypes.data)

    def load(self, source: str, kernels: Sequence[Kernel]) -> Module:
        self._refuse_capture("load a module")
        return Module(source, kernels, self._cache, self.keeps_buffers_apart)

    def prepare(self, module: Module, kernel: Kernel, buffers: Sequence[Span]) -> Action:
        if not (call := kernel.library_call):
            return partial(self._enqueue, module.prepare(kernel, buffers, self._reverse))
        function = function_of(call, buffers)
        if function.emulate:
            return partial(self._enqueue, function.emulate(call.arguments, buffers))
        queue = function.prepare(function.open(self), call.arguments, buffers)
        return partial(self._enqueue, partial(queue, self.stream()))

    def copy(self, target: int, source: int, size: int) -> None:
        def move() -> None:
            ctypes.memmove(target, source, size)

        self._enqueue(move)

    def capture(self, actions: Sequence[Action], nodes: Sequence[GraphNode]) -> Action:
        self._refuse_capture("begin a capture")
        graph: list[Action] = []
        self._captured = graph
        try:
            for number in _most_reordered(nodes):
                actions[number]()
        finally:
            self._captured = None
        return lambda: self._enqueue(*graph)

    def timed(self, action: Action) -> Callable[[], float]:
        times: list[float] = []
        self._enqueue(lambda: times.append(time.perf_counter()))
        action()
        self._enqueue(lambda: times.append(time.perf_counter()))
        return lambda: times[1] - times[0]

    def synchronize(self) -> None:
        self._refuse_capture("synchronise")
        if not self._queue:
            return
        with Hold().start():  # as on a GPU, Ctrl-C does not stop what is queued
            while self._queue:
                self._queue.popleft()()

    def connect(self, site: str) -> Communicator:
        from mlgraph.exec.gpu.emulator.communicator import MpiCommunicator

        return MpiCommunicator(self._group)

    def flush(self) -> None:
        self.synchronize()

    def _enqueue(self, *actions: Action) -> None:
        if not self._depth:
            raise DeviceError("work was queued outside a session")
        if self._captured is not None:
            self._captured += actions
            return
        if len(self._queue) >= LONGEST_QUEUE:
            self.synchronize()
        self._queue += actions

    def _refuse_capture(self, what: str) -> None:
        if self._captured is not None:
            raise DeviceError(f"CuPy cannot {what} while it captures a graph")


def _most_reordered(nodes: Sequence[GraphNode]) -> Iterator[int]:
    """An order that the nodes allow, in which the latest action that is ready always goes first."""
    order, lasts = TopologicalSorter[int](), dict[int, list[int]]()
    for number, node in enumerate(nodes):
        order.add(number, *node.waits_for, *lasts.get(node.stream, ()))
        lasts[node.stream] = [number]
    order.prepare()
    ready: list[int] = []
    while ready := sorted([*ready, *order.get_ready()]):
        yield ready[-1]
        order.done(ready.pop())
