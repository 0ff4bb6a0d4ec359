"""CuPy and cuBLAS for a machine with two cards, made of the CPU.

The CuPy has only names from CuPy's reference, so any other fails. Work waits on its stream until something
synchronises that, so a missing wait gives a wrong number. NVRTC is the real one, and its output stands for
its source, which the emulator's launcher runs.
"""

import ctypes
import os
import sys
import threading
from functools import cache, partial
from itertools import count
from pathlib import Path
from types import ModuleType, SimpleNamespace

import cupy as real
import ml_dtypes
import numpy as np

from mlgraph.api import devices, proof
from mlgraph.core.elements import C_TYPES
from mlgraph.core.plan import Kernel
from mlgraph.exec.gpu import hardware, nvrtc
from mlgraph.exec.gpu.emulator.launcher import Module
from mlgraph.exec.gpu.emulator.source import entries_of
from mlgraph.exec.gpu.interface import Span
from mlgraph.exec.storage.cache import Cache

CARDS = (("90", 132), ("86", 28))  # the compute capability and the multiprocessors
CudaError = real.cuda.runtime.CUDARuntimeError
ILLEGAL_ADDRESS, CAPTURE_UNSUPPORTED, CAPTURE_INVALIDATED, CAPTURE_UNJOINED = 700, 900, 901, 904
PEDANTIC_MATH, NO_REDUCED_PRECISION_REDUCTION, COMPUTE_32F, COMPUTE_TF32 = 2, 16, 68, 77
DATA_TYPES = {0: np.float32, 2: np.float16, 14: ml_dtypes.bfloat16}


class Machine(threading.local):
    """What the tests see and set. Only the current card and streams belong to a thread."""

    __slots__ = ("captures", "log", "on_launch", "sources", "streams", "visible")

    def __init__(self):
        self.card, self.current = 0, {}


def new_machine():
    machine = Machine()
    machine.log, machine.captures, machine.sources, machine.streams = [], [], {}, {}
    machine.on_launch = lambda: None
    machine.visible = range(len(CARDS))  # the cards that this process is shown, by their places on the bus
    return machine


def install(patch):
    """A new machine, which mlgraph takes for this one until the MonkeyPatch is undone."""
    machine = new_machine()

    def module_for(source, *rest):
        machine.sources[code := nvrtc.module_for(source, *rest)] = source
        return code

    def current_card(pointer):
        pointer._obj.value = machine.card
        return 0

    patch.setitem(sys.modules, "cupy", fake_cupy(machine))
    patch.setattr(hardware, "module_for", module_for)
    patch.setattr(devices, "has_nvidia_driver", lambda: True)
    patch.setattr(devices, "gpu_works", cache(devices.gpu_works.__wrapped__))
    patch.setattr(proof, "is_proved", cache(proof.is_proved.__wrapped__))
    driver = SimpleNamespace(cuCtxGetDevice=current_card)
    patch.setattr("mlgraph.exec.gpu.toolkit._loaded_driver", lambda: driver)
    patch.delenv("NVIDIA_TF32_OVERRIDE", raising=False)
    return machine


def fake_cupy(machine):
    pointers = count(16)

    class Device:
        def __init__(self, ordinal):
            self.id, (self.compute_capability, size) = ordinal, CARDS[ordinal]
            self.attributes = {"MultiProcessorCount": size}

        @property
        def pci_bus_id(self):
            return f"0000:{machine.visible[self.id]:02x}:00.0"

        def use(self):
            machine.card = self.id

        def __enter__(self):
            self._outer, machine.card = machine.card, self.id
            return self

        def __exit__(self, *_):
            machine.card = self._outer

    class Event:
        def __init__(self, disable_timing=False):
            self._stream = self._capture = None

    class Graph:
        def __init__(self, works):
            self._works = works

        def launch(self):
            machine.log.append(("graph", get_current_stream().ptr))
            get_current_stream()._add(*self._works)

    class Stream:
        def __init__(self, null=False, non_blocking=False, ptds=False):
            self.ptr = 0 if null else 2 if ptds else next(pointers)
            self._queue, self._capture = [], None
            machine.streams[self.ptr] = self

        def _add(self, *works):
            if self._capture and self._capture.is_broken:
                raise CudaError(CAPTURE_INVALIDATED)
            if self._capture:
                self._capture.unjoined.add(self)
            (self._capture.works if self._capture else self._queue).extend(works)

        def use(self):
            machine.current[machine.card] = self

        def synchronize(self):
            assert not self._capture
            while self._queue:
                self._queue.pop(0)()

        def record(self, event=None):
            event = event or Event()
            self._add()
            event._stream, event._capture = self, self._capture
            return event

        def wait_event(self, event):
            self._capture = event._capture
            self._add()
            if self is self._capture.origin:
                self._capture.unjoined.discard(event._stream)

        def begin_capture(self):
            self._capture = SimpleNamespace(origin=self, works=[], unjoined=set(), is_broken=False)
            machine.captures.append(self._capture)
            machine.log.append(("capture", self.ptr))

        def end_capture(self):
            capture = self._capture
            machine.captures.remove(capture)
            for stream in machine.streams.values():
                stream._capture = None if stream._capture is capture else stream._capture
            if capture.is_broken or capture.unjoined - {self}:
                raise CudaError(CAPTURE_INVALIDATED if capture.is_broken else CAPTURE_UNJOINED)
            return Graph(capture.works)

    Stream.null, Stream.ptds = Stream(null=True), Stream(ptds=True)
    defaults = Stream.null, Stream()  # of each card

    def get_current_stream():
        return machine.current.get(machine.card, defaults[machine.card])

    def device_synchronize():
        machine.log.append(("device wait", machine.card))
        for capture in machine.captures:
            capture.is_broken = True
        if machine.captures:
            raise CudaError(CAPTURE_UNSUPPORTED)
        for stream in machine.streams.values():
            stream.synchronize()

    def memcpy_async(target, source, size, kind, stream):
        assert kind == real.cuda.runtime.memcpyDefault
        machine.log.append(("copy", size))
        machine.streams[stream]._add(lambda: ctypes.memmove(target, source, size))

    class ndarray:
        def __init__(self, shape, dtype):
            size = int(np.prod(shape)) * np.dtype(dtype).itemsize
            memory = np.full(size + 256, 0xFF, np.uint8)
            self._view(np.ndarray(shape, dtype, memory, -memory.ctypes.data % 256), machine.card)

        def _view(self, array, card):
            self._array, self.device = array, Device(card)
            self.data = SimpleNamespace(ptr=array.ctypes.data, device_id=card)
            for name in ("dtype", "shape", "ndim", "nbytes", "flags"):
                setattr(self, name, getattr(array, name))
            return self

        @property
        def T(self):
            return object.__new__(ndarray)._view(self._array.T, self.device.id)

        def _converted(self, dtype):
            result = ndarray(self.shape, dtype)
            get_current_stream()._add(lambda: np.copyto(result._array, self._array, "unsafe"))
            return result

        def astype(self, dtype):
            assert self.device.id == machine.card
            return self._converted(dtype)

        def copy(self, order):
            return self._converted(self.dtype)

        def get(self):
            assert self.device.id == machine.card
            machine.log.append(("get", self.nbytes))
            get_current_stream().synchronize()
            return self._array.copy()

    class RawModule:
        def __init__(self, *, path):
            self._path, self._card, self._module = Path(path), machine.card, None

        def get_function(self, name):
            source = machine.sources[self._path.read_bytes()]  # CuPy too reads the file only now
            if name == "delay":  # which has no result, and reads a clock that the emulator lacks
                return lambda grid, block, arguments: machine.log.append(("delay", machine.card))
            if self._module is None:
                machine.log.append(("load", self._card))
                self._module = Module(source, (), Cache(), sanitize=False)
            dtypes = {c_type: dtype for dtype, c_type in C_TYPES.items()}
            types = [dtypes[each] for each in entries_of(source)[name].types]

            def launch(grid, block, arguments):
                assert type(grid) is type(block) is tuple and machine.card == self._card
                assert all(type(each) is np.uint64 for each in arguments)
                machine.on_launch()
                spans = [Span(int(x), 0, dtype) for x, dtype in zip(arguments, types, strict=True)]
                kernel = Kernel(name, "gpu", "map", grid, block, (), 0, 0)
                get_current_stream()._add(self._module.prepare(kernel, spans, reverse=False))
                machine.log.append(("launch", get_current_stream().ptr))

            return launch

    runtime = SimpleNamespace(
        getDevice=lambda: machine.card, getDeviceCount=lambda: len(machine.visible),
        memGetInfo=lambda: (1 << 30,) * 2, memcpyAsync=memcpy_async, deviceSynchronize=device_synchronize,
    )  # fmt: skip
    cupy = ModuleType("cupy")
    cupy.__spec__, cupy.ndarray, cupy.RawModule = real.__spec__, ndarray, RawModule
    cupy.get_default_memory_pool = lambda: SimpleNamespace(free_bytes=lambda: 0)
    cupy.cuda = SimpleNamespace(
        Device=Device, Stream=Stream, Event=Event, Graph=Graph, runtime=runtime,
        get_current_stream=get_current_stream, get_elapsed_time=lambda start, end: 2.0,
        alloc_pinned_memory=bytearray,
    )  # fmt: skip
    return cupy


class FakeCublas:
    """`NVIDIA_TF32_OVERRIDE=1` makes it round, in the default mode or else in every mode."""

    def __init__(self, machine, overrides_every_mode=False):
        self._machine, self._overrides_every_mode = machine, overrides_every_mode
        self.mode = self._stream = self._workspace = None

    def __getattr__(self, name):
        function = object.__getattribute__(self, f"_{name.removeprefix('cublas').lower()}")
        return lambda handle, *arguments: function(*(each.value or 0 for each in arguments))

    def _create_v2(self):
        pass

    def _setmathmode(self, mode):
        self.mode = mode

    def _setstream_v2(self, stream):
        self._stream, self._workspace = self._machine.streams[stream], None

    def _setworkspace_v2(self, address, size):
        self._workspace = address, size

    def _sgemmstridedbatched(self, flip_a, flip_b, m, n, k, alpha, *rest):
        a, b, beta, c, batch = rest[:3], rest[3:6], rest[6], rest[7:10], rest[10]
        assert [ctypes.c_float.from_address(each).value for each in (alpha, beta)] == [1, 0]
        assert self._workspace, "cuBLAS would allocate one, which a graph must not"
        rounds = os.environ.get("NVIDIA_TF32_OVERRIDE") == "1" and (
            self._overrides_every_mode or self.mode != PEDANTIC_MATH
        )
        kept = np.uint32(0xFFFFE000 if rounds else 0xFFFFFFFF)

        def matrix(address, leading, stride, rows, columns, flip=0):
            first = np.ctypeslib.as_array(ctypes.c_uint32.from_address(address))
            steps = (stride, leading, 1) if flip else (stride, 1, leading)
            return np.lib.stride_tricks.as_strided(first, (batch, rows, columns), [4 * x for x in steps])

        def multiply():
            left, right = (kept & x for x in (matrix(*a, m, k, flip_a), matrix(*b, k, n, flip_b)))
            matrix(*c, m, n).view(np.float32)[...] = left.view(np.float32) @ right.view(np.float32)

        self._machine.log.append(("gemm", self._stream.ptr))
        self._stream._add(multiply)

    def _gemmstridedbatchedex(self, flip_a, flip_b, m, n, k, alpha, *rest):
        a, b, beta, c, (batch, compute, algorithm) = rest[:4], rest[4:8], rest[8], rest[9:13], rest[13:]
        assert [ctypes.c_float.from_address(each).value for each in (alpha, beta)] == [1, 0]
        assert self._workspace and algorithm == -1 and self.mode == NO_REDUCED_PRECISION_REDUCTION
        assert a[1] == b[1] and c[1] in (a[1], 0) and compute == (COMPUTE_32F if a[1] else COMPUTE_TF32)
        assert a[1] != 14 or int(CARDS[self._machine.card][0]) >= 80

        def matrix(address, type_, leading, stride, rows, columns, flip=0):
            dtype, length = (
                np.dtype(DATA_TYPES[type_]),
                batch * stride + leading * (rows if flip else columns),
            )
            memory = (ctypes.c_char * (length * dtype.itemsize)).from_address(address)
            steps = (stride, leading, 1) if flip else (stride, 1, leading)
            return np.ndarray((batch, rows, columns), dtype, memory, 0, [dtype.itemsize * x for x in steps])

        def multiply():
            operands = (x.astype(np.float32) for x in (matrix(*a, m, k, flip_a), matrix(*b, k, n, flip_b)))
            left, right = ((x.view(np.uint32) & 0xFFFFE000).view(np.float32) for x in operands)
            matrix(*c, m, n)[...] = left @ right

        self._machine.log.append(("gemm_ex", self._stream.ptr))
        self._stream._add(multiply)


class FakeCufft:
    """It takes the arguments that cufft.h declares, and needs `work_per_point` complex numbers to work in."""

    def __init__(self, machine):
        self._machine, self.work_per_point, self.plans = machine, 8, []

    def cufftCreate(self, handle):
        handle.contents.value = len(self.plans)
        self.plans.append(SimpleNamespace(allocates=True))

    def cufftDestroy(self, handle):
        pass

    def cufftSetAutoAllocation(self, handle, allocates):
        self.plans[handle.value].allocates = allocates.value

    def cufftMakePlanMany64(
        self, handle, rank, n, inembed, istride, idist, onembed, ostride, odist, kind, batch, size
    ):
        plan = self.plans[handle.value]
        assert not (plan.allocates or self._machine.captures or inembed or onembed)
        assert {type(each) for each in (istride, idist, ostride, odist, batch)} == {
            n._type_,
            ctypes.c_longlong,
        }
        plan.shape, plan.kind = (batch.value, *n[: rank.value]), kind.value
        plan.size = size.contents.value = self.work_per_point * 16 * int(np.prod(plan.shape))

    def cufftSetStream(self, handle, stream):
        self.plans[handle.value].stream = self._machine.streams[stream.value or 0]

    def cufftSetWorkArea(self, handle, address):
        self.plans[handle.value].work = address.value

    def cufftExecZ2Z(self, handle, source, target, direction):
        transform = np.fft.fftn if direction.value == -1 else partial(np.fft.ifftn, norm="forward")
        self._execute(handle, 0x69, source, target, transform)

    def cufftExecD2Z(self, handle, source, target):
        self._execute(handle, 0x6A, source, target, np.fft.rfftn)

    def cufftExecZ2D(self, handle, source, target):
        self._execute(handle, 0x6C, source, target, partial(np.fft.irfftn, norm="forward"))

    def _execute(self, handle, kind, source, target, transform):
        plan = self.plans[handle.value]
        assert plan.kind == kind and source.value % 16 == target.value % 16 == 0
        shape, work, goes_to_reals = plan.shape, plan.work, kind == 0x6C
        given = (*shape[:-1], shape[-1] // 2 + 1) if goes_to_reals else shape

        def run():
            ctypes.memset(work, 0xFF, plan.size)
            dtype = np.dtype(float if kind == 0x6A else complex)
            memory = (ctypes.c_char * (dtype.itemsize * int(np.prod(given)))).from_address(source.value)
            x = np.frombuffer(memory, dtype).reshape(given)
            y = np.ascontiguousarray(transform(x, shape[1:], range(1, len(shape))))
            ctypes.memmove(target, y.ctypes.data, y.nbytes)
            if goes_to_reals:
                x[...] = np.nan

        self._machine.log.append(("fft", plan.stream.ptr))
        plan.stream._add(run)
