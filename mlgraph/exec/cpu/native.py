"""Builds and loads native code for the CPU: the runtime, and a plan's kernels."""

from __future__ import annotations

import ctypes
import os
import threading
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING

from mlgraph.core.collectives import collective_of
from mlgraph.core.plan import Plan
from mlgraph.core.symbols import LINK_PRAGMA
from mlgraph.exec.cpu.loader import address_of
from mlgraph.exec.cpu.runtime import runtime_source
from mlgraph.exec.cpu.toolchain import Build, Toolchain
from mlgraph.exec.cpu.words import Launchable
from mlgraph.exec.diagnostics import titles_of, user_lines
from mlgraph.exec.host import core_count, processor
from mlgraph.exec.storage.cache import Cache

if TYPE_CHECKING:
    from mlgraph.exec.cpu.lapack import Lapack

_RUNTIME_FLAGS = ("-O1", "-pthread")
_RUNTIME_GCC_FLAGS = ("-fno-tree-pta", "-fno-tree-dominator-opts")  # an eighth of its build, for no gain
# No fast-math and no silent FMA: a value that is computed twice must have the same bits both times.
KERNEL_FLAGS = (
    "-O2", "-fopenmp-simd", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math", "-fwrapv",
    "-fno-asynchronous-unwind-tables", "-Werror=implicit-function-declaration", "-lm",
    "-fno-tree-slp-vectorize",  # it pairs up a loop's carries, and the shuffles slow each iteration
)  # fmt: skip
GCC_FLAGS = (
    "-fno-tree-loop-distribute-patterns",
    "-fno-tree-sink",
    "-fno-thread-jumps",
    "-fno-tree-pre",
    "-fno-schedule-insns2",
    "-fno-gcse",
)
SMALLEST_UNIT = 3000  # characters of kernels that are worth a compiler of their own


class Native:
    """Starts on the runtime at once, so that it compiles while the program does."""

    def __init__(self, cache_: Cache) -> None:
        self.toolchain = Toolchain(cache_)
        self._libraries: set[ctypes.CDLL] = set()
        self._lapack: Lapack | None = None
        self._runtime = _shared_runtime()
        self._runtime.prepare(self.toolchain)

    @property
    def runtime(self) -> ctypes.CDLL:
        return self._runtime.load(self.toolchain)

    @property
    def pool(self) -> int:
        """The address of the process's pool of threads."""
        return address_of(self.runtime.mlg_pool)

    def kernels(self, plan: Plan, threads: int) -> dict[str, Launchable]:
        """Each CPU kernel but the collectives, good while this object lives. Groups compile together."""
        compiled = plan.compiled_for_cpu
        units = _balanced(
            plan.c_kernels, min(core_count(), 1 + sum(map(len, plan.c_kernels)) // SMALLEST_UNIT)
        )
        builds = []
        for unit in units:
            source = "\n".join([*plan.c_prelude, *(plan.c_kernels[number] for number in unit)])
            lines = user_lines(source, titles_of(plan.kernels))
            builds.append(self.toolchain.start(source, _kernel_flags(), lines, GCC_FLAGS))
        found = self._library_calls(plan, threads)
        for unit, build in zip(units, builds):
            library = build.load()
            self._libraries.add(library)
            for kernel in (compiled[number] for number in unit):
                found[kernel.name] = Launchable(address_of(library[kernel.name]), kernel.grid[0])
        return found

    def _library_calls(self, plan: Plan, threads: int) -> dict[str, Launchable]:
        found = {}
        for kernel in plan.kernels:
            if kernel.device == "cpu" and (call := kernel.library_call) and not collective_of(kernel):
                from mlgraph.exec.cpu.lapack import Lapack

                launch = address_of(self.runtime.mlg_launch)
                self._lapack = self._lapack or Lapack(self.toolchain, launch, self.pool)
                address, description = self._lapack.kernel(call, threads)
                found[kernel.name] = Launchable(address, 1, (description,))
        return found


def _kernel_flags() -> list[str]:
    if os.uname().machine in ("x86_64", "amd64"):
        return [*KERNEL_FLAGS, "-march=native", f"-mprefer-vector-width={8 * processor().vector_bytes}"]
    return [*KERNEL_FLAGS, "-mcpu=native"]


class _Runtime:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._build: Build | None = None
        self._library: ctypes.CDLL | None = None

    def prepare(self, toolchain: Toolchain) -> None:
        with self._lock:
            if self._library is None and not (self._build and self._build.is_usable):
                self._build = toolchain.start(runtime_source(), _RUNTIME_FLAGS, gcc_flags=_RUNTIME_GCC_FLAGS)

    def load(self, toolchain: Toolchain) -> ctypes.CDLL:
        self.prepare(toolchain)
        with self._lock:
            if self._library is None:
                build, self._build = self._build, None
                assert build is not None
                self._library = build.load(ctypes.PyDLL)
            return self._library


@cache
def _shared_runtime() -> _Runtime:
    """One for the process, so that all its models share one pool of threads."""
    return _Runtime()


def _balanced(texts: Sequence[str], count: int) -> list[list[int]]:
    """A kernel that links libraries stands alone, since another's may define the same names."""
    units: list[list[int]] = [[] for _ in range(count)]
    for number in sorted(range(len(texts)), key=lambda n: -len(texts[n])):
        if LINK_PRAGMA in texts[number]:
            units.append([number])
        else:
            min(units[:count], key=lambda unit: sum(len(texts[n]) for n in unit)).append(number)
    return [sorted(unit) for unit in units if unit]
