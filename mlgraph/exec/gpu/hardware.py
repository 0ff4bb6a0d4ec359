"""A real GPU, through the names in CuPy's reference and no others."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import Any, TypeAlias

import numpy as np

from mlgraph.core.elements import NUMPY_TYPES, Array, Shape
from mlgraph.core.errors import DeviceError
from mlgraph.core.plan import Kernel
from mlgraph.core.target import Target
from mlgraph.exec.cpu.toolchain import folder_holding
from mlgraph.exec.diagnostics import has_static_variables, user_lines
from mlgraph.exec.gpu import nccl
from mlgraph.exec.gpu.interface import Action, Communicator, Gpu, GpuArray, GraphNode, Resident, Span, T
from mlgraph.exec.gpu.libraries import function_of
from mlgraph.exec.gpu.nvrtc import module_for
from mlgraph.exec.gpu.toolkit import INSTALL_HINT, import_cupy
from mlgraph.exec.interrupts import Hold
from mlgraph.exec.ranks.group import ALONE, Group
from mlgraph.exec.storage.cache import Cache, key_of

RawKernel: TypeAlias = Any

_NO_GPU_HINT = "device='emulator' runs the same plan without a GPU, and device='cpu' runs fast"
_DELAY = 'extern "C" __global__ void delay() { for (long long t = clock64(); clock64() - t < 100000;) {} }'
_MEMCPY_DEFAULT = 4  # cudaMemcpyDefault: the addresses tell the direction


class CupyGpu(Gpu):
    """Work goes on the caller's current CuPy stream."""

    def __init__(self, ordinal: int, cache_: Cache, group: Group = ALONE) -> None:
        self._cupy = import_cupy()
        self._cuda, self._runtime = self._cupy.cuda, self._cupy.cuda.runtime
        self._ordinal, self._cache, self._group = ordinal, cache_, group
        try:
            count = self._runtime.getDeviceCount()
            if ordinal >= count:
                raise DeviceError(f"there is no gpu:{ordinal}: CUDA finds {count}", hint=_NO_GPU_HINT)
            with self._cuda.Device(ordinal) as device:
                self._capability = int(device.compute_capability)
                self._multiprocessors = int(device.attributes["MultiProcessorCount"])
        except RuntimeError as error:
            hint = f"check the driver with nvidia-smi, and {INSTALL_HINT}; {_NO_GPU_HINT}"
            raise DeviceError(f"no GPU can be used: {error}", hint=hint) from None
        self._last_stream: Any = None  # that work was queued on
        self._last_thread: int | None = None  # if that is the default stream of which each thread has its own
        self._depth = 0
        self._delay: RawKernel = None
        self._handles: dict[str, Any] = {}  # by library

    @contextmanager
    def session(self) -> Iterator[None]:
        """One that is nested, in a signal's handler, may be on another stream than the one around it."""
        outer = self._last_stream if self._depth else None
        try:
            self._depth += 1
            with self._cuda.Device(self._ordinal):
                self._move_to(self._cuda.get_current_stream())
                try:
                    yield
                finally:
                    if outer is not None:
                        self._move_to(outer)
        except RuntimeError as error:
            _raise_if_from_cuda(error)
            raise
        finally:
            self._depth -= 1

    def _move_to(self, stream: Any) -> None:
        """The arena may be in use on the last stream. A wait for the device would break others' captures."""
        last = self._last_stream
        thread = threading.get_ident() if stream.ptr == self._cuda.Stream.ptds.ptr else None
        if last is not None and (stream.ptr, thread) != (last.ptr, self._last_thread):
            if isinstance(last, self._cuda.Stream) and self._last_thread in (None, threading.get_ident()):
                last.synchronize()
            else:  # it is another thread's, or an ExternalStream, which its owner may have destroyed
                self._runtime.deviceSynchronize()
        self._last_stream, self._last_thread = stream, thread

    def resume(self, function: Callable[[Any], T], argument: Any) -> T:
        try:
            if (
                self._runtime.getDevice() == self._ordinal
                and self._cuda.get_current_stream() is self._last_stream
                and (self._last_thread is None or self._last_thread == threading.get_ident())
            ):
                return function(argument)
        except RuntimeError as error:
            _raise_if_from_cuda(error)
            raise
        with self.session():
            return function(argument)

    def described(self, target: Target) -> Target:
        return target._replace(gpu_architecture=self._capability, multiprocessors=self._multiprocessors)

    def stream(self) -> int:
        return int(self._cuda.get_current_stream().ptr)

    def empty(self, dtype: str, shape: Shape) -> GpuArray:
        return self._cupy.ndarray(shape, NUMPY_TYPES[dtype])  # CuPy's OutOfMemoryError is a MemoryError

    def pinned(self, size: int) -> Array:
        return np.ndarray((size,), np.uint8, self._cuda.alloc_pinned_memory(max(1, size)))

    def free_bytes(self) -> int:
        return int(self._runtime.memGetInfo()[0] + self._cupy.get_default_memory_pool().free_bytes())

    def owns(self, array: object) -> bool:
        return isinstance(array, self._cupy.ndarray) and array.data.device_id == self._ordinal

    def from_peer(self, argument: Resident, name: str) -> Resident:
        array = argument.array
        if self.owns(array) or not isinstance(array, self._cupy.ndarray):
            return argument
        there, here = f"gpu:{array.data.device_id}", f"gpu:{self._ordinal}"
        warnings.warn(
            f"the argument '{name}' is on {there} and the model on {here}, so each call copies it; "
            f"load the model with device='{there}', or move the array once with to_device(x, '{here}')",
            stacklevel=1,
        )
        with argument.on_its_card():  # CuPy's copy between cards waits for neither
            array = array if array.flags.c_contiguous else array.copy(order="C")
            self.synchronize()
        copy = array.copy(order="C")
        self.synchronize()
        return Resident(copy)

    def address(self, array: GpuArray) -> int:
        return int(array.data.ptr)

    def load(self, source: str, kernels: Sequence[Kernel]) -> Mapping[str, RawKernel]:
        return self._load(source, tuple(each.name for each in kernels))

    def _load(self, source: str, names: tuple[str, ...]) -> Mapping[str, RawKernel]:
        code = module_for(source, self._capability, self._cache)
        # Two models must not meet in the variables of a custom kernel.
        is_private = has_static_variables(user_lines(source))
        kernels = {} if is_private else _shared_kernels(self._cupy, self._ordinal, key_of(code, names))
        if not kernels:
            name = key_of(code) + (".cubin" if code.startswith(b"\x7fELF") else ".ptx")
            folder = folder_holding(name, code, self._cache)
            try:  # The file is read when a kernel is asked for, so they are all asked for now.
                module = self._cupy.RawModule(path=str(folder.path / name))
                kernels.update({each: module.get_function(each) for each in names})
            finally:
                folder.remove()
        return kernels

    def prepare(self, module: Mapping[str, RawKernel], kernel: Kernel, buffers: Sequence[Span]) -> Action:
        if not (call := kernel.library_call):
            addresses = tuple(np.uint64(each.address) for each in buffers)  # by value, as a pointer is passed
            return partial(module[kernel.name], kernel.grid, kernel.block, addresses)
        function = function_of(call, buffers)
        if call.library not in self._handles:
            self._handles[call.library] = function.open(self)
        queue = function.prepare(self._handles[call.library], call.arguments, buffers)
        return lambda: queue(self.stream())

    def copy(self, target: int, source: int, size: int) -> None:
        if size:
            self._runtime.memcpyAsync(target, source, size, _MEMCPY_DEFAULT, self.stream())

    def capture(self, actions: Sequence[Action], nodes: Sequence[GraphNode]) -> Action | None:
        """The default stream cannot be captured, but a graph from other streams can be launched on it.

        Another thread breaks a capture if it waits for the device. Nothing has run by then, and an error
        that has any other cause comes again when the actions are done one by one.
        """
        streams = [self._cuda.Stream(non_blocking=True) for _ in range(1 + max(x.stream for x in nodes))]
        callers = self._cuda.get_current_stream()
        with Hold().start(), suppress(RuntimeError, DeviceError):  # a handler's work would be captured too
            streams[0].begin_capture()
            try:
                self._record(actions, nodes, streams)
            finally:
                callers.use()  # and not `with`, whose end forgets a stream that the caller chose by `use`
                graph = streams[0].end_capture()
            launch: Action = graph.launch
            return launch
        return None

    def _record(self, actions: Sequence[Action], nodes: Sequence[GraphNode], streams: Sequence[Any]) -> None:
        first, *others = streams
        awaited = {number for node in nodes for number in node.waits_for}
        events: dict[int, Any] = {}
        for stream in others:
            stream.wait_event(self._mark(first))
        try:
            for number, (action, node) in enumerate(zip(actions, nodes)):
                stream = streams[node.stream]
                stream.use()
                for earlier in node.waits_for:
                    stream.wait_event(events[earlier])
                action()
                if number in awaited:
                    events[number] = self._mark(stream)
        finally:
            for stream in others:
                first.wait_event(self._mark(stream))

    def _mark(self, stream: Any) -> Any:
        return stream.record(self._cuda.Event(disable_timing=True))

    def connect(self, site: str) -> Communicator:
        return nccl.connect(self._group, self._cuda.Device(self._ordinal).pci_bus_id, site)

    def probe(self) -> None:
        """Load a kernel, which shows that NVRTC and the driver serve this card."""
        self._delay = self._delay or self._load(_DELAY, ("delay",))["delay"]

    def timed(self, action: Action) -> Callable[[], float]:
        """A delay lets the host get ahead, so that the time that Python takes is not counted."""
        self.probe()
        self._delay((1, 1, 1), (1, 1, 1), ())
        stream = self._cuda.get_current_stream()
        start = stream.record()
        action()
        end = stream.record()
        return lambda: float(self._cuda.get_elapsed_time(start, end)) / 1000

    def synchronize(self) -> None:
        self._cuda.get_current_stream().synchronize()


def take_card(local_rank: int) -> int:
    """Deals out the cards that this process sees, and makes its own current, so that arrays go there too."""
    ordinal = 0
    with suppress(DeviceError, RuntimeError):  # which a call will report
        cuda = import_cupy().cuda
        ordinal = local_rank % max(1, cuda.runtime.getDeviceCount())
        cuda.Device(ordinal).use()
    return ordinal


@cache
def _shared_kernels(cupy: object, ordinal: int, key: str) -> dict[str, RawKernel]:
    """Empty at first. CuPy never unloads a RawModule, so the same code is loaded only once on a card."""
    return {}


def _raise_if_from_cuda(error: RuntimeError) -> None:
    """CuPy's reference lacks the classes of its errors, and a signal's handler may raise any other."""
    if type(error).__module__.partition(".")[0] in ("cupy", "cupy_backends"):
        hint = "if the program has a custom kernel, run it with device='emulator', which names the fault"
        raise DeviceError(f"the GPU failed: {error}", hint=hint) from None
