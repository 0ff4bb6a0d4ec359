"""Rewrites of convolutions: those that tidy one, and those that `decompose` makes by its shape."""

from __future__ import annotations

from mlgraph.core.elements import is_float
from mlgraph.dialects.convolution import Axis, Geometry
from mlgraph.dialects.tensor import ConvolutionOp, PadOp, WindowOp
from mlgraph.dialects.tensor.movement import resized
from mlgraph.dialects.types import Value
from mlgraph.transforms.tensor.rewriter import Rewriter

MOST_UNFOLDED = 4096  # elements. So small a product compiles sooner, and its loop can sink into one kernel.
MOST_PADDED = 1 << 20  # elements. A padded copy of more costs more than two launches for its edges.


def absorb_padding(rewriter: Rewriter, op: ConvolutionOp) -> Value | None:
    """`conv1d(pad(x, ...), w)` is how a causal or a lopsided layer is written."""
    pad = op.x.owner
    if not isinstance(pad, PadOp) or pad.fill.array[0] != 0 or set(pad.steps.data) != {1}:
        return None
    if pad.x.type.shape[:2] != pad.type.shape[:2]:
        return None
    starts = pad.starts.data[2:]
    axes = [axis._replace(padding=axis.padding + start) for axis, start in zip(op.geometry.axes, starts)]
    return rewriter.add(ConvolutionOp(pad.x, op.filter, axes, op.groups.data))


def unfold(rewriter: Rewriter, op: ConvolutionOp) -> Value | None:
    """A product of the filter and the input's windows, if it is small, of integers, or slides nowhere."""
    images, groups, channels, outputs, axes = geometry = op.geometry
    is_large = images * groups * geometry.depth * geometry.positions > MOST_UNFOLDED and geometry.places > 1
    if is_large and is_float(op.type.dtype) and rewriter.run.allows("direct-convolutions"):
        return None
    x = rewriter.reshape(op.x, (images, groups, channels, *op.x.type.shape[2:]))
    for number, axis in enumerate(axes):
        x = _reached(rewriter, x, 3 + number, -axis.padding, axis.span)
    for number, axis in enumerate(axes):
        x = rewriter.add(WindowOp(x, 3 + 2 * number, axis.taps, axis.stride, axis.dilation))
    filter_ = rewriter.reshape(op.filter, (groups, outputs, *op.filter.type.shape[1:]))
    positions, taps = ([(name, number) for number in range(len(axes))] for name in ("position", "tap"))
    windows = [each for pair in zip(positions, taps) for each in pair]
    result = rewriter.einsum(
        *(filter_, ["group", "output", "channel", *taps]),
        *(x, ["image", "group", "channel", *windows]),
        ["image", "group", "output", *positions],
    )
    return rewriter.reshape(result, op.type.shape)


def _reached(rewriter: Rewriter, x: Value, axis: int, start: int, length: int) -> Value:
    """A range along an axis, with zeros where it leaves the tensor."""
    first, stop = max(0, start), min(x.type.shape[axis], start + length)
    if first >= stop:
        return rewriter.full(resized(x.type, axis, [length]), 0)
    return rewriter.pad_axis(rewriter.slice_axis(x, axis, first, stop - first), axis, first - start, length)


def merge_axes(rewriter: Rewriter, op: ConvolutionOp) -> Value | None:
    """Where nothing slides along the last axis, as in a 1 x 1 layer, it joins the one before in long rows."""
    if len(axes := op.geometry.axes) < 2:
        return None
    if not (merged := _merged(*axes[-2:])):
        if not (merged := _merged(axes[-2].swapped, axes[-1].swapped)):
            return None
        merged = merged.swapped
    x = rewriter.reshape(op.x, (*op.x.type.shape[:-2], merged.size))
    filter_ = rewriter.reshape(op.filter, (*op.filter.type.shape[:-2], merged.taps))
    return rewriter.reshape(
        rewriter.add(ConvolutionOp(x, filter_, [*axes[:-2], merged], op.groups.data)), op.type.shape
    )


def _merged(outer: Axis, inner: Axis) -> Axis | None:
    length = inner.size
    is_whole = (inner.taps, inner.padding, inner.positions, inner.span) == (1, 0, length, length)
    if not is_whole or (outer.stride > 1 and length > 1):
        return None
    size, positions, taps, stride, dilation, padding = outer
    return Axis(size * length, positions * length, taps, stride, dilation * length, padding * length)


def split_convolution(rewriter: Rewriter, op: ConvolutionOp) -> Value | None:
    """A filter's gradient is a few long sums. Parts of them become groups, and are added up afterwards."""
    geometry = op.geometry
    if (parts := _parts(rewriter, op, geometry)) < 2:
        return None
    if geometry.channels > 1:
        return _split_channels(rewriter, op, min(parts, geometry.channels))
    number = next(number for number, each in enumerate(geometry.axes) if each.taps > 1)
    return _split_taps(rewriter, op, number, min(parts, geometry.axes[number].taps))


def _parts(rewriter: Rewriter, op: ConvolutionOp, geometry: Geometry) -> int:
    images, groups, _, outputs, _ = geometry
    if op.type.device != "gpu":
        tiles = groups * -(-outputs // 64) * -(-images * geometry.positions // 512)
        return min(16 // tiles, geometry.depth // 4096) if tiles < 8 else 1
    wanted = 2 * rewriter.run.options.target.busy_blocks
    tiles = groups * -(-outputs // 64) * -(-images * geometry.positions // 64)
    parts = min(wanted // tiles, geometry.depth // 128)
    parts = max(parts, geometry.depth // 16384)  # a thread's run of additions stays short enough for f32
    return parts if parts >= 4 else 1  # the sum costs a launch


def _near_divisor(total: int, most: int) -> int:
    """If none is near enough, a little is left over."""
    return next((n for n in range(most, most // 4, -1) if n > 1 and total % n == 0), most)


def _split_channels(rewriter: Rewriter, op: ConvolutionOp, most: int) -> Value:
    images, groups, channels, outputs, axes = op.geometry
    sizes, taps = op.x.type.shape[2:], op.filter.type.shape[2:]

    def summed(start: int, parts: int, length: int) -> Value:
        x = rewriter.reshape(op.x, (images, groups, channels, *sizes))
        x = rewriter.slice_axis(x, 2, start, parts * length)
        x = rewriter.reshape(x, (images, groups * parts * length, *sizes))
        filter_ = rewriter.slice_axis(op.filter, 1, start, parts * length)
        filter_ = rewriter.move_axis(rewriter.reshape(filter_, (groups, outputs, parts, length, *taps)), 2, 1)
        filter_ = rewriter.reshape(filter_, (groups * parts * outputs, length, *taps))
        return _total(rewriter, op, ConvolutionOp(x, filter_, axes, groups * parts))

    parts = _near_divisor(channels, most)
    length, rest = divmod(channels, parts)
    total = summed(0, parts, length)
    return rewriter.map("add", total, summed(channels - rest, 1, rest)) if rest else total


def _split_taps(rewriter: Rewriter, op: ConvolutionOp, number: int, most: int) -> Value:
    """Of a filter with one channel. Each part has a window of the input to itself."""
    images, groups, _, outputs, axes = op.geometry
    axis = axes[number]

    def summed(start: int, parts: int, length: int) -> Value:
        part = axis._replace(taps=length, padding=0)
        reach = axis._replace(taps=parts * length).span
        x = _reached(rewriter, op.x, 2 + number, axis.place(0, start), reach)
        x = rewriter.add(WindowOp(x, 2 + number, part.span, length * axis.dilation))
        x = rewriter.move_axis(x, 2 + number, 2)
        x = rewriter.reshape(x, (images, groups * parts, *x.type.shape[3:]))
        filter_ = rewriter.slice_axis(op.filter, 2 + number, start, parts * length)
        taps = resized(op.filter.type, 2 + number, [length]).shape[2:]
        filter_ = rewriter.move_axis(rewriter.reshape(filter_, (groups, outputs, parts, *taps)), 2, 1)
        filter_ = rewriter.reshape(filter_, (groups * parts * outputs, 1, *taps))
        own = [*axes[:number], part, *axes[number + 1 :]]
        return _total(rewriter, op, ConvolutionOp(x, filter_, own, groups * parts))

    inner = range(axis.swapped.inside(0).start, axis.swapped.inside(axis.positions - 1).stop)
    if op.x.type.size <= MOST_PADDED or 2 * len(inner) <= axis.taps:
        inner = range(axis.taps)  # even those that meet the padding
    parts = _near_divisor(len(inner), min(most, len(inner)))
    length = len(inner) // parts
    total = summed(inner.start, parts, length)
    for start, stop in (0, inner.start), (inner.start + parts * length, axis.taps):
        if start < stop:
            total = rewriter.map("add", total, summed(start, 1, stop - start))
    return total


def _total(rewriter: Rewriter, op: ConvolutionOp, in_parts: ConvolutionOp) -> Value:
    images, groups, _, outputs, _ = geometry = op.geometry
    shape = images, groups, in_parts.groups.data // groups, outputs * geometry.positions
    terms = rewriter.reshape(rewriter.add(in_parts), shape)
    return rewriter.reshape(rewriter.reduce(terms, "sum", [2]), op.type.shape)
