"""Linear quantisation to integers or narrow floats, and the integer products that go with it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal

from mlgraph.core.elements import is_float, is_half, wider
from mlgraph.frontend.importers.onnx.halves import as_f32, in_f32
from mlgraph.frontend.importers.onnx.node import Node, Result, Rule, axis_of
from mlgraph.frontend.importers.onnx.operators.windows import AutoPad, Ints, Window, convolved
from mlgraph.frontend.importers.onnx.values import Shaped, Value


def _spread(setting: Value, x: Value, axis: int, block_size: int = 0) -> str:
    """A scale or zero point for the whole tensor, for each slice or for each block, shaped to meet x."""
    if setting.rank == 0 or setting.shape == (1,):
        return f"{setting}[0]" if setting.rank else setting.text
    axis = axis_of(axis, x.rank)
    if block_size:
        return f"repeat({setting}, {block_size}, {axis})[{':, ' * axis}:{x.shape[axis]}]"
    return f"{setting}[:{', None' * (x.rank - 1 - axis)}]" if setting.rank == 1 else setting.text


def _centred(x: Value, zero: Value | None, axis: int, block_size: int = 0) -> str:
    wide = x.text if is_float(x.dtype) else f"cast({x}, i32)"
    return f"({wide} - {_spread(zero, x, axis, block_size)})" if zero else wide


def quantise(
    node: Node,
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: Literal[0, 1] = 0,
    saturate: int = 1,
) -> Result:
    """Halves divide as halves unless `precision` says `f32`. Integers always saturate."""
    node.untrained(scale)
    scale = as_f32(scale) if precision else scale
    ratio = f"{x} / {_spread(scale, x, axis, block_size)}"
    if is_half(wider(x.dtype, scale.dtype)):
        ratio = f"cast({ratio}, f32)"
    offset = f" + {_spread(zero, x, axis, block_size)}" if zero else ""
    if node.narrow and is_float(node.dtype):
        return node.narrow.nearest(ratio + offset, saturate != 0)
    whole = f"round({ratio}){offset}"
    return node.narrow.clipped(whole) if node.narrow else f"cast({whole}, {node.dtype})"


@in_f32
def dequantise(
    node: Node,
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Result:
    node.untrained(scale)
    return f"{_centred(x, zero, axis, block_size)} * {_spread(scale, x, axis, block_size)}"


def matmul_integer(
    node: Node, a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None
) -> Result:
    return f"{_centred(a, a_zero, -2)} @ {_centred(b, b_zero, -1)}"


@in_f32
def linear_matmul(
    node: Node,
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    scale: Value,
    zero: Value,
) -> Result:
    node.untrained(a_scale, b_scale, scale)
    total = node.let("total", f"{_centred(a, a_zero, -2)} @ {_centred(b, b_zero, -1)}")
    factor = f"{_spread(a_scale, a, -2)} * {_spread(b_scale, b, -1)} / {_spread(scale, a, -2)}"
    return f"cast(round({total} * ({factor})) + {_spread(zero, a, -2)}, {node.dtype})"


def conv_integer(
    node: Node,
    x: Value,
    weight: Value,
    x_zero: Value | None = None,
    weight_zero: Value | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Result:
    window = Window.over(x, kernel_shape or weight.shape[2:], strides, dilations, pads, auto_pad)
    text = convolved(_centred(x, x_zero, 1), _centred(weight, weight_zero, 0), None, window, group)
    return Shaped(f"cast({text}, i32)", window.shape(x.shape[0], weight.shape[0]))


def linear_conv(
    node: Node,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    weight: Value,
    weight_scale: Value,
    weight_zero: Value,
    scale: Value,
    zero: Value,
    bias: Value | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Result:
    node.untrained(x_scale, weight_scale, scale)
    window = Window.over(x, kernel_shape or weight.shape[2:], strides, dilations, pads, auto_pad)
    centred = _centred(x, x_zero, 1), _centred(weight, weight_zero, 0)
    total = node.let("total", convolved(*centred, bias, window, group))
    factor = f"{_spread(x_scale, x, 1)} * {_spread(weight_scale, x, 1)} / {_spread(scale, x, 1)}"
    text = f"cast(round({total} * ({factor})) + {_spread(zero, x, 1)}, {node.dtype})"
    return Shaped(text, window.shape(x.shape[0], weight.shape[0]))


RULES: Mapping[str, Rule] = {
    "ConvInteger": conv_integer,
    "DequantizeLinear": dequantise,
    "MatMulInteger": matmul_integer,
    "QLinearConv": linear_conv,
    "QLinearMatMul": linear_matmul,
    "QuantizeLinear": quantise,
}
