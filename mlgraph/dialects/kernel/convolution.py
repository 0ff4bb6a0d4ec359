"""A convolution inside a kernel."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from xdsl.ir import Block
from xdsl.irdl import irdl_op_definition, prop_def, region_def, result_def, traits_def
from xdsl.traits import RecursiveMemoryEffect

from mlgraph.dialects.attributes import Ints
from mlgraph.dialects.base import Op, arguments_of
from mlgraph.dialects.convolution import Axis, Geometry
from mlgraph.dialects.kernel.control import yielded
from mlgraph.dialects.kernel.kernels import Body
from mlgraph.dialects.types import IndexType, ScalarType

_PROPERTIES = ("sizes", "positions", "taps", "strides", "dilations", "padding")  # in the order of an axis


@irdl_op_definition
class ConvolveOp(Op):
    """One element of a convolution, in a kernel whose point is an image, a group, an output and a position.

    The first block yields the input at a channel and a place, and the second the filter at a channel and a
    tap. Positions, places and taps are each one row-major index over all the spatial axes.

    1. It stands directly in such a kernel, and each property has a number for each spatial axis.
    2. The input depends on no output or position, and the filter on no image or position.
    """

    name = "mlg_kernel.convolve"
    result = result_def(ScalarType)
    sizes = prop_def(Ints)
    positions = prop_def(Ints)
    taps = prop_def(Ints)
    strides = prop_def(Ints)
    dilations = prop_def(Ints)
    padding = prop_def(Ints)
    input = region_def("single_block")
    filter = region_def("single_block")
    traits = traits_def(RecursiveMemoryEffect())

    def __init__(self, input_: Block, filter_: Block, axes: Sequence[Axis]) -> None:
        properties = {name: Ints(numbers) for name, numbers in zip(_PROPERTIES, zip(*axes))}
        self.define([], [yielded(input_)[0].type], [input_, filter_], **properties)

    @property
    def geometry(self) -> Geometry:
        assert self.parent is not None
        images, groups, outputs = (each.type.size for each in arguments_of(self.parent)[-4:-1])
        axes = tuple(map(Axis, *(getattr(self, name).data for name in _PROPERTIES)))
        return Geometry(images, groups, arguments_of(self.block)[0].type.size, outputs, axes)

    def verify_(self) -> None:
        kernel = self.parent_op()
        self.require(isinstance(kernel, Body) and len(kernel.domain) == 4, "its kernel needs four indices")
        self.require(len({len(getattr(self, x).data) for x in _PROPERTIES}) == 1, "describe each axis whole")
        geometry = self.geometry
        self.require(geometry.axes and min(min(x[:-1]) for x in geometry.axes) > 0, "sizes must be positive")
        assert isinstance(kernel, Body)
        self.require(kernel.domain[-1].type.size == prod(self.positions.data), "the positions must fit")
        for block, size in zip(self.blocks, (geometry.places, geometry.taps)):
            expected = IndexType(geometry.channels), IndexType(size)
            self.require(tuple(block.arg_types) == expected, "a block takes a channel, and a place or a tap")
            self.require([x.type for x in yielded(block)] == [self.value.type], "a block yields one element")
