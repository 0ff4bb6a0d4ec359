"""The library's own assertion."""

from __future__ import annotations

from typing import Any

from mlgraph.dialects.tensor import AssertOp
from mlgraph.frontend.tensors.conversion import as_value
from mlgraph.frontend.tensors.function import Function
from mlgraph.frontend.tensors.values import Builtin


def assert_each(function: Function, flags: Any, message: str) -> None:
    """Unlike `assert all(flags)`, this leaves the rows of a loop independent."""
    function.insert(AssertOp(as_value(function, flags, "bool"), message))


BUILTINS = (Builtin("_assert_each", assert_each),)
