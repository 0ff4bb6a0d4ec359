"""The schedules for a kernel that holds a loop: a thread for each row, or a block if it has `vector` loops.

A block's threads share out the steps of each `vector` loop, and all compute what stands between those. So all
take the same way through loops and branches, and can meet at a barrier anywhere. The row's locals become
shared memory.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeGuard

from mlgraph.core.target import Target
from mlgraph.dialects.attributes import Text
from mlgraph.dialects.base import Op, nested_ops, ops_of
from mlgraph.dialects.gpu import threads_for
from mlgraph.dialects.kernel import KernelOp, LoadOp, LocalOp, LoopOp, StoreOp, YieldOp
from mlgraph.dialects.types import Buffer
from mlgraph.transforms.kernel.extents import Count
from mlgraph.transforms.lower.gpu.maps import one_thread_each
from mlgraph.transforms.lower.gpu.thread import Thread, ceil_div


def lower_loop(kernel: KernelOp, target: Target) -> None:
    (row,) = kernel.domain
    if steps := [op.variable.type.size for op in nested_ops(kernel.block) if _is_parallel(op)]:
        thread: Thread = _BlockThread(kernel, threads_for(max(steps)))
        thread.indices[row] = thread.block_id
        thread.leave_unless(thread.needs(kernel.block, {}))
        thread.copy_all(ops_of(kernel.block))
        thread.finish("loop in blocks")
        return
    thread, number = one_thread_each(kernel, row.type.size, target)
    with thread.inside((number, row.type.size)):
        thread.indices[row] = thread.named(number, row.type.size)
        with thread.provided(thread.needs(kernel.block, {})):
            thread.copy_all(ops_of(kernel.block))
    thread.finish("loop")


def _is_parallel(op: Op) -> TypeGuard[LoopOp]:
    return isinstance(op, LoopOp) and op.mode == Text("vector")


class _BlockThread(Thread):
    def __init__(self, kernel: KernelOp, threads: int) -> None:
        super().__init__(kernel, kernel.domain[0].type.size, threads)
        self._changing = {op.buffer for op in nested_ops(kernel.block) if isinstance(op, StoreOp)}
        self._read: set[Buffer] = set()  # since the last barrier
        self._written: set[Buffer] = set()
        self._is_alone = False  # in code that the other threads may not be running

    def copy(self, op: Op) -> None:
        if self._is_alone:
            super().copy(op)
            return
        if isinstance(op, LocalOp):
            self.bind(op.value, self.shared(op.value.type.dtype, op.value.type.size))
            return
        read = {each.buffer for each in op.walk() if isinstance(each, LoadOp)} & self._changing
        written = {each.buffer for each in op.walk() if isinstance(each, StoreOp)}
        if written and op.regions and not _is_parallel(op):
            self._meet()
            super().copy(op)
            return
        if (read | written) & self._written or written & self._read:
            self._meet()
        self._read |= read
        self._written |= written
        self._is_alone = True
        if _is_parallel(op):
            self._share_out(op)
        elif written:
            with self.inside((self.id, 1)):
                super().copy(op)
        else:
            super().copy(op)
        self._is_alone = False

    def copy_all(self, ops: Iterable[Op]) -> None:
        """Whatever runs after a loop's body or a branch's side finds memory settled."""
        ops = list(ops)
        last = ops.pop() if ops and isinstance(ops[-1], YieldOp) else None
        super().copy_all(ops)
        if not self._is_alone and self.block is not self._entry:
            self._meet()
        if last:
            self.copy(last)

    def _meet(self) -> None:
        if self._read or self._written:
            self.barrier()
        self._read, self._written = set(), set()

    def _share_out(self, loop: LoopOp) -> None:
        size = loop.variable.type.size
        needed = Count(self, self.values[loop.limits[-1]] if loop.limits else size, size)
        with self.loop(ceil_div(size, self.threads), limit=needed.over(self.threads).index()) as trip:
            step = trip * self.threads + self.id
            with self.inside((step, size)):
                self.indices[loop.variable] = self.named(step, size)
                self.copy_all(ops_of(loop.block))
