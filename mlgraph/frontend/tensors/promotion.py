"""Which type values meet in, and how a number stays a number at run time.

A value made of numbers alone is `weak`: it takes the type of the tensor that it meets. A weak float is
computed in f64, so that an f64 program loses nothing by it. For a scalar that costs nothing. But in

    where(mask, 0.1, 0.2) * x

it would give an f32 program f64 work for each element, and the type of `x` is not yet known when the
`where` is built. So a weak float with a shape is built twice, in f64 and as a `twin` in f32. Whatever it
meets picks one of the two, and the other is dead code. A scalar that is taken from many such elements has a
twin too. One that is taken from a few, such as a step from a table, has none, so that a clock stays exact.
A weak complex number goes the same way, in c128 and c64.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import Any

from mlgraph.core.elements import (
    Shape,
    complex_of,
    is_complex,
    is_float,
    is_inexact,
    is_integer,
    wider,
    with_precision,
)
from mlgraph.core.errors import CompileError
from mlgraph.core.messages import Message
from mlgraph.core.sizes import bound_of
from mlgraph.dialects.types import Value
from mlgraph.frontend.tensors.function import Function
from mlgraph.frontend.tensors.values import (
    Cell,
    Form,
    SparseMatrix,
    Strength,
    Tensor,
    describe_value,
    leaves_of,
)

_FEW = 16


def strength_of(value: Any) -> Strength:
    if isinstance(value, Tensor):
        return value.strength
    return Strength.STRONG if isinstance(value, Cell) else Strength.WEAK


def is_weak(value: Any) -> bool:
    return strength_of(value) is Strength.WEAK


def own_dtype(value: Any, default_float: str = "f32") -> str:
    """The element type that a value has when it meets no tensor."""
    if isinstance(value, Tensor | Cell):
        is_untyped = is_weak(value) and is_inexact(value.dtype)
        return with_precision(value.dtype, default_float) if is_untyped else value.dtype
    if isinstance(value, complex):
        return complex_of(default_float)
    if isinstance(value, int | float):
        return "bool" if isinstance(value, bool) else "i64" if isinstance(value, int) else default_float
    if isinstance(value, range):
        return "i64"
    if isinstance(value, tuple):
        leaves = list(leaves_of(value))
        if any(isinstance(x, Cell) or (isinstance(x, Tensor) and x.stands_for is None) for x in leaves):
            raise CompileError("a list of tensors is not a tensor", hint="join them with stack(...)")
        return wider(*{own_dtype(leaf, default_float) for leaf in leaves} or {default_float})
    hint = None
    if isinstance(value, SparseMatrix):
        hint = "a sparse matrix has only @, .T and .values"
    elif value is None:
        hint = "a graph without 'return' gives None; test for it with 'is None'"
    raise CompileError(
        Message("expected a tensor or a number, but this is {}", describe_value(value)), hint=hint
    )


def common_dtype(values: Sequence[Any], default_float: str = "f32") -> str:
    """A number takes the type of the tensors it meets, unless it is of a higher kind than they are."""
    typed = [value for value in values if not is_weak(value)]
    if any(value.dtype == "u64" for value in typed):  # with a loop's index it would become a float
        typed = [value for value in typed if strength_of(value) is Strength.STRONG or value.dtype != "i64"]
    dtype = wider("bool", *{value.dtype for value in typed})
    for value in values:
        if is_weak(value) and outranks(own := own_dtype(value, default_float), dtype):
            dtype = complex_of(dtype) if any(is_float(each.dtype) for each in typed) else own
    return dtype


def outranks(first: str, second: str) -> bool:
    """The kinds are, from the highest: complex, float, integer and bool."""
    kinds = is_complex, is_float, is_integer
    return [is_kind(first) for is_kind in kinds] > [is_kind(second) for is_kind in kinds]


def form_of(operands: Sequence[Any], dtype: str, shape: Shape) -> Form:
    """The form of a result that has this type by the rules for tensors, and is made of these operands."""
    strength = max(map(strength_of, operands))
    if strength is Strength.STRONG:
        return Form(dtype, shape)
    if not is_inexact(dtype):
        return Form(dtype, shape, max(strength, Strength.INDEX) if shape else strength)
    has_twin = bool(shape) or any(map(_is_costly_in_f64, operands))
    return Form(with_precision(dtype, "f64"), shape, Strength.WEAK, has_twin)


def _is_costly_in_f64(value: Any) -> bool:
    return (
        isinstance(value, Tensor)
        and value.twin is not None
        and (not value.shape or bound_of(value.type.size) > _FEW)
    )


def combine(
    operands: Sequence[Any], dtype: str, make: Callable[[str], Value], integers: Strength = Strength.INDEX
) -> Tensor:
    """The result of an op, which `make` builds in a given type. An integer one is as strong as `integers`."""
    value = make(form_of(operands, dtype, ()).dtype)
    form = form_of(operands, dtype, value.type.shape)
    strength = form.strength if is_inexact(dtype) else max(form.strength, integers)
    return Tensor(value, strength, make(form.dtypes[1]) if form.has_twin else None)


def gradient_by(function: Function, variable: Tensor, partials: Iterable[Value]) -> Tensor:
    """Joins the gradients by each of a variable's `values`, taking as many from `partials`."""
    parts = [part for _, part in zip(variable.values, partials)]

    def total(dtype: str) -> Value:
        return reduce(lambda a, b: function.map("add", a, b), [function.cast(each, dtype) for each in parts])

    return variable.form.holding(map(total, variable.form.dtypes))
