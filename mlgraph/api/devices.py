"""Chooses the device, and makes executables for it."""

from __future__ import annotations

import os
import re
import warnings
from contextlib import suppress
from functools import cache
from typing import Any

from mlgraph.api.arguments import as_array, as_matrix
from mlgraph.api.resident import ResidentMatrix
from mlgraph.core.collectives import collective_of
from mlgraph.core.elements import dtype_of
from mlgraph.core.errors import DeviceError, InputError, did_you_mean
from mlgraph.core.plan import Plan
from mlgraph.core.sparse import CompressedMatrix, is_scipy_sparse
from mlgraph.core.target import Target
from mlgraph.exec.cpu.executable import CpuExecutable
from mlgraph.exec.cpu.native import Native
from mlgraph.exec.executable import Executable
from mlgraph.exec.gpu.interface import Gpu
from mlgraph.exec.host import host_target
from mlgraph.exec.memory import aligned_copy
from mlgraph.exec.ranks.group import ALONE, Group
from mlgraph.exec.storage.cache import Cache
from mlgraph.exec.storage.store import Store
from mlgraph.exec.workspace import Workspace

NAMES = ("auto", "cpu", "gpu", "emulator", "reference")
_DRIVER_FILES = ("/dev/nvidiactl", "/proc/driver/nvidia/version", "/usr/lib/wsl/lib/libcuda.so.1")


class Device:
    """`kind` is `cpu`, `gpu`, `emulator` or `reference`. Whether it works is found out when it first runs.

    A GPU with no number is the card that is current now, and stays that one. The ranks of a `group` that
    share a host take one card each.
    """

    def __init__(self, name: str, cache_: Cache, group: Group = ALONE) -> None:
        if name == "auto":
            name = os.environ.get("MLGRAPH_DEVICE") or name
        name = str(name)  # PyTorch's devices print as their names
        if not (name in NAMES or re.fullmatch(r"gpu:\d+", name)):
            hint = did_you_mean(name, NAMES) or f"the devices are {', '.join(NAMES)} and gpu:N"
            raise InputError(
                f"there is no device '{name}'", hint="write 'gpu'" if name.startswith("cuda") else hint
            )
        self._cache, self.group = cache_, group
        self.workspace = Workspace()
        self._native: Native | None = None
        self._gpu: Gpu | None = None
        self.kind, _, ordinal = name.partition(":")
        self.ordinal = int(ordinal) if ordinal else _own_card(group) if self.kind in ("gpu", "auto") else 0
        if self.kind == "auto":
            self.kind = self._best()
        elif self.kind == "cpu":
            self.warm_up()

    @property
    def target(self) -> str:
        return "gpu" if self.kind in ("gpu", "emulator") else "cpu"

    def describe(self, device: str | None = None) -> Target:
        """The record to compile for. With no card to ask, a GPU's plan is made for the default one."""
        target = host_target(device or self.target)
        if target.device == self.kind == "gpu" and has_nvidia_driver():
            with suppress(DeviceError):  # which a call will report
                return self.gpu.described(target)
        return target

    @property
    def native(self) -> Native:
        if self._native is None:
            self._native = Native(self._cache)
        return self._native

    @property
    def gpu(self) -> Gpu:
        """Raises a DeviceError that says why, if there is none."""
        if self._gpu is None and self.kind == "emulator":
            from mlgraph.exec.gpu.emulator import Emulator

            self._gpu = Emulator(self._cache, self.group)
        elif self._gpu is None:
            from mlgraph.exec.gpu.hardware import CupyGpu

            self._gpu = CupyGpu(self.ordinal, self._cache, self.group)
        return self._gpu

    def warm_up(self) -> DeviceError | None:
        """Start compiling the CPU runtime. A missing compiler matters only once something runs."""
        try:
            _ = self.native
        except DeviceError as error:
            return error
        return None

    def finish_warming_up(self) -> None:
        """Put the CPU runtime in the cache now, for the ranks that wait."""
        with suppress(DeviceError):
            _ = self.native.runtime

    def _best(self) -> str:
        if has_nvidia_driver() and gpu_works(self.ordinal):
            return "gpu"
        if (error := self.warm_up()) is None:
            return "cpu"
        warnings.warn(f"{error.message}, so the slow reference device is used; {error.hint}", stacklevel=1)
        return "reference"

    def executable(self, plan: Plan, store: Store, threads: int, group: Group = ALONE) -> Executable:
        """Without a group it runs on this rank alone, as a starting value does."""
        for call in filter(None, map(collective_of, plan.kernels)):
            group.require_size(call.arguments.get("ranks", group.size))
        if self.target == "cpu":
            return CpuExecutable(plan, store, self.native, self.workspace, threads, group)
        from mlgraph.exec.gpu.executable import GpuExecutable

        return GpuExecutable(plan, store, self.gpu, lambda: self.native, self.workspace, threads, group)


def has_nvidia_driver() -> bool:
    """Without one, `auto` does not spend the time to import CuPy. Nor does it if every GPU is hidden."""
    return os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1") and any(
        map(os.path.exists, _DRIVER_FILES)
    )


def _own_card(group: Group) -> int:
    """The first card is current by default, so among ranks only another shows that a choice was made."""
    if not has_nvidia_driver():
        return 0
    from mlgraph.exec.gpu.toolkit import current_card

    if (current := current_card()) or group.size == 1:
        return current
    from mlgraph.exec.gpu.hardware import take_card

    return take_card(group.local_rank)


@cache
def gpu_works(ordinal: int) -> bool:
    """Tries a card, once in a process, and warns if it is of no use."""
    from mlgraph.exec.gpu.hardware import CupyGpu

    try:
        gpu = CupyGpu(ordinal, Cache())
        with gpu.session():
            gpu.probe()
    except DeviceError as error:
        remedy = f"; {error.hint}" if error.hint else ""
        warnings.warn(
            f"there is an NVIDIA driver, but the GPU is not used: {error.message}{remedy}", stacklevel=1
        )
        return False
    return True


def to_device(x: Any, device: str = "auto") -> Any:
    """`x`, dense or sparse, copied once into the form that the device reads, to pass to many calls."""
    chosen = Device(device, Cache())
    is_sparse = isinstance(x, CompressedMatrix) or is_scipy_sparse(x)
    try:
        if is_sparse:
            matrix = as_matrix(x, "the matrix", None)
            return ResidentMatrix(matrix, chosen.gpu) if chosen.target == "gpu" else matrix
        array = as_array(x, "the array", exact=True)
        return (
            chosen.gpu.upload(array)
            if chosen.target == "gpu"
            else aligned_copy(array, dtype_of(array.dtype) or "")
        )
    except MemoryError:
        what = "the matrix" if is_sparse else "the array"
        raise DeviceError(f"there is not enough memory on {device} for {what}") from None
