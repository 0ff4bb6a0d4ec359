"""Finds the rows of a loop that never meet, so that each can run the whole loop alone.

Buffers and domains are flat, so a row is told by a stride: position `p` is in row `p // stride % count`.
For `y: f64[B, 2]` the stride is 2, and for `y: f64[2, B]` it is 1. The rows are independent if

1. each launch that touches a buffer with rows has rows itself, and touches only its own row's elements; and
2. each launch with rows writes only buffers with rows.

The other launches and written buffers are *shared*. They are the same for all rows, such as a counter, and
each row computes them for itself. Buffers that the loop only reads may be read anywhere.

For each likely count, a search guesses one launch's stride, and spreads through the buffers. Index
arithmetic is the proof. If the loop is a `while` with a flag for each row, these must be the flags' rows.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import combinations
from math import gcd, isqrt, prod
from typing import NamedTuple

from mlgraph.dialects.base import arguments_of, nested_ops
from mlgraph.dialects.index import Index, Symbol, Variable
from mlgraph.dialects.kernel import EvaluateOp, ProductOp, ReductionOp, StoreOp
from mlgraph.dialects.types import Buffer, IndexType
from mlgraph.transforms.kernel.accesses import joined, split_dimension
from mlgraph.transforms.kernel.views import is_within
from mlgraph.transforms.loops.nest import Launch, Loop, launches_in, temporaries_in, written_by

FEWEST_LANES = 8  # rows. Fewer do better side by side in one row's registers.
HEAVIEST_SHARED = 1024  # cheap operations in a launch that every row may repeat


class Rows(NamedTuple):
    total: int
    strides: dict[Launch | Buffer, int]  # of those that are not shared

    def points_of(self, launch: Launch) -> int:
        """That one row runs."""
        return launch.points // self.total if launch in self.strides else launch.points

    def size_of(self, buffer: Buffer) -> int:
        """That one row needs."""
        return buffer.type.size // self.total if buffer in self.strides else buffer.type.size

    def in_whole(self, part: Launch | Buffer, row: Index, position: Index) -> Index:
        """From a position among one row's points or elements."""
        if (stride := self.strides.get(part)) is None:
            return position
        return (position // stride * self.total + row) * stride + position % stride

    def in_row(self, buffer: Buffer, position: Index) -> Index:
        if (stride := self.strides.get(buffer)) is None:
            return position
        return position // (stride * self.total) * stride + position % stride

    def dimensions_of(self, launch: Launch) -> list[Symbol]:
        """Of one row's points, cut so that the launch's indices need no divisions."""
        stride, row = self.strides.get(launch, 1), Index.of(Symbol(self.total))
        outer, inner = Symbol(self.points_of(launch) // stride), Symbol(stride)
        known = launch.point_at(self.in_whole(launch, row, joined([outer, inner])))
        return [
            each
            for half in (outer, inner)
            if half.type.size > 1
            for each in split_dimension(half, launch.block, known)
        ]


class Search:
    def __init__(self, loop: Loop) -> None:
        self._launches, self._written = launches_in(loop), set(written_by(loop))
        self._flags, self._carries = loop.flags, self._written - temporaries_in(loop)
        self._users: dict[Buffer, dict[Launch, None]] = {each: {} for each in self._written}
        for launch in self._launches:
            for _, buffer in launch.accesses:
                self._users.get(buffer, {})[launch] = None
        heavy = (each for each in self._launches if each.points * each.work > HEAVIEST_SHARED)
        self._heavy = sorted(
            heavy, key=lambda each: each.points
        )  # the smallest has the fewest strides to try
        self._touched = cache(self._strides_touched)
        self._reached = 0
        self.obstacle: Launch | None = None  # at which the most promising guess failed

    def rows(self, fewest: int) -> Iterator[Rows]:
        """The most numerous first."""
        most = gcd(*(each.points for each in self._heavy))  # 0 if there are none
        if 0 < most < fewest:
            self.obstacle = self._heavy[0] if most < FEWEST_LANES else None
            return
        totals = {gcd(size, most) for launch in self._heavy or self._launches for size in _runs_of(launch)}
        for total in sorted(totals, reverse=True):
            if total >= fewest and (strides := self._strides_for(total)) and self._follow_flags(strides):
                yield Rows(total, {part: each for part, each in strides.items() if each})

    def _follow_flags(self, strides: dict[Launch | Buffer, int]) -> bool:
        """Whether each element of a carry is in its own flag's row. A carry starts with the flags' axes."""
        if not (flags := self._flags):
            return True
        stride, count = strides.get(flags, 0), flags.type.size
        return stride > 0 and all(strides.get(x, 0) * count == stride * x.type.size for x in self._carries)

    def _strides_for(self, total: int) -> dict[Launch | Buffer, int]:
        """Two tensors may have the same rows and never meet, so a launch not yet reached is a new start."""
        strides: dict[Launch | Buffer, int] = {}
        for launch in (*self._heavy, *self._launches):
            for stride in () if launch in strides else _possible_strides(launch, total):
                if self._spread(total, extended := dict(strides), launch, stride):
                    strides = extended
                    break
            if launch not in strides and launch in self._heavy:
                return {}
        return strides

    def _spread(self, total: int, strides: dict[Launch | Buffer, int], start: Launch, stride: int) -> bool:
        """Adds to `strides` all that follows from one launch's. A buffer that must be shared gets 0."""
        pending = [start]
        for launch in pending:
            if launch in strides:
                continue
            for own in [stride] if launch is start else _possible_strides(launch, total):
                touched = self._touched(launch, total, own)
                if touched is not None and all(
                    strides.get(buffer, each) == each for buffer, each in touched.items()
                ):
                    break
            else:
                if len(strides) >= self._reached:
                    self._reached, self.obstacle = len(strides), launch
                return False
            pending += (
                user for x, each in touched.items() if each and x not in strides for user in self._users[x]
            )
            strides[launch] = own
            strides.update(touched.items())
        return True

    def _strides_touched(self, launch: Launch, total: int, stride: int) -> dict[Buffer, int] | None:
        """Of the written buffers, if the launch keeps to its own row in each."""
        rows, row = Rows(total, {launch: stride}), Symbol(total)
        accesses = [(op, buffer) for op, buffer in launch.accesses if buffer in self._written]
        halves = [Symbol(launch.points // total // stride), Symbol(stride)]
        known = launch.point_at(rows.in_whole(launch, Index.of(row), joined(halves)))
        if any(op.index.substitute(known).stride(row) is None for op, _ in accesses):
            return None  # as most guesses do, before the costly part
        known = launch.point_at(rows.in_whole(launch, Index.of(row), joined(rows.dimensions_of(launch))))
        _name_inner_indices(launch, known)
        strides: dict[Buffer, int] = {}
        for op, buffer in accesses:
            index = op.index.substitute(known)
            own = index.stride(row)
            if own is None or own < 0 or strides.setdefault(buffer, own) != own:
                return None
            if own == 0 and isinstance(op, StoreOp):
                return None
            if own and (buffer.type.size % (own * total) or index // own % total != Index.of(row)):
                return None
        return strides


def _name_inner_indices(launch: Launch, known: dict[Variable, Index]) -> None:
    """Say as much as is known of the indices that the launch's own ops define."""
    for op in nested_ops(launch.block):
        if isinstance(op, ReductionOp | ProductOp):
            for block in op.blocks[: 1 + isinstance(op, ProductOp)]:
                step = arguments_of(block)[0]
                known[step] = joined(split_dimension(step, block, known))
        elif isinstance(op, EvaluateOp) and isinstance(op.value.type, IndexType):
            index = op.index.substitute(known)
            if is_within(index, op.value.type.size):
                known[op.value] = index


def _runs_of(launch: Launch) -> Iterator[int]:
    """The size of each run of the dimensions that the launch's indices show."""
    sizes = [part.type.size for each in launch.domain for part in split_dimension(each, launch.block)]
    return (prod(sizes[first:end]) for first, end in combinations(range(len(sizes) + 1), 2))


def _possible_strides(launch: Launch, total: int) -> Sequence[int]:
    """Rows most often lie on the first axis, so the largest comes first."""
    each, rest = divmod(launch.points, total)
    small = [] if rest else [n for n in range(1, isqrt(each) + 1) if each % n == 0]
    return sorted({*small, *(each // n for n in small)}, reverse=True)
