"""Operators that read or write parts of a tensor."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal

import numpy as np

from mlgraph.core.elements import is_float, total_dtype, wider
from mlgraph.frontend.importers.onnx.node import Flag, Node, Result, Rule, axis_of, call
from mlgraph.frontend.importers.onnx.symbols import Size, Symbol, is_natural, larger
from mlgraph.frontend.importers.onnx.values import Shaped, Value

Combination = Literal["none", "add", "mul", "max", "min", "mean"]

_ENDLESS = (2**31 - 1, 2**63 - 1)  # what exporters write for "to the end"


def _bounds(start: Size, stop: Size, step: Size, size: Size) -> slice:
    """ONNX clamps as Python does, except that a backward slice from before the start keeps one element."""
    if isinstance(step, int) and step < 0 and not is_natural(start) and start != -1:
        start = larger(start, -size)
    forward = isinstance(step, int) and step > 0
    endless = stop in _ENDLESS if forward else isinstance(step, int) and -stop - 1 in _ENDLESS
    return slice(
        None if forward and start == 0 else start,
        None if endless or (forward and stop == size) else stop,
        None if step == 1 else step,
    )


def slice_(
    node: Node, x: Value, starts: Value, ends: Value, axes: Value | None = None, steps: Value | None = None
) -> Result:
    first, last = node.integers(starts, "starts"), node.integers(ends, "ends")
    chosen = [axis_of(n, x.rank) for n in node.numbers(axes, "axes")] if axes else range(len(first))
    strides = node.known(steps, "steps") if steps else [1] * len(first)
    slices = [slice(None)] * x.rank
    for axis, start, stop, step in zip(chosen, first, last, strides, strict=True):
        slices[axis] = _bounds(start, stop, step, x.shape[axis])
    parts = [(each.start, each.stop, each.step) for each in slices]
    symbolic = [any(isinstance(bound, Symbol) for bound in part) for part in parts]
    if x.elements is not None and not any(symbolic):
        return np.asarray(x.elements[tuple(slices)])

    def length(size: Size, part: slice, unknown: bool) -> Size | None:
        if part == slice(None):
            return size
        return None if unknown or isinstance(size, Symbol) else len(range(size)[part])

    items = [":".join("" if each is None else str(each) for each in part).removesuffix(":") for part in parts]
    while items and items[-1] == ":":
        items.pop()
    return Shaped(f"{x}[{', '.join(items)}]", list(map(length, x.shape, slices, symbolic))) if items else x


def gather(node: Node, x: Value, indices: Value, *, axis: int = 0) -> Result:
    axis = axis_of(axis, x.rank)
    if x.elements is not None and indices.numbers is not None:
        return np.asarray(x.elements.take(indices.numbers, axis))
    return f"{x}[{':, ' * axis}{indices.bare}]"


def gather_nd(node: Node, x: Value, indices: Value, *, batch_dims: int = 0) -> Result:
    (depth,) = node.fixed(indices.shape[-1:], "index length")
    batches = [f"arange({x.shape[n]})[:{', None' * (indices.rank - 2 - n)}]" for n in range(batch_dims)]
    text = f"{x}[{', '.join([*batches, *(f'{indices}[..., {n}]' for n in range(depth))])}]"
    return Shaped(text, [*indices.shape[:-1], *x.shape[batch_dims + depth :]])


def gather_elements(node: Node, x: Value, indices: Value, *, axis: int = 0) -> Result:
    axis = axis_of(axis, x.rank)
    items = [":" if n == axis or a == b else f":{b}" for n, (a, b) in enumerate(zip(x.shape, indices.shape))]
    part = x.text if set(items) == {":"} else f"{x}[{', '.join(items)}]"
    return f"take_along_axis({part}, {indices}, {axis})"


def _scattered(
    node: Node, function: str, x: Value, indices: Value, updates: Value, how: Combination, *axis: int
) -> Result:
    if how != "mean":
        return call(function, x, indices, updates, *axis, how=(how, "none"))
    if x.dtype == "bool":
        raise node.refuse("the mean of booleans")
    wide = wider(x.dtype, "f32") if is_float(x.dtype) else total_dtype(x.dtype)
    total, count = (
        call(function, f"{make}({x}, {wide})", indices, f"{make}({updates}, {wide})", *axis, "'add'")
        for make in ("cast", "ones_like")
    )
    return f"cast({total} {'/' if is_float(x.dtype) else '//'} {count}, {x.dtype})"


def scatter_elements(
    node: Node, x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: Combination = "none"
) -> Result:
    return _scattered(node, "scatter_elements", x, indices, updates, reduction, axis_of(axis, x.rank))


def scatter_nd(
    node: Node, x: Value, indices: Value, updates: Value, *, reduction: Combination = "none"
) -> Result:
    return _scattered(node, "scatter_nd", x, indices, updates, reduction)


def one_hot(node: Node, indices: Value, depth: Value, values: Value, *, axis: int = -1) -> Result:
    (count,) = node.known(depth, "a depth")
    if is_float(depth.dtype):
        count = Symbol(f"floor({count})") if isinstance(count, Symbol) else int(count)
    axis = axis_of(axis, indices.rank + 1)
    whole = f"cast({indices}, i64)" if indices.dtype != "i64" else indices.text
    positions = node.let("positions", f"expand_dims({whole}, {axis})")
    classes = f"arange({count})[:{', None' * (indices.rank - axis)}]"
    chosen = f"where({positions} < 0, {positions} + {count}, {positions}) == {classes}"
    shape = [*indices.shape[:axis], count, *indices.shape[axis:]]
    return Shaped(f"where({chosen}, {values}[1], {values}[0])", shape)


def reverse_sequence(
    node: Node, x: Value, lengths: Value, *, batch_axis: Flag = 1, time_axis: Flag = 0
) -> Result:
    if batch_axis == time_axis:
        raise node.refuse("one axis for both batch and time")
    if time_axis == 0:
        return f"reverse_sequences({x}, {lengths})"
    return f"swapaxes(reverse_sequences(swapaxes({x}, 0, 1), {lengths}), 0, 1)"


def tensor_scatter(
    node: Node,
    cache: Value,
    update: Value,
    starts: Value | None = None,
    *,
    axis: int = -2,
    mode: Literal["linear", "circular"] = "linear",
) -> Result:
    if (axis := axis_of(axis, cache.rank)) == 0:
        raise node.refuse("the batch's axis")
    given = starts or f"zeros([{cache.shape[0]}], i64)"
    text = call("updated_cache", cache, update, given, axis, circular=(mode == "circular", False))
    return Shaped(text, cache.shape)


RULES: Mapping[str, Rule] = {
    "Gather": gather,
    "GatherElements": gather_elements,
    "GatherND": gather_nd,
    "OneHot": one_hot,
    "ReverseSequence": reverse_sequence,
    "Scatter": scatter_elements,
    "ScatterElements": scatter_elements,
    "ScatterND": scatter_nd,
    "Slice": slice_,
    "TensorScatter": tensor_scatter,
}
