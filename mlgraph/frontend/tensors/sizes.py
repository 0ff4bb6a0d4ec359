"""Run-time sizes, while a graph is elaborated. They stand in its types until `frontend/padding` is done."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial, reduce
from operator import add, floordiv, mod, mul, sub
from types import MappingProxyType
from typing import Any

from xdsl.irdl import irdl_op_definition, prop_def, result_def

from mlgraph.core.elements import Shape
from mlgraph.core.errors import CompileError
from mlgraph.core.sizes import Size, bound_of, decided, interval_of, is_static, larger, smaller
from mlgraph.dialects.attributes import Int
from mlgraph.dialects.base import Op, operand_of
from mlgraph.dialects.tensor import AssertOp, CastOp, ConstantOp, MapOp, PadOp, SliceOp
from mlgraph.dialects.types import TensorType, Value
from mlgraph.frontend import limits
from mlgraph.frontend.tensors.differences import computed_from
from mlgraph.frontend.tensors.function import Function
from mlgraph.frontend.tensors.values import Strength, Tensor, leaves_of

EXTREMA = MappingProxyType({"minimum": smaller, "maximum": larger})
_ARITHMETIC = MappingProxyType({"+": add, "-": sub, "*": mul, "//": floordiv, "%": mod})
_COMPARISONS = MappingProxyType(
    {"==": "equal", "!=": "not_equal", "<": "less", "<=": "less_equal", ">": "greater", ">=": "greater_equal"}
)


@irdl_op_definition
class SizeOp(Op):
    """The value of a size."""

    name = "mlg_frontend.size"
    size = prop_def(Int)
    result = result_def(TensorType)

    def __init__(self, size: int) -> None:
        self.define([], [TensorType.of("i64")], size=Int(size))


@irdl_op_definition
class NewSizeOp(Op):
    """Gives a size its value, which is trusted to lie between 0 and its bound."""

    name = "mlg_frontend.new_size"
    number = operand_of(TensorType)
    size = prop_def(Int)

    def __init__(self, number: Value, size: int) -> None:
        self.define([number], size=Int(size))


def size_value(function: Function, size: int) -> Value:
    return function.add(SizeOp(size)) if isinstance(size, Size) else function.full(TensorType.of("i64"), size)


def as_seen(function: Function, size: int) -> Any:
    """A size as a program sees it. A run-time one is a number too, so it takes the type that it meets."""
    if not isinstance(size, Size):
        return size
    tensor = Tensor(size_value(function, size), Strength.WEAK)
    tensor.stands_for = size
    return tensor


def size_in(value: object) -> int | None:
    """The inverse of `as_seen`, for an integer or a size."""
    if isinstance(value, Tensor):
        return value.stands_for
    return value if isinstance(value, int | Size) else None


def sizes_in(values: Iterable[object]) -> list[int] | None:
    """If each of these is an integer or a size, and some are known only at run time."""
    sizes = []
    for value in values:
        if (size := size_in(value)) is None:
            return None
        sizes.append(size)
    return None if is_static(sizes) else sizes


def new_size(function: Function, name: str, number: Value, bound: int) -> int:
    """A size that the data gives."""
    if isinstance(size := found_size(function, name, bound), Size):
        function.insert(NewSizeOp(number, size))
    return size


def found_size(function: Function, name: str, bound: int) -> int:
    """The same, but it has yet to be given its value."""
    function.unit.found_sizes.append(size := Size.given(function.unit.fresh_name(f"?{name}"), bound))
    return size


def compared(function: Function, left: int, symbol: str, right: int) -> bool | Value:
    if (outcome := decided(left, symbol, right)) is not None:
        return outcome
    return function.map(_COMPARISONS[symbol], size_value(function, left), size_value(function, right))


def on_sizes(function: Function, symbol: str, left: Any, right: Any) -> Any:
    """An operator on run-time sizes, or on lists with some. None for any other operands.

    The result is a size where it can be. A truth value is known at compile time if the bounds decide it.
    """
    if sizes := sizes_in((left, right)):
        if symbol in ("//", "%") and not may_hold(function, sizes[1], "!=", 0, "division by zero"):
            raise CompileError("division by zero")
        if symbol == "*" or (symbol == "**" and interval_of(sizes[1])[0] >= 0):
            _require_no_overflow(function, symbol, *sizes)
        if symbol in _ARITHMETIC:
            return as_seen(function, _ARITHMETIC[symbol](*sizes))
        if symbol == "**" and isinstance(right, int) and 0 <= right <= limits.RANK:
            return as_seen(function, sizes[0] ** right)
        outcome = compared(function, sizes[0], symbol, sizes[1]) if symbol in _COMPARISONS else None
    elif symbol in ("==", "!=", "in", "not in") and _are_known_but_for_sizes((left, right)):
        if symbol.endswith("in"):
            outcome = _joined(function, "or", [_equal(function, left, each) for each in right])
        else:
            outcome = _equal(function, left, right)
        if symbol in ("!=", "not in"):
            outcome = not outcome if isinstance(outcome, bool) else function.map("xor", outcome, True)
    else:
        return None
    return outcome if isinstance(outcome, bool | None) else Tensor(outcome, Strength.WEAK)


def _require_no_overflow(function: Function, symbol: str, left: int, right: int) -> None:
    """The static program has exact integers here."""
    most, other = (max(map(abs, interval_of(each))) for each in (left, right))
    if (most * other if symbol == "*" else most ** min(other, 64)) >= 2**63:
        operands = (function.cast(size_value(function, each), "f64") for each in (left, right))
        rough = function.map("abs", function.map("multiply" if symbol == "*" else "power", *operands))
        message = f"({left}) {symbol} ({right}) does not fit in i64: make one side a float"
        function.insert(AssertOp(function.map("less", rough, 2.0**63), message))


def sizes_behind(value: Value) -> list[int]:
    """If it is arithmetic on run-time sizes and numbers alone, and so a number in the static program."""
    ops = [each.owner for each in computed_from(value)]
    is_number = all(isinstance(op, SizeOp | ConstantOp | MapOp | CastOp) for op in ops)
    return [op.size.data for op in ops if is_number and isinstance(op, SizeOp)]


def _are_known_but_for_sizes(values: tuple[Any, Any]) -> bool:
    if not any(isinstance(each, tuple | str | None) for each in values):
        return False
    tensors = [leaf for leaf in leaves_of(values) if isinstance(leaf, Tensor)]
    return bool(tensors) and all(each.stands_for is not None for each in tensors)


def _equal(function: Function, left: Any, right: Any) -> bool | Value:
    if isinstance(left, tuple) and isinstance(right, tuple):
        pairs = zip(left, right)
        return len(left) == len(right) and _joined(function, "and", [_equal(function, *x) for x in pairs])
    sizes = sizes_in((left, right))
    return compared(function, sizes[0], "==", sizes[1]) if sizes else bool(left == right)


def _joined(function: Function, fn: str, truths: Sequence[bool | Value]) -> bool | Value:
    settles, unknown = fn == "or", [each for each in truths if not isinstance(each, bool)]
    if any(each is settles for each in truths):
        return settles
    return reduce(partial(function.map, fn), unknown) if unknown else not settles


def may_hold(function: Function, left: int, symbol: str, right: int, message: str) -> bool:
    """Whether a comparison can hold. If that depends on the call, those in which it does not are failed."""
    if isinstance(outcome := compared(function, left, symbol, right), bool):
        return outcome
    function.insert(AssertOp(outcome, str(message)))
    return True


def padded(function: Function, x: Value, fill: Any = 0, axes: Sequence[int] | None = None) -> Value:
    """Filled up to its bounds, along some axes or all. Then an op that needs static sizes can take it."""
    shape = [bound_of(size) if axes is None or n in axes else size for n, size in enumerate(x.type.shape)]
    if tuple(shape) == x.type.shape:
        return x
    return function.add(PadOp(x, [0] * len(shape), [1] * len(shape), shape, fill))


def cut_to(function: Function, x: Value, shape: Shape) -> Value:
    """The first elements along each axis: the inverse of `padded`."""
    return x if x.type.shape == shape else function.add(SliceOp(x, [0] * len(shape), [1] * len(shape), shape))
