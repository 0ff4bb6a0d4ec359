"""The shape of a patch: the part of an input that a task slides over, laid out for vector loads.

Lanes run over a block of positions. Each tap is then a shift, which reads the same lanes further on:

    places  . 0 1 2 3 4 5 .       with a stride of 2, taps 0 and 2 share a copy, and tap 1 has its own:
    copy 0  . 1 3 5               tap 0 starts here, and tap 2 one element later
    copy 1  0 2 4 .

A shared copy is longer than the block by its halo. Where rows follow each other, the lanes over a halo
compute junk. To *unfold* an axis gives each tap a copy, which costs more copying and leaves no junk.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import gcd, prod
from typing import NamedTuple

from mlgraph.dialects.convolution import Axis
from mlgraph.dialects.index import Index, flatten, unflatten
from mlgraph.transforms.lower.cpu.tasks import ceil_div


class Blocks(NamedTuple):
    """A grid, cut into blocks that each are one run of it in row-major order."""

    shape: tuple[int, ...]
    extents: tuple[int, ...]

    @staticmethod
    def of(shape: Sequence[int], most: int) -> Blocks:
        extents: list[int] = []
        for size in reversed(shape):
            extents.insert(0, ceil_div(size, ceil_div(size, max(1, most))))
            most = most // size
        return Blocks(tuple(shape), tuple(extents))

    @property
    def size(self) -> int:
        return prod(self.extents)

    @property
    def counts(self) -> list[int]:
        return list(map(ceil_div, self.shape, self.extents))

    @property
    def smallest(self) -> int:
        """The size of the last block along the axis that is cut."""
        return prod((size - 1) % extent + 1 for size, extent in zip(self.shape, self.extents))

    def origin(self, block: Sequence[Index]) -> list[Index]:
        return [each * extent for each, extent in zip(block, self.extents)]

    def left(self, origin: Sequence[Index], first_axis: int = 0) -> Index:
        """The elements from a block's start to the end of the axis that is cut. The last block has fewer."""
        cut = [n for n in range(first_axis, len(self.shape)) if self.extents[n] < self.shape[n]]
        if not cut:
            return Index(prod(self.extents[first_axis:]))
        return (Index(self.shape[cut[-1]]) - origin[cut[-1]]) * prod(self.shape[cut[-1] + 1 :])


class Patch:
    """`lanes` cuts the images and their positions, and `shifts` the channels and their taps.

    A channel's part of it has the axes: copies along the last axis, copies along the others, places along
    the others, images, and places along the last axis. So the halo of the first axis lies behind all lanes.
    """

    def __init__(self, axes: Sequence[Axis], lanes: Blocks, shifts: Blocks, unfolded: int) -> None:
        """So many axes are unfolded, counting from the last."""
        self.axes, self.lanes, self.shifts = axes, lanes, shifts
        self.images, self.channels = lanes.extents[0], shifts.extents[0]
        self.blocks = list(map(_block_of, axes, lanes.extents[1:], shifts.extents[1:]))
        self.copies = [
            each.taps if number >= len(axes) - unfolded else _fewest_copies(each)
            for number, each in enumerate(self.blocks)
        ]
        self.lengths = list(map(_length, self.blocks, self.copies))
        self.rows = (*self.copies[:-1], *self.lengths[:-1], self.images)  # of each copy along the last axis
        self.shape = (self.copies[-1], *self.rows, self.lengths[-1])
        self.size = prod(self.shape)
        image, *point = (Index(extent - 1) for extent in lanes.extents)
        self.width = self.lane(image, point).constant + 1  # in lanes, junk included

        # The input goes through a box, whose rows are whole wherever that makes one long run of them.
        self.whole = len(axes)  # the first axis from which on they are
        while self.whole > 1 and _is_whole(axes[self.whole - 1], self.blocks[self.whole - 1]):
            self.whole -= 1
        self.box = [x.span if n < self.whole else x.size for n, x in enumerate(self.blocks)]

    @property
    def has_junk(self) -> bool:
        return self.width > self.lanes.size

    @property
    def is_in_order(self) -> bool:
        """Whether the lanes are the positions in row-major order."""
        return not self.has_junk and (self.images == 1 or prod(self.lanes.extents[1:-1]) == 1)

    @property
    def is_its_box(self) -> bool:
        is_plain = all(x.padding == 0 and x.span <= x.size for x in self.axes)
        is_dense = all(x.stride == 1 for x in self.blocks) and prod(self.copies) == 1
        has_order = self.images == 1 or prod(self.lengths[:-1]) == 1
        return is_plain and is_dense and has_order and self.box == self.lengths

    def margins(self, lanes: int) -> tuple[int, int]:
        """What whole vectors may read before and behind the box."""
        last = self.blocks[-1]
        before = max(0, last.padding) if self.whole < len(self.axes) else 0
        return before, 2 * last.span + (lanes + 1) * last.stride + self.copies[-1] * last.dilation

    def lane(self, image: Index, point: Sequence[Index]) -> Index:
        return flatten([*point[:-1], image, point[-1]], self.shape[len(self.axes) :])

    def shift(self, number: Index) -> Index:
        """Where the lanes start for one of the block's channels and taps."""
        channel, *taps = unflatten(number, self.shifts.extents)
        copy = [tap % copies for tap, copies in zip(taps, self.copies)]
        point = [tap // n * (n * x.dilation // x.stride) for tap, n, x in zip(taps, self.copies, self.blocks)]
        start = [copy[-1], *copy[:-1], *point[:-1], Index(), point[-1]]
        return channel * self.size + flatten(start, self.shape)


def _block_of(axis: Axis, positions: int, taps: int) -> Axis:
    stride, dilation = axis.stride if positions > 1 else 1, axis.dilation if taps > 1 else 1
    return Axis(axis.size, positions, taps, stride, dilation, axis.padding)


def _length(axis: Axis, copies: int) -> int:
    return axis.positions + (axis.taps - 1) // copies * (copies * axis.dilation // axis.stride)


def _fewest_copies(axis: Axis) -> int:
    """Taps that lie far apart share nothing."""
    copies = min(axis.taps, axis.stride // gcd(axis.stride, axis.dilation))
    return copies if copies * _length(axis, copies) < axis.taps * axis.positions else axis.taps


def _is_whole(axis: Axis, block: Axis) -> bool:
    is_uncut = (block.positions, block.taps) == (axis.positions, axis.taps)
    return is_uncut and axis.size <= 2 * axis.span + 16 and abs(axis.padding) <= axis.span
