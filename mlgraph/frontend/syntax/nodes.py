"""The syntax tree."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from mlgraph.core.errors import Place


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


class Chain(NamedTuple):
    """`a < b < c`, as `a < b` and `b < c` with one node for `b`."""

    place: Place
    links: Sequence[Binary]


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


class Parameter(NamedTuple):
    place: Place
    name: str
    type: Type | None
    default: Expression | None


class Graph(NamedTuple):
    """A declaration, a statement, or as an expression a lambda."""

    place: Place
    name: str
    parameters: Sequence[Parameter]
    results: Type | list[Type] | None
    body: Sequence[Statement]


Expression: TypeAlias = (
    Literal | Name | List | Comprehension | Unary | Binary | Logical | Chain | Conditional | Call | Slice
    | Subscript | Attribute | Graph
)  # fmt: skip


class Type(NamedTuple):
    place: Place
    sparse: bool
    dtype: str
    shape: Sequence[Expression]


class Assign(NamedTuple):
    place: Place
    operator: str  # "=", ":=", or such as "+="
    targets: Sequence[Expression]  # several for `a = b = 0`
    value: Expression


class Ref(NamedTuple):
    place: Place
    target: Expression
    value: Expression


class Default(NamedTuple):
    place: Place
    dtype: str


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


class Jump(NamedTuple):
    place: Place
    word: str  # "break" or "continue"


class Assert(NamedTuple):
    place: Place
    condition: Expression
    message: Expression | None


class If(NamedTuple):
    place: Place
    condition: Expression
    body: Sequence[Statement]
    otherwise: Sequence[Statement]
    exits: frozenset[str]  # see `exits_from`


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


Statement: TypeAlias = (
    Assign | Ref | Default | Const | State | Evaluate | Return | Jump | Assert | If | For | While | On | Graph
)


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


def exits_from(body: Sequence[Statement]) -> frozenset[str]:
    """Which of "return", "break" and "continue" may take control out of these statements."""
    words: set[str] = set()
    pending = [(statement, False) for statement in body]
    while pending:
        statement, is_in_loop = pending.pop()
        if isinstance(statement, Return):
            words.add("return")
        elif isinstance(statement, Jump) and not is_in_loop:
            words.add(statement.word)
        elif isinstance(statement, If):
            words |= statement.exits & {"return"} if is_in_loop else statement.exits
        elif isinstance(statement, For | While | On):
            pending += ((each, is_in_loop or not isinstance(statement, On)) for each in statement.body)
    return frozenset(words)


def statements_in(body: Sequence[Statement], enters_loops: bool = True) -> Iterator[Statement]:
    """Every statement, at any depth."""
    pending = list(reversed(body))
    while pending:
        statement = pending.pop()
        yield statement
        if isinstance(statement, If):
            pending += reversed(statement.otherwise)
        if isinstance(statement, If | On) or (enters_loops and isinstance(statement, For | While)):
            pending += reversed(statement.body)


def names_bound_by(*targets: Expression) -> Iterator[Name]:
    """The names that assigning to these targets rebinds."""
    pending = list(reversed(targets))
    while pending:
        target = pending.pop()
        if isinstance(target, Name):
            yield target
        pending += reversed(parts_of_target(target))


def parts_of_target(target: Expression) -> Sequence[Expression]:
    if isinstance(target, Subscript | Attribute):
        return [target.base]
    return target.items if isinstance(target, List) else []


def names_used_in(node: object) -> set[str]:
    return {each.name for each in nodes_in(node) if isinstance(each, Name)}


def callees_in(node: object) -> Iterator[Expression]:
    return (each.callee for each in nodes_in(node) if isinstance(each, Call))


def slots_declared_in(node: object) -> set[str]:
    return {each.slot for each in nodes_in(node) if isinstance(each, State) and each.slot}


def nodes_in(node: object, closed: Any = ()) -> Iterator[object]:
    """What is inside a node of a `closed` type is left out."""
    pending = [node]
    while pending:
        yield (node := pending.pop())
        if isinstance(node, closed):
            continue
        if isinstance(node, Chain):  # its links share nodes, which must be visited once
            pending += node.links[0].left, *(link.right for link in node.links)
        elif isinstance(node, tuple | list) and not isinstance(node, Place | Literal | Name):
            pending += node
