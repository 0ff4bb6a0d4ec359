"""An operator on halves rounds once, at its end, however many steps its rule writes.

Otherwise a sum of squares would overflow `f16`, and a coordinate in `bf16` would miss its element.
"""

from __future__ import annotations

from dataclasses import replace
from functools import wraps
from typing import Any

from mlgraph.core.elements import is_half, widened
from mlgraph.frontend.importers.onnx.node import Node, Result, Rule
from mlgraph.frontend.importers.onnx.values import Shaped, Value


def in_f32(rule: Rule) -> Rule:
    """The rule sees `f32` wherever the node has a half."""

    @wraps(rule)
    def between_casts(node: Node, *inputs: Value | None, **attributes: Any) -> list[Result]:
        inner = replace(node, dtypes=["f32" if is_half(each) else each for each in node.dtypes])
        results = rule(inner, *(each and as_f32(each) for each in inputs), **attributes)
        return list(map(_rounded, results if isinstance(results, list) else [results], node.dtypes))

    return between_casts


def as_f32(x: Value) -> Value:
    """A half in `f32`, and any other value as it is."""
    if not is_half(x.dtype):
        return x
    elements = None if x.numbers is None else widened(x.numbers)
    return replace(x, text=f"cast({x}, f32)", dtype="f32", elements=elements, narrow=None)


def _rounded(result: Result, dtype: str) -> Result:
    if not is_half(dtype):
        return result
    if isinstance(result, Shaped | Value):
        return Shaped(f"cast({result.text}, {dtype})", result.shape)
    return f"cast({result}, {dtype})" if isinstance(result, str) else result
