"""The primitives that walk one axis in order: running reductions, and the position of an extreme."""

from __future__ import annotations

from typing import Any

from mlgraph.core.errors import CompileError
from mlgraph.core.messages import Message
from mlgraph.dialects.tensor import ArgReduceOp
from mlgraph.dialects.types import Value
from mlgraph.frontend.tensors.conversion import as_axis, as_flag, as_value, through
from mlgraph.frontend.tensors.function import Function
from mlgraph.frontend.tensors.sizes import may_hold
from mlgraph.frontend.tensors.values import Builtin, Tensor


def _along(function: Function, x: Value, axis: Any) -> tuple[Value, int]:
    """With no axis, all the elements in one row."""
    if axis is None:
        return function.reshape(x, [x.type.size]), 0
    return x, as_axis(axis, len(x.type.shape))


def scan(function: Function, kind: str, x: Any, axis: Any) -> Tensor:
    def scanned(value: Value) -> Value:
        value, number = _along(function, value, axis)
        return function.scan(value, kind, number)

    return through(function, x, scanned)


def require_elements(function: Function, kind: str, count: int, x: Value) -> None:
    message = Message("there is no {} of an empty axis, as in {}", kind, x.type)
    if not may_hold(function, count, ">", 0, message):
        raise CompileError(message)


def arg_reduce(function: Function, kind: str, x: Any, axis: Any, keepdims: Any) -> Tensor:
    whole = as_value(function, x)
    value, number = _along(function, whole, axis)
    require_elements(function, kind, value.type.shape[number], whole)
    positions = function.add(ArgReduceOp(value, kind, number))
    kept = [1 if axis is None or each == number else size for each, size in enumerate(whole.type.shape)]
    return Tensor(function.reshape(positions, kept) if as_flag(keepdims, "keepdims") else positions)


BUILTINS = (Builtin("_scan", scan), Builtin("_arg_reduce", arg_reduce))
