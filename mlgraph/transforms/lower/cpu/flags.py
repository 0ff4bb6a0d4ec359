"""Vector loops over f64 that also read or write flags.

A step of a vector loop fills a vector of its narrowest type, so beside flags gcc writes the rest eight times.
A short body only needs that many lanes. A long one would take seconds to compile, so small loops before and
after it move its flags to and from wide locals.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from xdsl.ir import Block

from mlgraph.core.elements import item_size
from mlgraph.dialects.base import Op, nested_ops
from mlgraph.dialects.index import Index
from mlgraph.dialects.kernel import LoadOp, StoreOp, work_in
from mlgraph.dialects.types import Buffer
from mlgraph.transforms.kernel.accesses import accesses
from mlgraph.transforms.kernel.costs import work_of
from mlgraph.transforms.lower.cpu.tasks import Task

WIDE = "i64"
LONG_BODY = 128  # cheap operations. In a shorter one, moving the flags would show in the time.
FLAG_LANES = 64  # a whole vector of flags. With fewer, gcc 12 leaves the loop scalar.


def needs_flag_lanes(block: Block) -> bool:
    return _mixes_widths(block) and not _moved_flags(block)


class WideFlags:
    """Writes vector loops over a block, each of at most so many lanes."""

    def __init__(self, task: Task, block: Block, lanes: int) -> None:
        self._task, self._ops = task, work_in(block)
        moved = _moved_flags(block) if lanes <= FLAG_LANES else []
        self._locals: dict[Op, Buffer] = {op: task.local(WIDE, lanes) for op in moved}

    @contextmanager
    def loop(self, count: int, place: Callable[[Index], None], limit: Index | None = None) -> Iterator[Index]:
        """Yields after the block's work. `place` sets the block's variables for a lane."""
        task, locals_ = self._task, self._locals
        for op in (each for each in locals_ if isinstance(each, LoadOp)):
            with task.loop(count, "vector", limit) as lane:
                place(lane)
                task.copy(op)
                task.store(task.convert(task.values[op.result], WIDE), locals_[op], lane)
        with task.loop(count, "vector", limit) as lane:
            place(lane)
            for each in self._ops:
                if each not in locals_:
                    task.copy(each)
                elif isinstance(each, LoadOp):
                    task.bind(each.result, task.convert(task.load(locals_[each], lane), "bool"))
                else:
                    task.store(task.convert(task.values[each.inputs[0]], WIDE), locals_[each], lane)
            yield lane
        for store in (each for each in locals_ if isinstance(each, StoreOp)):
            with task.loop(count, "vector", limit) as lane:
                place(lane)
                flag = task.convert(task.load(locals_[store], lane), "bool")
                task.store(flag, task.values[store.buffer], store.index.substitute(task.indices))


def _mixes_widths(block: Block) -> bool:
    return {1, 8} <= {item_size(op.buffer.type.dtype) for op in accesses(block)}


def _moved_flags(block: Block) -> Sequence[Op]:
    """All the accesses to flags, or none if one of them must stay."""
    if work_of(block) < LONG_BODY or not _mixes_widths(block):
        return []
    flags = [
        op for op in nested_ops(block) if isinstance(op, LoadOp | StoreOp) and op.buffer.type.dtype == "bool"
    ]
    made = {result for op in work_in(block) for result in op.results}
    stored = [op.buffer for op in flags if isinstance(op, StoreOp)]
    is_movable = all(
        op.parent is block
        and made.isdisjoint(op.inputs[op.LEADING - 1 :])
        and (op.buffer not in stored if isinstance(op, LoadOp) else not op.combine)
        for op in flags
    )
    return flags if is_movable else []
