"""Compiles CUDA text for the CPU, checks each launch, and explains what goes wrong in one."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Sequence
from enum import IntEnum
from functools import cache
from math import prod

from mlgraph.core.elements import C_TYPES
from mlgraph.core.errors import DeviceError, Error, RunError
from mlgraph.core.plan import Kernel
from mlgraph.exec.cpu.toolchain import Toolchain
from mlgraph.exec.diagnostics import titles_of, user_lines
from mlgraph.exec.gpu.emulator.source import Entry, entries_of, scheduler_source, translation_unit
from mlgraph.exec.gpu.interface import VECTOR_ALIGNMENT, Action, Span
from mlgraph.exec.storage.cache import Cache

GRID_LIMITS, BLOCK_LIMITS = (2**31 - 1, 65_535, 65_535), (1024, 1024, 64)
MOST_THREADS, MOST_PARAMETER_BYTES = 1024, 4096
SCHEDULER_FLAGS = ("-O2", "-D_GNU_SOURCE", "-U_FORTIFY_SOURCE", "-w", "-pthread")
KERNEL_FLAGS = (
    "-std=c++17", "-O1", "-w", "-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing",
    "-fno-exceptions", "-fno-rtti", "-fno-threadsafe-statics", "-fno-asynchronous-unwind-tables",
)  # fmt: skip
_SANITIZERS = ("-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-O0", "-g1")


class Outcome(IntEnum):
    """As in fibers.c."""

    DONE = 0
    BARRIER_SKIPPED = 1
    EXCHANGE_SKIPPED = 2
    TOO_MUCH_SHARED = 3
    BAD_ADDRESS = 4
    WROTE_OUTSIDE = 5
    TRAPPED = 6
    NO_MEMORY = 7
    UNDEFINED = 8


class _Launch(ctypes.Structure):
    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("reverse", ctypes.c_int),
        ("count", ctypes.c_int),
        ("buffers", ctypes.POINTER(ctypes.c_void_p)),
        ("extents", ctypes.POINTER(ctypes.c_uint64)),
        ("line", ctypes.c_int),
        ("buffer", ctypes.c_int),
        ("at_block", ctypes.c_uint * 3),
        ("at_thread", ctypes.c_uint * 3),
        ("undefined", ctypes.c_char_p),
    )


@cache
def _scheduler() -> ctypes.CDLL:
    """One for the process, which has one set of stacks."""
    return Toolchain(Cache()).start(scheduler_source(), SCHEDULER_FLAGS).load()


class Module:
    def __init__(self, source: str, kernels: Sequence[Kernel], cache_: Cache, sanitize: bool) -> None:
        flags = [*KERNEL_FLAGS, *(_SANITIZERS if sanitize else ("-nodefaultlibs", "-lm", "-lc"))]
        if os.uname().machine == "x86_64":
            flags.append("-march=native")  # for FMA
        lines = user_lines(source, titles_of(kernels))
        build = Toolchain(cache_, "c++").start(translation_unit(source), flags, lines)
        self._emulate = _scheduler().mlg_emulate
        self._library, self._entries = build.load(), entries_of(source)

    def prepare(self, kernel: Kernel, buffers: Sequence[Span], reverse: bool) -> Action:
        entry, function = self._entries[kernel.name], self._library[f"run_{kernel.name}"]
        _check_launch(kernel, entry, buffers)
        launch = _Launch(kernel.grid, kernel.block, reverse, len(buffers))
        launch.buffers = (ctypes.c_void_p * len(buffers))(*(each.address for each in buffers))
        if kernel.custom_name:
            extents = [word for n, each in enumerate(buffers) for word in (each.size, n in kernel.written)]
            launch.extents = (ctypes.c_uint64 * (len(extents) + 1))(*extents)

        def run() -> None:
            if outcome := self._emulate(function, ctypes.byref(launch)):
                raise _fault(Outcome(outcome), kernel, entry, launch)

        return run


def _check_launch(kernel: Kernel, entry: Entry, buffers: Sequence[Span]) -> None:
    """What a GPU refuses, and what it would get wrong in silence."""
    sizes = zip(kernel.grid + kernel.block, GRID_LIMITS + BLOCK_LIMITS, strict=True)
    types = tuple(C_TYPES[each.dtype] for each in buffers)
    faults = {
        f"a grid of {kernel.grid} blocks of {kernel.block} threads is beyond CUDA's limits": (
            not all(1 <= size <= limit for size, limit in sizes) or prod(kernel.block) > MOST_THREADS
        ),
        f"it was compiled for at most {entry.most_threads} threads": prod(kernel.block) > entry.most_threads,
        f"it takes pointers to {entry.types}, but was given {types}": types != entry.types,
        f"its parameters take more than {MOST_PARAMETER_BYTES} bytes": 8 * len(buffers)
        > MOST_PARAMETER_BYTES,
        f"a buffer is not aligned to {VECTOR_ALIGNMENT} bytes": any(
            x.address % VECTOR_ALIGNMENT for x in buffers
        ),
    }
    for fault, holds in faults.items():
        if holds:
            raise DeviceError(f"the kernel {kernel.title} cannot be launched: {fault}", entry.place)


def _fault(outcome: Outcome, kernel: Kernel, entry: Entry, launch: _Launch) -> Error:
    if outcome == Outcome.NO_MEMORY:
        return DeviceError(f"there is not enough memory to emulate the kernel {kernel.title}")
    thread = f"thread {tuple(launch.at_thread)} of block {tuple(launch.at_block)}"
    is_result = launch.buffer in kernel.written
    name = f"its {'result' if is_result else 'input'} '{entry.names.get(launch.buffer, launch.buffer)}'"
    if launch.buffer < 0:
        name = "its buffers, or at a misaligned address"
    guard = "the grid may have more threads than there are elements: compare the index with the size"
    undefined = launch.undefined.decode() if outcome == Outcome.UNDEFINED else ""
    what, hint = {
        Outcome.BARRIER_SKIPPED: (
            f"diverges at a barrier: {thread} waits at a __syncthreads() that others never reach",
            "every thread of a block must reach the same barrier, so neither return nor branch around one",
        ),
        Outcome.EXCHANGE_SKIPPED: (
            f"diverges in a warp: {thread} waits for lanes of its mask that never arrive",
            "every lane in the mask, and no other, must make the same call",
        ),
        Outcome.TOO_MUCH_SHARED: ("declares more than CUDA's limit of 48 KiB of shared memory", None),
        Outcome.BAD_ADDRESS: (f"reads or writes outside {name}, in {thread}", guard),
        Outcome.WROTE_OUTSIDE: (f"writes outside {name}", guard),
        Outcome.TRAPPED: (f"traps, fails an assert or divides an integer by zero, in {thread}", None),
        Outcome.UNDEFINED: (f"{undefined}, in {thread}", None),
    }[outcome]
    place = entry.place and entry.place._replace(line=launch.line or entry.place.line)
    return RunError(f"the kernel {kernel.title} {what}", place, hint)
