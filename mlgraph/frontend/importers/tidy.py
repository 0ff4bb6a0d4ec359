"""Makes one statement for each node into something to read: drops, hoists and joins statements.

A name is bound once, except the results of a branch and what a loop carries. A loop rebinds those in
its last statement, so an expression keeps its meaning when it moves down within its own block.
"""

from __future__ import annotations

import ast
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence, Set

WIDTH = 106  # of a statement, without its indentation

_Compound = ast.If | ast.For | ast.While
_Effect = ast.Return | ast.Assert | ast.Expr  # a call on its own updates a state


def without_dead(statements: Sequence[ast.stmt]) -> tuple[list[ast.stmt], set[str]]:
    """The statements that a `return`, an `assert` or an update needs, and every name that they use."""
    needs: defaultdict[str, set[str]] = defaultdict(set)
    pending: list[str] = []

    def note(block: Sequence[ast.stmt], conditions: set[str]) -> None:
        for statement in block:
            if isinstance(statement, _Compound):
                note([*statement.body, *statement.orelse], conditions | set(names_in(_header(statement))))
            if isinstance(statement, _Effect):
                pending.extend([*conditions, *names_in(statement)])
            for name in _targets(statement):
                needs[name] |= conditions | set(names_in(statement))

    note(statements, set())
    used = set()
    while pending:
        if (name := pending.pop()) not in used:
            used.add(name)
            pending += needs[name]

    def kept(block: Sequence[ast.stmt]) -> Iterator[ast.stmt]:
        for statement in block:
            if isinstance(statement, _Compound):
                statement.body, statement.orelse = list(kept(statement.body)), list(kept(statement.orelse))
                if statement.body or statement.orelse:
                    yield statement
            elif isinstance(statement, _Effect) or used.intersection(_targets(statement)):
                yield statement

    return list(kept(statements)), used


def arranged(
    statements: Sequence[ast.stmt], constants: Set[str], varying: Set[str]
) -> tuple[list[ast.stmt], list[ast.stmt]]:
    """The statements that compute from stored constants alone, and the rest."""
    mentions = Counter(name for statement in statements for name in names_in(statement))
    bindings = Counter(name for each in statements for node in ast.walk(each) for name in _targets(node))
    fixed, changing = set(constants), {*varying, *bindings, "random_uniform", "random_normal"}
    hoisted: list[ast.stmt] = []
    rest: list[ast.stmt] = []
    for statement in statements:
        name = sole_target(statement)
        read = set(names_in(statement)) - {name}
        if name and bindings[name] == 1 and name not in varying and read & fixed and not read & changing:
            fixed.add(name)
            changing.remove(name)
            hoisted.append(statement)
        else:
            rest.append(statement)
    single = {name for name, count in bindings.items() if count == 1 and mentions[name] == 2}
    return _joined(hoisted, single), _joined(rest, single)


def _joined(block: Sequence[ast.stmt], single: Set[str]) -> list[ast.stmt]:
    """Write a value that is used once where it is used, as long as the line stays short."""
    waiting: dict[str, ast.Assign] = {}
    moved: set[ast.stmt] = set()
    for statement in block:
        if isinstance(statement, _Compound):
            statement.body, statement.orelse = (
                _joined(statement.body, single),
                _joined(statement.orelse, single),
            )
        elif isinstance(statement, ast.Assign):
            substitution = _Substitution(waiting, WIDTH - len(ast.unparse(statement)))
            statement.value = substitution.visit(statement.value)
            moved |= substitution.moved
            if (name := sole_target(statement)) in single:
                waiting[name] = statement
    return [statement for statement in block if statement not in moved]


class _Substitution(ast.NodeTransformer):
    def __init__(self, waiting: dict[str, ast.Assign], room: int) -> None:
        self._waiting, self._room = waiting, room
        self.moved: set[ast.stmt] = set()

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        return node if node.attr == "shape" else self.generic_visit(node)

    def visit_Name(self, node: ast.Name) -> ast.AST:
        if definition := self._waiting.get(node.id):
            growth = len(ast.unparse(definition.value)) + len("()") - len(node.id)
            if growth <= max(self._room, 0):
                self._room -= growth
                self.moved.add(definition)
                return definition.value
        return node


def lines(block: Sequence[ast.stmt]) -> Iterator[str]:
    for statement in block:
        if isinstance(statement, _Compound):
            opening = "if" if isinstance(statement, ast.If) else "while"
            if isinstance(statement, ast.For):
                opening = f"for {ast.unparse(statement.target)} in"
            yield f"{opening} {ast.unparse(_header(statement))} {{"
            yield from (f"    {line}" for line in lines(statement.body))
            if statement.orelse:
                yield "} else {"
                yield from (f"    {line}" for line in lines(statement.orelse))
            yield "}"
        else:  # every string is plain words or an einsum formula
            yield ast.unparse(statement).replace("'", '"')


def _header(statement: _Compound) -> ast.expr:
    return statement.iter if isinstance(statement, ast.For) else statement.test


def names_in(node: ast.AST) -> list[str]:
    return [each.id for each in ast.walk(node) if isinstance(each, ast.Name)]


def _targets(node: ast.AST) -> list[str]:
    if not isinstance(node, ast.Assign):
        return []
    (target,) = node.targets
    return names_in(target.value if isinstance(target, ast.Subscript) else target)


def sole_target(statement: ast.stmt) -> str:
    if isinstance(statement, ast.Assign) and isinstance(statement.targets[0], ast.Name):
        return statement.targets[0].id
    return ""
