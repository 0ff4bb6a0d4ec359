"""Counts the work done at compile time, so that a runaway program stops soon."""

from __future__ import annotations

from typing import Any, NamedTuple

from mlgraph.frontend import limits
from mlgraph.frontend.tensors.values import Cell, Closure, Record, SparseMatrix

_LISTS = frozenset({tuple, Record, Closure})
_HOLDERS_OF_CELLS = frozenset({Cell, SparseMatrix})


class Extent(NamedTuple):
    items: int  # at any depth
    depth: int
    may_hold_cells: bool


class Budget:
    def __init__(self) -> None:
        self.call_depth = 0
        self._operations = 0
        self._steps = 0.0
        # Lists share their items: `a = [a, a]` doubles one in a step. An entry keeps its list's id in use.
        self._inner_extents: dict[int, tuple[Extent, tuple[Any, ...]]] = {}

    def spend(self, steps: float = 1) -> None:
        """A step is about the time that evaluating one operator takes."""
        self._steps += steps
        if self._steps > limits.STEPS:
            hint = "keep long loops as 'for i in range(n)', and long lists as tensors"
            limits.within(
                int(self._steps) + 1, limits.STEPS, "the number of steps taken at compile time", hint
            )

    def add_operation(self) -> None:
        self._operations += 1
        hint = "keep long loops as 'for i in range(n)', without 'unroll'"
        limits.within(self._operations, limits.OPERATIONS, "the number of operations", hint)

    def measure(self, items: tuple[Any, ...]) -> Extent:
        """Every new list is measured, so no walk over a list can be long or deep."""
        kinds = set(map(type, items))
        inner = [self._inner(item) for item in items if type(item) in _LISTS] if kinds & _LISTS else []
        self.spend(len(items) / 256 + len(inner) / 16)
        extent = Extent(
            len(items) + sum(each.items for each in inner),
            1 + max((each.depth for each in inner), default=0),
            bool(kinds & _HOLDERS_OF_CELLS) or any(each.may_hold_cells for each in inner),
        )
        limits.within(extent.items, limits.LIST_LENGTH, "the length of this list")
        limits.within(extent.depth, limits.NESTING, "the nesting of this list")
        return extent

    def walk(self, value: object) -> None:
        """Pay for visiting every item of a value."""
        if isinstance(value, tuple | Closure):
            self.spend(self.measure(value if isinstance(value, tuple) else (value,)).items / 4)

    def _inner(self, items: tuple[Any, ...] | Closure) -> Extent:
        items = items.parts if isinstance(items, Closure) else items
        if id(items) not in self._inner_extents:
            self._inner_extents[id(items)] = self.measure(items), items
        return self._inner_extents[id(items)][0]
