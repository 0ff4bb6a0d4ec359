"""Facts about the machine that this process runs on."""

from __future__ import annotations

import contextlib
import os
from functools import cache
from pathlib import Path
from typing import NamedTuple


class Processor(NamedTuple):
    identity: str  # differs wherever native code may have to
    vector_bytes: int
    vector_registers: int


@cache
def processor() -> Processor:
    machine, facts = os.uname().machine, {}
    with contextlib.suppress(OSError), open("/proc/cpuinfo", encoding="ascii", errors="replace") as file:
        for line in iter(file.readline, "\n"):
            if not line:
                break
            name, _, value = line.partition(":")
            facts[name.strip()] = value.strip()
    identity = " ".join(
        [machine, *(facts.get(name, "") for name in ("model name", "CPU part", "flags", "Features"))]
    )
    flags = facts.get("flags", "").split()
    if machine in ("aarch64", "arm64"):
        return Processor(identity, 16, 32)
    return (
        Processor(identity, 64, 32)
        if "avx512f" in flags
        else Processor(identity, 32 if "avx2" in flags else 16, 16)
    )


def core_count() -> int:
    """The cores that this process may use, within its container's quota."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        count = min(count, -(-quota // period))
    return count


def default_threads() -> int:
    chosen = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return int(chosen) if chosen.isdecimal() and int(chosen) else core_count()


def memory_bytes() -> int:
    """The machine's memory, or its container's if that is less."""
    limit = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    for file in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            limit = min(limit, int(Path(file).read_text()))
    return limit
