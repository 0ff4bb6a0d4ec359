"""The derivatives of reductions and scans.

A gradient takes the result's gradient `g`, and gives the operand's. A tangent takes the operand's tangent
`t`, and gives the result's.

None divides by an element, so each is right to every order where elements are zero.
"""

from __future__ import annotations

from math import prod
from types import MappingProxyType

from mlgraph.core.elements import is_half
from mlgraph.dialects.elementwise import REDUCTIONS
from mlgraph.dialects.tensor import Builder, ConcatenateOp, GatherOp, IotaOp, MapOp, ReduceOp, Scan, ScatterOp
from mlgraph.dialects.tensor.ops import uniform_value
from mlgraph.dialects.tensor.padding import mask_of
from mlgraph.dialects.types import Value


def _spread(builder: Builder, op: ReduceOp, value: Value) -> Value:
    """A value shaped like the result, repeated along the reduced axes."""
    shape = op.x.type.shape
    kept = [1 if axis in op.axes.data else size for axis, size in enumerate(shape)]
    return builder.broadcast(builder.reshape(value, kept), shape)


def attains(builder: Builder, x: Value, extremum: Value) -> Value:
    """Where an element is the extremum. A NaN always is."""
    return builder.map("or", builder.map("equal", x, extremum), builder.map("not_equal", x, x))


def sum_gradient(builder: Builder, op: ReduceOp, g: Value) -> Value:
    return _spread(builder, op, g)


def extremum_gradient(builder: Builder, op: ReduceOp, g: Value) -> Value:
    """Tied elements share it evenly."""
    tied = attains(builder, op.x, _spread(builder, op, op.value))
    wide = builder.widened(g)
    counted, x = builder.cast(tied, wide.type.dtype), op.x
    identity = REDUCTIONS[op.kind.data].identity(x.type.dtype)
    while isinstance(mask := x.owner, MapOp) and mask_of(mask) and uniform_value(mask.inputs[2]) == identity:
        counted, x = builder.map("where", mask.inputs[0], counted, 0), mask.inputs[1]  # padding is no tie
    ties = builder.reduce(counted, "sum", op.axes.data)
    share = builder.cast(builder.map("divide", wide, ties), g.type.dtype)
    return builder.map("where", tied, _spread(builder, op, share), 0)


def product_gradient(builder: Builder, op: ReduceOp, g: Value) -> Value:
    axes, shape = op.axes.data, op.x.type.shape
    order = [axis for axis in range(len(shape)) if axis not in axes] + list(axes)
    rows = builder.reshape(builder.transpose(op.x, order), (op.type.size, prod(shape[axis] for axis in axes)))
    others = builder.reshape(_product_of_others(builder, builder.widened(rows)), [shape[n] for n in order])
    derivative = builder.transpose(others, [order.index(axis) for axis in range(len(order))])
    gradient = builder.map("chain", _spread(builder, op, builder.widened(g)), derivative)
    return builder.cast(gradient, g.type.dtype)


def _product_of_others(builder: Builder, rows: Value) -> Value:
    """By halving: an element's partner in the other half, times the product of the other pairs."""
    size = rows.type.shape[1]
    if size == 1:
        return builder.full(rows.type, 1)
    half = (size + 1) // 2
    even = builder.pad_axis(rows, 1, 0, 2 * half, fill=1)
    first, second = builder.slice_axis(even, 1, 0, half), builder.slice_axis(even, 1, half, half)
    rest = _product_of_others(builder, builder.map("multiply", first, second))
    halves = [builder.map("multiply", rest, other) for other in (second, first)]
    return builder.slice_axis(builder.add(ConcatenateOp(halves, 1)), 1, 0, size)


def running_sum_gradient(builder: Builder, op: Scan, g: Value) -> Value:
    axis = op.axis.data
    return builder.flip(builder.scan(builder.flip(g, axis), "sum", axis), axis)


def running_extremum_gradient(builder: Builder, op: Scan, g: Value) -> Value:
    """Each result is a copy of the latest element that attains it, and hands its gradient to that one."""
    sources, zeros = _attaining(builder, op), builder.full(op.type.shaped((op.type.size,)), 0)
    return builder.reshape(builder.add(ScatterOp(zeros, sources, g, 0, "sum")), op.type.shape)


def _attaining(builder: Builder, op: Scan) -> Value:
    """The flat position of the element that each result is a copy of."""
    positions = builder.reshape(builder.add(IotaOp(op.type.size)), op.type.shape)  # these grow on every axis
    candidates = builder.map("where", attains(builder, op.x, op.value), positions, 0)
    return builder.scan(candidates, "max", op.axis.data)


def running_product_gradient(builder: Builder, op: Scan, g: Value) -> Value:
    """Since `y[i] = y[i - 1] * x[i]`, it is `y[i - 1] * s[i]`, where `s[i] = g[i] + x[i + 1] * s[i + 1]`."""
    axis = op.axis.data
    if op.type.shape[axis] == 1:
        return g
    total = _recurrence(builder, builder.cast(g, "f64"), _shifted(builder, op.x, axis, -1), axis, -1)
    return builder.cast(builder.map("strong_multiply", total, _earlier_products(builder, op)), op.type.dtype)


def _earlier_products(builder: Builder, op: Scan) -> Value:
    """`y[i - 1]`, in f64. A half may have overflowed where the running product did not."""
    axis = op.axis.data
    products = builder.scan(builder.widened(op.x), "prod", axis) if is_half(op.type.dtype) else op.value
    return builder.cast(_shifted(builder, products, axis, 1, fill=1), "f64")


def _shifted(builder: Builder, x: Value, axis: int, distance: int, fill: float = 0) -> Value:
    length = x.type.shape[axis]
    kept = builder.slice_axis(x, axis, max(0, -distance), length - abs(distance))
    return builder.pad_axis(kept, axis, max(0, distance), length, fill=fill)


def _recurrence(builder: Builder, total: Value, factor: Value, axis: int, span: int) -> Value:
    """Solves `s[i] = total[i] + factor[i] * s[i - span]`, where `span` is 1 or -1.

    Each step keeps that true and doubles the span, until `i - span` is outside. A zero wins every product,
    since what it cuts off may have overflowed. A factor is the ratio of two running products, which f32 may
    not hold, but f64 does.
    """
    factor = builder.cast(factor, "f64")
    while abs(span) < total.type.shape[axis]:
        carried = builder.map("strong_multiply", _shifted(builder, total, axis, span), factor)
        total = builder.map("add", total, carried)
        factor = builder.map("strong_multiply", factor, _shifted(builder, factor, axis, span))
        span *= 2
    return total


def reduction_tangent(builder: Builder, op: ReduceOp, t: Value) -> Value:
    """The result has one element for all that it reduces, so its gradient is all of its Jacobian."""
    kind = op.kind.data if op.x.type.size else "sum"
    if kind != "sum":
        t = builder.widened(t)
        slopes = REDUCE_GRADIENTS[kind](builder, op, builder.full(op.type.typed(t.type.dtype), 1))
        t = builder.map("chain" if kind == "prod" else "strong_multiply", t, slopes)
    return builder.cast(builder.reduce(t, "sum", op.axes.data), op.type.dtype)


def scan_tangent(builder: Builder, op: Scan, t: Value) -> Value:
    axis = op.axis.data
    if op.reduction == "sum" or op.type.shape[axis] == 1 or not op.type.size:
        return builder.scan(t, "sum", axis)
    if op.reduction != "prod":
        return builder.add(GatherOp(builder.reshape(t, [t.type.size]), _attaining(builder, op), 0))
    own = builder.map("strong_multiply", builder.cast(t, "f64"), _earlier_products(builder, op))
    return builder.cast(_recurrence(builder, own, op.x, axis, 1), op.type.dtype)


REDUCE_GRADIENTS = MappingProxyType(
    {"sum": sum_gradient, "prod": product_gradient, "max": extremum_gradient, "min": extremum_gradient}
)
SCAN_GRADIENTS = MappingProxyType(
    {
        "sum": running_sum_gradient,
        "prod": running_product_gradient,
        "max": running_extremum_gradient,
        "min": running_extremum_gradient,
    }
)
