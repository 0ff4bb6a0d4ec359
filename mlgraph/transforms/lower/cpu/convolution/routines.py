"""Calls of the routines in `emit/cpu_convolution.h`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from mlgraph.dialects.index import Index
from mlgraph.dialects.kernel import RoutineOp
from mlgraph.dialects.types import AnyValue, Buffer, Scalar
from mlgraph.transforms.kernel.views import Bound
from mlgraph.transforms.lower.cpu.tasks import Task

Number = int | Index | Scalar


class Rows(NamedTuple):
    """A matrix in memory, with the distance between its rows, or with a table of where each starts."""

    elements: Buffer
    starts: int | Buffer


class Routines(NamedTuple):
    task: Task
    dtype: str
    lanes: int

    def convolve(
        self, tile: tuple[int, int], sizes: tuple[Number, int, Number], a: Rows, b: Rows, c: Rows, step: Index
    ) -> None:
        """`c = a b` at step 0, and then `c += a b`. The sizes are rows, vectors of columns and depth."""
        (rows, vectors, depth), (height, width) = sizes, tile
        panels, rest = divmod(vectors, width)
        for first, count, each in ((0, panels, width), (vectors - rest, int(rest > 0), rest)):
            if count:
                with self.task.loop(count) as panel:
                    start = (panel * each + first) * self.lanes
                    right, sums = (Rows(self.task.address(x.elements, start), x.starts) for x in (b, c))
                    self._call("convolve", (height, each), [rows, depth, *a, *right, *sums, step, start])

    def correlate(
        self, tile: tuple[int, int], sizes: Sequence[Number], a: Rows, b: Rows, c: Rows, step: Index
    ) -> None:
        """Likewise with the transpose of `b`. The sizes are rows, columns and depth."""
        self._call("correlate", tile, [*sizes, *a, *b, *c, step])

    def transpose(self, target: Rows, source: Rows, rows: Number, columns: Number) -> None:
        self._call("transpose", (), [*target, *source, rows, columns])

    def copy_rows(self, target: Buffer, source: Rows, length: int, stride: int, inside: Bound) -> None:
        """An element is 0 if its place, counted from `inside`'s index, leaves that range."""
        assert not isinstance(source.starts, int)
        self._call("copy_rows", (stride,), [target, *source, source.starts.type.size, length, *inside])

    def _call(
        self, routine: str, constants: Sequence[int], arguments: Sequence[int | Index | AnyValue]
    ) -> None:
        numbers = [*map(str, constants), str(self.lanes)]
        name = f"{routine}_{self.dtype}_{'x'.join(numbers)}"
        instance = f"MLG_{routine.upper()}({name}, {self.dtype}, {', '.join(numbers)})"
        values = [self.task.evaluate(Index() + x) if isinstance(x, int | Index) else x for x in arguments]
        self.task.insert(RoutineOp(name, values, (), instance))
