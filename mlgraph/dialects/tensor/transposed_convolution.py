"""A convolution is linear in its input and in its filter. Both transposes are convolutions too.

The filter's is the same sum with other names: images are summed over, and the result acts as the filter.

The input's spreads each element of the result back over its window. With a stride of 2, the even places
meet other taps than the odd ones, so each *phase* is a convolution of its own, with no stride and no zeros:

    dx[2 j]     = g[j] w[1]                         for taps w[0], w[1], w[2] and a padding of 1
    dx[2 j + 1] = g[j] w[2] + g[j + 1] w[0]

Neighbouring phases that have the same number of taps and the same padding are the channels of one op. So an
axis has at most three runs of them, whatever its stride and its filter.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from math import prod
from typing import NamedTuple

from mlgraph.dialects.convolution import Axis, Geometry
from mlgraph.dialects.tensor.builder import Builder
from mlgraph.dialects.tensor.convolution import ConvolutionOp
from mlgraph.dialects.tensor.movement import ConcatenateOp, resized
from mlgraph.dialects.types import Value

# Beyond it the operands change roles, and with that which one meets the padding.
MOST_WASTE = 8  # times the work


def filter_transpose(builder: Builder, x: Value, result: Value, geometry: Geometry) -> Value:
    groups, axes = geometry.groups, [each.swapped for each in geometry.axes]
    convolved = ConvolutionOp(_swap(builder, x, groups), _swap(builder, result), axes, groups)
    return _swap(builder, builder.add(convolved))


def input_transpose(builder: Builder, result: Value, filter_: Value, geometry: Geometry) -> Value:
    images, groups, channels, outputs, axes = geometry
    if not (result.type.size and filter_.type.size and geometry.places):
        return builder.full(result.type.shaped((images, groups * channels, *(x.size for x in axes))), 0)
    axes, swapped = list(map(_spaced, axes)), [_spaced(each.swapped) for each in axes]
    if _terms(axes) <= MOST_WASTE * _terms(swapped):
        return _by_phases(builder, result, filter_, geometry._replace(axes=axes))
    # Most of so large a filter would lie over padding, so the result slides over it instead.
    mirrored = Geometry(channels, groups, images, outputs, swapped)
    return _swap(
        builder, _by_phases(builder, _swap(builder, filter_), _swap(builder, result), mirrored), groups
    )


def _swap(builder: Builder, x: Value, groups: int = 1) -> Value:
    """`[A, groups * B, ...]` as `[B, groups * A, ...]`."""
    first, second, *rest = x.type.shape
    grouped = builder.reshape(x, (first, groups, second // groups, prod(rest)))
    swapped = builder.transpose(grouped, (2, 1, 0, 3))
    return builder.reshape(swapped, (second // groups, groups * first, *rest))


def _spaced(axis: Axis) -> Axis:
    """A lone window may have any stride. With one of its own length, each tap is a phase."""
    dilation = axis.dilation if axis.taps > 1 else 1
    stride = axis.stride if axis.positions > 1 else axis.taps if dilation == 1 else 1
    return axis._replace(stride=stride, dilation=dilation)


def _terms(axes: Sequence[Axis]) -> int:
    return prod(each.taps if each.dilation > 1 else -(-each.taps // each.stride) for each in axes)


class _Phases(NamedTuple):
    """A run of them along one axis."""

    total: int
    first_tap: int
    axis: Axis  # of their convolution


def _phases_of(axis: Axis) -> list[_Phases]:
    size, positions, taps, stride, dilation, padding = axis
    cuts = {0, min(stride, size), *(min(size, each % stride) for each in (-padding, taps - padding))}
    runs = []
    for start, stop in pairwise(sorted(cuts)):
        offset, first = divmod(start + padding, stride)
        count = -(-(taps - first) // stride)
        own = Axis(positions, -(-size // stride), count, 1, dilation, (count - 1) * dilation - offset)
        runs.append(_Phases(stop - start, first, own))
    return runs


def _by_phases(builder: Builder, result: Value, filter_: Value, geometry: Geometry) -> Value:
    images, groups, channels, outputs, _ = geometry
    axes = list(geometry.axes)
    for number, axis in enumerate(axes):
        if axis.stride > 1 and axis.dilation > 1:  # its phases follow no pattern, so zeros fill the gaps
            spread = (axis.positions - 1) * axis.stride + 1
            result = builder.pad_axis(result, 2 + number, 0, spread, axis.stride)
            axes[number] = axis._replace(positions=spread, stride=1)
    rank = len(axes)

    def convolved(chosen: Sequence[_Phases]) -> Value:
        """With two axes for each spatial one: the place in a phase, and then the phase."""
        own, totals = [each.axis for each in chosen], [each.total for each in chosen]
        shape = (images, groups * channels, *totals, *(each.positions for each in own))
        if not all(each.taps for each in own):
            phases = builder.full(result.type.shaped(shape), 0)
        else:
            taps = builder.reshape(filter_, (groups, outputs, channels, *filter_.type.shape[2:]))
            for number, (axis, run) in enumerate(zip(axes, chosen)):
                taps = _taps_of(builder, taps, 3 + 2 * number, axis.stride, run)
            taps = builder.transpose(taps, [0, 2, *range(4, 3 + 2 * rank, 2), 1, *range(3, 3 + 2 * rank, 2)])
            taps = builder.reshape(taps, (groups * channels * prod(totals), outputs, *(x.taps for x in own)))
            phases = builder.reshape(builder.add(ConvolutionOp(result, taps, own, groups)), shape)
        if prod(totals) == 1:
            return builder.reshape(phases, (*shape[:2], *(n for each in own for n in (each.positions, 1))))
        return builder.transpose(
            phases, [0, 1, *(n for axis in range(2, 2 + rank) for n in (axis + rank, axis))]
        )

    def interleaved(chosen: Sequence[_Phases]) -> Value:
        if len(chosen) == rank:
            return convolved(chosen)
        pieces = [interleaved([*chosen, each]) for each in _phases_of(axes[len(chosen)])]
        return builder.add(ConcatenateOp(pieces, 3 + 2 * len(chosen))) if len(pieces) > 1 else pieces[0]

    whole = interleaved([])
    shape = whole.type.shape
    whole = builder.reshape(whole, (*shape[:2], *map(prod, zip(shape[2::2], shape[3::2]))))
    for number, axis in enumerate(axes, 2):
        whole = builder.slice_axis(whole, number, 0, axis.size)
    return whole


def _taps_of(builder: Builder, filter_: Value, axis: int, stride: int, run: _Phases) -> Value:
    """The axis becomes two: the taps of a phase, last one first, and then the phase."""
    count = run.axis.taps
    if run.total == 1:
        taps = builder.slice_axis(filter_, axis, run.first_tap, count, stride)
        taps = builder.reshape(taps, resized(taps.type, axis, [count, 1]).shape)
    else:
        taps = builder.slice_axis(filter_, axis, 0, min(count * stride, filter_.type.shape[axis]))
        taps = builder.pad_axis(taps, axis, 0, count * stride)
        taps = builder.reshape(taps, resized(taps.type, axis, [count, stride]).shape)
        taps = builder.slice_axis(taps, axis + 1, run.first_tap, run.total)
    return builder.flip(taps, axis)
