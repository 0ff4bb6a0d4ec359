"""Inlines a function everywhere or nowhere, by its size times its call sites.

Fusion does not cross a call, but a function that stays is differentiated and compiled only once. Callees are
decided before their callers, and one is inlined if

1. it is no larger than a call; or
2. its copies add at most `GROWTH_BUDGET` ops. A repetitive function has no budget: it is inlined only where
   it has one call site; or
3. it takes a sparse matrix.

A function marked `RECOMPUTE` stays for differentiation to find. Its backward half is marked `REPLAYS`, and
stays for good, or its work would be merged with the forward work that it repeats.

A function with collectives has a budget only the first time. Later its size may differ from rank to rank, and
all ranks must make the same buckets.

A composite is not a call here. `mlg-implement` makes it one if it knows nothing better.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import ClassVar

from xdsl.dialects.builtin import ModuleOp, UnitAttr

from mlgraph.dialects.base import Op, arguments_of, clone, nested_ops, ops_of, replace
from mlgraph.dialects.module import all_ops, entry_of, functions_of, keep_used_functions
from mlgraph.dialects.tensor import CallOp, CollectiveOp, ConstantOp, FuncOp, YieldOp
from mlgraph.dialects.tensor.builder import PIN
from mlgraph.dialects.tensor.control import PLACELESS, RECOMPUTE, REPLAYS, yielded
from mlgraph.dialects.tensor.movement import View
from mlgraph.dialects.types import Value
from mlgraph.transforms.base import Pass, Run
from mlgraph.transforms.tensor.effects import Exchanges

GROWTH_BUDGET = 1000  # operations that copies of one function may add
TRIVIAL_SIZE = 2  # no larger than the call itself
MOST_REPETITION = 8  # of a function's text, and that of its callees, once every call is written out
REPETITIVE = "mlg.repetitive"  # marks a function past that. Its gradient inherits the mark
SETTLED = "mlg.settled"  # likewise, one with collectives that has been passed over


class Inline(Pass):
    """Replaces calls with the callee's body where that adds few operations. Other calls stay calls."""

    name = "mlg-inline"
    accepts = ("tensor", "optimized", "placed")
    switches: ClassVar[dict[str, str]] = {name: "replace calls with the callee's body"}

    def run(self, module: ModuleOp, run: Run) -> None:
        functions = functions_of(module)
        _mark_repetitive(functions)
        sites: dict[str, list[CallOp]] = defaultdict(list)
        has_collectives = False
        for op in all_ops(module):
            if isinstance(op, CallOp):
                sites[op.callee.data].append(op)
            has_collectives |= isinstance(op, CollectiveOp)
        for name, function in functions.items():
            calls = [call for call in sites[name] if call.parent]
            if not calls:
                continue
            size = len(_work_of(function))
            budget = 0 if function.attributes.keys() & {REPETITIVE, SETTLED} else GROWTH_BUDGET
            cheap = size <= TRIVIAL_SIZE or size * (len(calls) - 1) <= budget
            detail = f"{size} operations, {len(calls)} call site{'s' * (len(calls) != 1)}"
            if RECOMPUTE in function.attributes or REPLAYS in function.attributes:
                cheap, detail = False, "its gradient computes it again"
            # A sparse argument's arrays have no size, so they cannot be moved between devices at a call.
            if (cheap and run.allows(self.name)) or any(
                each.type.size < 0 for each in arguments_of(function.block)
            ):
                run.remark("inlined", name, calls[0], detail)
                for call in calls:
                    inline_call(call, function)
            else:
                run.remark("kept", name, calls[0], detail)
        if has_collectives:
            *callees, _ = functions
            for name in filter(Exchanges(functions).first_of, callees):
                functions[name].attributes[SETTLED] = UnitAttr()
        keep_used_functions(module, entry_of(module), functions)


def _work_of(function: FuncOp) -> list[Op]:
    return [op for op in nested_ops(function.block) if not isinstance(op, View | ConstantOp | YieldOp)]


def _mark_repetitive(functions: Mapping[str, FuncOp]) -> None:
    """Copies of copies: each level of calls may keep to the budget, and still double the program."""
    own: dict[str, int] = {}
    expanded: dict[str, int] = {}
    reached: dict[str, set[str]] = {}
    for name, function in functions.items():
        work = _work_of(function)
        callees = [op.callee.data for op in work if isinstance(op, CallOp)]
        own[name], reached[name] = len(work), {name}.union(*(reached[each] for each in set(callees)))
        expanded[name] = len(work) + sum(expanded[each] - 1 for each in callees)
        if expanded[name] > MOST_REPETITION * sum(own[each] for each in reached[name]):
            function.attributes[REPETITIVE] = UnitAttr()


def inline_call(call: CallOp, function: FuncOp) -> None:
    assert call.parent is not None
    values: dict[Value, Value] = dict(zip(arguments_of(function.block), call.inputs))
    for op in ops_of(function.block)[:-1]:
        copy = clone(op, values)
        call.parent.insert_op_before(copy, call)
        if PLACELESS in function.attributes:
            for each in copy.walk():
                each.location = call.location
        if PIN in call.attributes:
            for each in copy.walk():
                each.attributes.setdefault(PIN, call.attributes[PIN])
    replace(call, [values[each] for each in yielded(function.block)])
