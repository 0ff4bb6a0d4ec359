"""The geometry of a convolution, which its tensor op and its kernel op share."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import NamedTuple


class Axis(NamedTuple):
    """One spatial axis. The result's position `p` meets the filter's tap `k` at the input's `place(p, k)`."""

    size: int  # of the input, which is 0 beyond it
    positions: int
    taps: int
    stride: int = 1
    dilation: int = 1
    padding: int = 0

    def place(self, position: int, tap: int) -> int:
        return position * self.stride + tap * self.dilation - self.padding

    @property
    def span(self) -> int:
        """From the first place that is read to the last, both included."""
        return (self.positions - 1) * self.stride + (self.taps - 1) * self.dilation + 1

    def inside(self, tap: int) -> range:
        """The positions at which the tap meets the input, and not the padding."""
        first, stop = (-((self.place(0, tap) - end) // self.stride) for end in (0, self.size))
        return range(max(0, first), min(self.positions, stop))

    @property
    def swapped(self) -> Axis:
        """With the filter and the result in each other's roles, as the filter's gradient has them."""
        return Axis(self.size, self.taps, self.positions, self.dilation, self.stride, self.padding)


class Geometry(NamedTuple):
    images: int
    groups: int
    channels: int  # of the input, in each group
    outputs: int  # the result's channels in each group
    axes: Sequence[Axis]

    @property
    def places(self) -> int:
        return prod(each.size for each in self.axes)

    @property
    def padded_places(self) -> int:
        """A bound on the arithmetic that finds a place."""
        return prod(max(each.span, each.size + abs(each.padding)) for each in self.axes)

    @property
    def positions(self) -> int:
        return prod(each.positions for each in self.axes)

    @property
    def taps(self) -> int:
        return prod(each.taps for each in self.axes)

    @property
    def depth(self) -> int:
        """The terms of one element of the result."""
        return self.channels * self.taps
