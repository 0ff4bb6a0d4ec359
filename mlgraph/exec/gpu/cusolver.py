"""cuSOLVER's factorisations, and their emulation. Each takes the matrices of a batch one after another.

The first buffer is the operand, and the second becomes a copy of it to work on. Columns are contiguous.
"""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Callable, Sequence
from ctypes import c_char, c_int, c_void_p
from functools import partial
from types import MappingProxyType

import numpy as np

from mlgraph.core.elements import Array, item_size
from mlgraph.core.errors import DeviceError
from mlgraph.exec.gpu.cublas import UPPER, WORKSPACE_ALIGNMENT, elements_in, type_letter
from mlgraph.exec.gpu.interface import POISON, Action, Gpu, Span
from mlgraph.exec.gpu.library_function import Arguments, Function, Functions
from mlgraph.exec.gpu.toolkit import open_library

_LOWER = 0  # of cublasFillMode_t
_WAY_ROUND = "do without it: disable='use-cusolver'"

Queue = Callable[[int], None]


class Cusolver:
    def __init__(self, gpu: Gpu) -> None:
        self._handle, self._gpu = c_void_p(), weakref.proxy(gpu)
        try:
            self._library = open_library("cusolver")
        except DeviceError as error:
            raise DeviceError(error.message, hint=f"{error.hint}; or {_WAY_ROUND}") from None
        self._call("Create", ctypes.pointer(self._handle))

    def potrf(self, call: Arguments, buffers: Sequence[Span]) -> Queue:
        name, n = self._name("potrf", call, buffers), c_int(call["n"])
        work, size, kept = self._workspace(call, buffers, (name, c_int(UPPER), n, _start(buffers[1]), n))

        def factor(a: c_void_p, status: c_void_p) -> None:
            self._call(name, self._handle, c_int(UPPER), n, a, n, work, size, status)

        return self._for_each(call, buffers, factor, kept)

    def getrf(self, call: Arguments, buffers: Sequence[Span]) -> Queue:
        name, n = self._name("getrf", call, buffers), c_int(call["n"])
        work, _, kept = self._workspace(call, buffers, (name, n, n, _start(buffers[1]), n))

        def factor(a: c_void_p, pivots: c_void_p, status: c_void_p) -> None:
            self._call(name, self._handle, n, n, a, n, work, pivots, status)

        return self._for_each(call, buffers, factor, kept)

    def geqrf(self, call: Arguments, buffers: Sequence[Span]) -> Queue:
        """And then the reflections are multiplied out, in a second copy."""
        name, m, n = self._name("geqrf", call, buffers), c_int(call["m"]), c_int(call["n"])
        second = self._name("orgqr" if call["parts"] == 1 else "ungqr", call, buffers)
        first, tau = _start(buffers[1]), _start(buffers[3])
        work, size, kept = self._workspace(
            call, buffers, (name, m, n, first, m), (second, m, n, n, first, m, tau)
        )

        def factor(a: c_void_p, q: c_void_p, scales: c_void_p, status: c_void_p) -> None:
            self._call(name, self._handle, m, n, a, m, scales, work, size, status)
            self._gpu.copy(q.value, a.value, buffers[1].size // call["batch"])
            self._call(second, self._handle, m, n, n, q, m, scales, work, size, status)

        return self._for_each(call, buffers, factor, kept)

    def syevd(self, call: Arguments, buffers: Sequence[Span]) -> Queue:
        name, n = self._name("syevd" if call["parts"] == 1 else "heevd", call, buffers), c_int(call["n"])
        job = c_int(call["vectors"]), c_int(_LOWER)
        query = name, *job, n, _start(buffers[1]), n, _start(buffers[2])
        work, size, kept = self._workspace(call, buffers, query)

        def factor(a: c_void_p, w: c_void_p, status: c_void_p) -> None:
            self._call(name, self._handle, *job, n, a, n, w, work, size, status)

        return self._for_each(call, buffers, factor, kept)

    def gesvd(self, call: Arguments, buffers: Sequence[Span]) -> Queue:
        name, m, n = self._name("gesvd", call, buffers), c_int(call["m"]), c_int(call["n"])
        job = c_char(b"S" if call["vectors"] else b"N")
        work, size, kept = self._workspace(call, buffers, (name, m, n))

        def factor(a: c_void_p, u: c_void_p, s: c_void_p, vh: c_void_p, status: c_void_p) -> None:
            self._call(
                name, self._handle, job, job, m, n, a, m, s, u, m, vh, n, work, size, c_void_p(), status
            )

        return self._for_each(call, buffers, factor, kept)

    @staticmethod
    def _name(routine: str, call: Arguments, buffers: Sequence[Span]) -> str:
        return type_letter(buffers[0].dtype, call["parts"]) + routine

    def _workspace(
        self, call: Arguments, buffers: Sequence[Span], *queries: tuple[object, ...]
    ) -> tuple[c_void_p, c_int, object]:
        """Its address, its length and its owner. It is the plan's, unless the library asks for more."""
        needed, most = c_int(), 0
        for name, *arguments in queries:
            self._call(f"{name}_bufferSize", self._handle, *arguments, ctypes.pointer(needed))
            most = max(most, needed.value)
        size = most * item_size(buffers[0].dtype) * call["parts"]
        if size <= buffers[-1].size:
            return _start(buffers[-1]), c_int(most), None
        larger = self._gpu.empty("u8", (size,))
        return c_void_p(self._gpu.address(larger)), c_int(most), larger

    def _for_each(
        self, call: Arguments, buffers: Sequence[Span], factor: Callable[..., None], kept: object
    ) -> Queue:
        operand, *results, _ = buffers

        def queue(stream: int, kept: object = kept) -> None:
            self._call("SetStream", self._handle, c_void_p(stream))
            self._gpu.copy(results[0].address, operand.address, operand.size)
            for number in range(call["batch"]):
                factor(*(c_void_p(each.address + each.size // call["batch"] * number) for each in results))

        return queue

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._library, f"cusolverDn{name}")(*arguments):
            raise DeviceError(f"cuSOLVER failed: {name} gave the status {status}", hint=_WAY_ROUND)

    def __del__(self) -> None:
        if self._handle:
            self._library.cusolverDnDestroy(self._handle)


def _start(buffer: Span) -> c_void_p:
    return c_void_p(buffer.address)


# The emulation. Each function takes one matrix, and gives what the library writes, but for the status.


def _potrf(a: Array) -> Sequence[Array]:
    return [np.linalg.cholesky(a, upper=True) + np.tril(np.full_like(a, np.nan), -1)]


def _getrf(a: Array) -> Sequence[Array]:
    a, pivots = a.copy(), np.zeros(len(a), int)
    for k in range(len(a)):
        pivots[k] = k + np.argmax(abs(a[k:, k]))
        a[[k, pivots[k]]] = a[[pivots[k], k]]
        a[k + 1 :, k] /= a[k, k] or 1
        a[k + 1 :, k + 1 :] -= np.outer(a[k + 1 :, k], a[k, k + 1 :])
    return a, pivots + 1


def _geqrf(a: Array) -> Sequence[Array]:
    factors, scales = np.linalg.qr(a, "raw")
    return factors.T, np.linalg.qr(a)[0], scales


def _syevd(a: Array) -> Sequence[Array]:
    return np.linalg.eigh(a)[::-1]


def _gesvd(a: Array) -> Sequence[Array]:
    return np.full_like(a, np.nan), *np.linalg.svd(a, full_matrices=False)


def _emulated(factor: Callable[[Array], Sequence[Array]], call: Arguments, buffers: Sequence[Span]) -> Action:
    operand, *results, status, workspace = buffers
    if call["m"] < call["n"]:
        raise DeviceError(f"cuSOLVER refuses a matrix of {call['m']} by {call['n']}")
    matrices = elements_in(operand, call["parts"]).reshape(call["batch"], call["n"], call["m"]).mT

    def run() -> None:
        for each in (*results, workspace):
            ctypes.memset(each.address, POISON, each.size)
        for number, a in enumerate(matrices):
            try:
                with np.errstate(all="ignore"):
                    factors = factor(a)
            except np.linalg.LinAlgError:
                factors = []
            elements_in(status)[number] = not factors
            for buffer, result in zip(results, factors):
                is_vectors = result.ndim == 2 and not call.get("vectors", 1)
                parts = 1 + np.iscomplexobj(result)
                place = elements_in(buffer, parts).reshape(call["batch"], *result.T.shape)
                place[number] = np.nan if is_vectors else result.T

    return run


FUNCTIONS: Functions = MappingProxyType(
    {
        ("cusolver", name): Function(
            arguments=("batch", "m", "n", "parts", *more),
            operands=operands,
            workspace_alignment=WORKSPACE_ALIGNMENT,
            open=Cusolver,
            prepare=getattr(Cusolver, name),
            emulate=partial(_emulated, factor),
            is_capturable=False,  # some wait for the device, and all share the handle's own scratch memory
        )
        for name, factor, operands, more in (
            ("potrf", _potrf, 3, ()),
            ("getrf", _getrf, 4, ()),
            ("geqrf", _geqrf, 5, ()),
            ("syevd", _syevd, 4, ("vectors",)),
            ("gesvd", _gesvd, 6, ("vectors",)),
        )
    }
)
