"""The quick way to repeat a call that is one batch, and whose arguments and results stay on the GPU."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from mlgraph.elements import NUMPY_TYPES
from mlgraph.exec.executable import nested
from mlgraph.exec.gpu.buffers import Buffers
from mlgraph.exec.gpu.interface import Action, Gpu, GpuArray
from mlgraph.exec.store import Store
from mlgraph.plan import Plan
from mlgraph.signature import Dense

_ON_GPU_ALONE = frozenset({"gpu"})


class Shortcut:
    """It only replays what a full call has prepared. For anything else it gives NotImplemented."""

    def __init__(
        self,
        plan: Plan,
        parameters: Sequence[tuple[str, Dense]],
        store: Store,
        gpu: Gpu,
        buffers: Buffers,
        prepared: Callable[[], Action | None],
    ) -> None:
        self._structure, self._gpu, self._buffers, self._prepared = plan.structure, gpu, buffers, prepared
        numbers = {each.name: n for n, each in enumerate(plan.bindings) if each.role == "argument"}
        self._parameters = [(numbers.get(name), NUMPY_TYPES[x.dtype], x.shape) for name, x in parameters]
        self._results = [
            (n, *each.type, buffers.fixed_address(n))
            for n, each in enumerate(plan.bindings)
            if each.role == "result"
        ]
        self._states = [store.states[each.name] for each in plan.bindings if each.role == "state"]
        self._written = [store.states[name] for name in plan.written_states]
        self._in_use: Sequence[GpuArray] = ()  # by the last call, whose work may still be queued

    def __call__(self, *arrays: Any) -> Any:
        gpu, addresses = self._gpu, self._buffers.addresses
        if len(arrays) != len(self._parameters):
            return NotImplemented
        for array, (number, dtype, shape) in zip(arrays, self._parameters):
            if not (gpu.owns(array) and array.shape == shape and array.dtype == dtype):
                return NotImplemented
            if not array.flags.c_contiguous:
                return NotImplemented
            if number is not None:
                addresses[number] = gpu.address(array)
        for state in self._states:
            if "gpu" not in state.current:
                return NotImplemented
        for state in self._written:
            if state.current != _ON_GPU_ALONE:
                return NotImplemented
        try:
            return gpu.resume(self._replay, arrays)
        except MemoryError:  # the full call explains it
            return NotImplemented

    def _replay(self, arrays: Sequence[GpuArray]) -> Any:
        gpu, buffers, results = self._gpu, self._buffers, []
        for number, dtype, shape, fixed in self._results:
            results.append(result := gpu.empty(dtype, shape))
            buffers.addresses[number] = fixed or gpu.address(result)
        if (action := self._prepared()) is None:
            return NotImplemented
        action()
        self._in_use = arrays
        for result, (number, _, _, fixed) in zip(results, self._results):
            if fixed:
                gpu.copy(gpu.address(result), fixed, buffers.sizes[number])
        return nested(self._structure, results)
