"""What an expression can stand for while a graph is elaborated.

Besides the classes here, a value may be a Python number, bool, string or None, or a tuple for a list.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any, NamedTuple

from mlgraph.core.elements import ELEMENTS, REAL_DTYPES, Shape, is_inexact, with_precision
from mlgraph.core.errors import MissingError
from mlgraph.core.messages import Message, joined
from mlgraph.core.signature import FileArray, StateDeclaration
from mlgraph.core.sizes import Size
from mlgraph.dialects.tensor import FuncOp, TensorType
from mlgraph.dialects.types import Value

Locals = dict[str, Any]


class Strength(IntEnum):
    """How firmly a value holds on to its element type. See `promotion`."""

    WEAK = 0  # made of numbers alone: it takes the type of a tensor that it meets
    INDEX = 1  # made of numbers and loop indices: it keeps its type, but a float made of it is weak
    STRONG = 2


class Form(NamedTuple):
    """All that is known of a tensor at compile time."""

    dtype: str
    shape: Shape
    strength: Strength = Strength.STRONG
    has_twin: bool = False

    @property
    def dtypes(self) -> tuple[str, ...]:
        """One for each of the tensor's `values`."""
        return (self.dtype, with_precision(self.dtype, "f32")) if self.has_twin else (self.dtype,)

    @property
    def types(self) -> list[TensorType]:
        return [TensorType.of(dtype, self.shape) for dtype in self.dtypes]

    def describe(self) -> Message:
        is_untyped = self.strength is Strength.WEAK and is_inexact(self.dtype)
        return Message("{}", self._replace(dtype=ELEMENTS[self.dtype].kind.value) if is_untyped else self)

    def holding(self, values: Iterator[Value]) -> Tensor:
        """Takes as many of the values as it needs."""
        return Tensor(next(values), self.strength, next(values) if self.has_twin else None)


class Tensor:
    """A run-time value. A weak float is held in f64, and may have a `twin` in f32. Complex is alike.

    An integer that `stands_for` a run-time size can be used as one.
    """

    __slots__ = ("dtype", "name", "shape", "stands_for", "strength", "twin", "value")

    def __init__(self, value: Value, strength: Strength = Strength.STRONG, twin: Value | None = None) -> None:
        self.value, self.strength, self.twin = value, strength, twin
        self.name: str | None = None  # what the user last called it, for error messages
        self.stands_for: Size | None = None
        self.dtype: str = value.type.dtype
        self.shape: Shape = value.type.shape

    @property
    def type(self) -> TensorType:
        return TensorType.of(self.dtype, self.shape)

    @property
    def form(self) -> Form:
        return Form(self.dtype, self.shape, self.strength, self.twin is not None)

    @property
    def values(self) -> tuple[Value, ...]:
        return (self.value,) if self.twin is None else (self.value, self.twin)

    def mapped(self, move: Callable[[Value], Value]) -> Tensor:
        """After an op that computes nothing, and so leaves a number a number."""
        return self.form.holding(map(move, self.values))

    def elsewhere(self, values: Iterator[Value]) -> Tensor:
        """The same tensor, as another function has it."""
        tensor = self.form.holding(values)
        tensor.stands_for = self.stands_for
        return tensor


@dataclass(eq=False)
class Initialiser:
    """A function that computes the starting values of one declaration from the states in `reads`."""

    function: FuncOp
    reads: list[Cell]


@dataclass(eq=False)
class Cell:
    """A state, or a `const` tensor, which is a state that is never written."""

    name: str
    dtype: str
    shape: Shape
    constant: bool = False
    fill: bytes | None = None
    file: FileArray | None = None
    computed: tuple[Initialiser, int] | None = None  # which result of which initialiser
    owner: Cell | None = None  # the state that this is a slot of
    is_stand_in: bool = False  # for whichever state a parameter names, whose slots are not known

    @property
    def type(self) -> TensorType:
        return TensorType.of(self.dtype, self.shape)

    @property
    def root(self) -> Cell:
        return self.owner.root if self.owner else self

    @property
    def declaration(self) -> StateDeclaration:
        return StateDeclaration(self.name, self.dtype, self.shape, self.fill, self.file, self.constant)


class WhichStateError(MissingError):
    """An error that may go away once it is known which state a parameter stands for."""


class Record(tuple[Any, ...]):
    """A list whose items also have names."""

    names: tuple[str, ...]

    @staticmethod
    def of(names: Sequence[str], items: Sequence[Any]) -> Record:
        record = Record(items)
        record.names = tuple(names)
        return record

    def by_name(self) -> Locals:
        return dict(zip(self.names, self))


@dataclass(frozen=True, eq=False)
class SparseMatrix:
    """Stored values, and the compressed rows of the matrix and of its transpose.

    Each set of rows is `(starts, columns, pick)`. `pick` gives the values in that order: it is None if
    they already are, or the positions to gather, or for an argument of unknown count the values themselves.
    """

    shape: Shape
    parts: tuple[Any, ...]  # (values, rows, transposed rows)

    @property
    def dtype(self) -> str:
        values: Tensor | Cell = self.parts[0]
        return values.dtype


@dataclass(frozen=True)
class ElementType:
    name: str


class TypeName(str, ElementType):
    """A string from outside that names an element type. It serves as either, and equals both."""

    __hash__ = str.__hash__
    __repr__ = str.__repr__

    def __eq__(self, other: object) -> bool:
        return self.name == (other.name if isinstance(other, ElementType) else other)

    def __ne__(self, other: object) -> bool:
        return not self == other


def from_outside(value: object) -> object:
    """A compile-time argument, or a `const` that the caller sets."""
    if not (isinstance(value, str) and value in ELEMENTS):
        return value
    return ElementType(value) if is_reserved(value) else TypeName(value)


def is_reserved(dtype: str) -> bool:
    """A type that is complex, or widened when read, is younger than programs with a use for its name."""
    return dtype in REAL_DTYPES and ELEMENTS[dtype].read_as == dtype


@dataclass(frozen=True, eq=False)
class Range:
    """A `range` with a bound that is known only at run time."""

    start: Any
    stop: Any
    step: Any


@dataclass(frozen=True, eq=False)
class Callee:
    """Something that a program can call."""

    name: str


@dataclass(frozen=True, eq=False)
class Builtin(Callee):
    """A library function written in Python. Its first argument is the function under construction."""

    function: Callable[..., Any]
    takes_states: bool = False


@dataclass(frozen=True, eq=False)
class Closure(Callee):
    """A function that holds values: a lambda, a graph inside a graph, or what `vmap` and its like give.

    Its parts pass between graphs as a list's items do. `code` is called with the evaluator, the closure,
    and the arguments and keywords.
    """

    code: Callable[..., Any]
    parts: tuple[Any, ...]


@dataclass(frozen=True, eq=False)
class Unusable:
    """What a local holds when control flow left it without one clear value."""

    reason: str
    hint: str | None = None


def is_number(value: object) -> bool:
    return isinstance(value, int | float | complex)


def holds_only_numbers(value: object) -> bool:
    """A number, or nested lists that could become a tensor."""
    if isinstance(value, tuple) and not isinstance(value, Record):
        return all(map(holds_only_numbers, value))
    return isinstance(value, int | float | complex | range)


def is_state(value: object) -> bool:
    return isinstance(value, Cell) and not value.constant


def are_alike(first: tuple[Any, ...], second: tuple[Any, ...]) -> bool:
    """Whether the items of two lists correspond, position by position."""
    if isinstance(first, Record) and isinstance(second, Record):
        return first.names == second.names
    return len(first) == len(second)


def relisted(like: tuple[Any, ...], items: Sequence[Any]) -> tuple[Any, ...]:
    return Record.of(like.names, items) if isinstance(like, Record) else tuple(items)


def map_leaves(function: Callable[[Any], Any], value: Any, enters_closures: bool = True) -> Any:
    if isinstance(value, tuple):
        return relisted(value, [map_leaves(function, item, enters_closures) for item in value])
    if isinstance(value, SparseMatrix) or (enters_closures and isinstance(value, Closure)):
        return replace(value, parts=map_leaves(function, value.parts))
    return function(value)


def map_present(function: Callable[[Any], Any], value: Any) -> Any:
    """As `map_leaves`, but a `None` marks something absent, and stays."""
    return map_leaves(lambda leaf: None if leaf is None else function(leaf), value)


def leaves_of(value: Any) -> Iterator[Any]:
    """The leaves that `map_leaves` visits, in order."""
    pending = [value]
    while pending:
        value = pending.pop()
        if isinstance(value, tuple | SparseMatrix | Closure):
            pending += reversed(value if isinstance(value, tuple) else value.parts)
        else:
            yield value


def values_in(value: Any) -> list[Value]:
    return [each for leaf in leaves_of(value) if isinstance(leaf, Tensor) for each in leaf.values]


def holding(values: Iterable[Value], like: Any) -> Any:
    """The inverse of `values_in`."""
    remaining = iter(values)
    return map_leaves(lambda leaf: leaf.elsewhere(remaining) if isinstance(leaf, Tensor) else leaf, like)


def paired(value: Any, items: tuple[Any, ...]) -> list[tuple[Any, Any]] | None:
    """Each item of a list with the one that belongs to it: by name, if both are records."""
    if not isinstance(value, tuple) or len(value) != len(items):
        return None
    if isinstance(value, Record) and isinstance(items, Record):
        named = items.by_name()
        return list(zip(value, map(named.get, value.names))) if named.keys() == set(value.names) else None
    return list(zip(value, items))


def key_of(value: Any, state_numbers: Mapping[Cell, int]) -> object:
    """Equal for values from which the same code is built. Numbered states count by their numbers."""
    if isinstance(value, Tensor):
        return "tensor", value.form, value.stands_for
    if isinstance(value, tuple):
        items = tuple([key_of(item, state_numbers) for item in value])
        return value.names if isinstance(value, Record) else "list", items
    if isinstance(value, SparseMatrix):
        return "sparse", value.shape, key_of(value.parts, state_numbers)
    if isinstance(value, Closure):
        return value.code, key_of(value.parts, state_numbers)
    if isinstance(value, Range):
        return "range", key_of((value.start, value.stop, value.step), state_numbers)
    if isinstance(value, Cell) and value in state_numbers:
        return "state", state_numbers[value], value.dtype, value.shape
    if isinstance(value, Unusable):
        return ("unusable",)
    if isinstance(value, TypeName):
        return "type name", value.name
    return ("number", repr(value)) if is_number(value) else value


def describe_value(value: object) -> Message:
    """What a value is, for an error message."""
    if isinstance(value, Tensor):
        return value.form.describe() if value.stands_for is None else Message("{}", value.stands_for)
    if isinstance(value, Cell | None) or (isinstance(value, int) and value.bit_length() <= 64):
        return Message("{}", value)
    if isinstance(value, SparseMatrix):
        return Message("sparse {}", value)
    if isinstance(value, tuple) and not isinstance(value, Record):
        return Message("a list of {}", len(value))
    return Message("{}", _describe_sizeless(value))


def _describe_sizeless(value: object) -> str:
    if isinstance(value, Record):
        return f"record({', '.join(value.names)})"
    if isinstance(value, ElementType):
        return f"the element type {value.name}"
    if isinstance(value, Callee):
        return f"the function {value.name}"
    if isinstance(value, range | Range):
        return "a range"
    if isinstance(value, slice) or value is ...:
        return "'...'" if value is ... else "a slice"
    return repr(value)[:40] if isinstance(value, int | float | complex | str) else "an imported file"


def show(value: object) -> str:
    """A value as part of an assertion's message."""
    if isinstance(value, tuple) and all(type(each) is int and each.bit_length() <= 64 for each in value):
        return Message("{}", list(value))
    if isinstance(value, tuple):
        return Message("[{}]", joined(", ", map(show, value)))
    if isinstance(value, ElementType):
        return value.name
    return value if isinstance(value, str) else describe_value(value)
