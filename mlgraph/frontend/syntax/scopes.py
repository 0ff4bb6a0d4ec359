"""Which names a graph inside a graph takes from around it."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

from mlgraph.core.errors import Place
from mlgraph.frontend.syntax import nodes as syntax

_LIST_FUNCTIONS = ("record", "leaves", "zip", "enumerate")


def free_names(graph: syntax.Graph) -> set[str]:
    """Those that it may read before it has bound them."""
    free = {name for each in graph.parameters for name in _read_by((each.type, each.default))}
    _follow(graph.body, {each.name for each in graph.parameters}, free)
    return free | set(_read_by(graph.results))


def differentiated_names(graph: syntax.Graph, derivatives: Collection[str]) -> set[str]:
    """The free names that may stand, perhaps under another name, as the variable of a derivative."""
    variables: set[str] = set()
    bindings: list[tuple[set[str], object]] = []
    for node in syntax.nodes_in(graph.body, closed=syntax.Graph):
        if isinstance(node, syntax.Graph):
            variables |= differentiated_names(node, derivatives)
        elif isinstance(node, syntax.Call) and getattr(node.callee, "name", None) in derivatives:
            keywords = [each.value for each in node.keywords if each.name == "x"]
            variables.update(_passed_on([node.arguments[1:2], keywords]))
        elif isinstance(node, syntax.Assign | syntax.Ref):
            targets = node.targets if isinstance(node, syntax.Assign) else [node.target]
            bindings.append((_bound_by(*targets), node.value))
        elif isinstance(node, syntax.For | syntax.Clause):
            bindings.append((_bound_by(node.target), node.items))
    while (
        more := {x for names, value in bindings if names & variables for x in _passed_on(value)} - variables
    ):
        variables |= more
    return variables and variables & free_names(graph)


def _passed_on(node: object) -> Iterator[str]:
    """The names whose tensors may come out of an expression as they are, and not computed with."""
    for each in syntax.nodes_in(node, closed=syntax.Binary | syntax.Unary | syntax.Call | syntax.Graph):
        if isinstance(each, syntax.Name):
            yield each.name
        elif isinstance(each, syntax.Binary) and each.operator == "+":
            yield from _passed_on([each.left, each.right])
        elif isinstance(each, syntax.Call) and getattr(each.callee, "name", None) in _LIST_FUNCTIONS:
            yield from _passed_on([each.arguments, each.keywords])


def _follow(body: Sequence[syntax.Statement], bound: set[str], free: set[str]) -> set[str]:
    """Add to `free`, and give the names that are surely bound afterwards."""

    def read(*nodes: object) -> None:
        free.update(set(_read_by(nodes)) - bound)

    bound = set(bound)
    for node in body:
        if isinstance(node, syntax.Assign) and node.operator == "=":
            read(node.value, *(part for target in node.targets for part in _read_in_target(target)))
            bound |= _bound_by(*node.targets)
        elif isinstance(node, syntax.Ref):
            read(node.value)
            bound |= _bound_by(node.target)
        elif isinstance(node, syntax.Graph):
            bound.add(node.name)
            read(node)
        elif isinstance(node, syntax.If):
            read(node.condition)
            bound = _follow(node.body, bound, free) & _follow(node.otherwise, bound, free)
        elif isinstance(node, syntax.For):
            read(node.items)
            _follow(node.body, bound | _bound_by(node.target), free)
        elif isinstance(node, syntax.While):
            read(node.condition)
            _follow(node.body, bound, free)
        elif isinstance(node, syntax.On):
            bound = _follow(node.body, bound, free)
        else:
            read(node)
    return bound


def _bound_by(*targets: syntax.Expression) -> set[str]:
    return {each.name for each in syntax.names_bound_by(*targets)}


def _read_in_target(target: syntax.Expression) -> Iterator[syntax.Expression]:
    if isinstance(target, syntax.List):
        yield from (part for item in target.items for part in _read_in_target(item))
    elif not isinstance(target, syntax.Name):
        yield target


def _read_by(node: object) -> Iterator[str]:
    pending = [node]
    while pending:
        node = pending.pop()
        if isinstance(node, syntax.Graph):
            yield from free_names(node)
        elif isinstance(node, syntax.Comprehension):
            targets = _bound_by(*(each.target for each in node.clauses))
            yield from set(_read_by((node.item, node.clauses))) - targets
            pending.append(node.clauses[0].items)
        elif isinstance(node, syntax.Chain):  # its links share nodes, which must be visited once
            pending += node.links[0].left, *(link.right for link in node.links)
        elif isinstance(node, tuple | list) and not isinstance(node, Place | syntax.Literal):
            if isinstance(node, syntax.Name | syntax.State | syntax.Type):
                yield node.dtype if isinstance(node, syntax.Type) else node.name
            pending += node
