"""Writes a convolution's kernel. No form of it stores the input's windows.

A CPU's keeps the geometry, so that its schedule can compute each element of the input once and slide over
it. A GPU's is an implicit product: a `product` whose right operand finds its place in the input, or a plain
`reduction` if too few outputs share a window to fill a tile.
"""

from __future__ import annotations

from functools import partial, reduce

from mlgraph.dialects.base import arguments_of
from mlgraph.dialects.convolution import Geometry
from mlgraph.dialects.index import Index, Symbol, flatten, unflatten
from mlgraph.dialects.kernel import ConvolveOp, ProductOp, ReductionOp, WithinOp, YieldOp
from mlgraph.dialects.tensor import ConvolutionOp
from mlgraph.dialects.types import Scalar
from mlgraph.transforms.fuse.body import Body
from mlgraph.transforms.fuse.reordered import position_in
from mlgraph.transforms.kernel.combiners import reduction_by, region_of
from mlgraph.transforms.kernel.hints import idle_terms, shared
from mlgraph.transforms.kernel.views import is_within
from mlgraph.transforms.tensor.precision import rounding_of

FEWEST_TILED = 4  # outputs in a group


def write_convolution(body: Body, op: ConvolutionOp) -> None:
    geometry = op.geometry
    images, groups, channels, outputs, axes = geometry
    shape = images, groups, outputs, geometry.positions

    head = body.group.first.op

    def in_input(channel: Index, place: Index) -> Index:
        return flatten([image, group, channel, place], (images, groups, channels, geometry.places))

    def in_filter(term: Index) -> Index:
        return flatten([group, output, term], (groups, outputs, geometry.depth))

    def in_result() -> Index:
        return position_in(head, flatten([image, group, output, position], shape))

    def input_at(channel: Index, place: Index) -> Scalar:
        return body.element(op.x, in_input(channel, place))

    def filter_at(term: Index) -> Scalar:
        return body.element(op.filter, in_filter(term))

    def hint_channels(channel: Index) -> None:
        """They are the images of a layer, in its filter's gradient."""
        place, tap = Index.of(Symbol(geometry.places)), Index.of(Symbol(geometry.taps))
        places = in_input(channel, place), in_filter(channel * geometry.taps + tap)
        idle = shared(idle_terms(op, *each) for each in enumerate(places))
        body.hint(each for each in idle if any(map(each.coordinate.mentions, arguments_of(body.block))))

    def window_at(term: Index) -> Scalar:
        channel, tap = unflatten(term, (channels, geometry.taps))
        bounds = list(zip(_places(geometry, position, tap), op.x.type.shape[2:]))

        def inside() -> list[Scalar]:
            point = [x if is_within(x, size) else body.named(x, size) for x, size in bounds]
            return [input_at(channel, flatten(point, op.x.type.shape[2:]))]

        if not (tests := [body.add(WithinOp(*each)) for each in bounds if not is_within(*each)]):
            return inside()[0]
        condition = reduce(partial(body.apply, "and"), tests)
        return body.either(condition, inside, lambda: [body.literal(0, op.type.dtype)])[0]

    if op.type.device != "gpu":
        image, group, output, position = body.point(*shape)
        body.hint_at(body.group.roots, in_result())
        with body.nested(channels, geometry.places) as first:
            hint_channels(Index.of(first.args[0]))
            body.insert(YieldOp(input_at(*map(Index.of, first.args))))
        with body.nested(channels, geometry.taps) as second:
            hint_channels(Index.of(second.args[0]))
            term = flatten(list(map(Index.of, second.args)), (channels, geometry.taps))
            idle = idle_terms(op, 1, in_filter(term))  # the taps are a layer's positions, in that gradient
            body.hint(each for each in idle if each.coordinate.mentions(second.args[1]))
            body.insert(YieldOp(filter_at(term)))
        element = body.add(ConvolveOp(first, second, axes))
    elif outputs >= FEWEST_TILED:
        group, output, column = body.point(groups, outputs, images * geometry.positions)
        image, position = unflatten(column, (images, geometry.positions))
        body.hint_at(body.group.roots, in_result())
        with body.nested(geometry.depth) as first:
            hint_channels(Index.of(first.args[0]) // geometry.taps)
            body.insert(YieldOp(filter_at(Index.of(first.args[0]))))
        with body.nested(geometry.depth) as second:
            hint_channels(Index.of(second.args[0]) // geometry.taps)
            body.insert(YieldOp(window_at(Index.of(second.args[0]))))
        element = body.add(ProductOp(first, second, rounding_of(op, body.roots.options) == "tf32"))
    else:
        image, group, output, position = unflatten(body.point(op.type.size)[0], shape)
        body.hint_at(body.group.roots, in_result())
        with body.nested(geometry.depth) as first:
            term = Index.of(first.args[0])
            hint_channels(term // geometry.taps)
            body.insert(YieldOp(body.apply("multiply", filter_at(term), window_at(term))))
        element = body.add(ReductionOp(first, *region_of(reduction_by("sum", op.type.dtype))))
    body.known[head.value] = element
    body.write_members(body.group.roots, in_result())


def _places(geometry: Geometry, position: Index, tap: Index) -> list[Index]:
    positions = unflatten(position, [each.positions for each in geometry.axes])
    taps = unflatten(tap, [each.taps for each in geometry.axes])
    return [p * x.stride + k * x.dilation - x.padding for p, k, x in zip(positions, taps, geometry.axes)]
