"""Pads each function, and passes sizes through calls, loops, branches, `vmap` and derivatives.

A function gains a first parameter for each size that it needs, and a last result for each that it finds and
its results have. Tensors cross such borders with plain axes.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block

from mlgraph.core.elements import is_inexact
from mlgraph.core.errors import CompileError
from mlgraph.core.plan import Bound
from mlgraph.core.signature import SIZE_PREFIX, VECTOR_PREFIX
from mlgraph.core.sizes import Atom, Size, bound_of, is_static, roots_of, static_shape
from mlgraph.dialects.attributes import Int, Text, Texts
from mlgraph.dialects.base import Op, add_argument, arguments_of, nested_ops, ops_of
from mlgraph.dialects.elementwise import IN_EXTENT
from mlgraph.dialects.locations import place_of
from mlgraph.dialects.module import all_ops, entry_of, functions_of, keep_used_functions
from mlgraph.dialects.sizes import RunTimeSizes
from mlgraph.dialects.tensor import (
    Builder,
    CallLike,
    CallOp,
    CompositeOp,
    FuncOp,
    GatherOp,
    IfOp,
    JacobianOp,
    JvpOp,
    ReshapeOp,
    VmapOp,
    YieldOp,
)
from mlgraph.dialects.tensor.control import OWN_GRADIENT, Loop, backward_of, yielded
from mlgraph.dialects.tensor.derivatives import Derivative
from mlgraph.dialects.tensor.ops import uniform_value
from mlgraph.dialects.tensor.traits import is_variable
from mlgraph.dialects.types import TensorType, Value
from mlgraph.frontend.padding import entry, movement, primitives
from mlgraph.frontend.padding.layouts import Layout, Padded, padded_shape, plain, plain_layout
from mlgraph.frontend.padding.padder import Padder
from mlgraph.frontend.tensors.sizes import NewSizeOp, SizeOp

_RULES = {**primitives.RULES, **movement.RULES}
_INDEX = TensorType.of("i64")


def pad_to_bounds(module: ModuleOp, for_nan_search: bool = False) -> None:
    functions = functions_of(module)
    mentioned = {name: _mentioned_in(each.block) for name, each in functions.items()}
    if not any(mentioned.values()):
        return
    program, main = _Program(functions, mentioned), entry_of(module)
    program.has_derivatives = any(isinstance(op, Derivative) for op in all_ops(module))
    program.for_nan_search = for_nan_search
    _run_time_sizes(module).record_in(module)
    for name, function in functions.items():
        if function is not main:
            program.padded[name] = _Function(program).callee(function)
    keep_used_functions(module, _Function(program).entry(main), program.padded)


def _run_time_sizes(module: ModuleOp) -> RunTimeSizes:
    main = entry_of(module)
    given = [Bound(atom.name, atom.high) for atom in _in_types(arguments_of(main.block))]
    finders = [op for op in all_ops(module) if isinstance(op, NewSizeOp)]
    found = [Bound(str(op.size.data), bound_of(op.size.data), place_of(op)) for op in finders]
    shapes = {name: x.type.shape for name, x in main.arguments if not is_static(x.type.shape)}
    formulas = {name: tuple(map(entry.formula_for, shape)) for name, shape in shapes.items()}
    return RunTimeSizes([*given, *found], formulas)


def _in_types(values: Iterable[Value]) -> list[Atom]:
    return roots_of(size for each in values for size in each.type.shape)


def _sizes_of(op: Op) -> list[int]:
    """Those in its own types and properties."""
    sizes = [size for each in (*op.inputs, *op.outputs) for size in each.type.shape]
    sizes += (each.data for each in op.properties.values() if isinstance(each, Int))
    return [size for size in sizes if isinstance(size, Size)]


def _mentioned_in(block: Block) -> list[Atom]:
    own = roots_of(size for op in nested_ops(block) for size in _sizes_of(op))
    return list(dict.fromkeys([*_in_types(arguments_of(block)), *own]))


class _Program:
    """Which sizes each function takes and gives."""

    def __init__(self, functions: Mapping[str, FuncOp], mentioned: Mapping[str, list[Atom]]) -> None:
        self.padded: dict[str, FuncOp] = {}
        self.has_derivatives = self.for_nan_search = False
        self.gives: dict[str, list[Atom]] = {}
        self.found: dict[str, set[Atom]] = {}
        ops = {name: list(nested_ops(each.block)) for name, each in functions.items()}
        for name, function in functions.items():
            self.found[name] = self.found_among(ops[name])
            self.gives[name] = [x for x in _in_types(yielded(function.block)) if x in self.found[name]]
        # A caller needs what its callees do. A rule takes the operands of its op, so the two need the same.
        calls = [(name, op) for name in functions for op in ops[name] if isinstance(op, CallLike)]
        links = [(name, op.callee.data) for name, op in calls]
        rules = [(op.callee.data, rule) for _, op in calls if (rule := backward_of(op))]
        links += [*rules, *(pair[::-1] for pair in rules)]
        needs = {name: set(mentioned[name]) - self.found[name] for name in functions}
        while lacking := [(x, more) for x, y in links if (more := needs[y] - needs[x] - self.found[x])]:
            for name, more in lacking:
                needs[name] |= more
        self.takes = {name: sorted(atoms, key=lambda atom: atom.name) for name, atoms in needs.items()}

    def found_among(self, ops: Sequence[Op]) -> set[Atom]:
        own = roots_of(op.size.data for op in ops if isinstance(op, NewSizeOp))
        return {*own, *chain(*(self.gives[op.callee.data] for op in ops if isinstance(op, CallLike)))}


class _Function(Padder):
    def __init__(self, program: _Program) -> None:
        super().__init__(Block(), program.has_derivatives)
        self._program = program

    def callee(self, function: FuncOp) -> FuncOp:
        name = function.symbol.data
        self._take_sizes(self._program.takes[name])
        self._take(arguments_of(function.block))
        self.insert(YieldOp(*self._body(function.block), *map(self.size_of, self._program.gives[name])))
        return self._like(function)

    def entry(self, function: FuncOp) -> FuncOp:
        atoms = _in_types(arguments_of(function.block))
        self._take_sizes(atoms)
        self.location = ops_of(function.block)[0].location
        self.padded.update((each, entry.received(self, each)) for each in arguments_of(function.block))
        self._ops(function.block)
        results, structure = entry.returned(self, function.returned, function.nesting)
        self.insert(YieldOp(*results, *(self.padded[x].value for x in function.written_states.values())))
        padded = self._like(function)
        padded.properties["structure"] = Text(json.dumps(structure))
        if atoms:
            names = (VECTOR_PREFIX * (not is_static(x.type.shape)) + name for name, x in function.arguments)
            padded.properties["parameters"] = Texts((*(SIZE_PREFIX + atom.name for atom in atoms), *names))
        return padded

    def size_of(self, atom: Atom) -> Value:
        return self.size(Size.given(atom.name, atom.high))

    def _like(self, function: FuncOp) -> FuncOp:
        padded = FuncOp(function.symbol.data, self.block)
        padded.properties.update(function.properties)
        padded.attributes.update(function.attributes)
        padded.location = function.location
        return padded

    def _take_sizes(self, atoms: Sequence[Atom]) -> None:
        self.known.update((atom, add_argument(self.block, _INDEX)) for atom in atoms)

    def _take(self, arguments: Sequence[Value]) -> None:
        self._receive(arguments, [add_argument(self.block, _padded_type(each)) for each in arguments])

    def _receive(self, old: Sequence[Value], new: Sequence[Value]) -> None:
        for each, value in zip(old, new):
            self.padded[each] = self.trimmed(Padded(value, plain_layout(each.type.shape)))

    def _passed(self, values: Iterable[Value]) -> list[Value]:
        return [self.trimmed(self.plainly(each)).value for each in values]

    def _body(self, block: Block) -> list[Value]:
        self._ops(block)
        return self._passed(yielded(block))

    def _ops(self, block: Block) -> None:
        for op in ops_of(block):
            self.like(op)
            try:
                if not isinstance(op, YieldOp):
                    self._op(op)
            except CompileError as error:
                error.place = error.place or place_of(op)
                raise

    def _op(self, op: Op) -> None:
        if isinstance(op, SizeOp):
            self.padded[op.value] = Padded(self.size(op.size.data), ())
        elif isinstance(op, NewSizeOp):
            self.known[roots_of([op.size.data])[0]] = self.padded[op.number].value
        elif isinstance(op, CallLike):
            self._call(op)
        elif isinstance(op, Loop):
            self._loop(op)
        elif isinstance(op, IfOp):
            self._branch(op)
        elif not (sizes := _sizes_of(op)):
            self.keep(op)
        elif isinstance(op, Derivative):
            self._derivative(op)
        elif type(op) not in _RULES:
            static_shape(sizes, f"the sizes of a {op.name.partition('.')[2].replace('_', ' ')}")
        elif (result := self._by_rule(op)) is not None:
            if is_variable(op.value):  # which must not be another name for its operand
                result = result._replace(value=self.add(ReshapeOp(result.value, result.value.type.shape)))
            self.padded[op.value] = result

    def _by_rule(self, op: Op) -> Padded | None:
        """The search for NaNs warns of each that becomes a bool or an integer, so it is shown no padding."""
        is_test = self._program.for_nan_search and not any(is_inexact(x.type.dtype) for x in op.outputs)
        tested = [x for x in op.inputs if is_test and is_inexact(x.type.dtype) and uniform_value(x) is None]
        whole = {x: self.padded[x] for x in tested}
        self.padded.update((x, self.trimmed(each)) for x, each in whole.items())
        result = _RULES[type(op)](self, op)
        self.padded.update(whole)
        return result

    def _remade(
        self, op: Op, operands: Sequence[Value], types: Sequence[TensorType], blocks: Sequence[Block] = ()
    ) -> Sequence[Value]:
        copy = type(op).__new__(type(op))
        copy.define(operands, types, blocks, **op.properties)
        copy.attributes.update(op.attributes)
        return self.like(op).insert(copy)

    def _loop(self, op: Loop) -> None:
        with self.within(Block()) as block:
            self._take(arguments_of(op.block))
            self.insert(YieldOp(*self._body(op.block)))
        self._receive(op.outputs, self._remade(op, self._passed(op.inputs), _padded_types(op), [block]))

    def _branch(self, op: IfOp) -> None:
        """A size that only one side finds belongs to a result that is read only if that side ran."""
        atoms, blocks = [atom for atom in _in_types(op.outputs) if atom not in self.known], []
        for side in op.blocks:
            with self.within(Block()) as block:
                own = self._program.found_among(list(nested_ops(side)))
                self.known.update((atom, self.size(0)) for atom in atoms if atom not in own)
                self.insert(YieldOp(*self._body(side), *map(self.size_of, atoms)))
            blocks.append(block)
        types = [*_padded_types(op), *[_INDEX] * len(atoms)]
        self._receive_with_sizes(op, atoms, self._remade(op, self._passed(op.inputs), types, blocks))

    def _receive_with_sizes(self, op: Op, atoms: Sequence[Atom], results: Sequence[Value]) -> None:
        self.known.update(zip(atoms, results[len(op.outputs) :]))
        self._receive(op.outputs, results)

    def _call(self, op: CallLike) -> None:
        name, program = op.callee.data, self._program
        callee, sizes, gives = (
            program.padded[name],
            list(map(self.size_of, program.takes[name])),
            program.gives[name],
        )
        if gives and (isinstance(op, VmapOp) or backward_of(op)):
            what = "the rows of vmap" if isinstance(op, VmapOp) else "a graph with a custom gradient"
            raise CompileError(
                f"{what} cannot give a tensor of the size {gives[0].name}, which depends on the data"
            )
        if isinstance(op, VmapOp):
            self._vmap(op, callee, sizes)
            return
        operands = [*sizes, *self._passed(op.inputs)]
        if not (sizes or gives):
            results = self._remade(op, operands, _padded_types(op))
        elif isinstance(op, CompositeOp) and op.backward:  # no schedule of its name knows of the sizes
            covers = "-" * len(sizes) + op.settings.get("covers", "x" * len(op.inputs))
            results = self.insert(
                CompositeOp(OWN_GRADIENT, callee, operands, {"covers": covers}, op.backward.data)
            )
        else:
            results = self.insert(CallOp(callee, operands))
        self._receive_with_sizes(op, gives, results)

    def _vmap(self, op: VmapOp, callee: FuncOp, sizes: Sequence[Value]) -> None:
        """Rows of padding take the other side of a branch, so none fails a check or loops for ever.

        The branch's own masks do the clearing inside. They count on those rows being computed, so what
        goes in is cleared, and no longer passes for padding. So is the gradient that comes back.
        """
        rows, parameters = op.rows.data, arguments_of(callee.block)[len(sizes) :]
        operands = list(sizes)
        for old, parameter in zip(op.inputs, parameters):
            layout: Layout = plain_layout(old.type.shape)
            is_mapped = len(layout) > len(parameter.type.shape)
            x = self.laid(old, (plain(rows), *layout[1:]) if is_mapped else layout)
            value = self.cleared(x, [0] * is_mapped).value
            if is_mapped and self._program.for_nan_search:  # a copy of the first row makes no NaN of its own
                numbers = Padded(self.counting(bound_of(rows)), (plain(rows),))
                value = self.add(GatherOp(value, self.cleared(numbers).value, 0))
            operands.append(value)
        if isinstance(rows, Size):
            operands.insert(0, self.combined(IN_EXTENT, self.counting(bound_of(rows)), rows))
            callee = self._for_true_rows(callee)
        mapped = VmapOp(callee, operands, bound_of(rows))
        if isinstance(rows, Size) and self._program.for_nan_search:  # there may be no first row
            results = _only_if(self, self.map("greater", self.size(rows), 0), mapped)
        else:
            results = self.insert(mapped)
        for old, new in zip(op.outputs, results):
            self.padded[old] = self.spread(Padded(new, plain_layout(old.type.shape)))

    def _for_true_rows(self, callee: FuncOp) -> FuncOp:
        name = f"{callee.symbol.data}.0"
        if name not in self._program.padded:
            body = self.inside(Block(arg_types=[TensorType.of("bool"), *callee.block.arg_types]))
            is_true, *arguments = arguments_of(body.block)
            body.insert(YieldOp(*_only_if(body, is_true, CallOp(callee, arguments))))
            self._program.padded[name] = FuncOp(name, body.block)
        return self._program.padded[name]

    def _derivative(self, op: Derivative) -> None:
        targets, variables = ([self.padded[x] for x in each] for each in (op.targets, op.variables))
        tangents, layouts = [], [x.layout for x in variables]
        if isinstance(op, JvpOp):
            tangents, layouts = list(map(self.laid, op.tangents, layouts)), [y.layout for y in targets]
        elif isinstance(op, JacobianOp):
            layouts = [y.layout + x.layout for x in variables for y in targets]
        types = [each.type.shaped(padded_shape(layout)) for each, layout in zip(op.outputs, layouts)]
        results = self._remade(op, [x.value for x in (*targets, *tangents, *variables)], types)
        self.padded.update(zip(op.outputs, map(self.trimmed, map(Padded, results, layouts))))


def _only_if(builder: Builder, condition: Value, op: Op) -> Sequence[Value]:
    """The op's results, or else zeros."""
    then, otherwise = builder.inside(Block()), builder.inside(Block())
    then.insert(YieldOp(*then.insert(op)))
    otherwise.insert(YieldOp(*(otherwise.full(each.type, 0) for each in op.outputs)))
    return builder.insert(IfOp(condition, then.block, otherwise.block))


def _padded_type(value: Value) -> TensorType:
    return value.type.shaped(tuple(map(bound_of, value.type.shape)))


def _padded_types(op: Op) -> list[TensorType]:
    return list(map(_padded_type, op.outputs))
