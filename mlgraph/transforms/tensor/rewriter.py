"""Applies local rules in one forward walk, and shares equal ops as it goes.

An op is visited after its operands and its regions, so a rule sees them in their final form. The first rule
that returns values replaces the op, and each op that the rule builds is visited at once. That does the work
of a worklist, on one condition: rules must not undo each other, or the recursion never ends.

An op that no rule replaces is looked up among the ops before it, in its block and in those around it. If an
equal one is there, that takes its place. This is value numbering.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation

from mlgraph.dialects.base import Op, ops_of, replace
from mlgraph.dialects.kernel import Body
from mlgraph.dialects.module import functions_of
from mlgraph.dialects.tensor import Builder, CallLike, CollectiveOp, ConstantOp, FuncOp, YieldOp
from mlgraph.dialects.tensor.builder import is_exact, pin_of
from mlgraph.dialects.tensor.traits import is_unique
from mlgraph.dialects.types import Value
from mlgraph.transforms.base import Run


class Rule(NamedTuple):
    """`rewrite` returns what it built to replace an op, or None. `--disable` takes the name, if any."""

    name: str | None
    ops: tuple[type[Op], ...]
    rewrite: Callable[[Rewriter, Any], Value | Sequence[Value] | None]


class Rewriter(Builder):
    """A builder whose ops are rewritten as soon as they are made, so no rule needs a second walk."""

    def __init__(self, rules: Iterable[Rule], run: Run, shares: bool = True) -> None:
        super().__init__(Block())
        self.run = run
        self.analyses: dict[object, dict[Op, Any]] = defaultdict(dict)  # by the rule that keeps them
        self._rules: dict[type[Op], list[Rule]] = defaultdict(list)
        for rule in rules:
            if rule.name is None or run.allows(rule.name):
                for kind in rule.ops:
                    self._rules[kind].append(rule)
        self._shares = shares and run.allows("share-equal-ops")
        self._seen: list[dict[object, Sequence[Value]]] = []
        self._fired: set[tuple[str, int]] = set()

    @property
    def has_fired(self) -> bool:
        return bool(self._fired)

    def rewrite_module(self, module: ModuleOp) -> None:
        for function in functions_of(module).values():
            self.rewrite_function(function)

    def rewrite_function(self, function: FuncOp) -> None:
        self._rewrite_block(function.block)

    def insert(self, op: Operation) -> Sequence[Value]:
        assert isinstance(op, Op)
        super().insert(op)
        return self.visit(op)

    def _rewrite_block(self, block: Block) -> None:
        self._seen.append({})
        for op in ops_of(block):
            self.visit(op)
        self._seen.pop()

    def visit(self, op: Op) -> Sequence[Value]:
        if op.regions and not isinstance(op, Body):  # in a kernel, equal loads need not give equal values
            for block in op.blocks:
                self._rewrite_block(block)
        results = self._apply_rules(op) if type(op) in self._rules else None
        if results is None:
            results = self._equal_op(op)
        if results is not op.results:
            replace(op, results)
        return results

    def _apply_rules(self, op: Op) -> Sequence[Value] | None:
        outer = self.block, self.before, self.location, self.pin, self.is_exact
        assert op.parent is not None
        self.block, self.before = op.parent, op
        self.like(op)
        try:
            for rule in self._rules[type(op)]:
                if (results := rule.rewrite(self, op)) is not None:
                    if rule.name:
                        self.note(rule.name, op)
                    return results if isinstance(results, Sequence) else [results]
            return None
        finally:
            self.block, self.before, self.location, self.pin, self.is_exact = outer

    def note(self, name: str, op: Op) -> None:
        if (name, id(op.location)) not in self._fired:
            self._fired.add((name, id(op.location)))
            self.run.remark("rewrite", name, op)

    def _equal_op(self, op: Op) -> Sequence[Value]:
        if op.regions or not self._shares or isinstance(op, YieldOp) or is_unique(op):
            return op.results
        pin = None if isinstance(op, ConstantOp) else pin_of(op)
        properties = frozenset(op.properties.items())
        key = (type(op), op.inputs, properties, op.results[0].type if op.results else None, pin, is_exact(op))
        for scope in self._seen:
            if key in scope:
                return op.results if _calls_a_collective(op) else scope[key]
        self._seen[-1][key] = op.results
        return op.results


def _calls_a_collective(op: Op) -> bool:
    """Then equal operands need not give equal results, since the other ranks' may differ."""
    return isinstance(op, CallLike) and any(isinstance(each, CollectiveOp) for each in op.ops_run())
