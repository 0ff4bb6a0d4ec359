"""`mlgraph doctor`. Nothing is reported as working until it has been seen to work."""

from __future__ import annotations

import argparse
import ctypes
import os
import platform
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from importlib import metadata
from importlib.util import find_spec
from typing import Any

import numpy as np

from mlgraph.api.devices import has_nvidia_driver
from mlgraph.api.model import engine_of, loads
from mlgraph.cli.doctor_ranks import find_mpiexec, try_collectives, try_two_ranks
from mlgraph.cli.job import Job
from mlgraph.cli.launcher import INSTALL, launch
from mlgraph.core.elements import Array
from mlgraph.core.errors import DeviceError, Error
from mlgraph.core.messages import readable_bytes
from mlgraph.exec.cgroups import cpu_limits, memory_limits
from mlgraph.exec.cpu.toolchain import Toolchain
from mlgraph.exec.gpu.nvrtc import ptx_of
from mlgraph.exec.gpu.toolkit import OLDEST_FOR_CUDA_13, import_cupy, install_command
from mlgraph.exec.host import core_count, default_threads, memory_bytes, processor
from mlgraph.exec.storage.cache import Cache, cache_directory
from mlgraph.report.terminal import console_for, counted, is_terminal

_SIDE = 512  # enough for every thread, and on a GPU for cuBLAS
_TRIAL = f"graph main(x: f32[{_SIDE}, {_SIDE}]) {{ return sum(tanh(x @ x), axis=1) }}"
_CAPABILITY_ATTRIBUTES = 75, 76  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR and _MINOR


class _AbsentError(DeviceError):
    """A part that this machine has no use for, or that waits on another."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = f"{parser.description}\nThe exit status is 1 if something needs mending."
    parser.add_argument(
        "--mpi", action="store_true", help="try every rank of the job that mpiexec has started"
    )


def run(arguments: argparse.Namespace) -> int:
    python = f"Python {platform.python_version()}, NumPy {np.__version__}"
    print(f"mlgraph {metadata.version('mlgraph')} on {platform.system()} {platform.machine()}, {python}")
    print(f"This process may use {_resources()}")
    with warnings.catch_warnings(action="ignore"):  # each of them is one of the rows
        examine = partial(_examine, arguments.job)
        builds = examine("compiler", _compiler)
        sound = [builds]
        sound += [examine(*each) for each in (("vectors", _vectors), ("threads", _threads)) if builds]
        parts = ("cache", _cache), ("driver", _driver), ("CuPy", _cupy), ("GPU", _gpu)
        sound += [examine(*each) for each in parts]
        sound.append(examine("MPI", lambda: _mpi(arguments.job, builds)))
        device = engine_of(loads(_TRIAL)).device
        chosen, target = device.kind, device.describe()
    print(f"Target: {', '.join(f'{name}={value}' for name, value in target._asdict().items())}")
    by_variable = ", as MLGRAPH_DEVICE says" * bool(os.environ.get("MLGRAPH_DEVICE"))
    unless = ", once the compiler is mended" * (not builds and chosen in ("cpu", "emulator"))
    print(f"Programs will run on: {chosen}{by_variable}{unless}")
    return int(not all(sound))


def _resources() -> str:
    cores, memory, capped = core_count(), memory_bytes(), " (its control group's limit)"
    return (
        f"{counted(cores, 'core')}{capped * (cores in cpu_limits())} and "
        f"{readable_bytes(memory)} of memory{capped * (memory in memory_limits())}"
    )


def _examine(job: Job, part: str, trial: Callable[[], str]) -> bool:
    try:
        status, text = "ok", trial()
    except Error as error:
        status = "absent" if isinstance(error, _AbsentError) else "FAILED"
        text = error.message + f"\nto mend it: {error.hint}" * bool(error.hint)
    except (
        Exception
    ) as error:  # a broken installation fails in ways of its own, and the other rows still matter
        status, text = "FAILED", f"{type(error).__name__}: {error}"
    rows = job.group.everyones(f"examining the {part}", (status, text))
    if failed := [each for each in rows if each[0] == "FAILED"]:
        status, text = failed[0]
        text = job.attributed(text, [rank for rank, each in enumerate(rows) if each == failed[0]])
    pieces = f"{part:10}", f"{status:8}", text.replace("\n", "\n" + " " * 18)
    if is_terminal(sys.stdout):
        from rich.text import Text

        style = {"ok": "green", "absent": "dim", "FAILED": "bold red"}[status]
        line = Text.assemble((pieces[0], "bold"), (pieces[1], style), pieces[2])
        console_for(sys.stdout).print(line, soft_wrap=True)
    else:
        print("".join(pieces), flush=True)
    return status != "FAILED"


def _trial_run(device: str, **options: Any) -> Array:
    x = np.random.default_rng(0).standard_normal((_SIDE, _SIDE), np.float32) / 8
    result: Array = loads(_TRIAL, device, **options).main(x)
    if not np.allclose(result, np.tanh(x.astype(float) @ x).sum(1), atol=1e-3):
        hint = "export CC=clang, or another compiler" if device == "cpu" else "export MLGRAPH_DEVICE=cpu"
        raise DeviceError("a trial program ran, but its result is wrong", hint=hint)
    return result


def _compiler() -> str:
    toolchain, number = Toolchain(Cache()), int.from_bytes(os.urandom(3))  # so that no cache can answer
    if toolchain.start(f"int answer(void) {{ return {number}; }}", []).load().answer() != number:
        raise DeviceError("a trial function gave the wrong answer", hint="export CC=gcc, or another compiler")
    name = toolchain.version.partition("\n")[0] or toolchain.command[0]
    return f"{name}: built and ran a trial"


def _vectors() -> str:
    _trial_run("cpu", threads=1)
    _, width, registers = processor()
    return f"{8 * width} bits, {registers} registers: a trial product agrees with NumPy"


def _threads() -> str:
    threads = default_threads()
    if not np.array_equal(_trial_run("cpu", threads=threads), _trial_run("cpu", threads=1)):
        raise DeviceError(
            f"{threads} threads and one give different results", hint="export OMP_NUM_THREADS=1"
        )
    limit = ", as OMP_NUM_THREADS says" * (threads != core_count())
    return f"{threads} on {counted(core_count(), 'core')}{limit}: the trial gives the same bits as with one"


def _cache() -> str:
    token = os.urandom(8)
    with warnings.catch_warnings(record=True, action="always") as complaints:
        store = Cache()
        store.put("doctor", token)
    if store.directory is None or store.get("doctor") is None:
        cause = (
            str(complaints[0].message).partition(". Set ")[0]
            if complaints
            else f"cannot read {cache_directory()}"
        )
        raise DeviceError(
            cause, hint="export MLGRAPH_CACHE_DIR=$HOME/.mlgraph, or another folder of your own"
        )
    size = 0
    for entry in os.scandir(store.directory):
        with suppress(FileNotFoundError):  # another process's draft
            size += entry.stat().st_size if entry.is_file() else 0
    return f"{cache_directory()}, {readable_bytes(size)}: wrote and read an entry"


def _mpi(job: Job, builds: bool) -> str:
    if job.comm is not None:
        return try_collectives(job.comm, "auto" if builds else "reference")
    if find_spec("mpi4py") is None:
        raise _AbsentError("mpi4py is not installed; only several processes need it", hint=INSTALL)
    if launch().size > 1:
        raise _AbsentError("a launcher started this process; add --mpi to try its job")
    if (mpiexec := find_mpiexec()) is None:
        hint = f"{INSTALL}, or on a cluster, load its MPI module or try srun -n 2 mlgraph doctor --mpi"
        raise _AbsentError("there is no mpiexec; only several processes need it", hint=hint)
    return try_two_ranks(mpiexec, "cpu" if builds else "reference")


@cache
def _driver_library() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None


def _cuda_version() -> tuple[int, int] | None:
    """The newest CUDA that the driver supports."""
    if (driver := _driver_library()) is None:
        return None
    version = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000, version.value % 1000 // 10


def _is_before_turing() -> bool:
    """Whether the first card is, for a driver that has been started."""
    driver, major, minor = _driver_library(), ctypes.c_int(), ctypes.c_int()
    for number, attribute in zip((major, minor), _CAPABILITY_ATTRIBUTES):
        if driver is None or driver.cuDeviceGetAttribute(ctypes.byref(number), attribute, 0):
            return False
    return 10 * major.value + minor.value < OLDEST_FOR_CUDA_13


def _driver() -> str:
    driver, version = _driver_library(), _cuda_version()
    if driver is None or version is None:
        if has_nvidia_driver():
            hint = "install the driver's libraries, or start the container with --gpus all"
            raise DeviceError("its kernel module is loaded, but libcuda.so.1 cannot be", hint=hint)
        raise _AbsentError(
            "no NVIDIA driver; if this machine has an NVIDIA GPU, install one and try nvidia-smi"
        )
    if version[0] < 12:
        raise DeviceError(
            f"it supports CUDA {version[0]}.{version[1]}", hint="install a driver for CUDA 12 or later"
        )
    count = ctypes.c_int()
    if status := driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        hint = (
            "unset CUDA_VISIBLE_DEVICES"
            if "CUDA_VISIBLE_DEVICES" in os.environ
            else "see what nvidia-smi says"
        )
        raise DeviceError(f"it is installed, but does not start (CUDA error {status})", hint=hint)
    return f"CUDA {version[0]}.{version[1]}: it started, and sees {counted(count.value, 'GPU')}"


def _cupy() -> str:
    version = _cuda_version()
    install = install_command(12 if version and (version[0] < 13 or _is_before_turing()) else 13)
    try:
        cupy = import_cupy()
        ptx_of(loads(_TRIAL, "gpu").main.emit("cuda"))
    except DeviceError as error:
        raise (DeviceError if version else _AbsentError)(error.message, hint=install) from None
    return f"{cupy.__version__}: NVRTC compiled a trial"


def _gpu() -> str:
    if _driver_library() is None:
        raise _AbsentError("it needs the driver; --device emulator runs GPU code without one")
    _trial_run("gpu")
    runtime = import_cupy().cuda.runtime
    properties = runtime.getDeviceProperties(runtime.getDevice())
    memory = readable_bytes(properties["totalGlobalMem"])
    return f"{properties['name'].decode()}, {memory}: a trial product agrees with NumPy"
