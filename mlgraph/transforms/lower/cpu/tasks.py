"""What the CPU schedules share: the block of a task, and how much work one should get."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from math import prod

from xdsl.ir import Block

from mlgraph.dialects.attributes import Text
from mlgraph.dialects.base import add_argument
from mlgraph.dialects.index import Index, Symbol, unflatten
from mlgraph.dialects.kernel import AddressOp, KernelOp
from mlgraph.dialects.types import Buffer, IndexType, Scalar
from mlgraph.transforms.base import take_block
from mlgraph.transforms.kernel.builder import KernelBuilder, remove_unused

GRAIN = 120_000  # cheap operations in a task: a few microseconds, against about one to hand it over
MOST_TASKS = 512


class Task(KernelBuilder):
    def __init__(self, kernel: KernelOp) -> None:
        super().__init__(Block(arg_types=[buffer.type for buffer in kernel.buffers]))
        self.values.update(zip(kernel.buffers, self.block.args))
        self._kernel, self._entry = kernel, self.block

    def numbered(self, *counts: int) -> list[Index]:
        """Make a task for each point of a grid, and return this one's coordinates."""
        number = add_argument(self._entry, IndexType(prod(counts)))
        return [self.named(each, count) for each, count in zip(unflatten(Index.of(number), counts), counts)]

    @contextmanager
    def share(self, part: Index, length: int, dimensions: Sequence[Symbol]) -> Iterator[dict[Symbol, Index]]:
        """Loop over one part, of the given length, of the points of some dimensions."""
        sizes = [each.type.size for each in dimensions]
        with self.loop(length, limit=part * -length + prod(sizes)) as step:
            point = unflatten(part * length + step, sizes)
            yield {each: self.named(index, each.type.size) for each, index in zip(dimensions, point)}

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
        remove_unused(self._entry)
        take_block(self._kernel).drop_all_references()
        self._kernel.regions[0].add_block(self._entry)
        self._kernel.properties["schedule"] = Text(schedule)


def task_count(work: int) -> int:
    """A power of two, so that the tasks share out evenly."""
    return min(MOST_TASKS, 1 << max(0, (work // GRAIN).bit_length() - 1))


def ceil_div(numerator: int, divisor: int) -> int:
    return -(-numerator // divisor)
