"""A warp's products on tensor cores: where the fragments lie, and the loops over them that schedules share.

One `mma` adds the product of 16 rows by 8 columns, over a depth of 32 bytes. Each matrix is cut into
blocks of 8 lines by 4 words, and a register holds one block: lane `4 g + t` has word `t` of line `g`.

    left (rows by depth)    right (columns by depth)    sums (rows by columns; a word is a pair of f32)
         0  2                       0  1                       0 1
         1  3                                                  2 3

That is also how `load_matrices` deals out a block, so one of those loads a left fragment or two right ones.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from mlgraph.core.elements import item_size
from mlgraph.core.target import TENSOR_CORES
from mlgraph.dialects.gpu import PER_REGISTER, VECTOR_BYTES, WARP, LoadMatricesOp, MmaOp, RoundOp
from mlgraph.dialects.index import Index
from mlgraph.dialects.module import Options
from mlgraph.dialects.types import Buffer, Scalar
from mlgraph.transforms.lower.gpu.thread import Thread

STEP = 16  # rows or columns, of which a warp's tile has a whole number


def format_for(dtype: str, options: Options) -> str | None:
    """The format in which tensor cores may multiply operands of a type, if any."""
    if not options.target.has_tensor_cores or TENSOR_CORES in options.disabled:
        return None
    format_ = options.precision if dtype == "f32" else dtype
    return format_ if format_ in PER_REGISTER else None


def storage_of(format_: str) -> str:
    """The type that shared memory holds. A `tf32` is rounded on its way out."""
    return "f32" if format_ == "tf32" else format_


def padded(length: int, dtype: str, is_transposed: bool = False) -> int:
    """The pitch of a tile's lines that keeps a warp's loads free of bank conflicts.

    Eight lines must start in different vectors of the banks. A transposed `f32` tile is read four lines at
    a time, eight elements of each, unless the left operand is a tile of sums: then the usual one serves.
    """
    unit = 8 if is_transposed and dtype == "f32" else VECTOR_BYTES // item_size(dtype)
    return (-(-length // unit) | 1) * unit


class SharedTile(NamedTuple):
    """An operand in shared memory. Its lines run along the depth, or across it if it is transposed.

    So `a @ b` has a transposed right operand, and `a @ b.T` has none.
    """

    buffer: Buffer
    start: Index
    pitch: int
    is_transposed: bool = False

    def at(self, across: Index, depth: Index) -> Index:
        line, within = (depth, across) if self.is_transposed else (across, depth)
        return self.start + line * self.pitch + within

    def moved(self, across: Index, depth: Index) -> SharedTile:
        return self._replace(start=self.at(across, depth))


class Sums(NamedTuple):
    """A warp's tile of `f32` sums, in registers. A thread has `rows / 8` rows of `columns / 4` elements."""

    registers: Buffer
    rows: int
    columns: int

    @property
    def share(self) -> tuple[int, int]:
        return self.rows // 8, self.columns // 4

    def at(self, i: Index, j: Index) -> Index:
        """The register of the thread's element `j` in its row `i`."""
        return i * self.share[1] + j


class Warp:
    """Every thread of a warp must reach what this writes."""

    def __init__(self, thread: Thread, format_: str) -> None:
        self._thread, self.format = thread, format_
        self.depth = 8 * PER_REGISTER[format_]  # of one step
        self.number, self.lane = thread.coordinates(thread.id, (thread.threads // WARP, WARP))
        self._group, self._member = thread.coordinates(self.lane, (8, 4))

    def row(self, i: Index) -> Index:
        """Where a thread's row lies in a tile of sums. Lanes that differ only in bits 1 and 2 share it."""
        return i * 8 + self._group

    def column(self, j: Index) -> Index:
        """Where a thread's element of a row lies. They come in neighbouring pairs."""
        return j // 2 * 8 + self._member * 2 + j % 2

    def zeros(self, rows: int, columns: int) -> Sums:
        thread, count = self._thread, rows * columns // WARP
        registers = thread.local("f32", count)
        with thread.loop(count, "unroll") as place:
            thread.store(thread.literal(0, "f32"), registers, place)
        return Sums(registers, rows, columns)

    def multiply(self, sums: Sums, left: SharedTile | Buffer | Sums, right: SharedTile, depth: int) -> None:
        """Add a product to the sums. The left may be what `hold` gave, or other sums, which it rounds."""
        thread, row_steps = self._thread, sums.rows // STEP
        is_paired = isinstance(left, Sums) and self.format == "tf32"
        lefts = thread.local("u32", 4 * row_steps)
        with thread.loop(depth // self.depth, "unroll") as k:
            with thread.loop(row_steps, "unroll") as i:
                self._keep(self._left(left, i, k, row_steps), lefts, i * 4)
            with thread.loop(sums.columns // STEP, "unroll") as j:
                blocks = self._blocks(right.moved(j * STEP, k * self.depth), True, is_paired)
                with thread.loop(row_steps, "unroll") as i:
                    fragment = [thread.load(lefts, i * 4 + n) for n in range(4)]
                    for half in range(2):
                        self._add_product(sums, i, j * 2 + half, fragment, blocks[2 * half : 2 * half + 2])

    def hold(self, left: SharedTile, rows: int, depth: int) -> Buffer:
        """Load a left operand into registers once, for many products."""
        thread, row_steps, steps = self._thread, rows // STEP, depth // self.depth
        registers = thread.local("u32", 4 * row_steps * steps)
        with thread.loop(steps, "unroll") as k, thread.loop(row_steps, "unroll") as i:
            self._keep(self._left(left, i, k, row_steps), registers, (k * row_steps + i) * 4)
        return registers

    def _keep(self, fragment: Sequence[Scalar], registers: Buffer, start: Index) -> None:
        for n, register in enumerate(fragment):
            self._thread.store(register, registers, start + n)

    def _add_product(
        self, sums: Sums, i: Index, j: Index, left: Sequence[Scalar], right: Sequence[Scalar]
    ) -> None:
        thread = self._thread
        places = [sums.at(i * 2 + n // 2, j * 2 + n % 2) for n in range(4)]
        old = [thread.load(sums.registers, each) for each in places]
        for place, new in zip(places, thread.insert(MmaOp(self.format, left, right, old))):
            thread.store(new, sums.registers, place)

    def _left(self, left: SharedTile | Buffer | Sums, i: Index, k: Index, row_steps: int) -> Sequence[Scalar]:
        if isinstance(left, SharedTile):
            return self._blocks(left.moved(i * STEP, k * self.depth))
        if not isinstance(left, Sums):
            return [self._thread.load(left, (k * row_steps + i) * 4 + n) for n in range(4)]
        # A thread's pair of sums is a word of halves as it stands. In tf32 it is two words, which belong four
        # steps of depth apart. So the depth is taken evens first, and the right operand follows suit.
        count = PER_REGISTER[self.format]
        firsts = (left.at(i * 2 + n % 2, (k * 2 + n // 2) * count) for n in range(4))
        return [self._rounded(left.registers, [first + n for n in range(count)]) for first in firsts]

    def _rounded(self, buffer: Buffer, places: Sequence[Index]) -> Scalar:
        return self._thread.add(RoundOp(self.format, [self._thread.load(buffer, each) for each in places]))

    def _blocks(self, tile: SharedTile, is_right: bool = False, is_paired: bool = False) -> Sequence[Scalar]:
        """The four blocks of 16 lines and one step of depth, as a left fragment or as two right ones.

        A fragment's registers must be neighbours, so any other order would cost moves.
        """
        thread, block_depth = self._thread, self.depth // 2
        if self.format == "tf32" and (tile.is_transposed or is_paired):  # only halves can be transposed
            depths = [self._member * 2 + n if is_paired else self._member + 4 * n for n in range(2)]
            order = [divmod(n, 2)[:: 1 if is_right else -1] for n in range(4)]
            places = [tile.at(self._group + 8 * across, depths[deep]) for across, deep in order]
            return [self._rounded(tile.buffer, [each]) for each in places]
        block, line = self.lane // 8, self.lane % 8
        across, deep = (block // 2, block % 2)[:: 1 if is_right else -1]
        start = tile.at(across * 8, deep * block_depth) + line * tile.pitch
        blocks = thread.insert(LoadMatricesOp(tile.buffer, start, 4, tile.is_transposed))
        if self.format == "tf32":
            return [thread.add(RoundOp("tf32", [each])) for each in blocks]
        return blocks
