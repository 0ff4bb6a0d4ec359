"""Products of many complex numbers: of matrices, along axes, and running."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from math import prod

from xdsl.ir import Block

from mlgraph.dialects.base import Op, arguments_of
from mlgraph.dialects.tensor import Builder, EmptyOp, ForOp, TensorType, YieldOp
from mlgraph.dialects.types import Value
from mlgraph.transforms.complex.numbers import Complex, Real, multiply


def bilinear(builder: Builder, make: Callable[[Value, Value], Op], left: Complex, right: Complex) -> Complex:
    """Four real products, or two if a factor is real. Three would lose digits."""
    return multiply(left, right, lambda x, y: Real(builder, builder.add(make(x.value, y.value))))


def product(builder: Builder, z: Complex, axes: Sequence[int]) -> Complex:
    """Multiplies one half by the other, until one element is left."""
    shape = z.re.value.type.shape
    kept = [axis for axis in range(len(shape)) if axis not in axes]
    count, rest = prod(shape[axis] for axis in axes), [shape[axis] for axis in kept]
    if not count:
        return Complex.of(builder, builder.full(z.re.value.type.shaped(tuple(rest)), 1))
    z = z.moved(lambda x: builder.reshape(builder.transpose(x, [*kept, *axes]), (*rest, count)))
    along, odd_ones = partial(builder.slice_axis, axis=len(rest)), []
    while count > 1:
        count, is_odd = divmod(count, 2)
        odd_ones += [z.moved(partial(along, start=2 * count, size=1))] if is_odd else []
        lower, upper = (z.moved(partial(along, start=start, size=count)) for start in (0, count))
        z = multiply(lower, upper)
    for each in odd_ones:
        z = multiply(z, each)
    return z.moved(lambda x: builder.reshape(x, rest))


def running_product(builder: Builder, pairs: Value, axis: int) -> Value:
    """A loop along the axis, which carries the product so far."""
    if pairs.type.shape[axis] < 2:
        return pairs
    factors, integer = builder.move_axis(pairs, axis, 0), TensorType.of("i64")
    first = builder.layer(factors, zero := builder.full(integer, 0))
    stack = builder.with_layer(builder.add(EmptyOp(factors.type)), zero, first)

    body = builder.inside(Block(arg_types=[integer, first.type, stack.type]))
    counter, so_far, totals = arguments_of(body.block)
    position = body.map("add", counter, 1)
    factor = Complex.from_pairs(body, body.layer(factors, position))
    total = multiply(Complex.from_pairs(body, so_far), factor).pairs()
    body.insert(YieldOp(total, body.with_layer(totals, position, total)))

    count = builder.full(integer, factors.type.shape[0] - 1)
    return builder.move_axis(builder.insert(ForOp(count, [first, stack], body.block))[1], 0, axis)
