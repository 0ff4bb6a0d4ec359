"""Picks how a convolution is cut up, by trying the likely ways on a count of cycles.

The count knows a core that does two vector multiplies and two loads in a cycle. The costs of copying were
checked against the layers of ResNet-18 on a Zen 5.

The patch fixes the order of each sum, so the number of cores has no say in it. They only decide how many
outputs share a task, and with it one copy of the patch.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product
from math import prod
from typing import NamedTuple

from mlgraph.core.target import Target
from mlgraph.dialects.convolution import Geometry
from mlgraph.transforms.lower.cpu.convolution.patch import Blocks, Patch
from mlgraph.transforms.lower.cpu.tasks import ceil_div, task_count

USUAL_TASKS = 8  # that a patch is chosen for
DEEPEST = 288  # channels times taps, of one patch
WIDEST = 576  # sums of a task for each output, when the lanes run along the taps

READ_CYCLES = 6  # for a vector of an operand, which comes from far away
COPY_CYCLES = 2  # for a vector of a patch
LOOP_CYCLES = 20  # to start a loop or a routine
FOLD_CYCLES = 4  # to add up the lanes of a vector


class Tiling(NamedTuple):
    patch: Patch
    outputs: int  # of a task
    tile: tuple[int, int]  # of accumulators: outputs, by vectors of positions or by single ones
    tasks: int  # of each group
    cycles: float  # of a task
    strays: int = 0  # the last few lanes, which are dot products and take no vector
    sums_lanes: bool = False  # the lanes run along the taps, so the patch has the two in each other's roles
    passes: int = 1  # blocks of shifts that share one copy of the filter


def choose_tiling(geometry: Geometry, target: Target, item_size: int) -> Tiling:
    options = _Options(geometry, target, item_size)
    tilings = [*options.across_positions(), *options.along_taps()]
    most = task_count(geometry.groups * geometry.outputs * prod(options.results) * geometry.depth // 4)

    def time(tiling: Tiling, at_once: int) -> float:
        rounds = ceil_div(tiling.tasks * geometry.groups, min(at_once, most))
        return rounds * (tiling.cycles + 10 * LOOP_CYCLES)

    patch = min(tilings, key=lambda each: time(each, USUAL_TASKS)).patch
    return min((each for each in tilings if each.patch is patch), key=lambda x: time(x, 2 * target.cores))


class _Options:
    def __init__(self, geometry: Geometry, target: Target, item_size: int) -> None:
        self.geometry, self.lanes = geometry, target.vector_bytes // item_size
        self.room = max(target.cache_bytes, 1 << 18) // 4 // item_size  # elements of each of a task's locals
        self.many_registers = target.vector_registers >= 32
        self.results = (geometry.images, *(each.positions for each in geometry.axes))
        self.terms = (geometry.channels, *(each.taps for each in geometry.axes))
        self.unfoldings = sorted({0, 1, len(geometry.axes)})

    def across_positions(self) -> Iterator[Tiling]:
        cuts = dict.fromkeys(Blocks.of(self.results, most) for most in (2048, 1024, 512, 256, 128, 32, 1))
        for lanes, unfolded in product(cuts, self.unfoldings):
            if patch := self._deepest_patch(lanes, unfolded):
                yield from self._across(patch)

    def _across(self, patch: Patch) -> Iterator[Tiling]:
        tiles = ((8, 3), (6, 4), (4, 6), (2, 8), (1, 8)) if self.many_registers else ((6, 2), (4, 3), (1, 8))
        outputs, depth, steps = self.geometry.outputs, self.geometry.depth, prod(patch.shifts.counts)
        strays = self._strays(patch)
        vectors = ceil_div(patch.width - strays, self.lanes)
        staging = steps * (self._staging(patch) + strays * patch.shifts.size * COPY_CYCLES)
        # For each output, a task reads the filter from afar, and may have to sort the sums.
        each_output = depth * (READ_CYCLES + strays) / self.lanes + steps * strays * FOLD_CYCLES
        each_output += 0 if patch.is_in_order else self._copying(patch.lanes.extents)
        for height in self._heights(patch.width + self.lanes):
            cycles, tile = min((_tile_cycles(height, vectors, *each), each) for each in tiles)
            cycles = cycles * (depth + 4 * steps) + staging + height * each_output
            tasks = prod(patch.lanes.counts) * ceil_div(outputs, height)
            yield Tiling(patch, height, _trimmed(height, vectors, *tile), tasks, cycles, strays)

    def _strays(self, patch: Patch) -> int:
        """A 7 x 7 image is three vectors and one lane. No block of the filter may be shorter than a vector."""
        strays = patch.width % self.lanes
        is_few = 4 * strays <= self.lanes < patch.width < 16 * self.lanes
        is_worthwhile = self.geometry.outputs >= 16 and patch.shifts.smallest >= 4 * self.lanes
        return strays if is_few and is_worthwhile else 0

    def along_taps(self) -> Iterator[Tiling]:
        axes = [each.swapped for each in self.geometry.axes]
        shifts = Blocks.of(self.results, max(64, min(self.geometry.positions, 256)))
        cuts = dict.fromkeys(Blocks.of(self.terms, most) for most in (2048, 1024, 512))
        for lanes, unfolded in product(cuts, self.unfoldings):
            patch = Patch(axes, lanes, shifts, unfolded)
            if not patch.has_junk and self._fits(patch, 2):
                yield from self._along(patch)

    def _along(self, patch: Patch) -> Iterator[Tiling]:
        tiles = ((4, 6), (1, 8)) if self.many_registers else ((3, 3), (1, 8))
        columns, vectors = patch.shifts.size, ceil_div(patch.width, self.lanes)
        blocks, staging = prod(patch.shifts.counts), self._staging(patch)
        reading = vectors * READ_CYCLES + (0 if patch.images == 1 else self._copying(patch.lanes.extents))
        fewest = ceil_div(blocks, max(1, WIDEST // columns)) if patch.shifts.counts[0] == blocks else blocks
        for height, parts in product(self._heights(patch.width), (1, 2, 4)):
            passes = ceil_div(blocks, parts * fewest)
            cycles, tile = min((_dot_cycles(height, columns, vectors, *each), each) for each in tiles)
            cycles = prod(patch.lanes.counts) * (passes * (cycles + staging) + height * reading)
            tasks = ceil_div(blocks, passes) * ceil_div(self.geometry.outputs, height)
            tile = _trimmed(height, columns, *tile)
            yield Tiling(patch, height, tile, tasks, cycles + height * passes * columns, 0, True, passes)

    def _deepest_patch(self, lanes: Blocks, unfolded: int) -> Patch | None:
        """One lane and one shift always fit."""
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

    def _heights(self, width: int) -> list[int]:
        outputs, fitting = self.geometry.outputs, max(1, self.room * 5 // 4 // width)
        return sorted({ceil_div(outputs, ceil_div(outputs, min(n, fitting))) for n in (256, 128, 64, 32, 16)})

    def _staging(self, patch: Patch) -> float:
        runs, length = patch.images * prod(patch.box[: patch.whole - 1]), prod(patch.box[patch.whole - 1 :])
        reading = runs * (LOOP_CYCLES + ceil_div(length, self.lanes) * READ_CYCLES)
        copying = 0 if patch.is_its_box else self._copying(patch.shape) + patch.copies[-1] * LOOP_CYCLES
        return patch.channels * (reading + copying)

    def _copying(self, shape: tuple[int, ...]) -> int:
        return prod(shape[:-1]) * ceil_div(shape[-1], self.lanes) * COPY_CYCLES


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
