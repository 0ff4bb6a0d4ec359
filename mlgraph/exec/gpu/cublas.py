"""cuBLAS, and its emulation. It is called directly: CuPy's bindings refuse to run in a capture."""

from __future__ import annotations

import ctypes
import os
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from ctypes import c_int, c_int64, c_size_t, c_void_p
from functools import partial

import numpy as np

from mlgraph.core.elements import ELEMENTS, NUMPY_TYPES, Array, item_size, widened
from mlgraph.core.errors import DeviceError
from mlgraph.exec.gpu.interface import POISON, Action, Gpu, Span
from mlgraph.exec.gpu.library_function import Function, Functions
from mlgraph.exec.gpu.toolkit import open_library

WORKSPACE_ALIGNMENT = 256
_LAYOUT = tuple(f"{name}_{key}" for name in "abc" for key in ("offset", "transposed", "leading", "stride"))
GEMM_ARGUMENTS = ("batch", "m", "n", "k", *_LAYOUT)
TRSM_ARGUMENTS = ("batch", "m", "n", "parts", "upper", "transposed", "unit", "offset", "leading", "stride")
UPPER, _RIGHT = 1, 1  # of cublasFillMode_t and cublasSideMode_t
_DEFAULT_MATH, _PEDANTIC_MATH, _NO_NARROW_SUMS = 0, 2, 16  # of cublasMath_t
_DATA_TYPES = {"f32": 0, "f16": 2, "bf16": 14}  # of cudaDataType_t
_COMPUTE_F32, _COMPUTE_TF32 = 68, 77  # of cublasComputeType_t
_DEFAULT_ALGORITHM = -1
_OVERRIDE = "NVIDIA_TF32_OVERRIDE"
_WAY_ROUND = "do without it: disable='use-cublas'"


class Cublas:
    """A handle of our own, so that no setting made elsewhere can turn on TF32.

    The environment can do so all the same, in the default mode. The pedantic mode forbids it, but is slower.
    """

    def __init__(self, gpu: Gpu) -> None:
        self._handle, self._gpu = c_void_p(), weakref.proxy(gpu)
        try:
            self._library = open_library("cublas")
        except DeviceError as error:
            raise DeviceError(error.message, hint=f"{error.hint}; or {_WAY_ROUND}") from None
        self._scalars = {dtype: np.array([1, 0], NUMPY_TYPES[dtype]) for dtype in ("f32", "f64")}
        is_overridden = os.environ.get(_OVERRIDE, "0") not in ("", "0")
        self._call("cublasCreate_v2", ctypes.pointer(self._handle))
        self._exact_mode = _PEDANTIC_MATH if is_overridden else _DEFAULT_MATH
        if is_overridden and self._rounds_to_tf32(gpu):
            message = f"{_OVERRIDE} makes cuBLAS round f32 to TF32"
            raise DeviceError(message, hint=f"unset it, or {_WAY_ROUND}")

    def gemm(self, gemm: Mapping[str, int], buffers: Sequence[Span]) -> Callable[[int], None]:
        """A function that queues `c = a b` on a stream, for each of a batch. Columns are contiguous."""
        name = f"cublas{type_letter(buffers[0].dtype)}gemmStridedBatched"
        arguments = self._gemm_arguments(gemm, buffers, is_typed=False)
        return partial(self._queue, name, arguments, buffers[-1], self._exact_mode)

    def gemm_ex(self, gemm: Mapping[str, int], buffers: Sequence[Span]) -> Callable[[int], None]:
        """The same on tensor cores: of halves, or of f32 rounded to TF32. Even partial sums stay f32."""
        _require_ex_types(buffers)
        compute = c_int(_COMPUTE_TF32 if buffers[0].dtype == "f32" else _COMPUTE_F32)
        arguments = *self._gemm_arguments(gemm, buffers, is_typed=True), compute, c_int(_DEFAULT_ALGORITHM)
        return partial(self._queue, "cublasGemmStridedBatchedEx", arguments, buffers[-1], _NO_NARROW_SUMS)

    def _gemm_arguments(
        self, gemm: Mapping[str, int], buffers: Sequence[Span], is_typed: bool
    ) -> list[object]:
        a, b, c = (
            (
                c_void_p(x.address + gemm[f"{name}_offset"] * item_size(x.dtype)),
                *([c_int(_DATA_TYPES[x.dtype])] if is_typed else []),
                c_int(gemm[f"{name}_leading"]),
                c_int64(gemm[f"{name}_stride"]),
            )
            for name, x in zip("abc", buffers)
        )
        scalars = self._scalars[ELEMENTS[buffers[0].dtype].compute]
        one, zero = (c_void_p(scalars.ctypes.data + n * scalars.itemsize) for n in range(2))
        layout = [c_int(gemm[key]) for key in ("a_transposed", "b_transposed", "m", "n", "k")]
        return [*layout, one, *a, *b, zero, *c, c_int(gemm["batch"])]

    def _queue(self, name: str, arguments: Sequence[object], workspace: Span, mode: int, stream: int) -> None:
        self._use(stream, workspace, mode)
        self._call(name, self._handle, *arguments)

    def trsm(self, trsm: Mapping[str, int], buffers: Sequence[Span]) -> Callable[[int], None]:
        """The same for `x = b / a`, where `a` is a triangle, and `b` has `m` rows."""
        a, b, x, workspace = buffers
        name, size = f"cublas{type_letter(a.dtype, trsm['parts'])}trsm_v2", item_size(a.dtype) * trsm["parts"]
        layout = [c_int(_RIGHT), *(c_int(trsm[key]) for key in ("upper", "transposed", "unit", "m", "n"))]
        one = c_void_p(self._scalars[a.dtype].ctypes.data)

        def divide(stream: int) -> None:
            self._use(stream, workspace, self._exact_mode)
            self._gpu.copy(x.address, b.address, b.size)
            for number in range(trsm["batch"]):
                triangle = c_void_p(a.address + (trsm["offset"] + number * trsm["stride"]) * size)
                rows = c_void_p(x.address + x.size // trsm["batch"] * number)
                self._call(
                    name, self._handle, *layout, one, triangle, c_int(trsm["leading"]), rows, c_int(trsm["m"])
                )

        return divide

    def _use(self, stream: int, workspace: Span, mode: int) -> None:
        self._call("cublasSetMathMode", self._handle, c_int(mode))
        self._call("cublasSetStream_v2", self._handle, c_void_p(stream))  # this forgets the workspace
        self._call(
            "cublasSetWorkspace_v2", self._handle, c_void_p(workspace.address), c_size_t(workspace.size)
        )

    def _rounds_to_tf32(self, gpu: Gpu) -> bool:
        """NVIDIA does not say which of the two wins, so multiply by one what TF32 cannot hold."""
        side = 512
        given, product = np.full((side, side), 1 + 2**-20, np.float32), np.empty((side, side), np.float32)
        arrays = [
            *map(gpu.upload, (given, np.eye(side, dtype=np.float32), product)),
            gpu.empty("f32", (1 << 20,)),
        ]
        sides = "m", "n", "k", "a_leading", "b_leading", "c_leading"
        gemm = dict.fromkeys(GEMM_ARGUMENTS, 0) | dict.fromkeys(sides, side) | {"batch": 1}
        spans = [Span(gpu.address(each), each.nbytes, "f32") for each in arrays]
        self.gemm(gemm, spans)(gpu.stream())
        gpu.copy(product.ctypes.data, spans[2].address, product.nbytes)
        gpu.synchronize()
        return not np.array_equal(product, given)

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._library, name)(*arguments):
            raise DeviceError(f"cuBLAS failed: {name} gave the status {status}", hint=_WAY_ROUND)

    def __del__(self) -> None:
        if self._handle:
            self._library.cublasDestroy_v2(self._handle)


def _require_ex_types(buffers: Sequence[Span]) -> None:
    a, b, c = (each.dtype for each in buffers[:3])
    if a != b or a not in _DATA_TYPES or c not in (a, "f32"):
        raise DeviceError(f"cuBLAS has no product of {a} and {b} into {c}")


def type_letter(dtype: str, parts: int = 1) -> str:
    """That starts a routine's name. A complex number has two parts."""
    return {"f32": "SC", "f64": "DZ"}[dtype][parts - 1]


def elements_in(buffer: Span, parts: int = 1) -> Array:
    """A view of a buffer of the emulator's."""
    memory = (ctypes.c_char * buffer.size).from_address(buffer.address)
    elements: Array = np.frombuffer(memoryview(memory), NUMPY_TYPES[buffer.dtype])
    return elements if parts == 1 else elements.view(f"c{2 * elements.itemsize}")


def emulated_trsm(trsm: Mapping[str, int], buffers: Sequence[Span]) -> Action:
    a, b, x = (elements_in(each, trsm["parts"]) for each in buffers[:3])
    batch, m, n = trsm["batch"], trsm["m"], trsm["n"]
    if trsm["leading"] < n:
        raise DeviceError(f"cuBLAS refuses a leading dimension of {trsm['leading']} for {n} rows")
    strides = [each * a.itemsize for each in (trsm["stride"], 1, trsm["leading"])]
    a = np.ndarray((batch, n, n), a.dtype, a, trsm["offset"] * a.itemsize, strides)
    a = a.mT if trsm["transposed"] else a
    b, x = (each.reshape(batch, n, m) for each in (b, x))
    is_forwards = trsm["upper"] != trsm["transposed"]

    def divide() -> None:
        ctypes.memset(buffers[3].address, POISON, buffers[3].size)
        with np.errstate(all="ignore"):
            for k in range(n) if is_forwards else reversed(range(n)):
                known = slice(k) if is_forwards else slice(k + 1, n)
                rest = b[:, k] - (a[:, None, known, k] @ x[:, known])[:, 0]
                x[:, k] = rest if trsm["unit"] else rest / a[:, k, k, None]

    return divide


def emulated_gemm_ex(gemm: Mapping[str, int], buffers: Sequence[Span]) -> Action:
    _require_ex_types(buffers)
    return emulated_gemm(gemm, buffers, _nearest_tf32 if buffers[0].dtype == "f32" else widened)


def _nearest_tf32(x: Array) -> Array:
    rounded = (x.view(np.uint32) + np.uint32(0x1000)) & np.uint32(0xFFFFE000)
    return np.where(np.isnan(x), x, rounded.view(np.float32))


def emulated_gemm(
    gemm: Mapping[str, int], buffers: Sequence[Span], read: Callable[[Array], Array] = np.asarray
) -> Action:
    (a, b, c), workspace = _matrices(gemm, buffers), buffers[3]

    def multiply() -> None:
        """The workspace is overwritten, which shows anything else that is kept there."""
        ctypes.memset(workspace.address, POISON, workspace.size)
        with np.errstate(all="ignore"):
            c[...] = read(a) @ read(b)
        ctypes.memset(workspace.address, POISON, workspace.size)

    return multiply


def _matrices(gemm: Mapping[str, int], buffers: Sequence[Span]) -> Iterator[Array]:
    """The three operands as cuBLAS would see them. NumPy refuses one that leaves its buffer."""
    for name, sides, buffer in zip("abc", ("mk", "kn", "mn"), buffers):
        rows, columns = (gemm[side] for side in sides)
        offset, transposed, leading, stride = (
            gemm[f"{name}_{key}"] for key in ("offset", "transposed", "leading", "stride")
        )
        if leading < (columns if transposed else rows):
            raise DeviceError(f"cuBLAS refuses a leading dimension of {leading} for {rows} by {columns}")
        size, memory = item_size(buffer.dtype), (ctypes.c_char * buffer.size).from_address(buffer.address)
        strides = [each * size for each in ((stride, leading, 1) if transposed else (stride, 1, leading))]
        shape = gemm["batch"], rows, columns
        yield np.ndarray(shape, NUMPY_TYPES[buffer.dtype], memoryview(memory), offset * size, strides)


FUNCTIONS: Functions = {
    ("cublas", "gemm"): Function(
        arguments=GEMM_ARGUMENTS,
        operands=3,
        workspace_alignment=WORKSPACE_ALIGNMENT,
        open=Cublas,
        prepare=Cublas.gemm,
        emulate=emulated_gemm,
    ),
    ("cublas", "gemm_ex"): Function(
        arguments=GEMM_ARGUMENTS,
        operands=3,
        workspace_alignment=WORKSPACE_ALIGNMENT,
        open=Cublas,
        prepare=Cublas.gemm_ex,
        emulate=emulated_gemm_ex,
    ),
    ("cublas", "trsm"): Function(
        arguments=TRSM_ARGUMENTS,
        operands=3,
        workspace_alignment=WORKSPACE_ALIGNMENT,
        open=Cublas,
        prepare=Cublas.trsm,
        emulate=emulated_trsm,
    ),
}
