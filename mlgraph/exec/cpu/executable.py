"""Runs a plan on the CPU, in one native call.

The steps become words, and the signature an `Entry` of binding.c.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np

from mlgraph.core.collectives import collective_of
from mlgraph.core.elements import NUMPY_TYPES, Array, Shape, as_pairs, is_complex, item_size
from mlgraph.core.plan import Copy, Launch, Plan
from mlgraph.core.signature import ANY_COUNT, SIZE_PREFIX, VECTOR_PREFIX, Dense
from mlgraph.core.sizes import Size, is_static, roots_of
from mlgraph.exec import interrupts
from mlgraph.exec.cpu.native import Native
from mlgraph.exec.cpu.words import PARAMETERS, Code, Launchable, Links, Word
from mlgraph.exec.dlpack import Bfloat16Array, as_result, result_maker
from mlgraph.exec.executable import Executable, failure, nested
from mlgraph.exec.host import memory_bytes
from mlgraph.exec.memory import MAPPED_FROM, aligned_copy, bytes_needed, out_of_memory, room_for_vector
from mlgraph.exec.ranks.group import AbandonedError, Group
from mlgraph.exec.storage.store import Store
from mlgraph.exec.workspace import Workspace

if TYPE_CHECKING:
    from mlgraph.exec.cpu.collectives import Peers

_MOST_AXES, _FIRST_SIZE = 16, -2
_TIMERS = 5  # the word of an entry that points to them


class CpuExecutable(Executable):
    def __init__(
        self, plan: Plan, store: Store, native: Native, workspace: Workspace, threads: int, group: Group
    ) -> None:
        # What the bounds reserve takes no memory, so this is about the need with every run-time size at 1.
        if bytes_needed(plan, "cpu") // prod(max(each.most, 1) for each in plan.bounds) > memory_bytes():
            raise out_of_memory(plan, "cpu", memory_bytes())
        self.plan, self.structure = plan, plan.structure
        self._native, self._workspace, self._threads = native, workspace, threads
        self._kept: list[object] = [native, workspace]  # what native code points to
        self._failure = np.zeros(2, np.int64)
        constants = [self._address(aligned_copy(np.frombuffer(x, np.uint8), "u8")) for x in plan.constants]
        self._kernels = native.kernels(plan, threads)
        self._peers: Peers | None = None
        if group.size > 1:
            from mlgraph.exec.cpu.collectives import Peers

            self._peers = Peers(group, native.toolchain)
            self._kept.append(self._peers)
        links = Links(constants, self._failure.ctypes.data, self._launchable)
        code = Code(plan, links, commits=bool(plan.written_states or self._peers))
        self.timed_steps, self._code, self._start = code.timed_steps, self._words(code.words), code.starts[-1]
        self._states = [store.states[each.name] for each in plan.bindings if each.role == "state"]
        bases = [
            store.states[each.name].on_host().ctypes.data if each.role == "state" else 0
            for each in plan.bindings
        ]
        self._bases = [0] * PARAMETERS + bases
        self._undone: list[int] = []  # an `MlgState` for each that is written before the commit
        spare_bytes = 0
        for number in plan.undo.states:
            state = store.states[plan.bindings[number].name].on_host()
            self._undone += bases[number], state.nbytes, as_pairs(state).itemsize, spare_bytes
            spare_bytes += state.nbytes
        self._arena = workspace.for_bounds if plan.bounds else workspace.on_host
        self._kept.append(self._arena.reserve(plan.arena_bytes["cpu"]))
        if spare_bytes:
            self._kept.append(workspace.spare.reserve(spare_bytes))
        parameters = [(each.name, each.type) for each in plan.bindings if each.role == "argument"]
        self.inputs = [name for name, _ in parameters]
        parameters = [
            (x, y._replace(shape=(ANY_COUNT,)) if x.startswith(VECTOR_PREFIX) else y) for x, y in parameters
        ]
        self._entry = self._describe_entry(parameters, unwraps=False)
        self._run = self._function(self._entry)

    def run(self, arguments: Mapping[str, Any], keep_on_device: bool = False) -> Sequence[Any]:
        for state in self._states:
            state.on_host()
        self._arena.provide()
        if self._undone:
            self._workspace.spare.provide()
        results: Sequence[Array] = self._run(*[arguments[name] for name in self.inputs])
        assert results is not NotImplemented
        return results

    def timed(self, arguments: Mapping[str, Any]) -> list[tuple[Launch | Copy, float, int]]:
        """Run once. For each launch and copy: the seconds that it took in all, and how often it ran."""
        timers = np.zeros((len(self.timed_steps) + 1, 2), np.int64)
        self._entry[_TIMERS] = timers.ctypes.data
        try:
            self.run(arguments)
        finally:
            self._entry[_TIMERS] = 0
        return [(step, int(time) / 1e9, int(runs)) for step, (time, runs) in zip(self.timed_steps, timers)]

    def shortcut(
        self, parameters: Sequence[tuple[str, Dense]], keep_on_device: bool
    ) -> Callable[..., Any] | None:
        structure = self.structure
        if any(
            isinstance(x, Size) and not (x.atom and not x.atom.fn)
            for _, each in parameters
            for x in each.shape
        ):
            return None
        if any(is_complex(each.dtype) and not is_static(each.shape) for _, each in parameters):
            return None
        function = self._function(self._describe_entry(parameters, unwraps=structure == 0))
        if structure == 0 or (isinstance(structure, list) and structure == list(range(len(structure)))):
            return function

        def with_nesting(*arguments: Any) -> Any:
            results = function(*arguments)
            return results if results is NotImplemented else nested(structure, results)

        return with_nesting

    def _address(self, array: Array) -> int:
        self._kept.append(array)
        return int(array.ctypes.data)

    def _words(self, words: Sequence[Word]) -> int:
        return self._address(np.array(words, np.int64))

    def _object(self, value: object) -> int:
        self._kept.append(value)
        return id(value)

    def _launchable(self, step: Launch, timer: int) -> Launchable:
        kernel = self.plan.kernels[step.kernel]
        if self._peers and (call := collective_of(kernel)):
            address, description = self._peers.kernel(call, step, timer)
            return Launchable(address, 1, (description,))
        return self._kernels[kernel.name]

    def _describe_entry(self, parameters: Sequence[tuple[str, Dense]], unwraps: bool) -> Array:
        numbered = list(enumerate(self.plan.bindings, PARAMETERS))
        bases = {each.name: base for base, each in numbered if each.role == "argument"}
        unread, atoms = len(self._bases), roots_of(size for _, each in parameters for size in each.shape)
        sizes = [word for atom in atoms for word in (bases.get(SIZE_PREFIX + atom.name, unread), atom.high)]
        arguments: list[int] = []
        for name, (dtype, shape) in parameters:
            type_, base = NUMPY_TYPES[dtype], bases.get(VECTOR_PREFIX * (not is_static(shape)) + name, unread)
            arguments += self._object(type_), base, type_.alignment, len(shape)
            arguments += (_FIRST_SIZE - atoms.index(x.roots[0]) if isinstance(x, Size) else x for x in shape)
            arguments += [0] * (_MOST_AXES - len(shape))
        results = [(base, each.type) for base, each in numbered if each.role == "result"]
        makers: list[int] = []
        for base, (dtype, shape) in results:
            is_roomy = self.plan.bounds and prod(shape) * item_size(dtype) >= MAPPED_FROM
            make = _roomy_result if is_roomy else result_maker(dtype)
            makers += base, self._object(make), self._object((shape, NUMPY_TYPES[dtype]))
        workspace, log = self._workspace, self.plan.undo.logs["cpu"]
        words = [self._code, self._start, self._native.pool, self._threads, self._failure.ctypes.data, 0]
        words += [log.size, len(self.plan.undo.states), self._words(self._undone)]
        words += [self._peers.address if self._peers else 0, log.at]
        words += [len(self._bases), self._words(self._bases), len(parameters), self._words(arguments)]
        words += [len(atoms), self._words(sizes), len(results), self._words(makers), unwraps]
        words += map(self._object, (np.ndarray, Bfloat16Array, "dtype"))
        words += map(self._object, (_failure_raiser(self.plan, self._failure), NotImplemented))
        words += map(self._object, (interrupts.postponed, interrupts.raise_postponed, interrupts.postpone))
        words += map(ctypes.addressof, (self._arena.lease, workspace.spare.lease, workspace.paused))
        return np.array(words, np.int64)

    def _function(self, entry: Array) -> Callable[..., Any]:
        make = self._native.runtime.mlg_function
        make.argtypes, make.restype = [ctypes.py_object], ctypes.py_object
        address = _Address(self._address(entry))
        address.kept = self._kept, self._states
        return make(address)  # type: ignore[no-any-return]


class _Address(int):
    """An address that keeps alive all that it leads to."""

    kept: object


def _roomy_result(shape: Shape, dtype: np.dtype[Any]) -> Array:
    return as_result(room_for_vector(shape, dtype))


def _failure_raiser(plan: Plan, record: Array) -> Callable[[], None]:
    def raise_failure() -> None:
        number, culprit = record.tolist()
        record[:] = 0
        raise failure(plan.checks[number - 1], culprit) if number else AbandonedError

    return raise_failure
