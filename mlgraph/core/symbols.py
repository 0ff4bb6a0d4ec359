"""The symbols of the functions that the compiler makes from a graph. Only messages and reports read them."""

from __future__ import annotations

import re
from typing import Literal

Derived = Literal["forward", "gradient", "tangent", "rows"]

LINK_PRAGMA = "#pragma mlgraph link "  # in C, before a JSON list of the libraries that a custom kernel needs
INITIALISER_PREFIX = "initial."
_DERIVED = r"\.(forward|gradient|tangent|rows)\d*"


def derived_symbol(function: str, kind: Derived, variant: int) -> str:
    """Derivatives and `vmap` make a variant of a function for each pattern of arguments that they meet."""
    return f"{function}.{kind}{variant or ''}"


def is_derived(symbol: str) -> bool:
    return re.search(_DERIVED, symbol) is not None


def graph_of(symbol: str) -> str:
    """The graph that a function is a specialisation, a derived or a pinned copy of."""
    stem = re.sub(rf"({_DERIVED}|\.\d+|\.on_[cg]pu)+$", "", symbol)
    return stem.removeprefix(INITIALISER_PREFIX)
