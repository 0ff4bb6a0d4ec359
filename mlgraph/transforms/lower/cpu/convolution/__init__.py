"""The schedule for convolutions, which unfolds nothing outside the cache.

A task owns a block of the result, which it keeps in a local. For each block of the channels and taps it
stages a patch of the input, with any fused work and the padding, and calls a register-tiled routine of the
prelude on it. The rest of the kernel then reads the block. There are two ways to use the vector lanes:

- Across positions, as a layer and its input's gradient do. Each tap of the filter is broadcast.
- Along the taps, as the filter's gradient does, whose "filter" is a whole image and whose result is a few
  positions. Both operands are patches, and the lanes are added up at the end.

Either way the vectors follow the rows of the images as they lie, so no layer needs another layout.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from math import prod

from mlgraph.core.elements import item_size
from mlgraph.core.target import Target
from mlgraph.dialects.base import arguments_of, ops_of
from mlgraph.dialects.convolution import Axis
from mlgraph.dialects.index import Index, Symbol, flatten
from mlgraph.dialects.kernel import AddressOp, ConvolveOp, KernelOp, LoadOp, RoutineOp, work_in, yielded
from mlgraph.dialects.types import Buffer, Scalar
from mlgraph.transforms.lower.cpu.convolution.patch import Blocks, Patch
from mlgraph.transforms.lower.cpu.convolution.staging import Stager, copy_rows, grid
from mlgraph.transforms.lower.cpu.convolution.tiling import choose_tiling
from mlgraph.transforms.lower.cpu.tasks import Task, ceil_div, task_count


def lower_convolution(kernel: KernelOp, target: Target) -> None:
    schedule = _Schedule(kernel, target)
    if schedule.tiling.sums_lanes:
        schedule.write_along_taps()
    else:
        schedule.write_across_positions()
    schedule.task.finish("convolution")


class _Schedule:
    def __init__(self, kernel: KernelOp, target: Target) -> None:
        ops = ops_of(kernel.block)
        self.op = next(op for op in ops if isinstance(op, ConvolveOp))
        self.before, self.epilogue = ops[: ops.index(self.op)], ops[ops.index(self.op) + 1 :]
        self.image, self.group, self.output, self.position = kernel.domain
        self.geometry, self.dtype = self.op.geometry, self.op.value.type.dtype
        self.lanes = target.vector_bytes // item_size(self.dtype)
        self.tiling = choose_tiling(self.geometry, target, item_size(self.dtype))
        self.task, self.patch, self.height = Task(kernel), self.tiling.patch, self.tiling.outputs

    def write_across_positions(self) -> None:
        task, patch, (rows, vectors) = self.task, self.patch, self.tiling.tile
        panels, rest = divmod(ceil_div(patch.width - self.tiling.strays, self.lanes), vectors)
        width = ceil_div(patch.width, self.lanes) * self.lanes
        sums = task.local(self.dtype, ceil_div(self.height, rows) * rows * width + self.lanes)
        stager = Stager(task, patch, self.op.blocks[0], (self.image, self.op.blocks[0].args[0]), self.lanes)
        shifts, in_order = self._shift_table(), self._sorter()
        with self._tasks(patch.lanes) as (top, origin):
            with self._each_block(patch.shifts) as (step, terms):
                stager.fill(origin, terms)
                filter_, pitch = self._filter(top, terms)
                depth = task.at_most(patch.shifts.size, patch.shifts.left(terms))
                for first, count, each in ((0, panels, vectors), (panels * vectors, bool(rest), rest)):
                    for panel in self._if_any(count):
                        start = (panel * each + first) * self.lanes
                        arguments = [
                            self._rows_from(top),
                            depth,
                            filter_,
                            pitch,
                            self._at(stager.local, start),
                        ]
                        arguments += shifts, self._at(sums, start), Index(width), step
                        self._call("convolve", (rows, each), arguments)
                if strays := self.tiling.strays:
                    first = patch.width - strays
                    arguments = [self._rows_from(top), Index(strays), depth, filter_, pitch]
                    arguments += *self._columns(stager.local, shifts, first), self._at(sums, Index(first))
                    self._call("correlate", (4, strays), [*arguments, Index(width), step])
            with task.loop(self.height, limit=Index(self.geometry.outputs) - top) as row:
                task.indices[self.output] = top + row
                results = self._at(sums, row * width)
                if in_order:
                    copy_rows(task, self.lanes, in_order[0], results, in_order[1], patch.lanes.extents[-1])
                self._finish(in_order[0] if in_order else results, patch.lanes, origin, patch.images)

    def write_along_taps(self) -> None:
        task, patch, passes, (rows, columns) = self.task, self.patch, self.tiling.passes, self.tiling.tile
        # The filter is a patch too, with the same lanes and with an output for each channel.
        taps = [Axis(each.taps, each.taps, 1) for each in self.geometry.axes]
        ones = (1,) * len(taps)
        filter_patch = Patch(
            taps, patch.lanes, Blocks((self.geometry.outputs, *ones), (self.height, *ones)), 0
        )
        first, second = self.op.blocks
        stager = Stager(task, patch, first, (first.args[0], self.image), self.lanes)
        filter_ = Stager(task, filter_patch, second, (second.args[0], self.output), self.lanes)
        width = passes * patch.shifts.size
        sums, shifts = task.local(self.dtype, self.height * width), self._shift_table()
        images = min(self.geometry.images, passes * patch.channels)
        results = Blocks(patch.shifts.shape, (images, *patch.shifts.extents[1:]))
        with self._tasks(results) as (top, origin):
            with self._each_block(patch.lanes) as (step, terms):
                filter_.fill(terms, [top, *(Index() for _ in taps)])
                # Where the lanes are out of order, what a last block lacks is zeros among them.
                length = task.at_most(
                    patch.width, patch.lanes.left(terms) if patch.is_in_order else Index(patch.width)
                )
                with task.loop(
                    passes, limit=Index(patch.shifts.counts[0]) - origin[0] // patch.channels
                ) as number:
                    start = [origin[0] + number * patch.channels, *origin[1:]]
                    stager.fill(terms, start)
                    arguments = [
                        self._rows_from(top),
                        task.at_most(patch.shifts.size, patch.shifts.left(start)),
                    ]
                    arguments += length, filter_.local, Index(filter_patch.size), stager.local, shifts
                    arguments += self._at(sums, number * patch.shifts.size), Index(width), step
                    self._call("correlate", (rows, columns), arguments)
            with task.loop(self.height, limit=Index(self.geometry.outputs) - top) as row:
                task.indices[self.output] = top + row
                self._finish(self._at(sums, row * width), results, origin, images)

    @contextmanager
    def _tasks(self, results: Blocks) -> Iterator[tuple[Index, list[Index]]]:
        """The first output and the origin of each block of the result. Small ones share a task."""
        task, geometry = self.task, self.geometry
        counts = (
            results.counts[0],
            geometry.groups,
            *results.counts[1:],
            ceil_div(geometry.outputs, self.height),
        )
        work = geometry.groups * geometry.outputs * prod(results.shape) * (geometry.depth + self.lanes)
        share = ceil_div(prod(counts), task_count(work))
        dimensions = list(map(Symbol, counts))
        with task.share(task.numbered(ceil_div(prod(counts), share))[0], share, dimensions) as point:
            image, task.indices[self.group], *blocks, part = point.values()
            task.copy_all(self.before)
            yield (
                part * self.height,
                [each * extent for each, extent in zip([image, *blocks], results.extents)],
            )

    @contextmanager
    def _each_block(self, blocks: Blocks) -> Iterator[tuple[Index, list[Index]]]:
        """Its number and its origin."""
        with grid(self.task, blocks.counts) as point:
            yield (
                flatten(point, blocks.counts),
                [each * extent for each, extent in zip(point, blocks.extents)],
            )

    def _if_any(self, count: int) -> Iterator[Index]:
        if count:
            with self.task.loop(count) as number:
                yield number

    def _shift_table(self) -> Buffer:
        task, extents = self.task, self.patch.shifts.extents
        table = task.local("i64", prod(extents))
        with grid(task, extents) as point:
            task.store(
                task.evaluate(self.patch.shift(flatten(point, extents))), table, flatten(point, extents)
            )
        return table

    def _columns(self, patch: Buffer, shifts: Buffer, first: int) -> tuple[Buffer, Buffer]:
        """All that each lane from the first on is multiplied by, as one run, and where each run starts."""
        task, count, depth = self.task, self.patch.width - first, self.patch.shifts.size
        runs, starts = task.local(self.dtype, count * depth), task.local("i64", count)
        with task.loop(count) as lane:
            task.store(task.evaluate(lane * depth), starts, lane)
            with task.loop(depth) as term:
                shift = task.as_index(task.load(shifts, term), patch.type.size)
                task.store(task.load(patch, shift + lane + first), runs, lane * depth + term)
        return runs, starts

    def _sorter(self) -> tuple[Buffer, Buffer] | None:
        """A local for one output's sums in row-major order, and where each row starts in the lanes."""
        if self.patch.is_in_order:
            return None
        task, rows = self.task, self.patch.lanes.extents[:-1]
        starts = task.local("i64", prod(rows))
        with grid(task, rows) as row:
            task.store(
                task.evaluate(self.patch.lane(row[0], [*row[1:], Index()])), starts, flatten(row, rows)
            )
        return task.local(self.dtype, self.patch.lanes.size + self.lanes), starts

    def _filter(self, top: Index, terms: Sequence[Index]) -> tuple[Buffer, Index]:
        """A block of the filter in memory, and the distance between its rows."""
        task, block, blocks, taps = self.task, self.op.blocks[1], self.patch.shifts, self.geometry.taps
        (channel, tap), load = arguments_of(block), yielded(block)[0].owner
        first = {self.output: top, channel: terms[0], tap: flatten(terms[1:], blocks.shape[1:])}
        if isinstance(load, LoadOp) and work_in(block) == [load]:
            steps = [load.index.stride(each) for each in (channel, tap)]
            is_one_run = steps == [taps * (channel.type.size > 1), int(taps > 1)]
            if is_one_run and (pitch := load.index.stride(self.output)) is not None:
                return self._at(task.values[load.buffer], load.index.substitute(task.indices | first)), Index(
                    pitch
                )
        copy, length = task.local(self.dtype, self.height * blocks.size), prod(blocks.extents[1:])
        with (
            task.loop(self.height, limit=Index(self.geometry.outputs) - top) as row,
            task.loop(blocks.extents[0], limit=Index(self.geometry.channels) - terms[0]) as number,
            task.loop(length, "vector", blocks.left(terms, 1)) as step,
        ):
            for (variable, start), offset in zip(first.items(), (row, number, step)):
                task.indices[variable] = start + offset
            task.copy_all(work_in(block))
            task.store(task.values[yielded(block)[0]], copy, row * blocks.size + number * length + step)
        return copy, Index(blocks.size)

    def _finish(self, sums: Buffer, results: Blocks, origin: Sequence[Index], images: int) -> None:
        """The epilogue, for one output's block of sums."""
        task, length = self.task, prod(results.extents[1:])
        with (
            task.loop(images, limit=Index(self.geometry.images) - origin[0]) as image,
            task.loop(length, "vector", results.left(origin, 1)) as step,
        ):
            task.indices[self.image] = origin[0] + image
            task.indices[self.position] = flatten(origin[1:], results.shape[1:]) + step
            task.bind(self.op.value, task.load(sums, image * length + step))
            task.copy_all(self.epilogue)

    def _rows_from(self, top: Index) -> Scalar:
        return self.task.at_most(self.height, Index(self.geometry.outputs) - top)

    def _at(self, buffer: Buffer, index: Index) -> Buffer:
        return self.task.add(AddressOp(buffer, index))

    def _call(self, routine: str, tile: tuple[int, int], arguments: Sequence[object]) -> None:
        name = f"{routine}_{self.dtype}_{tile[0]}x{tile[1]}x{self.lanes}"
        instance = f"MLG_{routine.upper()}({name}, {self.dtype}, {tile[0]}, {tile[1]}, {self.lanes})"
        values = [self.task.evaluate(each) if isinstance(each, Index) else each for each in arguments]
        self.task.insert(RoutineOp(name, values, (), instance))
