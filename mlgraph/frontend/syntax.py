"""The syntax tree."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

from mlgraph.errors import Place


class Literal(NamedTuple):
    place: Place
    value: object


class Name(NamedTuple):
    place: Place
    name: str


class List(NamedTuple):
    place: Place
    items: Sequence[Expression]


class Clause(NamedTuple):
    target: Expression
    items: Expression
    condition: Expression | None


class Comprehension(NamedTuple):
    place: Place
    item: Expression
    clauses: Sequence[Clause]


class Unary(NamedTuple):
    place: Place
    operator: str
    operand: Expression


class Binary(NamedTuple):
    place: Place
    operator: str
    left: Expression
    right: Expression


class Logical(NamedTuple):
    place: Place
    operator: str
    left: Expression
    right: Expression


class Conditional(NamedTuple):
    place: Place
    condition: Expression
    then: Expression
    otherwise: Expression


class Keyword(NamedTuple):
    place: Place
    name: str
    value: Expression


class Call(NamedTuple):
    place: Place
    callee: Expression
    arguments: Sequence[Expression]
    keywords: Sequence[Keyword]


class Slice(NamedTuple):
    place: Place
    bounds: Sequence[Expression | None]


class Subscript(NamedTuple):
    place: Place
    base: Expression
    items: Sequence[Expression]


class Attribute(NamedTuple):
    place: Place
    base: Expression
    name: str


Expression: TypeAlias = (
    Literal | Name | List | Comprehension | Unary | Binary | Logical | Conditional | Call | Slice | Subscript
    | Attribute
)  # fmt: skip


class Type(NamedTuple):
    place: Place
    sparse: bool
    dtype: str
    shape: Sequence[Expression]


class Assign(NamedTuple):
    place: Place
    operator: str  # "=", ":=", or such as "+="
    target: Expression
    value: Expression


class Ref(NamedTuple):
    place: Place
    target: Expression
    value: Expression


class Const(NamedTuple):
    place: Place
    name: str
    value: Expression


class State(NamedTuple):
    place: Place
    name: str
    slot: str | None
    type: Type | None
    value: Expression | None


class Evaluate(NamedTuple):
    place: Place
    value: Expression


class Return(NamedTuple):
    place: Place
    value: Expression | None


class Assert(NamedTuple):
    place: Place
    condition: Expression
    message: Expression | None


class If(NamedTuple):
    place: Place
    condition: Expression
    body: Sequence[Statement]
    otherwise: Sequence[Statement]


class For(NamedTuple):
    place: Place
    unrolled: bool
    target: Expression
    items: Expression
    body: Sequence[Statement]


class While(NamedTuple):
    place: Place
    condition: Expression
    body: Sequence[Statement]


class On(NamedTuple):
    place: Place
    device: str
    body: Sequence[Statement]


Statement: TypeAlias = Assign | Ref | Const | State | Evaluate | Return | Assert | If | For | While | On


class Parameter(NamedTuple):
    place: Place
    name: str
    type: Type | None
    default: Expression | None


class Graph(NamedTuple):
    place: Place
    name: str
    parameters: Sequence[Parameter]
    results: Type | list[Type] | None
    body: Sequence[Statement]


class KernelPart(NamedTuple):
    place: Place
    name: str
    options: Sequence[Keyword]
    content: Expression


class Kernel(NamedTuple):
    place: Place
    name: str
    parameters: Sequence[Parameter]
    results: Sequence[Parameter]
    parts: Sequence[KernelPart]


class Import(NamedTuple):
    place: Place
    name: str
    path: str


Declaration: TypeAlias = Const | State | Ref | Graph | Kernel | Import


def statements_in(body: Sequence[Statement]) -> Iterator[Statement]:
    """Every statement, at any depth."""
    for statement in body:
        yield statement
        if isinstance(statement, If | For | While | On):
            yield from statements_in(statement.body)
        if isinstance(statement, If):
            yield from statements_in(statement.otherwise)


def names_bound_by(target: Expression) -> Iterator[Name]:
    """The names that assigning to a target rebinds."""
    if isinstance(target, Name):
        yield target
    elif isinstance(target, Subscript | Attribute):
        yield from names_bound_by(target.base)
    elif isinstance(target, List):
        for item in target.items:
            yield from names_bound_by(item)


def names_used_in(node: object) -> set[str]:
    found: set[str] = set()
    pending = [node]
    while pending:
        node = pending.pop()
        if isinstance(node, Name):
            found.add(node.name)
        elif isinstance(node, tuple | list) and not isinstance(node, Place | Literal):
            pending += node
    return found
