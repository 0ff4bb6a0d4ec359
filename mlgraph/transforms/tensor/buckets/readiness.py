"""A gradient is complete when the backward pass reaches the first use of its variable.

That order is found before anything is simplified, so ranks with batches of different sizes agree on it.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache

from xdsl.dialects.builtin import ModuleOp

from mlgraph.dialects.attributes import Ints
from mlgraph.dialects.base import Op, arguments_of, nested_ops
from mlgraph.dialects.module import all_ops, functions_of
from mlgraph.dialects.tensor import CallLike, CastOp, CollectiveOp, ConcatenateOp, GradOp, MapOp
from mlgraph.dialects.tensor.movement import View
from mlgraph.dialects.types import Value
from mlgraph.transforms.base import Pass, Run


class NoteReadiness(Pass):
    """Tells each collective in what order the gradients among its operands will be complete."""

    name = "mlg-note-readiness"
    accepts = ("tensor",)

    def run(self, module: ModuleOp, run: Run) -> None:
        if not any(isinstance(op, CollectiveOp) for op in all_ops(module)):
            return
        functions = functions_of(module)

        @cache
        def first_uses(name: str) -> dict[Value, int]:
            used = dict.fromkeys(x for op in nested_ops(functions[name].block) for x in in_order_of_use(op))
            return {value: place for place, value in enumerate(used)}

        def in_order_of_use(op: Op) -> Iterable[Value]:
            if not isinstance(op, CallLike):
                return op.inputs
            places, parameters = first_uses(op.callee.data), arguments_of(functions[op.callee.data].block)
            used = sorted((places[each], n) for n, each in enumerate(parameters) if each in places)
            return (op.inputs[number] for _, number in used)

        for name, function in functions.items():
            _note(nested_ops(function.block), first_uses(name))


def _note(ops: Iterable[Op], first_uses: dict[Value, int]) -> None:
    """Elementwise work on gradients is ready when the last of them is."""
    readiness: dict[Value, int] = {}
    count = 0
    for op in ops:
        given = [readiness.get(each, 0) for each in op.inputs]
        if isinstance(op, GradOp):
            latest_first = sorted((-first_uses[x], number) for number, x in enumerate(op.variables))
            for _, number in latest_first:
                readiness[op.outputs[number]] = count = count + 1
        elif any(given) and isinstance(op, MapOp | CastOp | View | ConcatenateOp):
            readiness[op.value] = max(given)
        elif any(given) and isinstance(op, CollectiveOp):
            op.properties["readiness"] = Ints(tuple(given))
