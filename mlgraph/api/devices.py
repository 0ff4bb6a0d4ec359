"""Chooses the device, and makes executables for it."""

from __future__ import annotations

import os
import re
import warnings
from typing import Any

from mlgraph.api.arguments import as_array, as_matrix
from mlgraph.elements import dtype_of
from mlgraph.errors import DeviceError, InputError, did_you_mean
from mlgraph.exec.cache import Cache
from mlgraph.exec.cpu import CpuExecutable
from mlgraph.exec.executable import Executable
from mlgraph.exec.memory import aligned_copy
from mlgraph.exec.native import Native
from mlgraph.exec.store import Store
from mlgraph.plan import Plan
from mlgraph.sparse import CompressedMatrix, is_scipy_sparse

NAMES = ("auto", "cpu", "gpu", "emulator", "reference")


class Device:
    """`kind` is `cpu`, `gpu`, `emulator` or `reference`. Whether it works is found out when it first runs."""

    def __init__(self, name: str, cache: Cache) -> None:
        if name == "auto":
            name = os.environ.get("MLGRAPH_DEVICE") or name
        if not isinstance(name, str) or not (name in NAMES or re.fullmatch(r"gpu:\d+", name)):
            hint = did_you_mean(str(name), NAMES) or f"the devices are {', '.join(NAMES)} and gpu:N"
            raise InputError(
                f"there is no device '{name}'", hint="write 'gpu'" if str(name).startswith("cuda") else hint
            )
        self._cache = cache
        self._native: Native | None = None
        self.kind, _, ordinal = name.partition(":")
        self.ordinal = int(ordinal or 0)
        if self.kind == "auto":
            self.kind = self._best()
        elif self.kind == "cpu":
            self.warm_up()

    @property
    def target(self) -> str:
        return "gpu" if self.kind in ("gpu", "emulator") else "cpu"

    @property
    def native(self) -> Native:
        if self._native is None:
            self._native = Native(self._cache)
        return self._native

    def warm_up(self) -> DeviceError | None:
        """Start compiling the CPU runtime. A missing compiler matters only once something runs."""
        try:
            _ = self.native
        except DeviceError as error:
            return error
        return None

    def _best(self) -> str:
        if (error := self.warm_up()) is None:
            return "cpu"
        warnings.warn(f"{error.message}, so the slow reference device is used; {error.hint}", stacklevel=1)
        return "reference"

    def executable(self, plan: Plan, store: Store, threads: int) -> Executable:
        return CpuExecutable(plan, store, self.native, threads)


def to_device(x: Any, device: str = "auto") -> Any:
    """`x`, dense or sparse, copied once into the form that the device reads, to pass to many calls."""
    Device(device, Cache())
    if isinstance(x, CompressedMatrix) or is_scipy_sparse(x):
        return as_matrix(x, "the matrix", None)
    array = as_array(x, "the array")
    return aligned_copy(array, dtype_of(array.dtype) or "")
