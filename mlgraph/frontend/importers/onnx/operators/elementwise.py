"""Elementwise operators. Those that take part in shape arithmetic are folded when their inputs are known."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any, Literal

import numpy as np

from mlgraph.core.elements import NUMPY_TYPES, Array, is_float, is_half, is_integer, wider
from mlgraph.frontend.importers.onnx.halves import in_f32
from mlgraph.frontend.importers.onnx.node import Flag, Node, Result, Rule, call
from mlgraph.frontend.importers.onnx.ratios import ratio_after, ratio_of
from mlgraph.frontend.importers.onnx.symbols import Symbol, is_natural, towards_zero
from mlgraph.frontend.importers.onnx.values import SMALL, Value, operands

Fold = Callable[..., Any]


def _folded(
    node: Node, inputs: Sequence[Value], template: str, numeric: Fold, exact: Fold | None
) -> Array | None:
    """`exact` may give a simpler form for integers of which some are symbols, or else None."""
    arrays = [each.elements for each in inputs if each.elements is not None]
    if len(arrays) < len(inputs):
        return None
    if all(each.dtype != object for each in arrays):
        return np.asarray(numeric(*arrays))
    if np.broadcast(*arrays).size > SMALL or is_half(node.dtype):  # a symbol would not be rounded
        return None

    def element(*items: Any) -> Any:
        if not any(isinstance(each, Symbol) for each in items):
            return numeric(*(NUMPY_TYPES[each.dtype].type(item) for each, item in zip(inputs, items))).item()
        if exact and not is_float(inputs[-1].dtype) and (simpler := exact(*items)) is not None:
            return simpler
        ratios = [ratio_of(item, is_integer(each.dtype)) for each, item in zip(inputs, items)]
        is_cast = node.proto.op_type.startswith("Cast")
        ratio = ratios[0] if is_cast and node.dtype != "bool" else ratio_after(node.proto.op_type, *ratios)
        if ratio and is_integer(node.dtype):
            return towards_zero(*ratio)
        text = template.format(*(f"({each})" for each in items))
        return Symbol(f"as_f32({text})" if node.dtype == "f32" else text, False, ratio)

    return np.asarray(np.frompyfunc(element, len(arrays), 1)(*arrays), object)


def _applied(
    node: Node, inputs: Sequence[Value], template: str, numeric: Fold | None = None, exact: Fold | None = None
) -> Result:
    folded = _folded(node, inputs, template, numeric, exact) if numeric else None
    return template.format(*operands(*inputs)) if folded is None else folded


def _row(template: str, numeric: Fold | None = None, exact: Fold | None = None) -> Rule:
    return lambda node, *inputs: _applied(node, inputs, template, numeric, exact)


def _chain(template: str, numeric: Fold) -> Rule:
    """An operator of any number of inputs, from one of two."""

    def rule(node: Node, *inputs: Value) -> Result:
        fields = [f"{{{n}}}" for n in range(len(inputs))]
        if len(inputs) == 1:
            return inputs[0]
        return _applied(node, inputs, reduce(template.format, fields), lambda *each: reduce(numeric, each))

    return rule


def _equal(a: Any, b: Any) -> bool | None:
    """Exporters compare sizes with -1 before an Expand."""
    negative = any(isinstance(each, int) and each < 0 for each in (a, b))
    return True if a == b else False if negative and (is_natural(a) or is_natural(b)) else None


def divide(node: Node, a: Value, b: Value) -> Result:
    if is_float(a.dtype):
        return _applied(node, [a, b], "{} / {}", np.divide)
    return _applied(
        node,
        [a, b],
        "truncated_divide({}, {})",
        lambda x, y: (x - np.fmod(x, y)) // y,
        lambda x, y: towards_zero(x, y) if is_natural(y) else None,
    )


def modulo(node: Node, a: Value, b: Value, *, fmod: Flag = 0) -> Result:
    if not fmod:
        return _applied(node, [a, b], "{} % {}", np.mod, operator.mod)
    return _applied(node, [a, b], "fmod({}, {})" if is_float(a.dtype) else "integer_fmod({}, {})", np.fmod)


def power(node: Node, x: Value, y: Value) -> Result:
    if x.elements is None and y.is_number and y.elements == 2:
        return f"square({x})"
    if x.dtype == y.dtype:
        return _applied(node, [x, y], "{} ** {}", np.power if is_float(x.dtype) else None)
    if x.dtype == "f32" and y.is_number:
        return f"{x} ** {y.bare}"
    if is_float(y.dtype):
        return f"cast(cast({x}, f64) ** {y}, {x.dtype})"
    if is_integer(x.dtype) and is_float(wider(x.dtype, y.dtype)):  # a float would round the result
        return f"cast(cast({x}, i64) ** cast({y}, i64), {x.dtype})"
    return f"cast({x} ** {y}, {x.dtype})"


def where(node: Node, condition: Value, a: Value, b: Value) -> Result:
    def choose(chosen: Any, first: Any, second: Any) -> Any:
        if not isinstance(chosen, Symbol):
            return first if chosen else second
        return second + chosen.ratio[0] * (first - second) if chosen.ratio and is_integer(a.dtype) else None

    folded = _folded(node, [condition, a, b], "{1} if {0} else {2}", np.where, choose)
    return call("where", condition, *operands(a, b)) if folded is None else folded


def cast(node: Node, x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Result:
    """`round_mode` applies only to float8e8m0, which is refused."""
    return cast_like(node, x, x, saturate=saturate)


def cast_like(node: Node, x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up") -> Result:
    target = node.dtype
    if node.narrow and not is_float(target):
        raise node.refuse(f"a result of type {node.narrow.name}")  # ONNX does not say what an overflow gives
    if node.narrow:
        return node.narrow.nearest(x.text if x.dtype in ("f32", "f64") else f"cast({x}, f32)", saturate != 0)
    if target == x.dtype:
        return replace(x, narrow=None) if x.narrow else x
    holds_sizes = target in ("i32", "i64") or not is_integer(target)
    if not holds_sizes and x.numbers is None:  # a symbol would not wrap
        return f"cast({x}, {target})"
    template = "{} != 0" if target == "bool" else "1.0 * {}" if is_float(target) else "truncated({})"
    same = None if target == "bool" or is_float(target) or x.dtype == "bool" else lambda each: each
    folded = _folded(node, [x], template, lambda each: each.astype(NUMPY_TYPES[target]), same)
    return f"cast({x}, {target})" if folded is None else folded


def bit_cast(node: Node, x: Value, *, to: int) -> Result:
    if is_float(x.dtype) and x.numbers is not None and any(each != each for each in x.numbers.flat):
        raise node.refuse("a constant NaN")  # which the text would spell without its bits
    return call("cast" if "bool" in (x.dtype, node.dtype) else "bitcast", x, node.dtype)


def clip(node: Node, x: Value, low: Value | None = None, high: Value | None = None) -> Result:
    template, inputs = "{}", [x]
    steps: list[Fold] = []
    for limit, name, numeric in ((low, "maximum", np.maximum), (high, "minimum", np.minimum)):
        if limit:
            template, inputs, steps = f"{name}({template}, {{}})", [*inputs, limit], [*steps, numeric]

    def clipped(value: Any, *limits: Any) -> Any:
        return reduce(lambda result, step: step[0](result, step[1]), zip(steps, limits), value)

    if (folded := _folded(node, inputs, template, clipped, None)) is not None:
        return folded
    return call("clip", x, *(each and each.bare for each in (low, high)))


def is_inf(node: Node, x: Value, *, detect_negative: Flag = 1, detect_positive: Flag = 1) -> Result:
    if detect_negative and detect_positive:
        return f"isinf({x})"
    if detect_negative or detect_positive:
        return f"{x} == {'-' * detect_negative}inf"
    return f"zeros_like({x}, bool)"


def bit_shift(node: Node, x: Value, count: Value, *, direction: Literal["LEFT", "RIGHT"]) -> Result:
    return _applied(node, [x, count], "{} << {}" if direction == "LEFT" else "{} >> {}")


def gelu(node: Node, x: Value, *, approximate: Literal["none", "tanh"] = "none") -> Result:
    return f"gelu({x})" if approximate == "tanh" else f'gelu({x}, approximate="none")'


@in_f32
def leaky_relu(node: Node, x: Value, *, alpha: float = 0.01) -> Result:
    return f"where({x} < 0, {alpha} * {x}, {x})"


@in_f32
def elu(node: Node, x: Value, *, alpha: float = 1.0) -> Result:
    return f"where({x} < 0, {f'{alpha} * ' * (alpha != 1)}expm1({x}), {x})"


@in_f32
def hard_sigmoid(node: Node, x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Result:
    return f"clip({alpha} * {x} + {beta}, 0, 1)"


def dropout(
    node: Node,
    x: Value,
    rate: Value | None = None,
    training: Value | None = None,
    *,
    ratio: float = 0.5,
    seed: int | None = None,
) -> list[Result]:
    """`ratio` belongs to old opsets, which never train."""
    if not training or not node.numbers(training, "its training mode")[0]:
        return [x, f"ones_like({x}, bool)"]
    if seed is not None and not (rate and node.numbers(rate, "its ratio") == [0]):
        raise node.refuse("a seed of its own")
    chance = rate.bare if rate else 0.5
    kept = node.let("kept", f"random_uniform({x}.shape) >= {chance}")
    return [f"where({kept}, {x} / {f'cast(1 - {chance}, {x.dtype})'}, 0)", kept]


RULES: Mapping[str, Rule] = {
    "Abs": _row("abs({})", np.abs, lambda x: x if is_natural(x) else Symbol(f"max({x}, {-x})")),
    "Acos": _row("arccos({})"),
    "Acosh": _row("arccosh({})"),
    "Add": _row("{} + {}", np.add, operator.add),
    "And": _row("{} & {}", np.logical_and),
    "Asin": _row("arcsin({})"),
    "Asinh": _row("arcsinh({})"),
    "Atan": _row("arctan({})"),
    "Atanh": _row("arctanh({})"),
    "BitCast": bit_cast,
    "BitShift": bit_shift,
    "BitwiseAnd": _row("{} & {}", np.bitwise_and),
    "BitwiseNot": _row("~{}", np.invert),
    "BitwiseOr": _row("{} | {}", np.bitwise_or),
    "BitwiseXor": _row("{} ^ {}", np.bitwise_xor),
    "Cast": cast,
    "CastLike": cast_like,
    "Ceil": _row("ceil({})", np.ceil),
    "Clip": clip,
    "Cos": _row("cos({})"),
    "Cosh": _row("cosh({})"),
    "Div": divide,
    "Dropout": dropout,
    "Elu": elu,
    "Equal": _row("{} == {}", np.equal, _equal),
    "Erf": _row("erf({})"),
    "Erfc": _row("erfc({})"),
    "Exp": _row("exp({})"),
    "Expm1": _row("expm1({})"),
    "Floor": _row("floor({})", np.floor),
    "Gelu": gelu,
    "Greater": _row("{} > {}", np.greater),
    "GreaterOrEqual": _row("{} >= {}", np.greater_equal),
    "HardSigmoid": hard_sigmoid,
    "IsInf": is_inf,
    "IsNaN": _row("isnan({})"),
    "LeakyRelu": leaky_relu,
    "Less": _row("{} < {}", np.less),
    "LessOrEqual": _row("{} <= {}", np.less_equal),
    "Log1p": _row("log1p({})"),
    "Max": _chain("maximum({}, {})", np.maximum),
    "Mean": in_f32(lambda node, *inputs: f"({' + '.join(operands(*inputs))}) / {len(inputs)}"),
    "Min": _chain("minimum({}, {})", np.minimum),
    "Mod": modulo,
    "Mul": _row("{} * {}", np.multiply, operator.mul),
    "Neg": _row("-{}", np.negative),
    "Not": _row("~{}", np.logical_not),
    "Or": _row("{} | {}", np.logical_or),
    "PRelu": lambda node, x, slope: f"where({x} < 0, {slope.bare} * {x}, {x})",
    "Pow": power,
    "Reciprocal": _row("1 / {}", np.reciprocal),
    "Relu": _row("relu({})"),
    "Round": _row("round({})", np.rint),
    "Sigmoid": _row("sigmoid({})"),
    "Sign": _row("sign({})", np.sign),
    "Sin": _row("sin({})"),
    "Sinh": _row("sinh({})"),
    "Softplus": _row("softplus({})"),
    "Sqrt": _row("sqrt({})", np.sqrt),
    "Sub": _row("{} - {}", np.subtract, operator.sub),
    "Sum": _chain("{} + {}", np.add),
    "Tan": _row("tan({})"),
    "Tanh": _row("tanh({})"),
    "Where": where,
    "Xor": _row("{} ^ {}", np.logical_xor),
}
