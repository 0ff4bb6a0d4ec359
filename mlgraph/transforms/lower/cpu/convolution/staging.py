"""Fills a patch from an operand's block, a channel at a time.

The block runs once for each element, over long runs of neighbours, into a box that stays in the first cache.
A routine of the prelude then copies the box's rows to their places, and adds the padding.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial, reduce
from math import prod

from xdsl.ir import Block

from mlgraph.dialects.base import arguments_of
from mlgraph.dialects.index import Index, flatten
from mlgraph.dialects.kernel import WithinOp, work_in, yielded
from mlgraph.dialects.types import Buffer, IndexValue, Scalar
from mlgraph.transforms.kernel.views import Bound, is_within
from mlgraph.transforms.lower.cpu.convolution.patch import Patch
from mlgraph.transforms.lower.cpu.convolution.routines import Routines, Rows

BOXED = 2048  # elements. Small boxes are filled together, since a load stalls on stores that it straddles.


class Stager:
    def __init__(
        self, routines: Routines, patch: Patch, block: Block, image: IndexValue, channel: IndexValue
    ) -> None:
        """`image` and `channel` are the variables of the block that the patch has in those roles."""
        task, dtype, lanes = self._routines = routines
        self._task, self._patch, self._block, self._image, self._channel = task, patch, block, image, channel
        self._margin, behind = patch.margins(lanes)
        self.local = task.local(dtype, patch.channels * patch.size + lanes)
        if not patch.is_its_box:
            size = patch.images * prod(patch.box)
            most = max(1, BOXED // size)
            self._boxes = next(n for n in range(most, 0, -1) if patch.channels % n == 0)
            self._box = task.local(dtype, self._margin + self._boxes * size + behind)
            self._starts = task.local("i64", prod(patch.rows))

    def fill(self, lanes: Sequence[Index], shifts: Sequence[Index]) -> None:
        """For the blocks of lanes and of shifts that have these origins."""
        task, patch = self._task, self._patch
        corner = [
            p * x.stride + k * x.dilation - x.padding for p, k, x in zip(lanes[1:], shifts[1:], patch.axes)
        ]
        left = Index(self._channel.type.size) - shifts[0]
        if patch.is_its_box:
            with task.loop(patch.channels, limit=left) as channel:
                self._compute(self.local, channel * patch.size, shifts[0] + channel, lanes[0], corner)
            return
        self._find_rows(lanes[0], corner)
        boxes, size = self._boxes, patch.images * prod(patch.box)
        with task.loop(patch.channels // boxes) as step:
            first = step * boxes
            with task.loop(boxes, limit=left - first) as box:
                self._compute(self._box, box * size + self._margin, shifts[0] + first + box, lanes[0], corner)
            with task.loop(boxes, limit=left - first) as box:
                self._copy(box * size + self._margin, first + box, corner[-1])

    def _copy(self, box: Index, channel: Index, first_place: Index) -> None:
        task, patch, last = self._task, self._patch, self._patch.blocks[-1]
        box -= last.padding if patch.whole < len(patch.axes) else 0
        with task.loop(patch.copies[-1]) as copy:
            target = task.address(self.local, channel * patch.size + copy * prod(patch.shape[1:]))
            source = Rows(task.address(self._box, box + copy * last.dilation), self._starts)
            inside = first_place + copy * last.dilation, last.size
            self._routines.copy_rows(target, source, patch.lengths[-1], last.stride, inside)

    def _find_rows(self, first_image: Index, corner: Sequence[Index]) -> None:
        task, patch, count = self._task, self._patch, len(corner) - 1
        with task.grid(patch.rows) as row:
            bounds, in_box = [(first_image + row[-1], self._image.type.size)], [row[-1]]
            for number, axis in enumerate(patch.blocks[:-1]):
                offset = row[count + number] * axis.stride + row[number] * axis.dilation
                bounds += (corner[number] + offset, axis.size), (offset, axis.span)
                in_box.append(offset if number < patch.whole else corner[number] + offset)
            start = task.evaluate(flatten([*in_box, Index()], [patch.images, *patch.box]))
            if condition := self._all_within(bounds):
                start = task.apply("where", condition, start, task.literal(-1, "i64"))
            task.store(start, self._starts, flatten(row, patch.rows))

    def _compute(
        self, box: Buffer, start: Index, channel: Index, first_image: Index, corner: Sequence[Index]
    ) -> None:
        """What lies outside the input is left as it was."""
        task, patch = self._task, self._patch
        cut, sizes = patch.whole - 1, [each.size for each in patch.axes]
        inner, shape = prod(sizes[cut + 1 :]), [patch.images, *patch.box[:cut]]
        length, task.indices[self._channel] = patch.box[cut] * inner, channel
        with task.grid(shape) as (image, *outer), ExitStack() as guards:
            point = [each + offset for each, offset in zip(corner, outer)]
            bounds = (first_image + image, self._image.type.size), *zip(point, sizes)
            if condition := self._all_within(bounds):
                guards.enter_context(task.when(condition))
            first = task.apply("maximum", task.evaluate(corner[cut] * -inner), task.literal(0, "i64"))
            stop = task.at_most(length, (Index(sizes[cut]) - corner[cut]) * inner)
            with task.span(first, stop, length, "vector") as step:
                place = flatten([*point, corner[cut]], sizes) * inner + step
                task.indices[self._image] = task.named(first_image + image, self._image.type.size)
                task.indices[arguments_of(self._block)[1]] = task.named(place, prod(sizes))
                task.copy_all(work_in(self._block))
                element = task.values[yielded(self._block)[0]]
                task.store(element, box, start + flatten([image, *outer], shape) * length + step)

    def _all_within(self, bounds: Sequence[Bound]) -> Scalar | None:
        tests = [self._task.add(WithinOp(*each)) for each in bounds if not is_within(*each)]
        return reduce(partial(self._task.apply, "and"), tests) if tests else None
