"""A real GPU, through CuPy. This is the only part of the GPU path that the emulator cannot exercise."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from mlgraph.elements import NUMPY_TYPES, Array, Shape, item_size
from mlgraph.errors import DeviceError
from mlgraph.exec.cache import Cache
from mlgraph.exec.gpu.interface import Action, Gpu, GpuArray, Span
from mlgraph.exec.nvrtc import INSTALL_HINT, import_cupy, module_for
from mlgraph.plan import Gemm, Kernel

_NO_GPU_HINT = "device='emulator' runs the same plan without a GPU, and device='cpu' runs fast"


class CupyGpu(Gpu):
    """Work goes on the caller's current CuPy stream."""

    def __init__(self, ordinal: int, cache: Cache) -> None:
        self._cupy = import_cupy()
        self._cuda, self._runtime = self._cupy.cuda, self._cupy.cuda.runtime
        self._ordinal, self._cache = ordinal, cache
        self._errors = (self._runtime.CUDARuntimeError, self._cuda.driver.CUDADriverError)
        try:
            count = self._runtime.getDeviceCount()
            if ordinal >= count:
                raise DeviceError(f"there is no gpu:{ordinal}: CUDA finds {count}", hint=_NO_GPU_HINT)
            with self._cuda.Device(ordinal) as device:
                self._capability = int(device.compute_capability)
                self._capture_stream = self._cuda.Stream(non_blocking=True)
                self._finished = self._cuda.Event(disable_timing=True)
        except self._errors as error:
            hint = f"check the driver with nvidia-smi, and {INSTALL_HINT}; {_NO_GPU_HINT}"
            raise DeviceError(f"no GPU can be used: {error}", hint=hint) from None
        self._stream: Any = None  # during a session
        self._last_stream: int | None = None
        self._cublas: _Cublas | None = None

    @contextmanager
    def session(self) -> Iterator[None]:
        if self._stream is not None:
            yield
            return
        try:
            with self._cuda.Device(self._ordinal):
                stream = self._stream = self._cuda.get_current_stream()
                if self._last_stream not in (None, stream.ptr):  # the arena may still be in use there
                    stream.wait_event(self._finished)
                try:
                    yield
                finally:
                    self._stream, self._last_stream = None, stream.ptr
                    self._finished.record(stream)
        except self._errors as error:
            hint = "if the program has a custom kernel, run it with device='emulator', which names the fault"
            raise DeviceError(f"the GPU failed: {error}", hint=hint) from None

    def empty(self, dtype: str, shape: Shape) -> GpuArray:
        return self._cupy.empty(shape, NUMPY_TYPES[dtype])  # CuPy's OutOfMemoryError is a MemoryError

    def pinned(self, size: int) -> Array:
        return np.ndarray((size,), np.uint8, self._cuda.alloc_pinned_memory(max(1, size)))

    def free_bytes(self) -> int:
        return int(self._runtime.memGetInfo()[0] + self._cupy.get_default_memory_pool().free_bytes())

    def owns(self, array: GpuArray) -> bool:
        return isinstance(array, self._cupy.ndarray) and array.device.id == self._ordinal

    def address(self, array: GpuArray) -> int:
        return int(array.data.ptr)

    def load(self, source: str) -> Any:
        module = self._cuda.Module()
        module.load(module_for(source, self._capability, self._cache))
        return module

    def prepare(self, module: Any, kernel: Kernel, buffers: Sequence[Span]) -> Action:
        if kernel.gemm:
            self._cublas = self._cublas or _Cublas()
            return self._cublas.prepare(kernel.gemm, buffers)
        function = module.get_function(kernel.name)
        arguments = tuple(self._cuda.function.CIntptr(each.address) for each in buffers)  # passed as they are
        return lambda: function(kernel.grid, kernel.block, arguments, 0, self._stream)

    def copy(self, target: int, source: int, size: int) -> None:
        if size:
            self._runtime.memcpyAsync(target, source, size, self._runtime.memcpyDefault, self._stream.ptr)

    def capture(self, actions: Sequence[Action]) -> Action:
        """The default stream cannot be captured, but a graph from another stream can be launched on it."""
        stream, self._stream = self._stream, self._capture_stream
        try:
            self._stream.begin_capture(self._runtime.streamCaptureModeRelaxed)
            try:
                for action in actions:
                    action()
            finally:
                graph = self._stream.end_capture()
        finally:
            self._stream = stream
        return lambda: graph.launch(self._stream)

    def timed(self, action: Action) -> Callable[[], float]:
        start = self._stream.record()
        action()
        end = self._stream.record()
        return lambda: float(self._cuda.get_elapsed_time(start, end)) / 1000

    def synchronize(self) -> None:
        self._stream.synchronize()


class _Cublas:
    """A handle of our own, so that no setting made elsewhere can turn on TF32."""

    def __init__(self) -> None:
        try:
            from cupy_backends.cuda.libs import cublas

            self._library, self._handle = cublas, cublas.create()
            cublas.setMathMode(self._handle, cublas.CUBLAS_DEFAULT_MATH)
        except (ImportError, RuntimeError, OSError) as error:
            hint = f"{INSTALL_HINT}; or do without it: disable='use-cublas'"
            raise DeviceError(f"cuBLAS cannot be used: {error}", hint=hint) from None
        self._scalars = {dtype: np.array([1, 0], NUMPY_TYPES[dtype]) for dtype in ("f32", "f64")}

    def prepare(self, gemm: Gemm, buffers: Sequence[Span]) -> Action:
        """CuPy queues the call on the current stream."""
        dtype = buffers[0].dtype
        size, one = item_size(dtype), self._scalars[dtype].ctypes.data
        a, b, c = (
            (buffer.address + matrix.offset * size, matrix.leading, matrix.batch_stride)
            for buffer, matrix in zip(buffers, gemm.matrices)
        )
        operations = [
            self._library.CUBLAS_OP_T if each.transposed else self._library.CUBLAS_OP_N
            for each in gemm.matrices[:2]
        ]
        function = self._library.sgemmStridedBatched if dtype == "f32" else self._library.dgemmStridedBatched
        sizes = gemm.m, gemm.n, gemm.k
        return partial(self._call, function, *operations, *sizes, one, *a, *b, one + size, *c, gemm.batch)

    def _call(self, function: Callable[..., None], *arguments: int) -> None:
        try:
            function(self._handle, *arguments)
        except RuntimeError as error:
            raise DeviceError(f"cuBLAS failed: {error}", hint="do without it: disable='use-cublas'") from None

    def __del__(self) -> None:
        if hasattr(self, "_handle"):
            self._library.destroy(self._handle)
