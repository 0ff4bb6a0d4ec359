"""One function under construction: where ops go, and what each state holds at that point."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np
from xdsl.ir import Block, Operation

from mlgraph.core.elements import NUMPY_TYPES
from mlgraph.core.errors import CompileError, Place
from mlgraph.core.messages import Message
from mlgraph.core.sizes import bound_of
from mlgraph.dialects.base import Op, add_argument, nested_ops
from mlgraph.dialects.locations import location_of
from mlgraph.dialects.tensor import Builder, ConstantOp, FuncOp, ReshapeOp, YieldOp
from mlgraph.dialects.tensor.complex import refusal
from mlgraph.dialects.tensor.control import backward_of
from mlgraph.dialects.types import Value
from mlgraph.frontend import limits
from mlgraph.frontend.tensors.budget import Budget
from mlgraph.frontend.tensors.environment import Environment
from mlgraph.frontend.tensors.values import Cell, SparseMatrix, Tensor, map_leaves


class Specialisation(NamedTuple):
    """A graph, built for one set of arguments."""

    function: FuncOp
    result: Any  # with the callee's own tensors in it
    stand_ins: list[Cell]
    reads: list[Cell]
    writes: list[Cell]
    exchanges: bool = False


class Merging(Enum):
    """Which paths round an early exit are made one. See `exits`."""

    ALL = auto()  # a local that this would convert is dropped
    ALIKE = auto()
    NONE = auto()


class Unit:
    """The functions of one compilation, and what they share."""

    def __init__(self, prefix: str = "", merging: Merging = Merging.NONE) -> None:
        self.functions: dict[str, FuncOp] = {}
        self.specialisations: dict[object, Specialisation | None] = {}  # None while it is being built
        self.backward_names: dict[object, str] = {}  # of the derivative rules
        self.unbuilt_rules: dict[str, Callable[[], None]] = {}
        self.slots: dict[tuple[Cell, str], Cell] = {}
        self.budget = Budget()
        self.found_sizes: list[int] = []  # those that the data gives
        self.merging, self.has_merged_paths = merging, False
        self.implicit_casts: set[Value] = set()  # these four are for `precision`
        self.explicit_casts: set[Value] = set()
        self.half_updates: list[tuple[Value, Value]] = []
        self.kept_unrounded: set[Value] = set()
        self._prefix = prefix
        self._name_counts: dict[str, int] = {}

    def fresh_name(self, name: str) -> str:
        count = self._name_counts[name] = self._name_counts.get(name, 0) + 1
        return self._prefix + (name if count == 1 else f"{name}.{count}")

    def build_rules(self) -> None:
        """These come last, since a rule may call the very graph that names it."""
        while self.unbuilt_rules:
            named = (backward_of(op) for each in self.functions.values() for op in nested_ops(each.block))
            if not (wanted := [name for name in dict.fromkeys(named) if name and name in self.unbuilt_rules]):
                break
            for name in wanted:
                self.unbuilt_rules.pop(name)()

    def slot(self, owner: Cell, name: str, like: Cell) -> Cell:
        """The slot `name` of a state, made on first mention."""
        if (owner, name) not in self.slots:
            self.slots[owner, name] = replace(like, name=f"{owner.name}.{name}", owner=owner)
        slot = self.slots[owner, name]
        if slot.type != like.type:
            raise CompileError(Message("the slot {} is declared as both {} and {}", slot.name, slot, like))
        return slot


class Scope:
    """The states that a block has read or written. A loop or a function takes each as an argument."""

    def __init__(self, block: Block, takes_states: bool) -> None:
        self.block = block
        self.takes_states = takes_states
        self.arguments: dict[Cell, Value] = {}
        self.written: dict[Cell, Value] = {}


class Function(Builder):
    def __init__(self, unit: Unit, environment: Environment, place: Place, is_callee: bool = False) -> None:
        super().__init__(Block())
        self.unit, self.budget = unit, unit.budget
        self._is_callee = is_callee
        self._constants: dict[Cell, Value] = {}
        self.environment = environment  # of the user's file that this code is for
        self.default_float = environment.default_float
        self.scopes = [Scope(self.block, takes_states=True)]
        self.earlier_values: dict[Cell, list[Value]] = {}
        self.exchanges = False  # whether it runs a collective, or would with more ranks than one
        self.final_checks: list[Callable[[], None]] = []
        self.at(place)

    def at(self, place: Place) -> None:
        """Attribute the next ops, and any error, to this place."""
        self.place = place
        self._located = False

    def insert(self, op: Operation) -> Sequence[Value]:
        if not self._located:
            self.location, self._located = location_of(self.place), True
        self.budget.add_operation()
        assert isinstance(op, Op)
        if reason := refusal(op):
            op.drop_all_references()
            raise CompileError(reason[0], hint=reason[1])
        for result in op.outputs:
            limits.within(len(result.type.shape), limits.RANK, "the rank of this tensor")
            limits.within(bound_of(result.type.size), limits.ELEMENTS, "the size of this tensor")
        return super().insert(op)

    def tensor(self, op: Op) -> Tensor:
        return Tensor(self.add(op))

    def fresh(self, value: Value) -> Value:
        """The same tensor as a variable of its own, which `grad` can tell from the original."""
        return self.add(ReshapeOp(value, value.type.shape))

    def argument(self, like: Tensor) -> Tensor:
        return like.elsewhere(add_argument(self.block, value.type) for value in like.values)

    def implicit_cast(self, value: Value, dtype: str) -> Value:
        """A cast between f32 and f64 that the program did not ask for."""
        result = self.cast(value, dtype)
        if self.default_float == "f32":
            self.unit.implicit_casts.add(result)
        return result

    @contextmanager
    def within(self, scope: Scope) -> Iterator[Scope]:
        outer, pin = self.block, self.pin
        self.scopes.append(scope)
        self.block = scope.block
        try:
            yield scope
        except CompileError:
            scope.block.drop_all_references()  # the caller may go on, and try something else
            raise
        finally:
            self.scopes.pop()
            self.block, self.pin = outer, pin

    @contextmanager
    def resuming(self, scopes: list[Scope]) -> Iterator[None]:
        """Go on building the last of these scopes, which lies within the others."""
        outer = self.scopes, self.block
        self.scopes, self.block = scopes, scopes[-1].block
        try:
            yield
        finally:
            self.scopes, self.block = outer

    @contextmanager
    def pinned(self, device: str | None) -> Iterator[None]:
        outer, self.pin = self.pin, device
        try:
            yield
        finally:
            self.pin = outer

    @contextmanager
    def placing_errors(self) -> Iterator[None]:
        try:
            yield
        except CompileError as error:
            error.place = error.place or self.place
            raise

    def read(self, cell: Cell) -> Value:
        if cell.constant and cell.fill is not None and not self._is_callee:
            return self._constant(cell, cell.fill)
        for scope in reversed(self.scopes):
            if cell in scope.written:
                return scope.written[cell]
            if scope.takes_states:
                break
        if cell not in scope.arguments:
            scope.arguments[cell] = add_argument(scope.block, cell.type)
        return scope.arguments[cell]

    def _constant(self, cell: Cell, fill: bytes) -> Value:
        """One value for every read, which callees are passed, so that `grad` sees a single variable."""
        if cell not in self._constants:
            op = ConstantOp(np.frombuffer(fill, NUMPY_TYPES[cell.dtype]), cell.type)
            op.location = location_of(self.place)
            self.scopes[0].block.add_op(op)
            self._constants[cell] = op.value
        return self._constants[cell]

    def write(self, cell: Cell, value: Value) -> None:
        self.earlier_values.setdefault(cell, []).append(self.read(cell))
        self.scopes[-1].written[cell] = value

    def may_hold_cells(self, value: object) -> bool:
        if isinstance(value, tuple):
            return self.budget.measure(value).may_hold_cells
        return isinstance(value, Cell | SparseMatrix)

    def value_of(self, value: Any) -> Any:
        """The value with each state in it replaced by what it now holds. A closure keeps its states."""
        if not self.may_hold_cells(value):
            return value
        self.budget.walk(value)
        return map_leaves(self.read_leaf, value, enters_closures=False)

    def read_leaf(self, leaf: Any) -> Any:
        return Tensor(self.read(leaf)) if isinstance(leaf, Cell) else leaf

    @property
    def is_in_branch(self) -> bool:
        return not all(scope.takes_states for scope in self.scopes)

    @property
    def reads(self) -> list[Cell]:
        return list(self.scopes[0].arguments)

    @property
    def writes(self) -> list[Cell]:
        return list(self.scopes[0].written)

    def finish(self, name: str, results: Sequence[Value], **interface: Any) -> FuncOp:
        """End the function. After its own arguments and results come the states it reads and writes."""
        self.insert(YieldOp(*results, *self.scopes[0].written.values()))
        function = self.unit.functions[name] = FuncOp(name, self.block, **interface)
        for check in self.final_checks:
            check()
        return function
