"""What both ways through a convolution share: the tasks, the routines' calls and the epilogue."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import reduce
from math import prod
from operator import mul

from mlgraph.core.elements import Shape
from mlgraph.dialects.base import arguments_of, ops_of
from mlgraph.dialects.index import Index, Symbol, flatten, unflatten
from mlgraph.dialects.kernel import ConvolveOp, Indexed, InsideOp, KernelOp
from mlgraph.dialects.types import Buffer, IndexValue, Scalar
from mlgraph.transforms.kernel.accesses import index_in_full
from mlgraph.transforms.kernel.extents import Count, Limits, hints_in
from mlgraph.transforms.lower.cpu.convolution.patch import Blocks
from mlgraph.transforms.lower.cpu.convolution.routines import Routines
from mlgraph.transforms.lower.cpu.convolution.tiling import Tiling
from mlgraph.transforms.lower.cpu.tasks import Task, ceil_div


def convolution_in(kernel: KernelOp) -> ConvolveOp:
    return next(op for op in kernel.block.ops if isinstance(op, ConvolveOp))


class Schedule:
    def __init__(self, kernel: KernelOp, tiling: Tiling) -> None:
        ops, self.op = ops_of(kernel.block), convolution_in(kernel)
        self._before, self._epilogue = ops[: ops.index(self.op)], ops[ops.index(self.op) + 1 :]
        self.image, self.group, self.output, self.position = kernel.domain
        self.geometry, self.dtype = self.op.geometry, self.op.value.type.dtype
        self.tiling, self.patch, self.height, self.lanes = tiling, tiling.patch, tiling.outputs, tiling.lanes
        self.task, self._hints = Task(kernel), hints_in(kernel.block)
        self.routines = Routines(self.task, self.dtype, self.lanes)

    @contextmanager
    def tasks(self, results: Blocks) -> Iterator[tuple[Index, list[Index]]]:
        """The first output and the origin of each block of the result. Small ones share a task."""
        task, geometry, (images, *others) = self.task, self.geometry, results.counts
        counts = images, geometry.groups, *others, ceil_div(geometry.outputs, self.height)
        work = geometry.groups * geometry.outputs * prod(results.shape) * (geometry.depth + self.lanes)
        share = ceil_div(prod(counts), task.count_for(work))
        (number,) = task.numbered(ceil_div(prod(counts), share))
        dimensions = list(map(Symbol, counts))
        hints, (height, *widths) = self._hints, results.extents
        needed = [
            *self._needed(hints, self.image, (geometry.images,), [height]),
            Count(task, geometry.groups),
        ]
        needed += self._needed(hints, self.position, results.shape[1:], widths)
        extents = dict(zip(dimensions, [*needed, Count(task, counts[-1])]))
        with task.share(number, share, dimensions, extents.__getitem__) as point:
            image, task.indices[self.group], *blocks, part = point.values()
            task.copy_all(self._before)
            yield part * self.height, results.origin([image, *blocks])

    def _needed(
        self, hints: list[InsideOp], variable: IndexValue, shape: Shape, blocks: Sequence[int]
    ) -> list[Count]:
        """How many blocks along each axis hold more than padding. A block is computed whole."""
        dimensions, kept_to = list(map(Symbol, shape)), set(self.task.kept_to)
        limits = Limits.of(self.task, hints, variable, dimensions)
        needed = [limits.along(each).over(size) for each, size in zip(dimensions, blocks)]
        if prod(blocks) > 1:
            self.task.kept_to = kept_to
        return needed

    @contextmanager
    def each_block(self, blocks: Blocks, sums: Buffer) -> Iterator[tuple[Index, list[Index]]]:
        """Of the channels and their taps: its number and its origin. The first one starts the sums."""
        task, (depth, *taps) = self.task, blocks.extents
        for block in self.op.blocks:
            needed = self._needed(hints_in(block), arguments_of(block)[0], blocks.shape[:1], [depth])
        needed += self._needed(hints_in(block), arguments_of(block)[1], blocks.shape[1:], taps)
        if not (total := reduce(mul, needed)).is_known:
            is_idle = task.apply("equal", total.scalar, task.literal(0, "i64"))
            with task.when(is_idle), task.loop(sums.type.size, "vector") as place:
                task.store(task.literal(0, self.dtype), sums, place)
        stops = [each.index() for each in needed]
        with ExitStack() as loops:
            point = [loops.enter_context(task.loop(x, limit=y)) for x, y in zip(blocks.counts, stops)]
            yield flatten(point, blocks.counts), blocks.origin(point)

    @contextmanager
    def each_output(self, top: Index) -> Iterator[Index]:
        with self.task.loop(self.height, limit=Index(self.geometry.outputs) - top) as row:
            self.task.indices[self.output] = top + row
            yield row

    def outputs_from(self, top: Index) -> Scalar:
        return self.task.at_most(self.height, Index(self.geometry.outputs) - top)

    def table(self, shape: Sequence[int], entry: Callable[[Index], Index]) -> Buffer:
        """Places in some local. A loop for each axis takes the divisions out of the entry."""
        task, table = self.task, self.task.local("i64", prod(shape))
        with task.grid(shape) as point:
            task.store(task.evaluate(entry(flatten(point, shape))), table, flatten(point, shape))
        return table

    def pitch(self, length: int) -> int:
        """An odd number of whole vectors, so that neighbouring rows fall in different cache sets."""
        return (ceil_div(length, self.lanes) | 1) * self.lanes

    def finish(self, sums: Buffer, results: Blocks, origin: Sequence[Index]) -> None:
        """The epilogue, for one output's block of sums."""
        task, (images, *others), first = self.task, results.extents, flatten(origin[1:], results.shape[1:])
        length, images_left = prod(others), Index(self.geometry.images) - origin[0]
        with ExitStack() as loops:
            if images > 1 and self._is_one_run():
                step = loops.enter_context(task.loop(images * length, "vector", images_left * length))
                image, position = unflatten(step, (images, length))
            else:
                image = loops.enter_context(task.loop(images, limit=images_left))
                position = loops.enter_context(task.loop(length, "vector", results.left(origin, 1)))
            task.indices |= {self.image: origin[0] + image, self.position: first + position}
            task.bind(self.op.value, task.load(sums, image * length + position))
            task.copy_all(self._epilogue)

    def _is_one_run(self) -> bool:
        """Whether the epilogue finds each image's positions right behind the last one's, as in a filter."""
        run = Symbol(prod(shape := (self.geometry.images, self.geometry.positions)))
        point = dict(zip((self.image, self.position), unflatten(Index.of(run), shape)))
        ops = (each for op in self._epilogue for each in op.walk() if isinstance(each, Indexed))
        return all(index_in_full(op).substitute(point).stride(run) in (0, 1) for op in ops)
