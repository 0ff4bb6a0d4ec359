"""A loaded program: its files, its declarations and its states."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from mlgraph.core import elements
from mlgraph.core.conversion import as_supported
from mlgraph.core.elements import Array
from mlgraph.core.errors import CompileError, Error, InputError, Place, did_you_mean
from mlgraph.core.plan import Remark
from mlgraph.core.signature import Formula, Outline, Parameter
from mlgraph.core.symbols import INITIALISER_PREFIX
from mlgraph.dialects.base import arguments_of
from mlgraph.dialects.tensor import TensorType
from mlgraph.dialects.types import Value
from mlgraph.exec.storage.file_versions import FileVersions
from mlgraph.frontend import limits
from mlgraph.frontend.elaborate import kernels
from mlgraph.frontend.elaborate.calls import Elaborator
from mlgraph.frontend.elaborate.data_files import DataFiles
from mlgraph.frontend.elaborate.initialisers import declare_const, declare_state
from mlgraph.frontend.elaborate.library import Library
from mlgraph.frontend.elaborate.namespace import Definition, Namespace
from mlgraph.frontend.elaborate.parameters import (
    bounds_in,
    check_names,
    dtype_of,
    is_size,
    spell_size,
    without_bound,
)
from mlgraph.frontend.library import library_slots
from mlgraph.frontend.library.modules import shipped_modules
from mlgraph.frontend.syntax import nodes as syntax
from mlgraph.frontend.syntax.parser import decode, normalise, shared_parser
from mlgraph.frontend.tensors.environment import Environment, RandomGenerator, Ranks
from mlgraph.frontend.tensors.function import Function, Unit
from mlgraph.frontend.tensors.precision import precision_warning
from mlgraph.frontend.tensors.values import Builtin, Cell, Tensor, from_outside, leaves_of


class Program:
    def __init__(
        self,
        file: str,
        source: bytes | str,
        consts: Mapping[str, Any] | None = None,
        versions: FileVersions | None = None,
        ranks: int = 1,
    ) -> None:
        """`file` names the source in messages, and its imports are relative to it."""
        versions = versions or FileVersions()
        self.sources: dict[str, str] = {}
        # The SHA-256 of each import and data file, by absolute path. None for one that must stay absent.
        self.files_read: dict[str, Any] = {}
        self.data = DataFiles(versions, self.files_read)
        self.unit = Unit(prefix=INITIALISER_PREFIX)
        self.generator, self._ranks = RandomGenerator(), Ranks(ranks)
        self._library = Library()
        self._overrides = dict(consts or {})
        self._namespaces: dict[str, Namespace] = {}
        self._shipped: dict[str, Namespace] = {}
        self._directory = Path(versions.directory)
        self._depth = 0
        with self.quoting_errors():
            self.main = self._load(file, source, prefix="")
            self._check_overrides()
            values = [each[name] for each in list(self._namespaces.values()) for name in each.declarations]
            cells = dict.fromkeys(leaf for leaf in leaves_of(tuple(values)) if isinstance(leaf, Cell))
            generator = self.generator
            self.cells = [generator.seed, generator.position, generator.offset, self._ranks.own, *cells]
            self.unit.build_rules()
            self.precision_warning = self._precision_warning()
            self.outline = self._outline()

    @contextmanager
    def quoting_errors(self) -> Iterator[None]:
        try:
            yield
        except Error as error:
            error.quoting(self.sources)
            raise

    def _load(self, file: str, source: bytes | str, prefix: str) -> Namespace:
        environment = Environment(file, self.generator, self.data, self._ranks)
        namespace = Namespace(environment, prefix, self._library, self._resolve)
        self._namespaces[os.path.realpath(self._directory / file)] = namespace
        text = self.sources[file] = normalise(source if isinstance(source, str) else decode(source))
        namespace.declare(shared_parser().parse(text, file))
        for name, node in namespace.declarations.items():
            if isinstance(node, syntax.Import):
                self._import(namespace, node)
            elif isinstance(node, syntax.State) and node.slot:
                raise CompileError(f"a slot of '{name}' can be declared only inside a graph", node.place)
            elif isinstance(node, syntax.Graph | syntax.Kernel):
                check_names(node)
            if isinstance(node, syntax.Kernel):
                kernels.check_declaration(node)
        return namespace

    def _import(self, importer: Namespace, node: syntax.Import) -> Namespace:
        path = self._directory / Path(importer.file).parent / node.path
        if kind := {".onnx": "an ONNX", ".keras": "a Keras"}.get(path.suffix.lower()):
            hint = f"translate it, and import that: mlgraph import {node.path} -o {path.stem}.mlg"
            raise CompileError(f"{node.path} is {kind} model, not .mlg source", node.place, hint)
        if not os.path.lexists(path) and node.path in shipped_modules():
            self.files_read[str(path)] = None  # the program's own file would win
            return self._shipped_module(node.path)
        try:
            if known := self._namespaces.get(os.path.realpath(path)):
                return known
            source = path.read_bytes()
        except (OSError, ValueError) as error:
            message = f"cannot import {node.path}: {getattr(error, 'strerror', error)}"
            raise CompileError(message, node.place, did_you_mean(node.path, shipped_modules())) from None
        self.files_read[str(path)] = hashlib.sha256(source).hexdigest()
        prefix = f"{path.stem}."
        taken = [each.file for each in self._namespaces.values() if each.prefix == prefix]
        if taken or isinstance(self.main_declarations.get(path.stem), syntax.State):
            message = f"the states of {node.path} would be named like those of {(taken or [path.stem])[0]}"
            raise CompileError(message, node.place, "rename one of them")
        return self._load(os.path.normpath(Path(importer.file).parent / node.path), source, prefix)

    def _shipped_module(self, name: str) -> Namespace:
        """Its public names. As library code, it has its caller's default float and its caller's place."""
        if name not in self._shipped:
            nodes = shared_parser().parse(shipped_modules()[name].read_text(encoding="utf-8"), name)
            whole = Namespace(Environment(name), "", self._library, self._resolve)
            whole.is_library = True
            whole.declare(nodes)
            public = self._shipped[name] = Namespace(whole.environment, "", {}, lambda _, each: whole[each])
            public.is_library = True
            public.declare(node for each, node in whole.declarations.items() if not each.startswith("_"))
        return self._shipped[name]

    @property
    def main_declarations(self) -> Mapping[str, syntax.Declaration]:
        return next(iter(self._namespaces.values())).declarations

    def _resolve(self, namespace: Namespace, name: str) -> Any:
        node = namespace.declarations[name]
        if isinstance(node, syntax.Graph | syntax.Kernel):
            return Definition(name, node, namespace)
        if isinstance(node, syntax.Import):
            return self._import(namespace, node)
        evaluator = Elaborator(Function(self.unit, namespace.environment, node.place), namespace)
        public_name = namespace.prefix + name
        self._depth += 1
        try:
            with evaluator.function.placing_errors():
                limits.within(self._depth, limits.CALL_DEPTH, "the chain of declarations that use later ones")
                if isinstance(node, syntax.State):
                    return declare_state(evaluator, public_name, node)
                if isinstance(node, syntax.Ref):
                    return _declare_ref(evaluator, name, node)
                if public_name in self._overrides:
                    node = node._replace(
                        value=_override(public_name, self._overrides[public_name], node.place)
                    )
                return declare_const(evaluator, public_name, node)
        finally:
            self._depth -= 1

    def _check_overrides(self) -> None:
        known = [
            each.prefix + name
            for each in self._namespaces.values()
            for name, node in each.declarations.items()
            if isinstance(node, syntax.Const)
        ]
        for name in self._overrides:
            if name not in known:
                hint = did_you_mean(name, known) or f"its consts are {', '.join(known) or 'none'}"
                raise InputError(f"{self.main.file} has no const '{name}'", hint=hint)

    def _precision_warning(self) -> Remark | None:
        """For the consts and the starting values of the states."""
        initialisers = [cell.computed[0] for cell in self.cells if cell.computed]
        reads: dict[Value, Cell] = {
            value: cell
            for each in initialisers
            for value, cell in zip(arguments_of(each.function.block), each.reads)
        }
        return precision_warning(self.unit, list(self.unit.functions.values()), reads)

    def _outline(self) -> Outline:
        graphs = {
            name: node for name, node in self.main.declarations.items() if isinstance(node, syntax.Graph)
        }
        called = {
            used
            for name, node in self.main.declarations.items()
            for used in syntax.names_used_in(node) - {name}
        }
        parameters = {name: tuple(map(self._parameter, node.parameters)) for name, node in graphs.items()}
        warnings = [warning for each in self._namespaces.values() for warning in _misspelt_sizes(each)]
        if remark := self.precision_warning:
            warnings.append(f"{remark.place}: {remark.subject}; {remark.detail}")
        states = tuple(cell.declaration for cell in self.cells)
        entry_points = tuple(name for name in graphs if name not in called)
        namespaces, consts = self._namespaces.values(), list(leaves_of(tuple(self._overrides.values())))
        nodes = [node for each in namespaces for node in each.declarations.values()]
        slots = library_slots() | syntax.slots_declared_in(nodes)
        files = frozenset(path for each in namespaces for path in self.data.named_in(each, consts))
        return Outline(parameters, entry_points, states, tuple(warnings), slots, files)

    def _parameter(self, node: syntax.Parameter) -> Parameter:
        if node.type is None:
            return Parameter(node.name, optional=node.default is not None)
        evaluator = Elaborator(Function(Unit(), self.main.environment, node.place), self.main)

        def size(expression: syntax.Expression) -> int | str:
            try:
                known = None if is_size(expression, self.main) else evaluator.evaluate(expression)
            except CompileError:  # it uses a size, and is checked when the graph is specialised
                known = None
            return known if isinstance(known, int) else spell_size(expression)

        def formula(expression: syntax.Expression) -> Formula:
            if isinstance(known := size(expression), int) or not isinstance(expression, syntax.Binary):
                return known
            return expression.operator, formula(expression.left), formula(expression.right)

        sizes = list(map(without_bound, node.type.shape))
        with evaluator.function.placing_errors():
            bounds = bounds_in(evaluator, node.type).values()
        return Parameter(
            node.name,
            dtype_of(evaluator, node.type),
            tuple(map(size, sizes)),
            node.type.sparse,
            node.default is not None,
            tuple(map(formula, sizes)),
            tuple(bounds),
        )


def _declare_ref(evaluator: Elaborator, name: str, node: syntax.Ref) -> Any:
    evaluator.bind(node.target, evaluator.evaluate(node.value))
    if evaluator.function.block.first_op:
        raise CompileError("outside a graph, a ref can only name states and consts", node.place)
    return evaluator.names[name]


def _override(name: str, value: Any, place: Place) -> syntax.Expression:
    """A value from Python, as the expression that gives it."""
    if isinstance(value, np.ndarray) and value.ndim:
        array = as_supported(value, f"the const '{name}'")
        values = syntax.Literal(place, array)
        return syntax.Call(place, syntax.Literal(place, Builtin("array", _constant)), [values], ())
    if isinstance(value, list | tuple):
        return syntax.List(place, [_override(name, item, place) for item in value])
    if isinstance(value, np.generic | np.ndarray):
        value = value.item()
    if value is None or isinstance(value, int | float | complex | str):
        return syntax.Literal(place, from_outside(value))
    raise InputError(f"the const '{name}' cannot be set to a {type(value).__name__}")


def _constant(function: Function, array: Array) -> Tensor:
    return Tensor(function.full(TensorType.of(elements.dtype_of(array.dtype) or "", array.shape), array))


def _misspelt_sizes(namespace: Namespace) -> Iterator[str]:
    consts = [name for name, node in namespace.declarations.items() if isinstance(node, syntax.Const)]
    for node in namespace.declarations.values():
        parameters = node.parameters if isinstance(node, syntax.Graph | syntax.Kernel) else ()
        for size in (without_bound(size) for each in parameters if each.type for size in each.type.shape):
            if not (isinstance(size, syntax.Name) and is_size(size, namespace)):
                continue
            if len(size.name) > 2 and (hint := did_you_mean(size.name, consts, cutoff=0.75)):
                yield f"{size.place}: '{size.name}' is not a const, so it takes any size; {hint}"
