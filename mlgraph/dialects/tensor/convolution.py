"""The convolution primitive."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from xdsl.irdl import irdl_op_definition, prop_def, traits_def

from mlgraph.core.elements import Array, widened
from mlgraph.dialects.attributes import Int, Ints
from mlgraph.dialects.base import operand_of
from mlgraph.dialects.convolution import Axis, Geometry
from mlgraph.dialects.tensor.ops import Primitive
from mlgraph.dialects.tensor.traits import PureUnlessVariable
from mlgraph.dialects.types import TensorType, Value

MOST_PADDED_PLACES = 2**56  # so that no index wraps round


@irdl_op_definition
class ConvolutionOp(Primitive):
    """Slides a filter `[G * O, C, K...]` over an input `[N, G * C, S...]`, and gives `[N, G * O, P...]`.

    Each of the `groups` has channels of its own. Along each spatial axis, position `p` multiplies tap `k` by
    the input's element `p * stride + k * dilation - padding`, which is 0 outside the input.

    1. The operands have one element type, which is not `bool`, and one rank, of at least three.
    2. There is a positive stride, a positive dilation and a padding for each spatial axis.
    3. `groups` is positive, and the channels are as above. The result may have any spatial sizes.
    4. With its padding, one channel of the input has at most `2 ** 56` places.
    """

    name = "mlg_tensor.convolution"
    traits = traits_def(PureUnlessVariable())
    x = operand_of(TensorType)
    filter = operand_of(TensorType)
    groups = prop_def(Int)
    strides = prop_def(Ints)
    dilations = prop_def(Ints)
    padding = prop_def(Ints)

    def __init__(self, x: Value, filter_: Value, axes: Sequence[Axis], groups: int = 1) -> None:
        shape = (*x.type.shape[:1], *filter_.type.shape[:1], *(each.positions for each in axes))
        self.define(
            [x, filter_],
            [x.type.shaped(shape)],
            groups=Int(groups),
            strides=Ints(tuple(each.stride for each in axes)),
            dilations=Ints(tuple(each.dilation for each in axes)),
            padding=Ints(tuple(each.padding for each in axes)),
        )

    @property
    def geometry(self) -> Geometry:
        (images, _, *sizes), (outputs, channels, *taps) = self.x.type.shape, self.filter.type.shape
        steps = self.strides.data, self.dilations.data, self.padding.data
        axes = tuple(map(Axis, sizes, self.type.shape[2:], taps, *steps))
        return Geometry(images, self.groups.data, channels, outputs // self.groups.data, axes)

    def on(self, x: Value, filter_: Value) -> ConvolutionOp:
        """The same op, on operands with the same spatial sizes."""
        return ConvolutionOp(x, filter_, self.geometry.axes, self.groups.data)

    def evaluate(self, *operands: Array) -> Any:
        """A matrix product for each tap or for each position, whichever are fewer."""
        images, groups, channels, outputs, axes = geometry = self.geometry
        x, filter_ = (widened(np.asarray(each)) for each in operands)
        wide = np.result_type(x.dtype, np.float64) if x.dtype.kind in "fc" else x.dtype
        result = np.zeros((images, groups, outputs, geometry.positions), wide)
        filter_ = filter_.reshape(groups, outputs, channels, geometry.taps).astype(wide)
        if not (result.size and filter_.size):
            return np.zeros(self.type.shape, x.dtype)
        if geometry.taps <= geometry.positions:
            for number, tap in enumerate(np.ndindex(*self.filter.type.shape[2:])):
                terms = _met_by(tap, x, axes).reshape(images, groups, channels, -1)
                result += filter_[..., number] @ terms
        else:
            for number, position in enumerate(np.ndindex(*self.type.shape[2:])):
                terms = _met_by(position, x, [each.swapped for each in axes]).reshape(images, groups, -1, 1)
                result[..., number] = (filter_.reshape(groups, outputs, -1) @ terms)[..., 0]
        return result.reshape(self.type.shape).astype(x.dtype)

    def verify_(self) -> None:
        x, filter_, groups = self.x.type, self.filter.type, self.groups.data
        lists = self.strides.data, self.dilations.data, self.padding.data
        self.require(
            len(x.shape) == len(filter_.shape) >= 3 and filter_ == x.shaped(filter_.shape),
            f"cannot convolve {x.short()} with {filter_.short()}",
        )
        self.require(x.dtype != "bool", "cast bool to a number before convolving it")
        self.require(
            {*map(len, lists), len(self.type.shape) - 2} == {len(x.shape) - 2},
            "give a stride, a dilation, a padding and a size for each spatial axis",
        )
        self.require(min(*lists[0], *lists[1], groups) > 0, "strides, dilations and groups must be positive")
        self.require(
            x.shape[1] == groups * filter_.shape[1] and filter_.shape[0] % groups == 0,
            f"the channels of {x.short()} do not fit {filter_.short()} in {groups} groups",
        )
        self.require_result(x.shaped((x.shape[0], filter_.shape[0], *self.type.shape[2:])))
        self.require(self.geometry.padded_places <= MOST_PADDED_PLACES, "the padded input is too large")


def _met_by(tap: Sequence[int], x: Array, axes: Sequence[Axis]) -> Array:
    """The element of the input that one tap meets at each position."""
    met = np.zeros((*x.shape[:2], *(each.positions for each in axes)), x.dtype)
    runs = [axis.inside(k) for axis, k in zip(axes, tap)]
    if all(runs):
        places = (
            slice(axis.place(run[0], k), axis.place(run[-1], k) + 1, axis.stride)
            for axis, run, k in zip(axes, runs, tap)
        )
        whole = slice(None), slice(None)
        met[*whole, *(slice(run.start, run.stop) for run in runs)] = x[*whole, *places]
    return met
