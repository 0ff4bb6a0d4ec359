"""Facts about the machine that this process runs on."""

import contextlib
import os
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np

from mlgraph.core.target import Target
from mlgraph.exec.cgroups import cpu_limits, memory_limits

_SECOND_LEVEL_CACHE = "/sys/devices/system/cpu/cpu0/cache/index2/size"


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
    features = (facts.get("flags") or facts.get("Features") or "").split() or _features_from_numpy()
    identity = " ".join([machine, facts.get("model name", ""), facts.get("CPU part", ""), *features])
    if machine in ("aarch64", "arm64"):
        return Processor(identity, 16, 32)
    if {"avx512f", "x86_v4"}.intersection(features):
        return Processor(identity, 64, 32)
    return Processor(identity, 32 if {"avx2", "x86_v3"}.intersection(features) else 16, 16)


@cache
def host_target(device: str) -> Target:
    """With this processor's facts, and the default GPU's."""
    _, vector_bytes, vector_registers = processor()
    target = Target(device, vector_bytes, vector_registers, cores=os.cpu_count() or 1)
    with contextlib.suppress(ImportError):
        target = target._replace(has_lapack=int(find_spec("scipy") is not None))
    with contextlib.suppress(OSError, ValueError), open(_SECOND_LEVEL_CACHE, "rb") as file:
        target = target._replace(cache_bytes=int(file.read().rstrip(b"K\n")) << 10 or target.cache_bytes)
    return target


def _features_from_numpy() -> list[str]:
    """For a system with no /proc, such as macOS. NumPy asks the processor, and may answer with a level."""
    extensions: Any = np.show_config(mode="dicts").get("SIMD Extensions", {})
    return [name.lower() for kind in ("baseline", "found") for name in extensions.get(kind, ())]


def usable_cores() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def core_count() -> int:
    """The cores that this process may use, within the quota of its container or job."""
    return min([len(usable_cores()), *cpu_limits()])


def default_threads(cores: Callable[[], int] = core_count) -> int:
    chosen = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return int(chosen) if chosen.isdecimal() and int(chosen) else cores()


def memory_bytes() -> int:
    """The machine's memory, or that of its container or job if that is less."""
    return min([os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *memory_limits()])
