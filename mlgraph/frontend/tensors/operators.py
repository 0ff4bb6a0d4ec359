"""Operators and elementwise functions: as in Python on compile-time values, as in NumPy on tensors."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np

from mlgraph.core.elements import (
    holds,
    integer_range,
    is_complex,
    is_float,
    is_inexact,
    is_integer,
    is_signed,
    is_unsigned,
    real_of,
)
from mlgraph.core.errors import CompileError, MissingError
from mlgraph.core.messages import Message
from mlgraph.core.sizes import interval_of
from mlgraph.dialects.elementwise import FUNCTIONS
from mlgraph.dialects.tensor import MapOp
from mlgraph.dialects.tensor.complex import function_refusal
from mlgraph.dialects.types import Value
from mlgraph.frontend import limits
from mlgraph.frontend.tensors.conversion import (
    as_form,
    as_list,
    as_value,
    common_shape,
    exact_dtype,
    own_form,
)
from mlgraph.frontend.tensors.function import Function
from mlgraph.frontend.tensors.products import matmul
from mlgraph.frontend.tensors.promotion import combine, common_dtype, is_weak, own_dtype, strength_of
from mlgraph.frontend.tensors.sizes import EXTREMA, as_seen, on_sizes, size_in, sizes_behind, sizes_in
from mlgraph.frontend.tensors.values import (
    SparseMatrix,
    Strength,
    Tensor,
    describe_value,
    is_number,
    leaves_of,
)

_BINARY: MappingProxyType[str, tuple[str, Callable[[Any, Any], Any]]] = MappingProxyType(
    {
        "+": ("add", operator.add),
        "-": ("subtract", operator.sub),
        "*": ("multiply", operator.mul),
        "/": ("divide", operator.truediv),
        "//": ("floor_divide", operator.floordiv),
        "%": ("remainder", operator.mod),
        "**": ("power", operator.pow),
        "&": ("and", operator.and_),
        "|": ("or", operator.or_),
        "^": ("xor", operator.xor),
        "<<": ("left_shift", operator.lshift),
        ">>": ("right_shift", operator.rshift),
        "==": ("equal", operator.eq),
        "!=": ("not_equal", operator.ne),
        "<": ("less", operator.lt),
        "<=": ("less_equal", operator.le),
        ">": ("greater", operator.gt),
        ">=": ("greater_equal", operator.ge),
    }
)

# Where Python's answer is exact, or is an integer.
_PYTHON_FUNCTIONS: MappingProxyType[str, Callable[..., Any]] = MappingProxyType(
    {"abs": abs, "floor": math.floor, "ceil": math.ceil, "round": round, "maximum": max, "minimum": min}
)


def binary(function: Function, symbol: str, left: Any, right: Any) -> Any:
    if symbol == "@":
        return matmul(function, left, right)
    if symbol in ("is", "is not"):
        if not any(each is None or isinstance(each, bool) for each in (left, right)):
            raise CompileError("'is' compares with None, True or False", hint="use '==' for other values")
        return (left is right) == (symbol == "is")
    if (result := on_sizes(function, symbol, left, right)) is not None:
        return result
    if symbol in ("in", "not in"):
        items = right if isinstance(right, str) and isinstance(left, str) else as_list(right)
        _require_known(function, (left, items), "'in'")
        return (left in items) == (symbol == "in")
    if _stays_compile_time(symbol, left, right):
        if symbol in ("==", "!="):
            _require_known(function, (left, right), f"'{symbol}' on lists")
        result = _python(symbol, left, right)
        function.budget.spend(len(result) / 256 if isinstance(result, tuple | str) else 0)
        return result
    if symbol == "**" and (sizes := sizes_in((left, right))) and interval_of(sizes[1])[0] < 0:
        left = binary(function, "*", left, 1.0)  # as for numbers, a negative power is a float
    if (
        symbol == "+"
        and own_dtype(left) == own_dtype(right) == "bool"
        and not (is_weak(left) and is_weak(right))
    ):
        return apply(function, "or", [left, right])
    return apply(function, _BINARY[symbol][0], [left, right])


def unary(function: Function, symbol: str, operand: Any) -> Any:
    if is_number(operand):
        if symbol == "~":
            return not operand if isinstance(operand, bool) else _python("^", operand, -1)
        return -operand if symbol == "-" else +operand
    if symbol in "+-" and (size := size_in(operand)) is not None:
        return as_seen(function, -size if symbol == "-" else size)
    if symbol == "~":
        dtype = own_dtype(operand)
        ones = True if dtype == "bool" else integer_range(dtype)[1] if is_unsigned(dtype) else -1
        return apply(function, "xor", [operand, ones])
    if symbol == "+":
        return as_form(function, operand, own_form(operand)).mapped(function.fresh)
    return apply(function, "negative", [operand])


def apply(function: Function, name: str, operands: Sequence[Any]) -> Any:
    """A function of the elementwise table, after promotion and broadcasting."""
    alike = FUNCTIONS[name].alike(operands)
    has_complex = any(is_complex(own_dtype(each)) for each in alike)
    if has_complex and (reason := function_refusal(name)):
        raise CompileError(reason[0], hint=reason[1])
    if all(map(is_number, operands)):
        return _apply_to_numbers(name, operands)
    if name in EXTREMA and (sizes := sizes_in(operands)):
        return as_seen(function, EXTREMA[name](*sizes))
    if name == "abs" and (sizes := sizes_in(operands)):
        return as_seen(function, EXTREMA["maximum"](sizes[0], -sizes[0]))
    if name in ("floor", "ceil", "round") and _is_float_of_sizes(operands[0]):  # as for a number, an integer
        return Tensor(function.cast(function.map(name, operands[0].value), "i64"), Strength.WEAK)
    if name in ("left_shift", "right_shift"):
        operands = [operands[0], _as_count(function, *operands)]
    row = FUNCTIONS[name]
    mixed = row.alike(operands)
    dtype = common_dtype(mixed, function.default_float)
    if row.predicate and not any(is_inexact(own_dtype(each)) for each in operands):
        if "u64" in map(exact_dtype, operands):
            return _compare_in_u64(function, name, operands)
        numbers = (size for each in operands if (size := size_in(each)) is not None)
        if is_integer(dtype) and not all(holds(dtype, end) for size in numbers for end in interval_of(size)):
            dtype = "i64"
    if not (has_complex or row.accepts(dtype)):
        if row.domain != "float" and is_float(dtype):
            raise _refusal_of_floats(name, dtype, operands)
        dtype = function.default_float if row.domain == "float" else "i64"
    conditions = [as_value(function, operands[0], "bool")] if name == "where" else []

    def make(dtype: str) -> Value:
        values = conditions + [as_value(function, each, dtype) for each in mixed]
        shape = common_shape(values)
        return function.add(MapOp(name, *(function.broadcast(each, shape) for each in values)))

    result = combine(mixed, dtype, make, integers=Strength.INDEX if row.predicate else Strength.WEAK)
    if row.predicate and is_weak(result):  # floats were compared, and perhaps their twins too
        return Tensor(result.values[-1] if real_of(dtype) == "f32" else result.value, Strength.INDEX)
    return result


def _is_float_of_sizes(x: Any) -> bool:
    return isinstance(x, Tensor) and is_weak(x) and is_float(x.dtype) and bool(sizes_behind(x.value))


def _as_count(function: Function, shifted: Any, count: Any) -> Any:
    """A count made of loop indices and numbers does not widen what it shifts, as it would not if unrolled."""
    is_loose = isinstance(count, Tensor) and count.strength < Strength.STRONG and is_integer(count.dtype)
    if not is_loose or strength_of(shifted) < Strength.STRONG or not is_integer(shifted.dtype):
        return count
    clipped = function.map("minimum", function.map("maximum", as_value(function, count), -1), 64)
    return Tensor(function.cast(clipped, shifted.dtype))


def _refusal_of_floats(name: str, dtype: str, operands: Sequence[Any]) -> CompileError:
    if not any(is_float(own_dtype(each)) for each in operands):
        types = " and ".join(map(own_dtype, operands))
        return CompileError(f"no integer type holds both {types}", hint="cast one to the type of the other")
    if FUNCTIONS[name].domain == "bits":
        hint = "'&' and '|' bind tighter than a comparison: write (a < b) & (b < c)"
        return CompileError(f"a bitwise operator takes integers or bool, not {dtype}", hint=hint)
    what = name if FUNCTIONS[name].public else "a shift"
    return CompileError(f"{what} takes integers, not {dtype}", hint="bitcast gives the bits of a float")


def _compare_in_u64(function: Function, name: str, operands: Sequence[Any]) -> Tensor:
    """Integers compare exactly, though u64 meets a signed type in a float: a negative one is just lower."""
    values = [as_value(function, each, exact_dtype(each)) for each in operands]
    shape = common_shape(values)
    values = [function.broadcast(each, shape) for each in values]
    result = function.map(name, *(function.cast(each, "u64") for each in values))
    for number, value in enumerate(values):
        if is_signed(value.type.dtype):
            if_negative = FUNCTIONS[name].numpy(*((-1, 0) if number == 0 else (0, -1)))
            result = function.map("where", function.map("less", value, 0), bool(if_negative), result)
    return Tensor(result)


def _popcount(number: Any) -> int:
    """A negative number counts as an i64."""
    if not isinstance(number, int):
        raise CompileError(f"popcount takes integers, not {describe_value(number)}")
    if number < 0 and not holds("i64", number):
        raise CompileError(f"{str(number)[:40]} does not fit in i64")
    return (number + 2**64 if number < 0 else number).bit_count()


def _apply_to_numbers(name: str, numbers: Sequence[Any]) -> Any:
    if name == "popcount":
        return _popcount(*numbers)
    if name == "where":
        return numbers[1] if numbers[0] else numbers[2]
    if name == "power":
        return _python("**", *numbers)
    if any(isinstance(each, complex) for each in numbers):
        with np.errstate(all="ignore"):
            return FUNCTIONS[name].numpy(*map(np.array, numbers)).item()
    if name in _PYTHON_FUNCTIONS and all(isinstance(each, int) or math.isfinite(each) for each in numbers):
        return _PYTHON_FUNCTIONS[name](*numbers)
    try:
        with np.errstate(all="ignore"):
            result = float(FUNCTIONS[name].numpy(*(np.array(float(each)) for each in numbers)))
    except OverflowError:
        raise CompileError("this integer is too large to be a float") from None
    exact = FUNCTIONS[name].domain != "float" and not is_float(common_dtype(numbers))
    return int(result) if exact else result


def _stays_compile_time(symbol: str, left: Any, right: Any) -> bool:
    if isinstance(left, Tensor | SparseMatrix) or isinstance(right, Tensor | SparseMatrix):
        return False
    if symbol in ("==", "!="):
        return True
    lists = [isinstance(each, tuple | range) for each in (left, right)]
    if symbol == "+" and all(lists):
        return True
    if symbol == "*" and any(lists):
        return isinstance(left, int) or isinstance(right, int)
    return not any(lists)


def _python(symbol: str, left: Any, right: Any) -> Any:
    left, right = (as_list(each) if isinstance(each, range) else each for each in (left, right))
    sized = [len(each) for each in (left, right) if isinstance(each, tuple | str)]
    if symbol == "*" and len(sized) == 1 and (isinstance(left, int) or isinstance(right, int)):
        count = left if isinstance(left, int) else right
        limits.within(max(1, sized[0]) * abs(count), limits.LIST_LENGTH, "the length of this list")
    elif symbol == "+":
        limits.within(sum(sized), limits.LIST_LENGTH, "the length of this list")
    elif symbol == "**" and isinstance(left, int) and isinstance(right, int):
        limits.within(
            (abs(left).bit_length() - 1) * right, limits.INTEGER_BITS, "this integer's size in bits"
        )
    elif symbol in ("<<", ">>") and isinstance(left, int) and isinstance(right, int):
        if right < 0:
            raise CompileError(f"cannot shift a number by {right}: the count is negative")
        if symbol == "<<" and left:
            limits.within(left.bit_length() + right, limits.INTEGER_BITS, "this integer's size in bits")
    try:
        if symbol == "%" and isinstance(left, str):
            raise TypeError
        result = _BINARY[symbol][1](left, right)
    except ZeroDivisionError:
        raise MissingError("division by zero") from None
    except OverflowError:
        raise CompileError("the result is too large for a float") from None
    except TypeError:
        raise CompileError(
            Message("cannot apply '{}' to {} and {}", symbol, describe_value(left), describe_value(right))
        ) from None
    if isinstance(result, int):
        limits.within(result.bit_length(), limits.INTEGER_BITS, "this integer's size in bits")
    is_real = not (isinstance(left, complex) or isinstance(right, complex))
    return math.nan if is_real and isinstance(result, complex) else result


def _require_known(function: Function, operands: tuple[Any, Any], what: str) -> None:
    for operand in operands:
        function.budget.walk(as_list(operand) if isinstance(operand, range) else operand)
    if any(isinstance(leaf, Tensor) for leaf in leaves_of(operands)):
        raise CompileError(f"{what} needs values that are known at compile time")
