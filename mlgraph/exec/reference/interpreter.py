"""The reference device: NumPy, one op at a time, on the program as it was written."""

from __future__ import annotations

import ctypes
import itertools
import time
import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block

from mlgraph.core.elements import NUMPY_TYPES, Array, as_pairs, is_complex, widened
from mlgraph.core.errors import DeviceError, RunError
from mlgraph.core.plan import Check, Origin
from mlgraph.core.signature import VECTOR_PREFIX
from mlgraph.dialects.base import Op, arguments_of, captures, ops_of
from mlgraph.dialects.locations import is_backward, origins_of, place_of
from mlgraph.dialects.module import all_ops, entry_of, functions_of, members
from mlgraph.dialects.tensor import (
    AssertOp,
    CallLike,
    CheckIndexOp,
    CollectiveOp,
    CustomOp,
    ForOp,
    IfOp,
    StateOp,
    WhileOp,
)
from mlgraph.dialects.tensor.complex import is_complex_binding
from mlgraph.dialects.tensor.ops import Primitive, is_argsort
from mlgraph.dialects.tensor.traits import is_check
from mlgraph.dialects.types import Value
from mlgraph.exec.cpu.toolchain import Toolchain
from mlgraph.exec.diagnostics import user_lines
from mlgraph.exec.dlpack import as_result
from mlgraph.exec.executable import Executable, failure, filled_up
from mlgraph.exec.interrupts import Hold
from mlgraph.exec.ranks.group import Group
from mlgraph.exec.storage.cache import Cache
from mlgraph.exec.storage.store import Store


def _compiled(source: str, name: str, cache: Cache) -> ctypes.CDLL:
    flags = ["-O1", "-Werror=implicit-function-declaration", "-lm"]
    return Toolchain(cache).start(source, flags, user_lines(source, lambda _: name)).load()


def _from_pairs(pairs: Array) -> Array:
    return pairs.view(f"c{2 * pairs.itemsize}")[..., 0]


def _whole(name: str, array: Array | None, parameter: Value) -> Array | None:
    return (
        filled_up(array, parameter.type.shape[0])
        if array is not None and name.startswith(VECTOR_PREFIX)
        else array
    )


def is_leaf(op: Op) -> bool:
    """Whether an op computes its results here without running other ops."""
    return isinstance(op, Primitive | CustomOp) or is_argsort(op)


class ReferenceExecutable(Executable):
    """`kernel_sources` has the C for each custom kernel, as `void kernel(void **buffers, i64 task)`."""

    def __init__(
        self,
        module: ModuleOp,
        kernel_sources: Mapping[CustomOp, str],
        store: Store,
        cache: Cache,
        group: Group,
    ) -> None:
        self._group = group
        for op in all_ops(module):
            if isinstance(op, CollectiveOp):
                group.require_size(op.ranks.data)
        self.entry, self._functions, self._store = entry_of(module), functions_of(module), store
        self.states = tuple(each.declaration for each in members(module, StateOp))
        self.structure = self.entry.nesting
        self._is_complex = [is_complex_binding(module, "result", n) for n in range(len(self.entry.returned))]
        self.inputs = [name for name, value in self.entry.arguments if value.uses]
        self._schedules: dict[Block, list[tuple[Op, list[Value]]]] = {}
        self._seconds: dict[Op, float] | None = None  # while a profile is being taken
        libraries = {
            source: _compiled(source, name, cache)
            for source, name in {source: op.symbol.data for op, source in kernel_sources.items()}.items()
        }
        self._kernels = {op: libraries[source].kernel for op, source in kernel_sources.items()}

    def run(self, arguments: Mapping[str, Any], keep_on_device: bool = False) -> Sequence[Any]:
        entry, states = self.entry, self._store.states
        values = [_whole(name, arguments.get(name), value) for name, value in entry.arguments]
        values += [states[name].on_host() for name in entry.read_states]
        values = [each if each is None else as_pairs(each) for each in values]
        with np.errstate(all="ignore"):
            outcome = [np.array(each, order="C") for each in self.outcome(values)]
        with Hold(commits=True).start() if self._group.size > 1 else nullcontext():
            self._group.conclude()
            for name, value in zip(entry.written_states, outcome[len(entry.returned) :]):
                is_paired = is_complex(states[name].declaration.dtype)
                states[name].assign(_from_pairs(value) if is_paired else value)
        return [_from_pairs(x) if paired else as_result(x) for x, paired in zip(outcome, self._is_complex)]

    def seconds_by_origin(self, arguments: Mapping[str, Any]) -> list[tuple[tuple[Origin, ...], float]]:
        """Run once, timing each operation."""
        seconds: dict[Op, float] = defaultdict(float)
        self._seconds = seconds
        try:
            self.run(arguments)
        finally:
            self._seconds = None
        return [(origins_of(op.location), each) for op, each in seconds.items()]

    def outcome(self, arguments: Sequence[Any]) -> list[Array]:
        """The results and then the new states, none of which has been stored yet."""
        return self.block(self.entry.block, arguments, {})

    def iteration(
        self, loop: Op, number: int, arguments: Sequence[Any], values: dict[Value, Array]
    ) -> list[Array]:
        self._group.heed_alarms()
        return self.block(loop.block, arguments, values)

    def block(self, block: Block, arguments: Sequence[Any], values: dict[Value, Array]) -> list[Array]:
        values.update(zip(arguments_of(block), arguments))
        *schedule, (terminator, _) = self._schedule(block)
        for op, dying in schedule:
            start = time.perf_counter()
            try:
                results = self.evaluate(op, [values[each] for each in op.inputs], values)
            except MemoryError as error:
                raise DeviceError(f"there is not enough memory: {error}", place_of(op)) from None
            values.update(zip(op.results, results))
            for value in dying:
                del values[value]
            if self._seconds is not None and (is_leaf(op) or is_check(op)):
                self._seconds[op] += time.perf_counter() - start
        return [values[each] for each in terminator.inputs]

    def evaluate(self, op: Op, operands: list[Array], values: dict[Value, Array]) -> Sequence[Array]:
        if isinstance(op, Primitive):
            return [np.asarray(op.evaluate(*operands), NUMPY_TYPES[op.type.dtype])]
        if is_argsort(op):  # its decomposition would pass over the data hundreds of times
            return [np.argsort(widened(operands[0]), kind="stable").astype(np.int64, copy=False)]
        if isinstance(op, CallLike):
            return self.block(self._functions[op.callee.data].block, operands, {})
        if isinstance(op, IfOp):
            return self.block(op.blocks[0 if operands[0] else 1], [], values)
        if isinstance(op, ForOp):
            carried, guard = operands[1:], op.guard
            flag = op.carried.index(guard.condition) if guard else None
            for counter in range(operands[0]):
                if flag is not None and not carried[flag]:
                    break
                carried = self.iteration(op, counter, [np.array(counter), *carried], values)
            return carried
        if isinstance(op, WhileOp):
            numbers = itertools.count()
            while operands[0].any():
                operands = self.iteration(op, next(numbers), operands, values)
            return operands
        if isinstance(op, CustomOp):
            results = [np.empty(each.type.shape, NUMPY_TYPES[each.type.dtype]) for each in op.outputs]
            arrays = [*(np.array(each, order="C") for each in operands), *results]
            buffers = (ctypes.c_void_p * len(arrays))(*(each.ctypes.data for each in arrays))
            for task in range(op.tasks.data if op.tasks else 1):
                self._kernels[op](buffers, ctypes.c_int64(task))
            return results
        if isinstance(op, CollectiveOp):
            return self.collective(op, operands)
        return _check(op, operands[0])

    def collective(self, op: CollectiveOp, operands: Sequence[Array]) -> Sequence[Array]:
        """Every rank gets all the operands, and combines them in NumPy."""
        what = f"{op.kind.data} of {', '.join(each.type.short() for each in op.inputs)}"
        site = (
            f"{what}, {'for the gradient of' if is_backward(op) else 'at'} {place_of(op) or 'no known place'}"
        )
        tag = zlib.crc32(f"{what} {op.role}".encode(errors="replace"))
        everyones = self._group.share([np.asarray(each) for each in operands], site, tag)
        return [op.evaluate(each, self._group.rank) for each in zip(*everyones)]

    def _schedule(self, block: Block) -> list[tuple[Op, list[Value]]]:
        """Each op, with the block's own values that are not needed after it."""
        if block not in self._schedules:
            ops = ops_of(block)
            last = {value: op for op in ops for value in (*op.results, *op.inputs, *captures(op.blocks))}
            dying: dict[Op, list[Value]] = {op: [] for op in ops}
            for value in (result for op in ops for result in op.results):
                dying[last[value]].append(value)
            self._schedules[block] = list(dying.items())
        return self._schedules[block]


def _check(op: Op, x: Array) -> list[Array]:
    if isinstance(op, AssertOp):
        if not x.all():
            raise RunError(op.message.data, place_of(op))
        return []
    assert isinstance(op, CheckIndexOp)
    outside = (x < op.low.data) | (x >= op.size.data)
    if outside.any():
        raise failure(Check(op.message.data, place_of(op)), int(x[outside].flat[0]))
    return [np.where(x < 0, x + op.size.data, x)]
