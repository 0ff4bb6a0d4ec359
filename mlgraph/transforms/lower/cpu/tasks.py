"""What the CPU schedules share: the block of a task, and how much work one should get."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from math import prod

from xdsl.ir import Block

from mlgraph.dialects.attributes import Text
from mlgraph.dialects.base import add_argument
from mlgraph.dialects.index import Index, Symbol, Variable, unflatten
from mlgraph.dialects.kernel import AddressOp, KernelOp
from mlgraph.dialects.types import Buffer, IndexType, Scalar
from mlgraph.transforms.base import take_block
from mlgraph.transforms.kernel.builder import KernelBuilder, remove_unused
from mlgraph.transforms.kernel.extents import Count, Limits, Packed, assumed_in, has_hints, hints_in

GRAIN = 120_000  # cheap operations in a task: a few microseconds, against about one to hand it over
MOST_TASKS = 512
MOST_BOUNDED_TASKS = 64  # with run-time sizes: each costs a little, even if a call leaves it nothing to do


class LooseLoops(Exception):
    """The body assumes a hint that the schedule's loops do not keep to."""


class Task(KernelBuilder):
    def __init__(self, kernel: KernelOp) -> None:
        super().__init__(Block(arg_types=[buffer.type for buffer in kernel.buffers]))
        self.values.update(zip(kernel.buffers, self.block.args))
        self._kernel, self._entry = kernel, self.block
        self._is_bounded = has_hints(kernel.block)

    def count_for(self, work: int) -> int:
        return min(task_count(work), MOST_BOUNDED_TASKS if self._is_bounded else MOST_TASKS)

    def limits(self, variable: Variable, dimensions: Sequence[Symbol]) -> Limits:
        """Of the kernel's point, or of one of its indices."""
        return Limits.of(self, hints_in(self._kernel.block), variable, dimensions)

    def numbered(self, *counts: int) -> list[Index]:
        """Make a task for each point of a grid, and return this one's coordinates."""
        number = add_argument(self._entry, IndexType(prod(counts)))
        return [self.named(each, count) for each, count in zip(unflatten(Index.of(number), counts), counts)]

    @contextmanager
    def share(
        self,
        part: Index,
        length: int,
        dimensions: Sequence[Symbol],
        extent: Callable[[Symbol], Count] | None = None,
    ) -> Iterator[dict[Symbol, Index]]:
        """Loop over one part, of the given length, of the points of some dimensions.

        If they have run-time extents, the points within those are shared out evenly among as many parts.
        """
        sizes, extents = (
            [each.type.size for each in dimensions],
            list(map(extent, dimensions)) if extent else [],
        )
        if not all(each.is_known for each in extents):
            points = Packed(self, dimensions, extents)
            with self.even_share(part, ceil_div(prod(sizes), length), points.count) as number:
                yield points.coordinates(number)
            return
        with self.loop(length, limit=part * -length + prod(sizes)) as step:
            point = unflatten(part * length + step, sizes)
            yield {each: self.named(index, each.type.size) for each, index in zip(dimensions, point)}

    def even_share(self, part: Index, parts: int, total: Count) -> AbstractContextManager[Index]:
        start, stop = (Count.of(self, each) * total // parts for each in (part, part + 1))
        return self.span(start.scalar, stop.scalar, total.most)

    @contextmanager
    def grid(self, shape: Sequence[int]) -> Iterator[list[Index]]:
        """A loop for each axis."""
        with ExitStack() as loops:
            yield [loops.enter_context(self.loop(size)) for size in shape]

    def address(self, buffer: Buffer, index: Index) -> Buffer:
        return self.add(AddressOp(buffer, index))

    def at_most(self, most: int, index: Index) -> Scalar:
        return self.apply("minimum", self.evaluate(index), self.literal(most, "i64"))

    def finish(self, schedule: str) -> None:
        if not assumed_in(self._kernel.block) <= self.kept_to:
            raise LooseLoops
        remove_unused(self._entry)
        take_block(self._kernel).drop_all_references()
        self._kernel.regions[0].add_block(self._entry)
        self._kernel.properties["schedule"] = Text(schedule)


def task_count(work: int) -> int:
    """A power of two, so that the tasks share out evenly."""
    return min(MOST_TASKS, 1 << max(0, (work // GRAIN).bit_length() - 1))


def ceil_div(numerator: int, divisor: int) -> int:
    return -(-numerator // divisor)
