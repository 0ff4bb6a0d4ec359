"""The patch's lanes are the taps, and its shifts the positions. The filter is a patch with the same lanes.

With many outputs, the filter's patch is transposed, and the vectors run across the outputs. With few, as in a
depthwise layer, they run along the taps, and their lanes are added up at the end.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from mlgraph.dialects.base import arguments_of
from mlgraph.dialects.convolution import Axis
from mlgraph.dialects.index import Index
from mlgraph.dialects.kernel import KernelOp
from mlgraph.dialects.types import Scalar
from mlgraph.transforms.lower.cpu.convolution.patch import Blocks, Patch
from mlgraph.transforms.lower.cpu.convolution.routines import Rows
from mlgraph.transforms.lower.cpu.convolution.schedule import Schedule
from mlgraph.transforms.lower.cpu.convolution.staging import Stager
from mlgraph.transforms.lower.cpu.convolution.tiling import Tiling
from mlgraph.transforms.lower.cpu.tasks import ceil_div


class ByTaps(Schedule):
    def __init__(self, kernel: KernelOp, tiling: Tiling) -> None:
        super().__init__(kernel, tiling)
        patch, block = self.patch, self.op.block
        self._input = Stager(self.routines, patch, block, arguments_of(block)[0], self.image)
        self._shifted = Rows(self._input.local, self.table(patch.shifts.extents, patch.shift))
        images = min(self.geometry.images, tiling.passes * patch.channels)
        self._results = Blocks(patch.shifts.shape, (images, *patch.shifts.extents[1:]))

    def write(self) -> None:
        if self.tiling.vectors == "taps":
            self._write_dot_products()
        else:
            self._write_across_outputs()

    def _write_dot_products(self) -> None:
        task, count = self.task, self.patch.shifts.size
        stager, width = self._filter_stager(self.height), self.tiling.passes * count
        filter_ = Rows(stager.local, self.table([self.height], lambda row: row * self.patch.width))
        sums = task.local(self.dtype, self.height * width)
        with self.tasks(self._results) as (top, origin):
            with self.each_block(self.patch.lanes, sums) as (step, terms):
                stager.fill(terms, self._at_output(top))
                with self._each_pass(terms, origin) as (number, positions):
                    sizes = self.outputs_from(top), positions, self._depth(terms)
                    part = Rows(task.address(sums, number * count), width)
                    self.routines.correlate(self.tiling.tile, sizes, filter_, self._shifted, part, step)
            with self.each_output(top) as row:
                self.finish(task.address(sums, row * width), self._results, origin)

    def _write_across_outputs(self) -> None:
        task, patch, tile, pitch = self.task, self.patch, self.tiling.tile, self.pitch(self.height)
        stager = self._filter_stager(self.lanes)
        transposed = task.local(self.dtype, self.pitch(patch.width) * pitch)
        filter_ = Rows(transposed, self.table([patch.width], lambda row: row * pitch))
        each_pass = ceil_div(patch.shifts.size, tile[0]) * tile[0] * pitch
        sums = task.local(self.dtype, self.tiling.passes * each_pass)
        with self.tasks(self._results) as (top, origin):
            with self.each_block(patch.lanes, sums) as (step, terms):
                with self._each_vector(top) as first:
                    stager.fill(terms, self._at_output(top + first))
                    target = Rows(task.address(transposed, first), pitch)
                    outputs = task.at_most(self.lanes, Index(self.geometry.outputs) - top - first)
                    self.routines.transpose(target, Rows(stager.local, patch.width), outputs, patch.width)
                with self._each_pass(terms, origin) as (number, positions):
                    sizes = positions, self.height // self.lanes, self._depth(terms)
                    own = Rows(task.address(sums, number * each_pass), pitch)
                    self.routines.convolve(tile, sizes, self._shifted, filter_, own, step)
            with self._each_vector(top) as first:
                self._finish_columns(Rows(task.address(sums, first), pitch), each_pass, top + first, origin)

    def _finish_columns(self, sums: Rows, each_pass: int, first: Index, origin: Sequence[Index]) -> None:
        """The epilogue for one vector of outputs, whose sums it first transposes back."""
        task, lanes, count = self.task, self.lanes, self.patch.shifts.size
        width = self.pitch(self.tiling.passes * count + lanes)
        rows = task.local(self.dtype, lanes * width)
        with task.loop(self.tiling.passes) as number:
            source = Rows(task.address(sums.elements, number * each_pass), sums.starts)
            self.routines.transpose(Rows(task.address(rows, number * count), width), source, count, lanes)
        with task.loop(lanes, limit=Index(self.geometry.outputs) - first) as row:
            task.indices[self.output] = first + row
            self.finish(task.address(rows, row * width), self._results, origin)

    @contextmanager
    def _each_vector(self, top: Index) -> Iterator[Index]:
        """Of the task's outputs. Gives the first one's place among them."""
        left = Index(ceil_div(self.geometry.outputs, self.lanes)) - top // self.lanes
        with self.task.loop(self.height // self.lanes, limit=left) as number:
            yield number * self.lanes

    def _filter_stager(self, outputs: int) -> Stager:
        """Its patch has an output for each channel, and no taps of its own."""
        axes, block = [Axis(each.taps, each.taps, 1) for each in self.geometry.axes], self.op.blocks[1]
        shifts = Blocks((self.geometry.outputs, *(1 for _ in axes)), (outputs, *(1 for _ in axes)))
        patch = Patch(axes, self.patch.lanes, shifts, 0)
        return Stager(self.routines, patch, block, arguments_of(block)[0], self.output)

    def _at_output(self, output: Index) -> list[Index]:
        return [output, *(Index() for _ in self.geometry.axes)]

    @contextmanager
    def _each_pass(self, terms: Sequence[Index], origin: Sequence[Index]) -> Iterator[tuple[Index, Scalar]]:
        """Stages a block of the task's positions, and gives its number and its size."""
        shifts = self.patch.shifts
        left = Index(shifts.counts[0]) - origin[0] // shifts.extents[0]
        with self.task.loop(self.tiling.passes, limit=left) as number:
            start = [origin[0] + number * shifts.extents[0], *origin[1:]]
            self._input.fill(terms, start)
            yield number, self.task.at_most(shifts.size, shifts.left(start))

    def _depth(self, terms: Sequence[Index]) -> int | Scalar:
        """Where the lanes are out of order, what a last block lacks is zeros among them."""
        patch = self.patch
        return self.task.at_most(patch.width, patch.lanes.left(terms)) if patch.is_in_order else patch.width
