"""LAPACK, by the addresses that SciPy publishes for Cython. The calls themselves are in lapack.c."""

from __future__ import annotations

import ctypes
from pathlib import Path

import numpy as np

from mlgraph.core.elements import Array
from mlgraph.core.errors import DeviceError
from mlgraph.core.plan import LibraryCall
from mlgraph.exec.cpu.loader import address_of
from mlgraph.exec.cpu.toolchain import Toolchain

# In the order of the fields of `Call`.
_ROUTINES = "potrf", "getrf", "laswp", "geqrf", "orgqr", "syevd", "gesdd", "trsm", "trsv", "gemm"
ARGUMENTS = (
    "batch", "m", "n", "parts", "shares", "share_bytes", "work", "real_work", "vectors",
    "upper", "transposed", "unit", "offset", "leading", "stride",
)  # fmt: skip
_FUNCTIONS = "potrf", "getrf", "trsm", "geqrf", "syevd", "gesdd"
_THREAD_CONTROLS = (
    ("scipy_openblas_get_num_threads", "scipy_openblas_set_num_threads"),
    ("openblas_get_num_threads", "openblas_set_num_threads"),
    ("MKL_Get_Max_Threads", "MKL_Set_Num_Threads"),
)


class Lapack:
    """The addresses that it gives are good while it lives."""

    def __init__(self, toolchain: Toolchain, run_tasks: int, pool: int) -> None:
        build = toolchain.start(Path(__file__).with_suffix(".c").read_text(encoding="utf-8"), ["-O1"])
        try:
            from scipy.linalg import cython_blas, cython_lapack
        except ImportError as error:
            hint = "pip install 'mlgraph[linalg]', or do without it: disable='use-lapack'"
            raise DeviceError(f"SciPy's LAPACK cannot be imported: {error}", hint=hint) from None
        self._capsules = cython_blas.__pyx_capi__ | cython_lapack.__pyx_capi__
        linked = ctypes.CDLL(cython_lapack.__file__)  # which also finds the symbols of what it links
        known = (pair for pair in _THREAD_CONTROLS if hasattr(linked, pair[0]))
        self._thread_controls = [address_of(linked[name]) for name in next(known, ())] or [0, 0]
        self._library, self._run_tasks = build.load(), (run_tasks, pool)
        self._kept: list[Array] = []

    def kernel(self, call: LibraryCall, threads: int) -> tuple[int, int]:
        """The address of the function, and that of its first buffer."""
        names = routines_for(call)
        size, parts = call.arguments["part_bytes"], call.arguments["parts"]
        ones = np.array([[1, 0], [-1, 0]], f"f{size}")
        words = [*(_address_in(self._capsules[name]) for name in names), *self._thread_controls]
        words += *self._run_tasks, ones[0].ctypes.data, ones[1].ctypes.data, size * parts, threads
        words += (call.arguments.get(name, 0) for name in ARGUMENTS)
        self._kept += ones, np.array(words, np.int64)
        return address_of(self._library[f"mlg_{call.function}"]), self._kept[-1].ctypes.data


def routines_for(call: LibraryCall) -> list[str]:
    """The library's name for each routine of a `Call`, in this one's element type."""
    if call.library != "lapack" or call.function not in _FUNCTIONS:
        known = ", ".join(f"lapack.{each}" for each in _FUNCTIONS)
        message = f"the CPU has no library function {call.library}.{call.function}"
        raise DeviceError(message, hint=f"it has {known}")
    size, parts = call.arguments["part_bytes"], call.arguments["parts"]
    letter = ("sc" if size == 4 else "dz")[parts - 1]
    renamed = {"orgqr": "ungqr", "syevd": "heevd"} if parts == 2 else {}
    return [letter + renamed.get(name, name) for name in _ROUTINES]


def _address_in(capsule: object) -> int:
    name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
    prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    return int(prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name_of(capsule)))
