"""Operators that work along axes: reductions, running totals and ranking."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mlgraph.core.elements import integer_range, is_float
from mlgraph.frontend.importers.onnx.halves import in_f32
from mlgraph.frontend.importers.onnx.node import Flag, Node, Result, Rule, axis_of, call
from mlgraph.frontend.importers.onnx.symbols import Size, Symbol, larger, smaller
from mlgraph.frontend.importers.onnx.values import Shaped, Value

_OF_SYMBOLS: Mapping[str, Any] = {"max": np.frompyfunc(larger, 2, 1), "min": np.frompyfunc(smaller, 2, 1)}


def lowest(dtype: str) -> Any:
    return -np.inf if is_float(dtype) else False if dtype == "bool" else integer_range(dtype)[0]


def _highest(dtype: str) -> Any:
    return np.inf if is_float(dtype) else True if dtype == "bool" else integer_range(dtype)[1]


def _in_own_type(text: str, x: Value) -> str:
    """The library widens integers, and ONNX does not."""
    return text if is_float(x.dtype) else f"cast({text}, {x.dtype})"


def _reduction(function: str, inner: str = "{}", outer: str = "{}", fold: np.ufunc | None = None) -> Rule:
    def rule(
        node: Node,
        x: Value,
        given_axes: Value | None = None,
        *,
        axes: Sequence[int] = (),
        keepdims: Flag = 1,
        noop_with_empty_axes: Flag = 0,
    ) -> Result:
        chosen = sorted(
            {axis_of(n, x.rank) for n in (node.numbers(given_axes, "axes") if given_axes else axes)}
        )
        if not chosen and not noop_with_empty_axes:
            chosen = list(range(x.rank))
        shape = [1 if n in chosen else size for n, size in enumerate(x.shape) if keepdims or n not in chosen]
        of_nothing = {"max": lowest(x.dtype), "min": _highest(x.dtype)}.get(function)
        if of_nothing is not None and any(x.shape[n] == 0 for n in chosen):
            return Shaped(call("full", shape, of_nothing, x.dtype), shape)
        may_be_empty = any(isinstance(x.shape[n], Symbol) for n in chosen)
        foldable = x.numbers is not None or (len(chosen) == 1 and x.dtype != "bool")
        if fold and foldable and x.elements is not None and not is_float(x.dtype):
            combine = fold if x.numbers is not None else _OF_SYMBOLS.get(function, fold)
            return np.asarray(combine.reduce(x.elements, tuple(chosen), keepdims=bool(keepdims)))
        exact = function in ("max", "min", "sum", "prod") and outer == "{}"
        text = call(
            function,
            inner.format(x if exact or is_float(x.dtype) else f"cast({x}, f64)"),
            axis=(chosen[0] if len(chosen) == 1 else chosen, list(range(x.rank)) if x.rank != 1 else 0),
            keepdims=(bool(keepdims), False),
            initial=(of_nothing if may_be_empty else None, None),
        )
        return Shaped(text if function in ("max", "min") else _in_own_type(outer.format(text), x), shape)

    is_one_step = function in ("max", "min", "sum", "mean", "prod") and inner == outer == "{}"
    return rule if is_one_step else in_f32(rule)


def _position(function: str) -> Rule:
    def rule(
        node: Node, x: Value, *, axis: int = 0, keepdims: Flag = 1, select_last_index: Flag = 0
    ) -> Result:
        searched = f"flip({x}, {axis})" if select_last_index else x
        found = call(function, searched, axis, keepdims=(bool(keepdims), False))
        return f"{x.shape[axis] - 1} - {found}" if select_last_index else found

    return rule


def _running(function: str, identity: int) -> Rule:
    def rule(node: Node, x: Value, given_axis: Value, *, exclusive: Flag = 0, reverse: Flag = 0) -> Result:
        axis = axis_of(node.numbers(given_axis, "an axis")[0], x.rank)
        text = f"flip({x}, {axis})" if reverse else x.text
        text = f"shifted_along({text}, {axis}, 1, {identity})" if exclusive else text
        text = _in_own_type(f"{function}({text}, {axis})", x)
        return f"flip({text}, {axis})" if reverse else text

    return rule


def top_k(
    node: Node, x: Value, k: Value, *, axis: int = -1, largest: Flag = 1, sorted: Flag = 1
) -> list[Result]:
    """The order is free when `sorted` is 0."""
    axis, (count,) = axis_of(axis, x.rank), node.integers(k, "count")
    keys = x.text if not largest else f"-{x}" if is_float(x.dtype) else f"~{x}"
    order = node.let("order", f"argsort({keys}, {axis})[{':, ' * axis}:{count}]")
    shape: list[Size | None] = [None if n == axis else size for n, size in enumerate(x.shape)]
    return [Shaped(f"take_along_axis({x}, {order}, {axis})", shape), Shaped(order, shape)]


def _along_rows(function: str) -> Rule:
    """Before opset 13, these took all the axes from `axis` on together."""

    def rule(node: Node, x: Value, *, axis: int | None = None) -> Result:
        axis = axis_of(axis if axis is not None else 1 if node.version < 13 else -1, x.rank)
        if axis == x.rank - 1 or node.version >= 13:
            return call(function, x, axis=(axis, x.rank - 1))
        rows = f"reshape({x}, {x}.shape[:{axis}] + [prod({x}.shape[{axis}:])])"
        return f"reshape({function}({rows}), {x}.shape)"

    return rule


def softmax(node: Node, x: Value, *, axis: int | None = None) -> Result | list[Result]:
    """ONNX's tests of attention in `f16` expect the roundings of its own definition."""
    return _along_rows("stepwise_softmax" if x.dtype == "f16" else "softmax")(node, x, axis=axis)


def logarithm(node: Node, x: Value) -> Result | list[Result]:
    """The logarithm of a sum of exponentials is kept whole, since the sum would round small terms away."""
    total = x.made_by("ReduceSum")
    if total and (terms := total.inputs[0]) and (powers := terms.made_by("Exp")):
        return _reduction("precise_logsumexp")(node, *powers.inputs, *total.inputs[1:], **total.attributes)
    return f"log({x})"


RULES: Mapping[str, Rule] = {
    "ArgMax": _position("argmax"),
    "ArgMin": _position("argmin"),
    "CumProd": in_f32(_running("cumprod", 1)),
    "CumSum": _running("cumsum", 0),
    "Hardmax": _along_rows("hardmax"),
    "Log": logarithm,
    "LogSoftmax": in_f32(_along_rows("precise_log_softmax")),
    "ReduceL1": _reduction("sum", "abs({})"),
    "ReduceL2": _reduction("sum", "square({})", "sqrt({})"),
    "ReduceLogSum": _reduction("sum", outer="log({})"),
    "ReduceLogSumExp": _reduction("logsumexp"),
    "ReduceMax": _reduction("max", fold=np.maximum),
    "ReduceMean": _reduction("mean"),
    "ReduceMin": _reduction("min", fold=np.minimum),
    "ReduceProd": _reduction("prod", fold=np.multiply),
    "ReduceSum": _reduction("sum", fold=np.add),
    "ReduceSumSquare": _reduction("sum", "square({})"),
    "Softmax": softmax,
    "TopK": top_k,
}
