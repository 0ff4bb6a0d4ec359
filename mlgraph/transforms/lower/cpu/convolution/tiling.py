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
from typing import Literal, NamedTuple

from mlgraph.core.elements import item_size
from mlgraph.core.target import Target
from mlgraph.dialects.convolution import Geometry
from mlgraph.transforms.lower.cpu.convolution.patch import Blocks, Patch
from mlgraph.transforms.lower.cpu.tasks import ceil_div, task_count

USUAL_CORES = 4  # that a patch is chosen for
STRAGGLING = 0.5  # of a task
DEEPEST = 288  # channels times taps, of one patch
PASS, WIDEST = 72, 576  # positions of a patch by taps, and of all that share a copy of the filter

READ_CYCLES = 8  # for a vector of an operand, which comes from far away
COPY_CYCLES = 1.5  # for a vector of a patch
TRANSPOSE_CYCLES = 4  # likewise
LOOP_CYCLES = 10  # to start a loop or a routine
FOLD_CYCLES = 4  # to add up the lanes of a vector


class Tiling(NamedTuple):
    vectors: Literal["positions", "taps", "outputs"]  # what they run across
    lanes: int
    patch: Patch
    outputs: int  # of a task
    tile: tuple[int, int]  # the rows and columns of the accumulators
    tasks: int  # of each group
    cycles: float  # of a task
    strays: int = 0  # the last few positions, which are dot products and take no vector
    passes: int = 1  # blocks of positions that share one copy of the filter


def choose_tiling(geometry: Geometry, target: Target, dtype: str) -> Tiling:
    options = _Options(geometry, target, item_size(dtype))
    tilings = [*options.by_positions(), *options.by_taps()]
    most = task_count(geometry.groups * geometry.outputs * prod(options.results) * geometry.depth // 4)

    def time(tiling: Tiling, cores: int) -> float:
        """Cores run at different speeds, so one finishes alone, and fewer tasks make that longer."""
        rounds = ceil_div(tiling.tasks * geometry.groups, cores := min(cores, most)) + STRAGGLING * (
            cores > 1
        )
        return rounds * (tiling.cycles + 10 * LOOP_CYCLES)

    usual = min(tilings, key=lambda each: time(each, USUAL_CORES))
    alike = (each for each in tilings if each.patch is usual.patch and each.vectors == usual.vectors)
    return min(alike, key=lambda each: time(each, target.cores))


class _Options:
    def __init__(self, geometry: Geometry, target: Target, size: int) -> None:
        self.geometry, self.lanes = geometry, target.vector_bytes // size
        cache = min(max(target.cache_bytes, 1 << 18), 1 << 20)  # the locals must also fit a thread's stack
        self.room = cache // 4 // size  # elements of each of a task's locals
        self.many_registers = target.vector_registers >= 32
        self.results = (geometry.images, *(each.positions for each in geometry.axes))
        self.terms = (geometry.channels, *(each.taps for each in geometry.axes))
        self.unfoldings = sorted({0, 1, len(geometry.axes)})

    def by_positions(self) -> Iterator[Tiling]:
        cuts = dict.fromkeys(Blocks.of(self.results, most) for most in (2048, 1024, 512, 256, 128, 32, 1))
        for lanes, unfolded in product(cuts, self.unfoldings):
            if patch := self._deepest_patch(lanes, unfolded):
                yield from self._across_positions(patch)

    def _across_positions(self, patch: Patch) -> Iterator[Tiling]:
        outputs, depth, steps = self.geometry.outputs, self.geometry.depth, prod(patch.shifts.counts)
        strays = self._strays(patch)
        vectors = ceil_div(patch.width - strays, self.lanes)
        staging = steps * (self._staging(patch) + strays * patch.shifts.size * COPY_CYCLES)
        # For each output, a task reads the filter from afar, and may have to sort the sums.
        each_output = depth * (READ_CYCLES + strays) / self.lanes + steps * strays * FOLD_CYCLES
        each_output += depth * READ_CYCLES / self.lanes * (self.geometry.taps > self.geometry.positions)
        each_output += 0 if patch.is_in_order else self._copying(patch.lanes.extents)
        for height in self._heights(patch.width + self.lanes):
            cycles, tile = self._product(height, vectors)
            cycles = cycles * (depth + 4 * steps) + staging + height * each_output
            tasks = prod(patch.lanes.counts) * ceil_div(outputs, height)
            yield Tiling("positions", self.lanes, patch, height, tile, tasks, cycles, strays)

    def _strays(self, patch: Patch) -> int:
        """A 7 x 7 image is three vectors and one lane. No block of the filter may be too short to load."""
        strays = patch.width % self.lanes
        is_few = 4 * strays <= self.lanes < patch.width < 16 * self.lanes
        is_worthwhile = self.geometry.outputs >= 16 and patch.shifts.smallest >= 4 * self.lanes
        return strays if is_few and is_worthwhile else 0

    def by_taps(self) -> Iterator[Tiling]:
        axes = [each.swapped for each in self.geometry.axes]
        shifts = Blocks.of(self.results, max(PASS, min(self.geometry.positions, 256)))
        cuts = dict.fromkeys(Blocks.of(self.terms, most) for most in (2048, 1024, 512, 256))
        for lanes, unfolded in product(cuts, self.unfoldings):
            patch = Patch(axes, lanes, shifts, unfolded)
            if not patch.has_junk and self._fits(patch, 2):
                yield from self._along_taps(patch)
                yield from self._across_outputs(patch)

    def _along_taps(self, patch: Patch) -> Iterator[Tiling]:
        tiles = ((4, 6), (1, 8)) if self.many_registers else ((3, 3), (1, 8))
        columns, vectors = patch.shifts.size, ceil_div(patch.width, self.lanes)
        for height in self._heights(patch.width):
            cycles, tile = min((_dot_cycles(height, columns, vectors, *each), each) for each in tiles)
            tiling = Tiling("taps", self.lanes, patch, height, _trimmed(height, columns, *tile), 0, cycles)
            yield from self._in_passes(tiling, 0)

    def _across_outputs(self, patch: Patch) -> Iterator[Tiling]:
        heights = {
            ceil_div(each, self.lanes) * self.lanes for each in self._heights(max(patch.width, WIDEST))
        }
        for height in sorted(heights) if self.geometry.outputs >= self.lanes else ():
            cycles, tile = self._product(patch.shifts.size, height // self.lanes)
            tiling = Tiling("outputs", self.lanes, patch, height, tile, 0, cycles * (patch.width + 4))
            yield from self._in_passes(tiling, TRANSPOSE_CYCLES)

    def _in_passes(self, one_pass: Tiling, transposing: int) -> Iterator[Tiling]:
        patch, height = one_pass.patch, one_pass.outputs
        columns, blocks = patch.shifts.size, prod(patch.shifts.counts)
        reading = ceil_div(patch.width, self.lanes) * (READ_CYCLES + transposing) + patch.images * LOOP_CYCLES
        filling = reading + (0 if patch.is_in_order else self._copying(patch.lanes.extents))
        fewest = ceil_div(blocks, max(1, WIDEST // columns)) if patch.shifts.counts[0] == blocks else blocks
        each_pass = one_pass.cycles + self._staging(patch)
        for passes in sorted({ceil_div(blocks, parts * fewest) for parts in (1, 2, 4)}):
            cycles = (
                prod(patch.lanes.counts) * (passes * each_pass + height * filling) + height * passes * columns
            )
            tasks = ceil_div(blocks, passes) * ceil_div(self.geometry.outputs, height)
            yield one_pass._replace(tasks=tasks, cycles=cycles, passes=passes)

    def _product(self, rows: int, vectors: int) -> tuple[float, tuple[int, int]]:
        """The cycles for each term of a product, with the best tile."""
        tiles = ((8, 3), (6, 4), (4, 6), (2, 8), (1, 8)) if self.many_registers else ((6, 2), (4, 3), (1, 8))
        return min((_tile_cycles(rows, vectors, *each), _trimmed(rows, vectors, *each)) for each in tiles)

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

    def _copying(self, shape: tuple[int, ...]) -> float:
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
