"""Operators that make tensors or rearrange them. Known values are rearranged here and now."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import accumulate
from math import prod
from typing import Any, Literal

import numpy as np

from mlgraph.core.elements import Array, is_float
from mlgraph.frontend.importers.onnx.halves import in_f32
from mlgraph.frontend.importers.onnx.node import Flag, Node, Result, Rule, axis_of, call
from mlgraph.frontend.importers.onnx.ratios import ratio_after, ratio_of
from mlgraph.frontend.importers.onnx.symbols import (
    Size,
    Symbol,
    at_least_zero,
    is_natural,
    product,
    rounded_up,
)
from mlgraph.frontend.importers.onnx.values import SMALL, Pieces, Shaped, Value, literal, shortest


def _is_small(shape: Sequence[Any]) -> bool:
    return all(isinstance(size, int) for size in shape) and prod(shape) <= SMALL


def constant(
    node: Node,
    *,
    value: Array | None = None,
    value_float: float | None = None,
    value_floats: Sequence[float] | None = None,
    value_int: int | None = None,
    value_ints: Sequence[int] | None = None,
) -> Result:
    choices = (value, value_float, value_floats, value_int, value_ints)
    return np.asarray(next(each for each in choices if each is not None))


def constant_of_shape(node: Node, shape: Value, *, value: Array | None = None) -> Result:
    sizes = node.known(shape, "a shape")
    fill = np.zeros((), np.float32) if value is None else value.reshape(())
    if _is_small(sizes):
        return np.full(sizes, fill)
    return Shaped(f"full({sizes}, {literal(fill)}, {node.dtype})", sizes)


@in_f32
def range_(node: Node, start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Result:
    """Halves are counted in `f32`, whatever `stash_type` says."""
    ((first,), (last,), (step,)) = (node.known(each, "bounds") for each in (start, limit, delta))
    if is_float(node.dtype):
        if any(isinstance(each, Symbol) for each in (first, last, step)):
            span = ratio_after("Sub", ratio_of(last), ratio_of(first))
            exact = ratio_after("Ceil", ratio_after("Div", span, ratio_of(step)))
            count = at_least_zero(exact[0] if exact else Symbol(f"ceil(({last} - {first}) / {step})", False))
        else:
            number = np.float32 if node.dtype == "f32" else np.float64
            count = max(int(np.ceil(float(number(last) - number(first)) / step)), 0)
        return Shaped(f"{start.bare} + arange({count}, dtype={node.dtype}) * {delta.bare}", [count])
    if all(isinstance(each, int) for each in (first, last, step)) and len(range(first, last, step)) <= SMALL:
        return np.arange(first, last, step)
    bounds = [first, last, step] if step != 1 else [first, last] if first != 0 else [last]
    size = last if bounds == [last] and is_natural(last) else None
    return Shaped(call("arange", *bounds, *[f"dtype={node.dtype}"] * (node.dtype != "i64")), [size])


def eye_like(node: Node, x: Value, *, dtype: int = 0, k: int = 0) -> Result:
    return f"eye({x.shape[0]}, {x.shape[1]}, {k}, {node.dtype})"


def shape_of(node: Node, x: Value, *, start: int = 0, end: int | None = None) -> Result:
    return np.array(x.shape[start:end], object)


def reshaped(x: Value, shape: Sequence[Size]) -> Result:
    if x.elements is not None and all(isinstance(size, int) for size in shape):
        return x.elements.reshape([size for size in shape if isinstance(size, int)])
    if tuple(shape) == x.shape:
        return x
    return Shaped(f"reshape({x}, {list(shape)})", [size if is_natural(size) else None for size in shape])


def reshape(node: Node, x: Value, shape: Value, *, allowzero: Flag = 0) -> Result:
    sizes = node.known(shape, "a shape")
    for axis, size in enumerate(sizes[: 0 if allowzero else x.rank]):  # a zero copies the input's size
        if size == 0:
            sizes[axis] = x.shape[axis]
        elif isinstance(size, Symbol) and not size.natural:
            sizes[axis] = Symbol(f"size_or({size}, {x.shape[axis]})", natural=False)
    return reshaped(x, _without_minus_one(sizes, x.shape))


def _without_minus_one(sizes: list[Size], old: Sequence[Size]) -> list[Size]:
    """Say what the -1 stands for, where the symbols cancel and leave a number."""
    remaining, others = list(old), [size for size in sizes if size != -1]
    for size in (each for each in others if isinstance(each, Symbol)):
        if size not in remaining:
            return sizes
        remaining.remove(size)
    total, part = product(remaining), product(each for each in others if isinstance(each, int))
    if isinstance(total, int) and part != 0 and total % part == 0:
        return [total // part if size == -1 else size for size in sizes]
    return sizes


def flatten(node: Node, x: Value, *, axis: int = 1) -> Result:
    return reshaped(x, [product(x.shape[:axis]), product(x.shape[axis:])])


def _is_one(node: Node, size: Size) -> bool:
    truth = size == 1 if isinstance(size, int) else node.assumed(f"{size} == 1")
    if truth is None:
        raise node.open_case(f"{size} == 1", "symbolic sizes and no axes")
    return truth


def squeeze(
    node: Node, x: Value, given_axes: Value | None = None, *, axes: Sequence[int] | None = None
) -> Result:
    if given_axes:
        axes = node.numbers(given_axes, "axes")
    if axes is None:
        axes = [n for n, size in enumerate(x.shape) if _is_one(node, size)]
    chosen = sorted({axis_of(n, x.rank) for n in axes})
    shape = [size for n, size in enumerate(x.shape) if n not in chosen]
    if x.elements is not None or not chosen:
        return reshaped(x, shape)
    return Shaped(f"squeeze({x}, {chosen[0] if len(chosen) == 1 else chosen})", shape)


def unsqueeze(node: Node, x: Value, given_axes: Value | None = None, *, axes: Sequence[int] = ()) -> Result:
    axes = node.numbers(given_axes, "axes") if given_axes else axes
    chosen, shape = sorted(axis_of(n, x.rank + len(axes)) for n in axes), list(x.shape)
    for axis in chosen:
        shape.insert(axis, 1)
    if x.elements is not None or not chosen:
        return reshaped(x, shape)
    return Shaped(f"{x}[{', '.join('None' if n in chosen else ':' for n in range(chosen[-1] + 1))}]", shape)


def transpose(node: Node, x: Value, *, perm: Sequence[int] | None = None) -> Result:
    if x.elements is not None:
        return x.elements.transpose(perm)
    return f"{x}.T" if perm in (None, [1, 0]) else f"transpose({x}, {perm})"


def concat(node: Node, *inputs: Value, axis: int) -> Result:
    known = [each.elements for each in inputs if each.elements is not None]
    if len(known) == len(inputs):
        return np.concatenate(known, axis)
    return inputs[0] if len(inputs) == 1 else f"concatenate({list(inputs)}, {axis})"


def split(
    node: Node,
    x: Value,
    given_sizes: Value | None = None,
    *,
    axis: int = 0,
    split: Sequence[Size] = (),
    num_outputs: int | None = None,
) -> list[Result]:
    axis, count = axis_of(axis, x.rank), len(node.proto.output)
    sizes = node.integers(given_sizes, "sizes") if given_sizes else list(split)
    if not sizes:
        even = rounded_up(x.shape[axis], count)
        sizes = [*[even] * (count - 1), x.shape[axis] - even * (count - 1)]
    starts = accumulate(sizes, initial=0)
    return [_piece(x, axis, start, size) for start, size in zip(starts, sizes)]


def _piece(x: Value, axis: int, start: Size, size: Size) -> Result:
    if x.elements is not None and isinstance(start, int) and isinstance(size, int):
        return x.elements.take(range(start, start + size), axis)
    shape = [*x.shape[:axis], size if is_natural(size) else None, *x.shape[axis + 1 :]]
    return Shaped(f"{x}[{':, ' * axis}{start or ''}:{start + size}]", shape)


def split_to_sequence(
    node: Node, x: Value, given_sizes: Value | None = None, *, axis: int = 0, keepdims: Flag = 1
) -> Result:
    """What PyTorch writes for `split` and `chunk`."""
    sizes = node.known(given_sizes, "sizes") if given_sizes else [1]
    return Pieces(
        **vars(x),
        axis=axis_of(axis, x.rank),
        lengths=sizes if given_sizes and given_sizes.rank else sizes[0],
        keeps_axis=bool(given_sizes or keepdims),
    )


def sequence_at(node: Node, x: Pieces, position: Value) -> Result:
    (n,), axis, total = node.numbers(position, "a position"), x.axis, x.shape[x.axis]
    if isinstance(x.lengths, list):
        return _piece(x, axis, sum(x.lengths[:n]), x.lengths[n])
    if not x.keeps_axis:
        return Shaped(f"{x}[{':, ' * axis}{n}]", x.shape[:axis] + x.shape[axis + 1 :])
    start = x.lengths * (n if n >= 0 else rounded_up(total, x.lengths) + n)
    if isinstance(start, int) and isinstance(total, int) and isinstance(x.lengths, int):
        if not 0 <= start < total:
            raise node.refuse(f"position {n}, which is out of range")
        return _piece(x, axis, start, min(x.lengths, total - start))
    node.script.write(f"assert 0 <= {start} and {start} < {total}, 'a split has no piece {n}'")
    return _piece(x, axis, start, Symbol(f"min({x.lengths}, {total - start})"))


def _before_minus_ones_became_ones(shape: Value) -> Value | None:
    """The `s` of `Where(Equal(s, -1), 1, s)`, which PyTorch writes for its own `expand`."""

    def is_all(value: Value | None, number: int) -> bool:
        return value is not None and value.numbers is not None and bool((value.numbers == number).all())

    if not (choice := shape.made_by("Where")):
        return None
    condition, ones, given = choice.inputs
    test = condition.made_by("Equal") if condition else None
    fits = test and test.inputs[0] is given and is_all(test.inputs[1], -1) and is_all(ones, 1)
    return given if fits and given and given.shape == shape.shape else None


def expand(node: Node, x: Value, shape: Value) -> Result:
    def broadcast(old: Size, new: Size) -> Size:
        if new in (1, old):
            return old
        if old == 1 and (isinstance(new, int) or new.natural):
            return new
        if (isinstance(old, int) and old != 1) or isinstance(new, int):
            return new if isinstance(new, int) else old
        return Symbol(f"expanded_size({new}, {old})")

    sizes = node.known(shape, "a shape")
    if given := _before_minus_ones_became_ones(shape):
        sizes = [
            new if isinstance(new, int) else old for old, new in zip(node.known(given, "a shape"), sizes)
        ]
    rank = max(len(sizes), x.rank)
    sizes = list(map(broadcast, [*[1] * (rank - x.rank), *x.shape], [1] * (rank - len(sizes)) + sizes))
    if x.elements is not None and _is_small(sizes):
        return np.broadcast_to(x.elements, sizes)
    return x if tuple(sizes) == x.shape else Shaped(f"broadcast_to({x}, {sizes})", sizes)


def tile(node: Node, x: Value, repeats: Value) -> Result:
    counts = node.known(repeats, "repeats")
    sizes = [size * count for size, count in zip(x.shape, counts, strict=True)]
    if x.elements is not None and _is_small(sizes):
        return np.tile(x.elements, counts)
    return Shaped(f"tile({x}, {counts})", sizes)


def pad(
    node: Node,
    x: Value,
    pads: Value,
    fill: Value | None = None,
    axes: Value | None = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
) -> Result:
    amounts = node.known(pads, "pads")
    chosen = [axis_of(n, x.rank) for n in node.numbers(axes, "axes")] if axes else range(x.rank)
    pairs = dict(zip(chosen, zip(amounts[: len(chosen)], amounts[len(chosen) :]), strict=True))
    widths = [pairs.get(axis, (0, 0)) for axis in range(x.rank)]
    shape = [size + before + after for size, (before, after) in zip(x.shape, widths)]
    growth = [[at_least_zero(each) for each in pair] for pair in widths]
    cuts = [[0 if is_natural(each) else at_least_zero(-each) for each in pair] for pair in widths]

    def cropped(text: str, sizes: Sequence[Size]) -> str:
        items = [f"{a}:{size - b}" if a or b else ":" for size, (a, b) in zip(sizes, cuts)]
        return f"{text}[{', '.join(items)}]" if any(map(any, cuts)) else text

    if mode != "constant":
        return Shaped(call("pad", cropped(x.text, x.shape), growth, repr(mode)), shape)
    if not fill or 0 in fill.shape:
        text = call("pad", x, growth)
    elif fill.numbers is None:
        text = f"where(pad(ones_like({x}, bool), {growth}), pad({x}, {growth}), {fill})"
    else:
        number = shortest(fill.numbers.item()) if x.dtype == "f32" else fill.numbers.item()
        text = call("pad", x, growth, constant_values=(number, 0))
    return Shaped(cropped(text, [size + a + b for size, (a, b) in zip(x.shape, growth)]), shape)


def trilu(node: Node, x: Value, k: Value | None = None, *, upper: Flag = 1) -> Result:
    return call("triu" if upper else "tril", x, *([k.bare] if k else []))


def depth_to_space(node: Node, x: Value, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Result:
    (batch, channels, height, width), n = x.shape, blocksize
    depth = channels // (n * n)
    blocks, order = (
        ([n, n, depth], [0, 3, 4, 1, 5, 2]) if mode == "DCR" else ([depth, n, n], [0, 1, 4, 2, 5, 3])
    )
    moved = f"transpose(reshape({x}, {[batch, *blocks, height, width]}), {order})"
    return f"reshape({moved}, {[batch, depth, height * n, width * n]})"


def space_to_depth(node: Node, x: Value, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Result:
    (batch, channels, height, width), n = x.shape, blocksize
    order = [0, 3, 5, 1, 2, 4] if mode == "DCR" else [0, 1, 3, 5, 2, 4]
    moved = f"transpose(reshape({x}, {[batch, channels, height // n, n, width // n, n]}), {order})"
    return f"reshape({moved}, {[batch, channels * (n * n), height // n, width // n]})"


RULES: Mapping[str, Rule] = {
    "Concat": concat,
    "Constant": constant,
    "ConstantOfShape": constant_of_shape,
    "DepthToSpace": depth_to_space,
    "Expand": expand,
    "EyeLike": eye_like,
    "Flatten": flatten,
    "Identity": lambda node, x: x,
    "OptionalGetElement": lambda node, x: x,
    "OptionalHasElement": lambda node, x=None: np.array(x is not None),
    "Pad": pad,
    "Range": range_,
    "Reshape": reshape,
    "SequenceAt": sequence_at,
    "Shape": shape_of,
    "Size": lambda node, x: np.array(product(x.shape), object),
    "SpaceToDepth": space_to_depth,
    "Split": split,
    "SplitToSequence": split_to_sequence,
    "Squeeze": squeeze,
    "Tile": tile,
    "Transpose": transpose,
    "Trilu": trilu,
    "Unsqueeze": unsqueeze,
}
