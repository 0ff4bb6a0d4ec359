"""For library code that computes in a wider type than it was given.

To a program, a library function is one operation, so on halves it computes in f32 and rounds once. Its
graph widens what it does arithmetic on, usually by `_as_float`, and the call from outside rounds the results.
A graph that only moves or multiplies halves widens nothing, and has nothing to round.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from mlgraph.core.elements import is_half, is_inexact, wider
from mlgraph.frontend.tensors.conversion import through
from mlgraph.frontend.tensors.function import Function
from mlgraph.frontend.tensors.promotion import is_weak
from mlgraph.frontend.tensors.values import (
    Builtin,
    Cell,
    ElementType,
    Tensor,
    is_number,
    leaves_of,
    map_leaves,
)


def narrowed(function: Function, x: Any, like: Any) -> Any:
    """`x` in the type of `like`. If that is made of numbers alone, so is the result."""
    if is_number(like):
        return x
    assert isinstance(x, Tensor)
    return through(function, like, lambda value: function.cast(x.value, value.type.dtype))


def half_widened(function: Function, x: Any) -> Any:
    """A tensor of halves in f32, and anything else as it is."""
    return Tensor(function.widened(x.value)) if isinstance(x, Tensor) and is_half(x.dtype) else x


def rounded_like(function: Function, result: Any, arguments: Sequence[Any]) -> Any:
    """A library graph's result, in the half type of its float arguments, unless the call named a type."""

    def is_wide(leaf: Any) -> bool:
        return isinstance(leaf, Tensor) and leaf.dtype in ("f32", "f64")  # f64 may be the file's default

    if not any(map(is_wide, leaves_of(result))) or any(isinstance(x, ElementType) for x in arguments):
        return result
    typed = (x.dtype for x in leaves_of(tuple(arguments)) if isinstance(x, Tensor | Cell) and not is_weak(x))
    if not is_half(dtype := wider("bool", *set(filter(is_inexact, typed)))):
        return result
    return map_leaves(lambda x: Tensor(function.cast(x.value, dtype)) if is_wide(x) else x, result)


BUILTINS = (Builtin("_narrowed", narrowed), Builtin("_half_widened", half_widened))
