"""Removes what no result and no check needs: ops, loop carries, and results and parameters of functions.

Erasing unused ops is not enough, since a dead carry keeps itself in use, and a callee uses what it returns.
So everything is presumed dead, and liveness spreads backwards from the entry's results and from each op
that may fail.

1. A live op makes its operands live, and the ops that hold it.
2. A loop, a branch or a call passes liveness on result by result: to the value yielded in that position,
   and for a loop to that carry's start. What decides whether it runs is always live.
3. A live parameter makes that operand live at every call, since all calls share the callee.

Then each op and function is narrowed to its live parts. Decompositions and derivative rules keep their
signatures, and a kernel is kept or removed whole.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TypeVar

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation
from xdsl.traits import MemoryEffectKind, has_effects

from mlgraph.dialects.attributes import Texts
from mlgraph.dialects.base import Op, arguments_of, erase, nested_ops, ops_of, position_of
from mlgraph.dialects.kernel import Body
from mlgraph.dialects.module import entry_of, functions_of, keep_used_functions
from mlgraph.dialects.tensor import CallLike, CallOp, CompositeOp, ForOp, FuncOp, IfOp, VmapOp, WhileOp
from mlgraph.dialects.tensor.control import Loop, backward_of, yielded
from mlgraph.dialects.tensor.traits import is_check
from mlgraph.dialects.types import Value
from mlgraph.transforms.base import Pass, Run, insert_like, set_yielded, take_block

T = TypeVar("T")


class RemoveDeadCode(Pass):
    """Removes every op, carried value, result and parameter that no result or check needs."""

    name = "mlg-remove-dead-code"
    accepts = ("tensor", "optimized", "placed")

    def run(self, module: ModuleOp, run: Run) -> None:
        remove_dead_code(module)


def remove_dead_code(module: ModuleOp) -> None:
    functions, entry = functions_of(module), entry_of(module)
    liveness = _Liveness(functions, entry)
    for function in liveness.functions:
        _erase_dead(function.block, liveness)
    for function in liveness.functions:
        if function is not entry:
            set_yielded(function.block, _kept(yielded(function.block), liveness.results[function]))
            _erase_arguments(
                function.block, [each for each in arguments_of(function.block) if each not in liveness.values]
            )
    _drop_unused_inputs(entry)
    keep_used_functions(module, entry, functions)


def _functions_with_checks(functions: Mapping[str, FuncOp]) -> set[str]:
    found: set[str] = set()
    for name, function in functions.items():
        if any(_may_fail(op, found) for op in nested_ops(function.block, closed=Body)):
            found.add(name)
    return found


def _may_fail(op: Op, checking_functions: set[str]) -> bool:
    if isinstance(op, CallLike):
        return op.callee.data in checking_functions
    return has_effects(op, MemoryEffectKind.WRITE) if isinstance(op, Body) else is_check(op)


class _Liveness:
    def __init__(self, functions: Mapping[str, FuncOp], entry: FuncOp) -> None:
        self.values: set[Value] = set()
        self.ops: set[Operation] = set()
        self.functions: dict[FuncOp, None] = {}
        self.results: dict[FuncOp, set[int]] = defaultdict(set)
        self.by_name = functions
        self._checking = _functions_with_checks(functions)
        self._calls: dict[FuncOp, list[CallLike]] = defaultdict(list)
        self._pending: list[Value] = []
        self._keep_whole(entry)
        while self._pending:
            value = self._pending.pop()
            if value not in self.values:
                self.values.add(value)
                self._follow(value)

    def _keep_function(self, function: FuncOp) -> None:
        if function not in self.functions:
            self.functions[function] = None
            for op in nested_ops(function.block, closed=Body):
                if _may_fail(op, self._checking):
                    self._keep_op(op)

    def _keep_whole(self, function: FuncOp) -> None:
        self._keep_function(function)
        self.results[function] = set(range(len(yielded(function.block))))
        self._pending += (*yielded(function.block), *arguments_of(function.block))

    def _keep_op(self, op: Operation | None) -> None:
        while isinstance(op, Op) and not isinstance(op, FuncOp) and op not in self.ops:
            self.ops.add(op)
            if isinstance(op, CallOp | VmapOp):
                callee = self.by_name[op.callee.data]
                self._keep_function(callee)
                self._calls[callee].append(op)
                self._pending += (
                    x for x, parameter in zip(op.inputs, callee.block.args) if parameter in self.values
                )
            elif isinstance(op, WhileOp):
                self._pending.append(op.results[0])
            else:
                self._pending += op.inputs[:1] if isinstance(op, ForOp) else op.inputs
                if isinstance(op, CompositeOp):
                    self._keep_whole(self.by_name[op.callee.data])
                if rule := backward_of(op):
                    self._keep_whole(self.by_name[rule])
            op = op.parent_op()

    def _follow(self, value: Value) -> None:
        owner, number = value.owner, position_of(value)
        if isinstance(owner, Block):
            parent = owner.parent_op()
            if isinstance(parent, FuncOp):
                self._pending += (call.inputs[number] for call in self._calls[parent])
            elif isinstance(parent, Loop) and number >= isinstance(parent, ForOp):
                self._pending.append(parent.results[number - isinstance(parent, ForOp)])
            return
        self._keep_op(owner)
        if isinstance(owner, CallOp | VmapOp):
            callee = self.by_name[owner.callee.data]
            self.results[callee].add(number)
            self._pending.append(yielded(callee.block)[number])
        elif isinstance(owner, Loop):
            self._pending += owner.initial[number], yielded(owner.block)[number]
        elif isinstance(owner, IfOp):
            self._pending += (yielded(block)[number] for block in owner.blocks)


def _erase_dead(block: Block, liveness: _Liveness) -> None:
    for op in reversed(ops_of(block)[:-1]):
        if op not in liveness.ops:
            erase(op)
        elif isinstance(op, CallOp | VmapOp):
            callee = liveness.by_name[op.callee.data]
            operands = [
                x for x, parameter in zip(op.inputs, callee.block.args) if parameter in liveness.values
            ]
            _narrow(op, operands, liveness.results[callee])
        elif isinstance(op, Loop | IfOp):
            kept = {number for number, result in enumerate(op.results) if result in liveness.values}
            for inner in op.blocks:
                set_yielded(inner, _kept(yielded(inner), kept))
                _erase_dead(inner, liveness)
            operands = list(op.inputs)
            if isinstance(op, Loop):
                operands[len(op.inputs) - len(op.results) :] = _kept(op.initial, kept)
                _erase_arguments(
                    op.block, [each for number, each in enumerate(op.carried) if number not in kept]
                )
            _narrow(op, operands, kept)


def _narrow(op: Op, operands: Sequence[Value], kept: set[int]) -> None:
    if len(operands) == len(op.inputs) and len(kept) == len(op.results):
        return
    results = _kept(op.outputs, kept)
    blocks = [take_block(op, number) for number in range(len(op.regions))]
    narrower = type(op).__new__(type(op))
    narrower.define(operands, [each.type for each in results], blocks, **op.properties)
    for old, new in zip(results, insert_like(narrower, op)):
        old.replace_all_uses_with(new)
    erase(op)


def _drop_unused_inputs(entry: FuncOp) -> None:
    """So that a call need not prepare them: the transpose of a sparse matrix, say."""
    parameters = [(name, value) for name, value in entry.arguments if value.uses]
    written = entry.written_states
    reads = [(name, value) for name, value in entry.read_states.items() if value.uses or name in written]
    kept = {value for _, value in parameters + reads}
    _erase_arguments(entry.block, [each for each in arguments_of(entry.block) if each not in kept])
    for key, pairs in (("parameters", parameters), ("reads", reads)):
        entry.properties.pop(key, None)
        if pairs:
            entry.properties[key] = Texts(tuple(name for name, _ in pairs))


def _kept(items: Sequence[T], numbers: set[int]) -> list[T]:
    return [item for number, item in enumerate(items) if number in numbers]


def _erase_arguments(block: Block, arguments: Sequence[Value]) -> None:
    for argument in reversed(arguments):
        block.erase_arg(argument, safe_erase=False)  # type: ignore[arg-type]
