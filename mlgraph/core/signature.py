"""What a program looks like from outside: its graphs, its state and the types of a call's arguments.

This is plain data, so a warm start can read it from the cache without loading the compiler.
"""

import operator
from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple, TypeAlias

from mlgraph.core.elements import Shape, describe

ANY_COUNT = -1  # the size of a sparse argument's arrays, known only at run time

# The generator is ordinary state under names that no program can spell.
RANDOM_SEED = "random:seed"
RANDOM_POSITION = "random:position"
# So are the process's number among the ranks, and what that adds to the seed inside a call.
RANK = "ranks:own"
RANDOM_OFFSET = "random:offset"
HIDDEN_STATES = frozenset({RANDOM_SEED, RANDOM_POSITION, RANK, RANDOM_OFFSET})

# A sparse matrix reaches the IR as these arrays: compressed rows, the same for its transpose,
# and where each of the transpose's values stands among the matrix's own.
SPARSE_PARTS = ("starts", "columns", "values", "t_starts", "t_columns", "t_values", "t_order")

# Tensors with run-time sizes reach the IR under names like these: each size, and each tensor as a vector.
SIZE_PREFIX, VECTOR_PREFIX = "size:", "vector:"

Formula: TypeAlias = (
    "int | str | tuple[str, Formula, Formula]"  # a number, a size, or an operator and its sides
)
_OPERATORS = MappingProxyType(
    {"+": operator.add, "-": operator.sub, "*": operator.mul, "//": operator.floordiv, "%": operator.mod}
)


def value_of(formula: Formula, sizes: Mapping[str, int]) -> int | None:
    """None if these sizes and plain arithmetic do not give it."""
    if not isinstance(formula, tuple):
        return formula if isinstance(formula, int) else sizes.get(formula)
    symbol, left, right = formula[0], value_of(formula[1], sizes), value_of(formula[2], sizes)
    if left is None or right is None or symbol not in _OPERATORS or (right == 0 and symbol in ("//", "%")):
        return None
    return _OPERATORS[symbol](left, right)  # type: ignore[no-any-return]


class Dense(NamedTuple):
    dtype: str
    shape: Shape

    def __str__(self) -> str:
        return describe(self.dtype, self.shape)


class Sparse(NamedTuple):
    dtype: str
    shape: Shape
    stored: int = ANY_COUNT

    def __str__(self) -> str:
        return f"sparse {describe(self.dtype, self.shape)}"

    def part(self, name: str) -> Dense:
        if name in ("starts", "t_starts"):
            return Dense("i64", (self.shape[name == "t_starts"] + 1,))
        if name in ("values", "t_values"):
            return Dense(self.dtype, (self.stored,))
        return Dense("i64" if name == "t_order" else "i32", (self.stored,))


def count_name(matrix: str) -> str:
    """That of the run-time size which says how many values a sparse argument stores."""
    return f"len({matrix}.values)"


class Known(NamedTuple):
    """An argument whose value is compiled in."""

    value: bool | int | float | complex | str | None
    spelling: str  # keeps 1, 1.0 and True apart, and 0.0 from -0.0

    @staticmethod
    def of(value: bool | int | float | complex | str | None) -> "Known":
        return Known(value, repr(value))

    def __str__(self) -> str:
        return self.spelling


class Items(NamedTuple):
    items: tuple["ArgumentType", ...]

    def __str__(self) -> str:
        return f"[{', '.join(map(str, self.items))}]"


ArgumentType: TypeAlias = Dense | Sparse | Known | Items
Signature: TypeAlias = tuple[tuple[str, ArgumentType], ...]  # by parameter; defaults are left out


class CountNeededError(Exception):
    """The graph reads `.values` of a sparse argument, so its signature must give the count a size."""


class Parameter(NamedTuple):
    name: str
    dtype: str | None = None  # None: untyped
    shape: tuple[int | str, ...] = ()  # a string is a size, or an expression in sizes
    sparse: bool = False
    optional: bool = False
    formulas: tuple[Formula, ...] = ()  # for the shape, with its consts filled in
    bounds: tuple[tuple[str, int], ...] = ()  # of the graph's run-time sizes. `x.0` is axis 0 of `x`

    def describe_type(self) -> str:
        return "sparse " * self.sparse + describe(self.dtype or "", self.shape)


class FileArray(NamedTuple):
    path: str
    key: str = ""  # the name inside an archive, or the part of a sparse matrix


class StateDeclaration(NamedTuple):
    """One stored tensor. With neither `fill` nor `file`, an initialiser program computes it."""

    name: str
    dtype: str
    shape: Shape
    fill: bytes | None = None  # one element, or all of them
    file: FileArray | None = None
    constant: bool = False  # a `const` or a loaded file: never written, listed or saved

    def describe(self) -> str:
        what = f"const {self.name.partition(':')[0]}" if self.constant else f"state {self.name}"
        return f"{what}, {describe(self.dtype, self.shape)}"


class Outline(NamedTuple):
    """A loaded program."""

    graphs: Mapping[str, tuple[Parameter, ...]]
    entry_points: tuple[str, ...]  # the graphs that no other graph calls
    states: tuple[StateDeclaration, ...]
    warnings: tuple[str, ...] = ()
    slots: frozenset[str] = frozenset()  # each NAME of a `state p.NAME`, in its files or in the library
    data_files: frozenset[str] = frozenset()  # that it names, and so may load when a graph is compiled
