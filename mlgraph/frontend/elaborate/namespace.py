"""The names that a file declares. Each is worked out when first used, so their order does not matter."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from mlgraph.core.errors import CompileError, Place
from mlgraph.frontend.syntax import nodes as syntax
from mlgraph.frontend.tensors.environment import Environment
from mlgraph.frontend.tensors.values import Callee


@dataclass(frozen=True, eq=False)
class Definition(Callee):
    """A graph or a custom kernel, and the file whose names it sees."""

    node: syntax.Graph | syntax.Kernel
    namespace: Namespace


class Namespace:
    is_library = False

    def __init__(
        self, environment: Environment, prefix: str, library: Mapping[str, Any],
        resolve: Callable[[Namespace, str], Any],
    ) -> None:  # fmt: skip
        self.environment = environment
        self.file = environment.file
        self.prefix = prefix  # of its states' names, seen from outside
        self.library = library
        self.declarations: dict[str, syntax.Declaration] = {}
        self.inner_graphs: dict[Place, Definition] = {}
        self._default: syntax.Default | None = None
        self._resolve = resolve
        self._values: dict[str, Any] = {}
        self._resolving: list[str] = []

    def declare(self, nodes: Iterable[syntax.Declaration | syntax.Default]) -> None:
        for node in nodes:
            if isinstance(node, syntax.Default):
                if self._default:
                    raise CompileError(
                        f"'default' is already declared on line {self._default.place.line}", node.place
                    )
                self._default, self.environment.default_float = node, node.dtype
                continue
            names = (
                [each.name for each in syntax.names_bound_by(node.target)]
                if isinstance(node, syntax.Ref)
                else [node.name]
            )
            for name in names:
                if name in self.declarations:
                    line = self.declarations[name].place.line
                    raise CompileError(f"'{name}' is already declared on line {line}", node.place)
                self.declarations[name] = node

    def __contains__(self, name: str) -> bool:
        return name in self.declarations or (name in self.library and (self.is_library or name[0] != "_"))

    def __getitem__(self, name: str) -> Any:
        if name not in self.declarations:
            return self.library[name]
        if name not in self._values:
            if name in self._resolving:
                cycle = " -> ".join([*self._resolving[self._resolving.index(name) :], name])
                raise CompileError(f"'{name}' is defined in terms of itself: {cycle}")
            self._resolving.append(name)
            try:
                self._values[name] = self._resolve(self, name)
            finally:
                self._resolving.pop()
        return self._values[name]

    def visible_names(self) -> list[str]:
        return [name for name in (*self.declarations, *self.library) if name in self]
