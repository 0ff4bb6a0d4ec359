"""The vectors run across positions, and each tap of the filter is broadcast to them."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from mlgraph.dialects.base import arguments_of
from mlgraph.dialects.index import Index, flatten, unflatten
from mlgraph.dialects.kernel import LoadOp, work_in, yielded
from mlgraph.dialects.types import Buffer
from mlgraph.transforms.lower.cpu.convolution.routines import Rows
from mlgraph.transforms.lower.cpu.convolution.schedule import Schedule
from mlgraph.transforms.lower.cpu.convolution.staging import Stager
from mlgraph.transforms.lower.cpu.tasks import ceil_div


class ByPositions(Schedule):
    def write(self) -> None:
        task, patch, tile, strays = self.task, self.patch, self.tiling.tile, self.tiling.strays
        vectors, width = ceil_div(patch.width - strays, self.lanes), self.pitch(patch.width)
        sums = task.local(self.dtype, ceil_div(self.height, tile[0]) * tile[0] * width + self.lanes)
        stager = Stager(self.routines, patch, self.op.block, self.image, arguments_of(self.op.block)[0])
        shifted = Rows(stager.local, self.table(patch.shifts.extents, patch.shift))
        pitch = self._pitch_in_place()
        filter_starts = self.table([self.height], lambda row: row * (pitch or patch.shifts.size))
        row_starts = None if patch.is_in_order else self._row_starts()
        with self.tasks(patch.lanes) as (top, origin):
            with self.each_block(patch.shifts, sums) as (step, terms):
                stager.fill(origin, terms)
                filter_ = Rows(self._filter(top, terms, is_in_place=bool(pitch)), filter_starts)
                outputs = self.outputs_from(top)
                depth = task.at_most(patch.shifts.size, patch.shifts.left(terms))
                sizes = outputs, vectors, depth
                self.routines.convolve(tile, sizes, filter_, shifted, Rows(sums, width), step)
                if strays:
                    rest = Rows(task.address(sums, Index(vectors * self.lanes)), width)
                    sizes = outputs, strays, depth
                    self.routines.correlate((4, strays), sizes, filter_, self._strays(shifted), rest, step)
            with self.each_output(top) as row:
                results = task.address(sums, row * width)
                results = self._in_order(Rows(results, row_starts)) if row_starts else results
                self.finish(results, patch.lanes, origin)

    def _pitch_in_place(self) -> int | None:
        """Of the filter's rows, if each is one run of memory as it stands."""
        block, taps = self.op.blocks[1], self.geometry.taps
        (channel, tap), load = arguments_of(block), yielded(block)[0].owner
        if not isinstance(load, LoadOp) or work_in(block) != [load]:
            return None
        steps = load.index.stride(channel), load.index.stride(tap)
        if steps != (taps * (channel.type.size > 1), int(taps > 1)):
            return None
        return load.index.stride(self.output) if self.geometry.outputs > 1 else self.geometry.depth

    def _filter(self, top: Index, terms: Sequence[Index], is_in_place: bool) -> Buffer:
        task, block, blocks = self.task, self.op.blocks[1], self.patch.shifts
        (channel, tap), element = arguments_of(block), yielded(block)[0]
        first = {self.output: top, channel: terms[0], tap: flatten(terms[1:], blocks.shape[1:])}
        if is_in_place and isinstance(load := element.owner, LoadOp):
            return task.address(task.values[load.buffer], load.index.substitute(task.indices | first))
        copy, length = task.local(self.dtype, self.height * blocks.size), prod(blocks.extents[1:])
        with (
            self.each_output(top) as row,
            task.loop(blocks.extents[0], limit=Index(self.geometry.channels) - terms[0]) as number,
            task.loop(length, "vector", blocks.left(terms, 1)) as step,
        ):
            task.indices |= {channel: first[channel] + number, tap: first[tap] + step}
            task.copy_all(work_in(block))
            task.store(task.values[element], copy, row * blocks.size + number * length + step)
        return copy

    def _strays(self, shifted: Rows) -> Rows:
        """For each of the last lanes, all that it is multiplied by as one run."""
        task, count, depth = self.task, self.tiling.strays, self.patch.shifts.size
        assert not isinstance(shifted.starts, int)
        runs = task.local(self.dtype, count * depth)
        with task.grid([count, depth]) as (lane, term):
            shift = task.as_index(task.load(shifted.starts, term), shifted.elements.type.size)
            element = task.load(shifted.elements, shift + lane + (self.patch.width - count))
            task.store(element, runs, lane * depth + term)
        return Rows(runs, self.table([count], lambda lane: lane * depth))

    def _row_starts(self) -> Buffer:
        """Where the rows of the result's block lie among the lanes."""
        rows = self.patch.lanes.extents[:-1]

        def start(number: Index) -> Index:
            image, *point = unflatten(number, rows)
            return self.patch.lane(image, [*point, Index()])

        return self.table(rows, start)

    def _in_order(self, sums: Rows) -> Buffer:
        local = self.task.local(self.dtype, self.patch.lanes.size + self.lanes)
        length = self.patch.lanes.extents[-1]
        self.routines.copy_rows(local, sums, length, 1, (Index(), length))
        return local
