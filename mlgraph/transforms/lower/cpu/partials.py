"""The partial results of a reduction or a scan, which both schedules keep for each vector lane."""

from __future__ import annotations

from collections.abc import Sequence

from mlgraph.dialects.index import Index
from mlgraph.dialects.types import Scalar
from mlgraph.transforms.kernel.combiners import Combiner
from mlgraph.transforms.lower.cpu.tasks import Task


class Partials:
    def __init__(self, task: Task, combiner: Combiner, lanes: int, additions: int) -> None:
        self._task, self.combiner = task, combiner
        self.arrays = [task.local(dtype, lanes) for dtype in combiner.running_dtypes(additions)]

    def load(self, lane: Index) -> list[Scalar]:
        return [self._task.load(array, lane) for array in self.arrays]

    def store(self, totals: Sequence[Scalar], lane: Index) -> None:
        for total, array in zip(totals, self.arrays):
            self._task.store(self._task.convert(total, array.type.dtype), array, lane)

    def clear(self, lane: Index) -> None:
        self.store(self.combiner.identities(self._task), lane)

    def accumulate(self, lane: Index) -> list[Scalar]:
        totals = self.combiner.accumulate(self._task, self.load(lane))
        self.store(totals, lane)
        return totals

    def fold(self) -> list[Scalar]:
        """Combine the lanes, whose number is a power of two, by halving."""
        task, most = self._task, self.arrays[0].type.size // 2
        half = [task.literal(most, "i64")]
        with task.loop(most.bit_length(), "unroll", carrying=[half]):
            distance = task.as_index(half[0], most + 1)
            with task.span(task.literal(0, "i64"), half[0], most, "vector") as lane:
                self.store(self.combiner.combine(task, self.load(lane), self.load(lane + distance)), lane)
            half[0] = task.apply("floor_divide", half[0], task.literal(2, "i64"))
        return self.load(Index())
