"""For library code that computes in a wider type than it was given."""

from __future__ import annotations

from typing import Any

from mlgraph.frontend.tensors.conversion import through
from mlgraph.frontend.tensors.function import Function
from mlgraph.frontend.tensors.values import Builtin, Tensor, is_number


def narrowed(function: Function, x: Any, like: Any) -> Any:
    """`x` in the type of `like`. If that is made of numbers alone, so is the result."""
    if is_number(like):
        return x
    assert isinstance(x, Tensor)
    return through(function, like, lambda value: function.cast(x.value, value.type.dtype))


BUILTINS = (Builtin("_narrowed", narrowed),)
