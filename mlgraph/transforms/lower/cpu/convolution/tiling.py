"""Picks how a convolution is cut up, by trying the likely ways on a count of cycles.

The count knows a core that does two vector multiplies and two loads in a cycle. The copies' costs were fitted
to the layers of residual and mobile networks on a Zen 5.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import product
from math import prod
from typing import NamedTuple

from mlgraph.core.target import Target
from mlgraph.dialects.convolution import Geometry
from mlgraph.dialects.index import Index
from mlgraph.transforms.lower.cpu.convolution.patch import Blocks, Patch
from mlgraph.transforms.lower.cpu.tasks import ceil_div, task_count

WORKERS = 8  # that a kernel should keep busy. More tasks would each copy the same patch.
DEEPEST = 288  # channels times taps, of one patch
MOST_SUMS = 512  # of a task for each output, when they run along the lanes

READ_CYCLES = 6  # for a vector of an operand, which comes from far away
ROW_CYCLES, COPY_CYCLES = 0, 2  # for a row of a patch, and for each vector of it
LOOP_CYCLES = 20  # to start a loop or a routine
FOLD_CYCLES = 4  # to add up the lanes of a vector


class Tiling(NamedTuple):
    patch: Patch
    outputs: int  # of a task
    tile: tuple[int, int]  # of accumulators: outputs, by vectors of positions or by single ones
    sums_lanes: bool = False  # the lanes run along the taps, so the patch has the two in each other's roles
    passes: int = 1  # blocks of shifts that share one copy of the filter
    strays: int = 0  # the last few lanes, which are dot products and take no vector


def choose_tiling(geometry: Geometry, target: Target, item_size: int) -> Tiling:
    chooser = _Chooser(geometry, target, item_size)
    return min((*chooser.across_positions(), *chooser.along_taps()), key=lambda each: each[0])[1]


class _Chooser:
    def __init__(self, geometry: Geometry, target: Target, item_size: int) -> None:
        self.geometry, self.lanes = geometry, target.vector_bytes // item_size
        self.room = max(target.cache_bytes, 1 << 18) // 4 // item_size  # elements of each of a task's locals
        self.many_registers = target.vector_registers >= 32
        self.results = (geometry.images, *(each.positions for each in geometry.axes))
        self.terms = (geometry.channels, *(each.taps for each in geometry.axes))
        work = geometry.groups * geometry.outputs * prod(self.results) * geometry.depth
        self.workers = min(WORKERS, task_count(work // 4))

    def across_positions(self) -> Iterator[tuple[float, Tiling]]:
        axes = self.geometry.axes
        tiles = ((8, 3), (6, 4), (4, 6), (2, 8), (1, 8)) if self.many_registers else ((6, 2), (4, 3), (1, 8))
        for lanes in dict.fromkeys(
            Blocks.of(self.results, most) for most in (2048, 1024, 512, 256, 128, 32, 1)
        ):
            for unfolded in sorted({0, 1, len(axes)}):
                if not (patch := self._fitted(lanes, unfolded)):
                    continue
                yield from self._across(patch, tiles)

    def _across(self, patch: Patch, tiles: Sequence[tuple[int, int]]) -> Iterator[tuple[float, Tiling]]:
        outputs, depth, steps = self.geometry.outputs, self.geometry.depth, prod(patch.shifts.counts)
        strays = patch.width % self.lanes
        if not (4 * strays <= self.lanes < patch.width < 16 * self.lanes and self._suits_strays(patch)):
            strays = 0
        vectors, staging = ceil_div(patch.width - strays, self.lanes), self._staging(patch)
        staging += strays * patch.shifts.size * 2
        for height in self._heights(outputs, patch.width + self.lanes):
            cycles, tile = min((_tile_cycles(height, vectors, *each), each) for each in tiles)
            cycles = cycles * (depth + steps * 4) + steps * staging
            cycles += height * strays * (depth / self.lanes + steps * FOLD_CYCLES)
            # A task reads its part of the filter from afar, and may have to sort its sums.
            cycles += height * depth * READ_CYCLES / self.lanes
            cycles += 0 if patch.is_in_order else height * self._copying(patch.lanes.extents)
            tasks = prod(patch.lanes.counts) * ceil_div(outputs, height)
            yield self._time(cycles, tasks), Tiling(patch, height, _trimmed(height, vectors, *tile), strays=strays)

    def _suits_strays(self, patch: Patch) -> bool:
        """The filter is read where it lies, so no block of it may be shorter than a vector."""
        shifts = patch.shifts
        shortest = shifts.left([Index((n - 1) * extent) for n, extent in zip(shifts.counts, shifts.extents)])
        return self.geometry.outputs >= 16 and min(shifts.size, shortest.constant) >= 4 * self.lanes

    def along_taps(self) -> Iterator[tuple[float, Tiling]]:
        geometry, axes = self.geometry, [each.swapped for each in self.geometry.axes]
        tiles = ((4, 6), (1, 8)) if self.many_registers else ((3, 3), (1, 8))
        cuts = dict.fromkeys(Blocks.of(self.terms, most) for most in (2048, 1024, 512))
        for lanes, unfolded in product(cuts, sorted({0, 1, len(axes)})):
            patch = Patch(
                axes, lanes, Blocks.of(self.results, max(64, min(geometry.positions, 256))), unfolded
            )
            if patch.has_junk or not self._fits(patch, 2):
                continue
            shifts, vectors = patch.shifts, ceil_div(patch.width, self.lanes)
            blocks, staging = prod(shifts.counts), self._staging(patch)
            reading = vectors * READ_CYCLES + (0 if patch.images == 1 else self._copying(lanes.extents))
            most = min(blocks, max(1, MOST_SUMS * 9 // 8 // shifts.size)) if shifts.counts[0] == blocks else 1
            for height, parts in product(self._heights(geometry.outputs, patch.width), (1, 2, 4)):
                passes = ceil_div(blocks, min(blocks, parts * ceil_div(blocks, most)))
                cycles, tile = min((_dot_cycles(height, shifts.size, vectors, *each), each) for each in tiles)
                cycles = prod(lanes.counts) * (passes * (cycles + staging) + height * reading)
                tasks = ceil_div(blocks, passes) * ceil_div(geometry.outputs, height)
                tiling = Tiling(patch, height, _trimmed(height, shifts.size, *tile), True, passes)
                yield self._time(cycles + height * passes * shifts.size, tasks), tiling

    def _fitted(self, lanes: Blocks, unfolded: int) -> Patch | None:
        """With as many shifts as there is room for. One lane and one shift always fit."""
        most = DEEPEST
        while most:
            patch = Patch(self.geometry.axes, lanes, Blocks.of(self.terms, most), unfolded)
            if self._fits(patch):
                return patch
            most = patch.shifts.size // 2
        return None

    def _fits(self, patch: Patch, shares: int = 1) -> bool:
        box = patch.images * prod(patch.box) + sum(patch.margins(self.lanes))
        return max(patch.channels * patch.size, box) <= shares * self.room

    def _heights(self, outputs: int, width: int) -> set[int]:
        fitting = max(1, self.room * 5 // 4 // width)
        return {ceil_div(outputs, ceil_div(outputs, min(most, fitting))) for most in (256, 128, 64, 32, 16)}

    def _staging(self, patch: Patch) -> float:
        runs = patch.images * prod(patch.box[: patch.whole - 1])
        reading = runs * (
            LOOP_CYCLES + ceil_div(prod(patch.box[patch.whole - 1 :]), self.lanes) * READ_CYCLES
        )
        copying = 0 if patch.is_its_box else self._copying(patch.shape) + patch.copies[-1] * LOOP_CYCLES
        return patch.channels * (reading + copying) + prod(patch.rows) * ROW_CYCLES

    def _copying(self, shape: tuple[int, ...]) -> int:
        return prod(shape[:-1]) * (ROW_CYCLES + COPY_CYCLES * ceil_div(shape[-1], self.lanes))

    def _time(self, cycles: float, tasks: int) -> float:
        return (cycles + 10 * LOOP_CYCLES) * ceil_div(tasks * self.geometry.groups, self.workers)


def _trimmed(height: int, width: int, rows: int, columns: int) -> tuple[int, int]:
    return min(height, rows), min(width, columns)


def _step_cycles(rows: int, vectors: int) -> float:
    """An unaligned vector takes two loads, and a sum must wait four cycles for its last term."""
    loading = rows / 2 + vectors
    return max(rows * vectors / 2, loading, 4) + loading / 8


def _tile_cycles(height: int, width: int, rows: int, vectors: int) -> float:
    rows, vectors = _trimmed(height, width, rows, vectors)
    panels, rest = divmod(width, vectors)
    return ceil_div(height, rows) * (
        panels * _step_cycles(rows, vectors) + bool(rest) * _step_cycles(rows, rest)
    )


def _dot_cycles(height: int, width: int, vectors: int, rows: int, columns: int) -> float:
    rows, columns = _trimmed(height, width, rows, columns)
    one = vectors * _step_cycles(rows, columns) + rows * columns * FOLD_CYCLES + LOOP_CYCLES
    return ceil_div(height, rows) * ceil_div(width, columns) * one
