"""Resizing, and sampling at given points."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from mlgraph.core.elements import is_float
from mlgraph.frontend.importers.onnx.halves import in_f32
from mlgraph.frontend.importers.onnx.node import Flag, Node, Result, Rule, axis_of, call
from mlgraph.frontend.importers.onnx.ratios import ratio_of
from mlgraph.frontend.importers.onnx.symbols import Size, Symbol
from mlgraph.frontend.importers.onnx.values import Shaped, Value

Coordinates = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
]
Rounding = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]


def _scaled(size: Size, scale: Any) -> Size:
    if isinstance(scale, float) and scale.is_integer():
        return size * int(scale)
    if isinstance(size, int) and isinstance(scale, float):
        return math.floor(np.float32(size) * np.float32(scale))
    if isinstance(scale, float) and (ratio := ratio_of(scale)):
        return size * ratio[0] // ratio[1]
    return Symbol(f"floor(as_f32({size} * {scale}))")


def _targets(
    node: Node, old: Sequence[Size], scales: Value | None, sizes: Value | None, policy: str
) -> list[tuple[Size, Any]]:
    """The new size of each axis, and its scale where that is not the ratio of the sizes."""
    if not sizes or 0 in sizes.shape:
        if not scales:
            raise node.refuse("neither scales nor sizes")
        factors = node.known(scales, "scales")
        if any(isinstance(each, float) and not 0 < each < math.inf for each in factors):
            raise node.refuse("a scale that is not a positive number")
        return [(_scaled(size, scale), scale) for size, scale in zip(old, factors, strict=True)]
    new = node.known(sizes, "sizes")
    if policy == "stretch":
        return [(size, None) for size in new]
    before, after = node.fixed(old, "sizes and a kept aspect"), node.fixed(new, "sizes and a kept aspect")
    scale = (min if policy == "not_larger" else max)(b / a for a, b in zip(before, after, strict=True))
    return [(math.floor(scale * size + 0.5), scale) for size in before]


def _may_keep_size(scale: Any) -> bool:
    return isinstance(scale, Symbol) or (scale is not None and 1 <= scale < 2)


def _repeated_or_strided(text: str, axis: int, size: Size, scale: Any) -> str | None:
    """Each element n times for a scale of n, and every nth element for a scale of 1 / n."""
    if not isinstance(scale, float):
        return None
    if scale.is_integer():
        return f"repeat({text}, {int(scale)}, {axis})"
    if scale < 1 and np.float32(1 / (step := round(1 / scale))) == np.float32(scale):
        return f"{text}[{':, ' * axis}:{size * step}:{step}]"
    return None


@in_f32
def resize(
    node: Node,
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    *,
    antialias: Flag = 0,
    axes: Sequence[int] = (),
    coordinate_transformation_mode: Coordinates = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: Flag = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    nearest_mode: Rounding = "round_prefer_floor",
) -> Result:
    """One axis after another."""
    if mode != "nearest" and not is_float(x.dtype):
        raise node.refuse(f"{mode} interpolation of integers")
    chosen = [axis_of(n, x.rank) for n in axes] or list(range(x.rank))
    how, cropping = coordinate_transformation_mode, coordinate_transformation_mode == "tf_crop_and_resize"
    if cropping and not roi:
        raise node.refuse("no region to crop")
    targets = _targets(node, [x.shape[n] for n in chosen], scales, sizes, keep_aspect_ratio_policy)
    text, shape, insides = x.text, list(x.shape), []
    for n, (axis, (size, scale)) in enumerate(zip(chosen, targets, strict=True)):
        old, shape[axis] = shape[axis], size
        if size == old and scale in (None, 1) and not how.startswith("tf_"):
            continue
        if (mode, how, nearest_mode) == ("nearest", "asymmetric", "floor") and (
            regular := _repeated_or_strided(text, axis, size, scale)
        ):
            text = regular
            continue
        details = [f"{roi}[{n}::{len(chosen)}]"] * cropping
        # In f64, the error of an f32 scale or region would decide what is nearest, and what lies outside.
        if (mode == "nearest" and scale is not None) or (cropping and x.dtype != "f64"):
            details.append("dtype=f32")
        points = node.let("points", call("source_points", old, size, scale, repr(how), *details))
        if mode == "nearest":
            text = f"take({text}, nearest_indices({points}, {old}, {nearest_mode!r}), {axis})"
        else:
            text = call(
                "interpolate",
                text,
                points,
                axis,
                cubic=(cubic_coeff_a if mode == "cubic" else None, None),
                scale=((scale or Symbol(f"{size} / {old}")) if antialias else 1, 1),
                exclude_outside=(bool(exclude_outside), False),
            )
        text = node.let("resized", text)
        insides.append(f"((0 <= {points}) & ({points} <= {old - 1}))[:{', None' * (x.rank - 1 - axis)}]")
    if cropping:
        text = f"where({' & '.join(insides)}, {text}, cast({extrapolation_value}, {x.dtype}))"
    elif text != x.text and not how.startswith("tf_") and all(_may_keep_size(each) for _, each in targets):
        # PyTorch and ONNX Runtime leave a tensor alone if its scales are too near 1 to change its shape.
        if tuple(shape) == x.shape:
            return x
        if any(isinstance(shape[axis], Symbol) and shape[axis] != x.shape[axis] for axis in chosen):
            text = f"{x} if {x}.shape == {shape} else {text}"
    return Shaped(text, shape)


def upsample(
    node: Node,
    x: Value,
    given_scales: Value | None = None,
    *,
    mode: Literal["nearest", "linear"] = "nearest",
    scales: Sequence[float] = (),
) -> Result | list[Result]:
    """What came before Resize."""
    factors = given_scales or node.translator.constant("scales", np.array(scales), "f32")
    return resize(
        node, x, None, factors, coordinate_transformation_mode="asymmetric", mode=mode, nearest_mode="floor"
    )


@in_f32
def grid_sample(
    node: Node,
    x: Value,
    grid: Value,
    *,
    align_corners: Flag = 0,
    mode: Literal["linear", "bilinear", "nearest", "cubic", "bicubic"] = "linear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
) -> Result:
    if not is_float(x.dtype):
        raise node.refuse("integers")
    return call(
        "grid_sample", x, grid, repr(mode.removeprefix("bi")), repr(padding_mode), bool(align_corners)
    )


@in_f32
def affine_grid(node: Node, theta: Value, size: Value, *, align_corners: Flag = 0) -> Result:
    sizes = node.known(size, "a size")[2:]
    return Shaped(
        call("affine_grid", theta, sizes, bool(align_corners)), [theta.shape[0], *sizes, len(sizes)]
    )


@in_f32
def roi_align(
    node: Node,
    x: Value,
    boxes: Value,
    images: Value,
    *,
    coordinate_transformation_mode: Literal["half_pixel", "output_half_pixel"] = "half_pixel",
    mode: Literal["avg", "max"] = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Result:
    half_pixel = coordinate_transformation_mode == "half_pixel" and node.version >= 16
    bins, scaled = [output_height, output_width], f"{boxes} * {spatial_scale}"
    text = call("aligned_regions", x, scaled, images, bins, max(sampling_ratio, 0), repr(mode), half_pixel)
    return Shaped(text, [boxes.shape[0], x.shape[1], *bins])


RULES: Mapping[str, Rule] = {
    "AffineGrid": affine_grid,
    "GridSample": grid_sample,
    "Resize": resize,
    "RoiAlign": roi_align,
    "Upsample": upsample,
}
