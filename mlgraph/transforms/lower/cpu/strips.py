"""Straight code for a strip of neighbouring points, as a vector loop. Values pass between loops in arrays."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from mlgraph.core.elements import item_size
from mlgraph.dialects.base import Op, nested_ops
from mlgraph.dialects.index import Index
from mlgraph.dialects.kernel import YieldOp
from mlgraph.dialects.types import AnyValue, Buffer, IndexType, Scalar, ScalarType
from mlgraph.transforms.lower.cpu.tasks import Task


def narrowest_number(ops: Sequence[Op], varying: set[AnyValue]) -> int:
    """In bytes. It decides how many lanes the C compiler takes at a time."""
    types = {x.type for op in ops for each in op.walk() for x in varying.intersection(each.results)}
    return min(
        (item_size(x.dtype) for x in types if isinstance(x, ScalarType) and x.dtype != "bool"), default=1
    )


class Strip:
    """`place` moves the task's indices to a lane. What is not `varying` is computed once for all lanes."""

    def __init__(
        self,
        task: Task,
        width: int,
        limit: Index | None,
        place: Callable[[Index], None],
        varying: set[AnyValue],
    ) -> None:
        self._task, self._width, self._limit, self._place, self._varying = task, width, limit, place, varying
        self._arrays: dict[Scalar, Buffer] = {}

    def _is_uniform(self, op: Op) -> bool:
        return bool(op.results) and op.results[0] not in self._varying

    def _straight_line(self, ops: Sequence[Op], finish: Callable[[Index], None] | None) -> None:
        task = self._task
        self._place(Index())
        vector = [op for op in ops if not self._is_uniform(op)]
        task.copy_all(filter(self._is_uniform, ops))
        if not vector:
            return
        inside = {
            each for op in vector for each in (op, *(x for block in op.blocks for x in nested_ops(block)))
        }
        needed = dict.fromkeys(
            x for op in vector for each in op.walk() for x in each.operands if x in self._arrays
        )
        escaping = [
            value
            for op in vector
            for value in op.outputs
            if any(use.operation not in inside for use in value.uses)
        ]
        for value in escaping:
            self._arrays[value] = self._array_for(value, vector)
        with task.loop(self._width, "vector", self._limit) as lane:
            self._place(lane)
            task.relocate = lambda local, index: (
                index * self._width + lane if local in self._varying else index
            )
            for value in needed:
                self._fetch(value, lane)
            for op in vector:
                self._copy(op, lane)
            for value in escaping:
                self._keep(value, self._arrays[value], lane)
            if finish:
                finish(lane)

    def _array_for(self, value: AnyValue, beside: Sequence[Op]) -> Buffer:
        """A flag is as wide as the numbers beside it, since each loop would have to pack and unpack bytes."""
        dtype = getattr(value.type, "dtype", "i64")
        if dtype == "bool":
            dtype = f"i{8 * narrowest_number(beside, self._varying)}"
        return self._task.local(dtype, self._width)

    def _keep(self, value: AnyValue, array: Buffer, lane: Index) -> None:
        task = self._task
        kept = task.evaluate(task.indices[value]) if isinstance(value.type, IndexType) else task.values[value]
        task.store(task.convert(kept, array.type.dtype), array, lane)

    def _fetch(self, value: AnyValue, lane: Index) -> None:
        task = self._task
        loaded = task.load(self._arrays[value], lane)
        if isinstance(value.type, IndexType):
            task.indices[value] = task.as_index(loaded, value.type.size)
        else:
            task.bind(value, task.convert(loaded, value.type.dtype))

    def _copy(self, op: Op, lane: Index) -> None:
        if not isinstance(op, YieldOp):
            self._task.copy(op)
