"""Builds a module of the tensor stage: for one call of a graph, or for the starting values of the state."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from mlgraph.core.elements import NUMPY_TYPES, is_complex
from mlgraph.core.errors import CompileError, LimitError, Place, ResultError
from mlgraph.core.messages import Message
from mlgraph.core.signature import (
    ANY_COUNT,
    SPARSE_PARTS,
    ArgumentType,
    CountNeededError,
    Dense,
    Items,
    Known,
    Signature,
)
from mlgraph.dialects.base import add_argument
from mlgraph.dialects.module import functions_used_by, members, record_warning
from mlgraph.dialects.tensor import CallOp, FuncOp, StateOp, TensorType
from mlgraph.dialects.types import Value
from mlgraph.frontend.elaborate.calls import Elaborator
from mlgraph.frontend.elaborate.parameters import match_arguments
from mlgraph.frontend.elaborate.program import Program
from mlgraph.frontend.library.sparse import from_parts
from mlgraph.frontend.padding import pad_to_bounds
from mlgraph.frontend.syntax import nodes as syntax
from mlgraph.frontend.tensors.conversion import as_list, as_value
from mlgraph.frontend.tensors.function import Function, Merging, Unit
from mlgraph.frontend.tensors.precision import precision_warning
from mlgraph.frontend.tensors.values import Cell, ElementType, Tensor, describe_value, from_outside, is_number


def graph_module(
    program: Program, graph: str, signature: Signature, for_nan_search: bool = False
) -> ModuleOp:
    with program.quoting_errors():
        function, entry = _elaborate(program, graph, signature)
    module = _module(entry, function.reads, function.unit.functions)
    reads = {value: cell for cell, value in function.scopes[0].arguments.items()}
    warning = precision_warning(function.unit, members(module, FuncOp), reads)
    if warning and not program.precision_warning:  # one is enough
        record_warning(module, warning)
    with program.quoting_errors():
        pad_to_bounds(module, for_nan_search)
    return module


def initialiser_module(
    program: Program, call: tuple[str, Signature] | None = None, without: Container[str] = ()
) -> ModuleOp:
    """A module that returns `[name, value]` for each computed state, or each computed slot of a call."""
    unit, cells = Unit(), program.cells
    if call:
        with program.quoting_errors():
            caller, _ = _elaborate(program, *call)
        unit, cells = caller.unit, [cell for cell in caller.reads if cell.owner]
    function = Function(unit, program.main.environment, Place(program.main.file, 1, 1))
    results: dict[object, Sequence[Value]] = {}

    def initial(cell: Cell, stream: str) -> Value:
        if cell is program.generator.position:
            # Each declaration draws from a stretch of its own, below those that calls use.
            digest = int.from_bytes(hashlib.sha256(stream.encode()).digest()[:5])
            return function.full(cell.type, -((digest + 1) << 22))
        if cell.fill is not None and cell is not program.generator.seed:
            return function.full(cell.type, np.frombuffer(cell.fill, NUMPY_TYPES[cell.dtype]))
        if cell.computed is None:
            return function.read(
                cell if cell.constant or cell is program.generator.seed else _file_behind(cell)
            )
        initialiser, number = cell.computed
        stream = cell.name if cell.owner else initialiser.function.symbol.data
        if stream not in results:
            operands = [initial(each, stream) for each in initialiser.reads]
            results[stream] = function.insert(CallOp(initialiser.function, operands))
        return results[stream][number]

    computed = [cell for cell in cells if cell.computed and cell.name not in without]
    values = [initial(cell, "") for cell in computed]
    structure = json.dumps([[cell.name, number] for number, cell in enumerate(computed)])
    reads = [cell.name for cell in function.reads]
    entry = function.finish(unit.fresh_name("initialise"), values, reads=reads, structure=structure)
    shared = {name: each.clone() for name, each in program.unit.functions.items()}
    module = _module(entry, function.reads, shared | unit.functions)
    with program.quoting_errors():
        pad_to_bounds(module)
    return module


def _file_behind(state: Cell) -> Cell:
    """The starting value of a state that is loaded from a file, whatever has been assigned to it since."""
    return Cell(f"{state.name}:file", state.dtype, state.shape, constant=True, file=state.file)


def _module(entry: FuncOp, cells: Iterable[Cell], functions: Mapping[str, FuncOp]) -> ModuleOp:
    states = {cell.name: StateOp(cell.declaration) for cell in cells}
    return ModuleOp([*states.values(), *functions_used_by(entry, functions)])


def _elaborate(program: Program, graph: str, signature: Signature) -> tuple[Function, FuncOp]:
    """With the paths round early exits merged, unless the program needs them apart. See `exits`."""
    error = None
    for merging in Merging:
        unit = Unit(merging=merging)
        try:
            return _elaborate_in(unit, program, graph, signature)
        except CompileError as latest:
            if merging is Merging.NONE and isinstance(latest, LimitError):
                break
            error = latest
        if not unit.has_merged_paths:
            break
    assert error is not None
    raise error


def _elaborate_in(unit: Unit, program: Program, graph: str, signature: Signature) -> tuple[Function, FuncOp]:
    node = program.main.declarations[graph]
    assert isinstance(node, syntax.Graph)
    function = Function(unit, program.main.environment, node.place)
    name = function.unit.fresh_name(graph)
    parameters: list[str] = []
    results: list[Value] = []

    def argument(name: str, type_: ArgumentType) -> Any:
        if isinstance(type_, Known):
            return from_outside(type_.value)
        if isinstance(type_, Items):
            return tuple(argument(f"{name}.{number}", item) for number, item in enumerate(type_.items))
        if isinstance(type_, Dense):
            parameters.append(name)
            return Tensor(add_argument(function.block, TensorType.of(*type_)))
        if is_complex(type_.dtype) and type_.stored == ANY_COUNT:
            raise CountNeededError  # to take its values apart
        return from_parts(
            type_, {part: argument(f"{name}.{part}", type_.part(part)) for part in SPARSE_PARTS}
        )

    def nesting(value: Any) -> Any:
        if isinstance(value, tuple | range):
            return [nesting(item) for item in as_list(value)]
        if value is None or isinstance(value, str | ElementType):
            return value.name if isinstance(value, ElementType) else value
        if not (is_number(value) or isinstance(value, Tensor)):
            raise ResultError(
                Message("{} cannot return {} to its caller outside the program", graph, describe_value(value))
            )
        results.append(as_value(function, value))
        return len(results) - 1

    with function.placing_errors():
        evaluator = Elaborator(function, program.main)
        match_arguments(node, evaluator, (), {name: argument(name, type_) for name, type_ in signature})
        structure = json.dumps(nesting(evaluator.run_graph(node)))
        reads, writes = ([cell.name for cell in cells] for cells in (function.reads, function.writes))
        entry = function.finish(
            name, results, parameters=parameters, reads=reads, writes=writes, structure=structure
        )
        unit.build_rules()
    return function, entry
