"""The primitives that compute: elementwise functions, reductions and products."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce
from math import prod
from typing import Any

from mlgraph.core.elements import (
    ELEMENTS,
    Kind,
    is_complex,
    is_float,
    is_inexact,
    item_size,
    of_size,
    total_dtype,
    unsigned_like,
)
from mlgraph.core.errors import CompileError, MissingError
from mlgraph.dialects.elementwise import FUNCTIONS, REDUCTIONS
from mlgraph.dialects.tensor import CastOp, CumsumOp, ReduceOp
from mlgraph.dialects.tensor.complex import NO_ORDER
from mlgraph.dialects.types import Value
from mlgraph.frontend.library.scans import require_elements
from mlgraph.frontend.library.shapes import positions_of
from mlgraph.frontend.tensors import operators
from mlgraph.frontend.tensors.conversion import (
    as_axes,
    as_axis,
    as_dtype,
    as_flag,
    as_list,
    as_numbers,
    as_value,
    exact_dtype,
    own_shape,
    through,
)
from mlgraph.frontend.tensors.function import Function
from mlgraph.frontend.tensors.products import einsum, matmul_as
from mlgraph.frontend.tensors.promotion import is_weak, own_dtype
from mlgraph.frontend.tensors.values import Builtin, ElementType, Strength, Tensor, is_number


def _elementwise(name: str) -> Builtin:
    def unary(function: Function, x: Any) -> Any:
        return operators.apply(function, name, [x])

    def binary(function: Function, x: Any, y: Any) -> Any:
        return operators.apply(function, name, [x, y])

    def ternary(function: Function, x: Any, y: Any, z: Any) -> Any:
        return operators.apply(function, name, [x, y, z])

    by_arity: dict[int, Callable[..., Any]] = {1: unary, 2: binary, 3: ternary}
    return Builtin(name if FUNCTIONS[name].public else f"_{name}", by_arity[FUNCTIONS[name].arity])


def where(function: Function, condition: Any, x: Any = None, y: Any = None) -> Any:
    if x is None and y is None:
        return positions_of(function, condition)
    if x is None or y is None:
        raise CompileError("give both x and y, or neither")
    return operators.apply(function, "where", [condition, x, y])


def cast(function: Function, x: Any, dtype: Any) -> Tensor:
    target = as_dtype(dtype)
    if isinstance(x, Tensor):
        return function.tensor(CastOp(as_value(function, x, target) if is_weak(x) else x.value, target))
    exact = target if is_inexact(target) else exact_dtype(x)
    return function.tensor(CastOp(as_value(function, x, exact), target))


def bitcast(function: Function, x: Any, dtype: Any) -> Tensor:
    target = as_dtype(dtype)
    source = _dtype_of_width(x, target) if is_weak(x) else x.dtype
    if is_complex(source) or is_complex(target):
        raise CompileError("bitcast neither takes nor gives complex numbers", hint="use real(z) and imag(z)")
    if "bool" in (source, target):
        raise CompileError("bitcast neither takes nor gives bool", hint="convert it with cast")
    if item_size(source) != item_size(target):
        widths = " and ".join(f"{each} has {ELEMENTS[each].bits}" for each in (source, target))
        raise CompileError(
            f"bitcast keeps the number of bits, but {widths}", hint="cast to a type as wide first"
        )
    value = as_value(function, x, source)
    if source == target:
        return Tensor(function.fresh(value))
    bits = function.map("float_bits", value) if is_float(source) else value
    if is_float(target):
        return Tensor(function.map(f"bits_as_{target}", function.cast(bits, unsigned_like(target))))
    return Tensor(function.cast(bits, target))


def _dtype_of_width(x: Any, target: str) -> str:
    """The type in which a number is as wide as the target, and failing that its own."""
    own = own_dtype(x)
    kind = ELEMENTS[own].kind
    if kind is Kind.SIGNED and not isinstance(x, Tensor) and as_numbers(x).min(initial=0) >= 0:
        kind = Kind.UNSIGNED
    if kind is Kind.FLOAT and item_size(target) == 2:  # which of the two would be a guess
        return target if is_float(target) else own
    return of_size(kind, item_size(target)) or own


def _reduce(
    function: Function, kind: str, x: Any, axis: Any, keepdims: Any, may_be_empty: bool = False
) -> Any:
    keepdims = as_flag(keepdims, "keepdims")
    if axis is None and not keepdims and isinstance(x, tuple | range) and all(map(is_number, as_list(x))):
        return _reduce_numbers(function, kind, as_list(x))
    if axis is None and not keepdims and isinstance(x, tuple) and all(map(_is_like_number, x)):
        start = {"sum": 0, "prod": 1}.get(kind, x[0])
        return reduce(lambda a, b: _combined(function, kind, a, b), x, start)
    if is_number(x) and axis is None:
        return x

    def reduced(value: Value) -> Value:
        shape = value.type.shape
        axes = sorted(as_axes(axis, len(shape)))
        if kind in ("max", "min") and not may_be_empty:
            require_elements(function, kind, prod(shape[each] for each in axes), value)
        result = function.add(
            ReduceOp(_summable(function, value) if kind in ("sum", "prod") else value, kind, axes)
        )
        kept = [1 if each in axes else size for each, size in enumerate(shape)]
        return function.reshape(result, kept) if keepdims else result

    return through(function, x, reduced)


def _is_like_number(value: Any) -> bool:
    """A number, or a scalar that would be one if every size were static and every loop unrolled."""
    return is_number(value) or (
        isinstance(value, Tensor) and not value.shape and value.strength is not Strength.STRONG
    )


def _combined(function: Function, kind: str, first: Any, second: Any) -> Any:
    if kind in ("sum", "prod"):
        return operators.binary(function, "+" if kind == "sum" else "*", first, second)
    return operators.apply(function, REDUCTIONS[kind].function, [first, second])


def _summable(function: Function, x: Value) -> Value:
    return function.cast(x, total_dtype(x.type.dtype))


def _reduce_from(
    function: Function, kind: str, x: Any, axis: Any, keepdims: Any, initial: Any, mask: Any
) -> Any:
    """With NumPy's `initial` and `where`."""
    is_extremum = kind in ("max", "min")
    if mask is not None:
        x = where(function, mask, x, initial if is_extremum else kind == "prod")
    if initial is None:
        return _reduce(function, kind, x, axis, keepdims)
    is_empty = is_extremum and 0 in own_shape(x)  # then only the result's shape and type matter
    total = _reduce(function, "sum" if is_empty else kind, x, axis, keepdims, may_be_empty=True)
    if is_empty:
        return where(
            function, True, initial, cast(function, total, ElementType(own_dtype(x, function.default_float)))
        )
    return operators.apply(function, REDUCTIONS[kind].function, [total, initial])


def _reduce_numbers(function: Function, kind: str, numbers: tuple[Any, ...]) -> Any:
    function.budget.spend(len(numbers))
    if kind in ("sum", "prod"):
        return reduce(lambda a, b: _combined(function, kind, a, b), numbers, int(kind == "prod"))
    if not numbers:
        raise MissingError(f"there is no {kind} of an empty list")
    if any(isinstance(each, complex) for each in numbers):
        raise CompileError(NO_ORDER)
    return math.nan if any(each != each for each in numbers) else (max if kind == "max" else min)(numbers)


def _accumulation(kind: str) -> Builtin:
    def accumulate(
        function: Function, x: Any, axis: Any = None, keepdims: Any = False, dtype: Any = None,
        initial: Any = None, where: Any = None,
    ) -> Any:  # fmt: skip
        x = x if dtype is None else cast(function, x, dtype)
        total = _reduce_from(function, kind, x, axis, keepdims, initial, where)
        return total if dtype is None else cast(function, total, dtype)

    return Builtin(kind, accumulate)


def _extremum(kind: str) -> Builtin:
    def extremum(
        function: Function, x: Any, *numbers: Any, axis: Any = None, keepdims: Any = False,
        initial: Any = None, where: Any = None,
    ) -> Any:  # fmt: skip
        if where is not None and initial is None:
            raise CompileError("with 'where' there may be no element, so give 'initial' too")
        if numbers and not all(map(_is_like_number, (x, *numbers))):
            hint = f"use {kind}imum(x, y) to compare element by element, or {kind}(x, axis=...) to reduce"
            raise CompileError(f"{kind} takes one tensor, or numbers known at compile time", hint=hint)
        return _reduce_from(function, kind, (x, *numbers) if numbers else x, axis, keepdims, initial, where)

    return Builtin(kind, extremum)


def cumsum(function: Function, x: Any, axis: Any = None, dtype: Any = None) -> Tensor:
    if dtype is not None:
        return cast(function, cumsum(function, cast(function, x, dtype), axis), dtype)

    def summed(value: Value) -> Value:
        value = _summable(function, value)
        if axis is None:
            value = function.reshape(value, [value.type.size])
        return function.add(CumsumOp(value, as_axis(axis or 0, len(value.type.shape))))

    return through(function, x, summed)


BUILTINS = (
    *map(_elementwise, FUNCTIONS),
    Builtin("where", where),
    Builtin("cast", cast),
    Builtin("bitcast", bitcast),
    *map(_accumulation, ("sum", "prod")),
    *map(_extremum, ("max", "min")),
    Builtin("_top", lambda function, x, axis, keepdims: _reduce(function, "max", x, axis, keepdims, True)),
    Builtin("cumsum", cumsum),
    Builtin("matmul", matmul_as),
    Builtin("einsum", einsum),
)
