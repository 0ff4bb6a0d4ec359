"""The memory behind a plan's buffers, on both devices, and the way in and out for arguments and results."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from math import prod
from typing import Any

import numpy as np

from mlgraph.core.elements import NUMPY_TYPES, Array, Shape, item_size
from mlgraph.core.plan import Binding, Buffer, Plan
from mlgraph.exec.dlpack import result_maker
from mlgraph.exec.gpu.interface import VECTOR_ALIGNMENT, Gpu, GpuArray, Resident, Span
from mlgraph.exec.gpu.schedule import Item, buffers_in, staging_bytes
from mlgraph.exec.memory import aligned_copy
from mlgraph.exec.storage.store import Store, Stored
from mlgraph.exec.workspace import Arena, Workspace

LARGEST_PINNED = 64 << 20  # bytes. Pinned memory is scarce, so the driver stages anything larger itself.
LARGEST_COPIED_RESULT = 4 << 20  # bytes. A copy of this costs less than a new address, which ends a replay.


class _StateMemory:
    def __init__(self, gpu: Gpu, state: Stored) -> None:
        self._gpu, self._array = gpu, gpu.empty(state.declaration.dtype, state.declaration.shape)
        self.address = gpu.address(self._array)

    def upload(self, array: Array) -> None:
        self._copy(self.address, array.ctypes.data)

    def download(self, into: Array) -> None:
        self._copy(into.ctypes.data, self.address)

    def _copy(self, target: int, source: int) -> None:
        with self._gpu.session():
            self._gpu.copy(target, source, self._array.nbytes)
            self._gpu.synchronize()


class _StaticBuffer:
    """Memory that stays where it is, through which one argument or result passes."""

    def __init__(self, gpu: Gpu, size: int) -> None:
        self.size, self._gpu = size, gpu
        self._array = gpu.empty("u8", (size,))
        self.address = gpu.address(self._array)
        self._pinned = gpu.pinned(size) if size <= LARGEST_PINNED else None

    def staging(self, like: Array) -> Array:
        if self._pinned is None:
            return like
        return self._pinned[: like.nbytes].view(like.dtype).reshape(like.shape)


class Buffers:
    """With `replays`, small results are made at fixed addresses and then copied."""

    def __init__(
        self, plan: Plan, items: Sequence[Item], store: Store, gpu: Gpu, workspace: Workspace, replays: bool
    ) -> None:
        self._plan, self._gpu, self._replays = plan, gpu, replays
        self._kept: list[object] = []
        used = set(buffers_in(items))
        self._arenas: dict[str, Arena] = {}  # those that the plan needs
        self.frames = dict.fromkeys(plan.arena_bytes, 0)  # where each arena starts, in the present call
        gpu.synchronize()  # the arena may move, and queued work may be using it
        for device, arena in (("cpu", workspace.on_host), ("gpu", workspace.on_gpu(gpu))):
            if size := plan.arena_bytes[device] + staging_bytes(items, device):
                self._kept.append(arena.reserve(size))
                self._arenas[device] = arena
        self._taken: list[tuple[Arena, tuple[object, int]]] = []
        self.host_failure = np.zeros(2, np.int64)
        self.failure = self._keep(gpu.upload(self.host_failure))
        self._fixed = self._lay_out(used)
        self._read = {each.at for each in used if each.space == "parameter"}
        self.addresses, self.sizes = [0] * len(plan.bindings), [_bytes_of(each) for each in plan.bindings]
        self._static_buffers: dict[int, _StaticBuffer] = {}
        self._states = [
            (number, each, store.states[each.name])
            for number, each in enumerate(plan.bindings)
            if each.role == "state"
        ]
        for _, binding, state in self._states:
            if binding.device == "gpu" and state.remote is None:
                state.remote = _StateMemory(gpu, state)
        self._arguments = [
            (n, each) for n, each in enumerate(plan.bindings) if each.role == "argument" and n in self._read
        ]
        self._results = [(n, each) for n, each in enumerate(plan.bindings) if each.role == "result"]
        # For each result with run-time sizes, its shape. A size in brackets is the place of another result.
        self.true_shapes = dict(_vectors_in(plan.structure))
        self._size_results = {x[0] for each in self.true_shapes.values() for x in each if isinstance(x, list)}
        self.inputs = [each.name for _, each in self._arguments]
        self._in_use: list[object] = []  # by the last call, whose work may still be queued
        self._is_uploading = False
        self._must_wait = False

    def span(self, buffer: Buffer) -> Span:
        if buffer.space == "parameter":
            return Span(self.addresses[buffer.at], self.sizes[buffer.at], buffer.dtype)
        if (address := self._fixed.get(buffer)) is None:
            base = self.frames[buffer.device] if buffer.space == "arena" else self.staging(buffer.device)
            address = base + buffer.at
        return Span(address, buffer.size, buffer.dtype)

    def log(self, device: str) -> int:
        return self.frames[device] + self._plan.undo.logs[device].at

    def staging(self, device: str) -> int:
        return self.frames[device] + self._plan.arena_bytes[device]

    def has_same_arenas(self) -> bool:
        """Whether they are free, and where the last call found them."""
        return all(arena.lease.address == self.frames[device] for device, arena in self._arenas.items())

    def take_arenas(self) -> None:
        for device, arena in self._arenas.items():
            self._taken.append((arena, taken := arena.take()))
            self.frames[device] = taken[1]

    def give_back_arenas(self) -> None:
        while self._taken:
            arena, taken = self._taken.pop()
            if arena.lease.owner is not taken[0]:  # a signal's handler has made another, so this one goes
                self._gpu.synchronize()
            arena.give_back(*taken)

    def bind(self, arguments: Mapping[str, Any], keep_on_device: bool) -> list[Any]:
        """Give every parameter its memory. Returns the results, which `deliver` completes."""
        if self._is_uploading:  # the last call's copies may not have left the pinned memory
            self._gpu.synchronize()
        self._is_uploading = self._must_wait = False
        self._in_use = []
        for number, binding in self._arguments:
            self._bind_argument(number, binding, arguments[binding.name])
        results = [self._bind_result(place, keep_on_device) for place in range(len(self._results))]
        self.bind_states()
        return results

    def bind_states(self) -> None:
        for number, binding, state in self._states:
            address = state.on_gpu().address if binding.device == "gpu" else state.on_host().ctypes.data
            self.addresses[number] = address
            if binding.name in self._plan.written_states:
                state.current = {binding.device}

    def deliver(self, results: list[Any], keep_on_device: bool) -> list[Any]:
        """A result with run-time sizes comes after those sizes, and is only as long as they say."""
        self._fetch({n: x for n, x in enumerate(results) if n not in self.true_shapes})
        for place, shape in self.true_shapes.items():
            count = prod(results[size[0]].item() if isinstance(size, list) else size for size in shape)
            binding = self._results[place][1]
            results[place] = (
                results[place][:count]
                if binding.device == "cpu"
                else self._empty(binding.type.dtype, (count,), keep_on_device)
            )
        self._fetch({place: results[place] for place in self.true_shapes})
        for place, (_, binding) in enumerate(self._results):
            if keep_on_device and binding.device == "cpu" and place not in self._size_results:
                results[place] = self._gpu.upload(results[place])
        return results

    def _fetch(self, results: Mapping[int, Any]) -> None:
        """Fill the arrays for some results, by their places."""
        gpu, arriving = self._gpu, []
        for place, result in results.items():
            number, binding = self._results[place]
            if binding.device == "cpu":
                continue
            address, size = self.addresses[number], result.nbytes
            if not gpu.owns(result):
                arriving.append((result, staging := self._static_buffers[number].staging(result)))
                gpu.copy(staging.ctypes.data, address, size)
            elif address != gpu.address(result):
                gpu.copy(gpu.address(result), address, size)
        if arriving or self._must_wait:
            gpu.synchronize()
            self._is_uploading, self._must_wait, self._in_use = False, False, []
        for result, staging in arriving:
            if staging is not result:
                result[...] = staging

    def fixed_address(self, number: int) -> int | None:
        """Where a result that stays on the GPU is made, unless that is in the caller's array."""
        size = self.sizes[number]
        return (
            self._static_buffer(number, size).address
            if self._replays and size <= LARGEST_COPIED_RESULT
            else None
        )

    def _keep(self, array: GpuArray) -> int:
        self._kept.append(array)
        return self._gpu.address(array)

    def _lay_out(self, buffers: Iterable[Buffer]) -> dict[Buffer, int]:
        """The addresses that stay the same from call to call."""
        addresses, constants = {}, {}
        for buffer in buffers:
            on_gpu = buffer.device == "gpu"
            if buffer.space == "failure":
                addresses[buffer] = self.failure if on_gpu else self.host_failure.ctypes.data
            elif buffer.space == "constant":
                if (key := (buffer.at, on_gpu)) not in constants:
                    data = aligned_copy(np.frombuffer(self._plan.constants[buffer.at], np.uint8), "u8")
                    self._kept.append(data)
                    constants[key] = self._keep(self._gpu.upload(data)) if on_gpu else data.ctypes.data
                addresses[buffer] = constants[key]
            elif buffer.space == "arena" and on_gpu and self._gpu.keeps_buffers_apart:
                addresses[buffer] = self._keep(self._gpu.empty("u8", (buffer.size,)))
        return addresses

    def _static_buffer(self, number: int, size: int) -> _StaticBuffer:
        """A sparse matrix's arrays change in length, so theirs grow, with room to spare."""
        static = self._static_buffers.get(number)
        if static is None or static.size < size:
            if static:
                self._gpu.synchronize()
            static = self._static_buffers[number] = _StaticBuffer(
                self._gpu, size + size // 4 if static else size
            )
        return static

    def _bind_argument(self, number: int, binding: Binding, value: Array | Resident) -> None:
        gpu = self._gpu
        if isinstance(value, Resident) and binding.device == "gpu":
            value = gpu.from_peer(value, binding.name)
        if isinstance(value, Resident) and binding.device == "gpu" and gpu.owns(value.array):
            self._must_wait |= value.borrowed
            array = value.array if value.array.flags.c_contiguous else value.array.copy(order="C")
            address, size = gpu.address(array), array.nbytes
            if address % VECTOR_ALIGNMENT:
                gpu.copy(
                    aligned := self._static_buffer(number, max(size, _bytes_of(binding))).address,
                    address,
                    size,
                )
                address = aligned
        else:
            array = np.asarray(value.on_host(), order="C") if isinstance(value, Resident) else value
            address, size = array.ctypes.data, array.nbytes
            if binding.device == "gpu":
                static = self._static_buffer(number, max(size, _bytes_of(binding)))
                if (staging := static.staging(array)) is array:
                    self._must_wait = True
                else:
                    staging[...] = array
                gpu.copy(static.address, staging.ctypes.data, size)
                address, self._is_uploading = static.address, True
        self._in_use.append(array)
        self.addresses[number], self.sizes[number] = address, size

    def _bind_result(self, place: int, keep_on_device: bool) -> Any:
        """None for one that must wait for its sizes."""
        number, binding = self._results[place]
        if binding.device == "cpu":
            result = self._empty(*binding.type, on_gpu=False)
            address = result.ctypes.data
        elif keep_on_device and place not in self.true_shapes and place not in self._size_results:
            result = self._empty(*binding.type, on_gpu=True)
            address = self.fixed_address(number) or self._gpu.address(result)
        else:
            result = None if place in self.true_shapes else self._empty(*binding.type, on_gpu=False)
            address = self._static_buffer(number, self.sizes[number]).address
        self.addresses[number] = address
        return result

    def _empty(self, dtype: str, shape: Shape, on_gpu: bool) -> Any:
        return self._gpu.empty(dtype, shape) if on_gpu else result_maker(dtype)(shape, NUMPY_TYPES[dtype])


def _vectors_in(structure: Any) -> Iterator[tuple[int, list[Any]]]:
    if isinstance(structure, dict):
        yield structure["vector"], structure["shape"]
    elif isinstance(structure, list):
        for each in structure:
            yield from _vectors_in(each)


def _bytes_of(binding: Binding) -> int:
    return prod(binding.type.shape) * item_size(binding.type.dtype)
