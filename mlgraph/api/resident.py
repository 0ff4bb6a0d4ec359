"""Arguments that are in a GPU's memory already, and so pass without a copy."""

from __future__ import annotations

import sys
import threading
from typing import Any

import numpy as np

from mlgraph.api.foreign import EXPORT_ERRORS, exportable
from mlgraph.core.elements import ELEMENTS, NUMPY_TYPES, dtype_of, is_inexact
from mlgraph.core.errors import DeviceError
from mlgraph.core.sparse import CompressedMatrix
from mlgraph.exec.gpu.interface import EmulatedArray, Gpu, Resident

_CUDA_DEVICES = (2, 13)  # DLPack's codes for device and managed memory


class ResidentMatrix(CompressedMatrix):
    """A sparse matrix from `to_device`. Each of its arrays goes to the GPU when a call first needs it."""

    def __init__(self, matrix: CompressedMatrix, gpu: Gpu) -> None:
        vars(self).update(vars(matrix))
        self._gpu, self._lock = gpu, threading.Lock()
        self._uploaded: dict[tuple[str, str], Resident] = {}  # shared with any conversions of the matrix
        for part in ("starts", "columns", "values"):
            self.resident(part)

    def resident(self, part: str) -> Resident:
        key = part, getattr(self, part).dtype.char
        with self._lock:
            if key not in self._uploaded:
                self._uploaded[key] = Resident(self._gpu.upload(getattr(self, part)))
        return self._uploaded[key]


def as_resident(value: Any, dtype: str | None) -> Resident | None:
    """None if the value is not on a GPU, or if converting it needs checks that the host makes."""
    resident = _viewed(value)
    if resident is None:
        return None
    own = resident.array.dtype
    if (held := dtype_of(own)) is None:
        return None
    dtype = dtype or ELEMENTS[held].read_as
    if own == NUMPY_TYPES[dtype]:
        return resident
    if (is_inexact(dtype) and own.kind != "c") or np.can_cast(own, NUMPY_TYPES[dtype]):
        with np.errstate(over="ignore"), resident.on_its_card():
            return resident._replace(array=resident.array.astype(NUMPY_TYPES[dtype]))
    return None


def on_host(value: Any) -> Any:
    """A NumPy copy of an array that is on a GPU, and any other value as it is."""
    resident = _viewed(value)
    return value if resident is None else resident.on_host()


def _viewed(value: Any) -> Resident | None:
    if isinstance(value, np.ndarray):
        return Resident(value) if isinstance(value, EmulatedArray) else None
    if (cupy := sys.modules.get("cupy")) and isinstance(value, cupy.ndarray):
        return Resident(value)
    try:
        if not hasattr(value, "__dlpack_device__") or value.__dlpack_device__()[0] not in _CUDA_DEVICES:
            return None
        from mlgraph.exec.gpu.toolkit import import_cupy

        # The owner makes CuPy's current stream wait for whatever is still writing the array.
        return Resident(import_cupy().from_dlpack(exportable(value)), borrowed=True)
    except (DeviceError, *EXPORT_ERRORS):
        return None  # NumPy asks the owner for a copy on the host, and explains if that fails too
