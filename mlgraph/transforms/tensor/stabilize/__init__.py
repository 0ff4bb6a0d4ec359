"""Gives logarithms of softmaxes, sigmoids and sums of exponentials the forms that do not overflow.

    p = sigmoid(z)                      q = -softplus(z)
    log(1 - p[i])               =>      q[i]

A logarithm commutes with whatever only moves or chooses elements. So it is followed back through those ops,
into callees and out to callers, to one of the `forms`, and the same path is built again from the stable
value. A function on the path gains a parameter or a result. An anchor ends the search, since a gradient by
`p` needs the logarithm to be of `p`.
"""

from __future__ import annotations

from collections import defaultdict
from typing import Any, ClassVar

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, BlockArgument, Operation, OpResult

from mlgraph.dialects.base import Op, add_argument, erase, position_of
from mlgraph.dialects.module import all_ops, functions_of
from mlgraph.dialects.tensor import Builder, CallOp, CompositeOp, IfOp, VmapOp
from mlgraph.dialects.tensor.control import backward_of, yielded
from mlgraph.dialects.tensor.ops import Primitive
from mlgraph.dialects.types import Value
from mlgraph.transforms.base import Pass, Run, add_result, also_yield
from mlgraph.transforms.tensor.stabilize.forms import Logarithm, stable_form
from mlgraph.transforms.tensor.stabilize.matching import moved_by, moving

_Call = CallOp | VmapOp


class Stabilize(Pass):
    """Rewrites `log` of a softmax, a sigmoid, one minus a sigmoid, `1 + exp(x)` and `sum(exp(x))`."""

    name = "mlg-stabilize"
    accepts = ("tensor",)
    switches: ClassVar[dict[str, str]] = {"stabilize": "give logarithms of exponentials their stable forms"}

    def run(self, module: ModuleOp, run: Run) -> None:
        if not run.allows("stabilize"):
            return
        paths, replaced = _Paths(module), list[Operation]()
        for op in list(all_ops(module)):
            if (logarithm := Logarithm.computed_by(op)) and paths.lead_to_form(logarithm):
                run.remark("rewrite", "stabilize", op)
                stable = paths.build(logarithm, op)
                op.value.replace_all_uses_with(Builder.replacing(op).cast(stable, op.value.type.dtype))
                replaced.append(op)
        _erase_unused(replaced)


class _Paths:
    def __init__(self, module: ModuleOp) -> None:
        functions, ops = functions_of(module), list(all_ops(module))
        # Derivative rules and decompositions must keep their signatures.
        fixed = {backward_of(op) for op in ops} | {
            op.callee.data for op in ops if isinstance(op, CompositeOp)
        }
        self._callees = {
            op: functions[op.callee.data].block
            for op in ops
            if isinstance(op, _Call) and op.callee.data not in fixed
        }
        self._calls: dict[Block, list[_Call]] = defaultdict(list)
        for call, block in self._callees.items():
            self._calls[block].append(call)
        self._plain: set[Logarithm] = set()
        self._built: dict[Logarithm, Value] = {}

    def lead_to_form(self, logarithm: Logarithm) -> bool:
        seen, pending = set(), [logarithm]
        while pending:
            if (each := pending.pop()) not in seen and each not in self._plain:
                if stable_form(each):
                    return True
                seen.add(each)
                pending += self._sources(each)
        self._plain |= seen
        return False

    def _sources(self, logarithm: Logarithm) -> list[Logarithm]:
        """The logarithms that this one's elements are taken from."""
        x = logarithm.x
        if inner := logarithm.beside_one():
            return [inner]
        if isinstance(x, BlockArgument):
            values = [call.inputs[x.index] for call in self._calls.get(x.block, ())]
        elif isinstance(x, OpResult) and isinstance(x.op, IfOp | _Call):
            values = [yielded(block)[x.index] for block in self._blocks_of(x.op)]
        else:
            values = moved_by(x.owner)
        return [logarithm._replace(x=each) for each in values]

    def _blocks_of(self, op: IfOp | _Call) -> list[Block]:
        return [self._callees[op]] if isinstance(op, _Call) and op in self._callees else op.blocks

    def build(self, logarithm: Logarithm, user: Operation | None) -> Value:
        assert user is not None
        if not self.lead_to_form(logarithm):
            return logarithm.as_written(Builder.replacing(user))
        if logarithm not in self._built:
            self._rebuild(logarithm)
        return self._built[logarithm]

    def _rebuild(self, logarithm: Logarithm) -> None:
        x, sources = logarithm.x, self._sources(logarithm)
        if isinstance(x, BlockArgument):
            self._add_parameter(logarithm, x, sources)
            return
        op = x.owner
        assert isinstance(x, OpResult) and isinstance(op, Op)
        if isinstance(op, IfOp | _Call):
            self._add_result(logarithm, op, x.index, sources)
        elif form := stable_form(logarithm):
            self._built[logarithm] = form(Builder.replacing(op))
        else:
            values = [self.build(source, op) for source in sources]
            moved = values[0] if logarithm.beside_one() else moving(Builder.replacing(op), op, values)
            self._built[logarithm] = moved

    # A path may come back to a function that it has left, so these two first add a stand-in.

    def _add_parameter(self, logarithm: Logarithm, x: BlockArgument[Any], sources: list[Logarithm]) -> None:
        calls = self._calls[x.block]
        self._built[logarithm] = parameter = add_argument(x.block, logarithm.type)
        for call in calls:
            call.operands = [*call.inputs, call.inputs[x.index]]
        for call, source in zip(calls, sources):
            call.operands[position_of(parameter)] = self.build(source, call)

    def _add_result(
        self, logarithm: Logarithm, op: IfOp | _Call, number: int, sources: list[Logarithm]
    ) -> None:
        blocks, added = self._blocks_of(op), len(op.results)
        for each in self._calls.get(blocks[0], [op]):
            self._built[logarithm._replace(x=each.results[number])] = add_result(each, logarithm.type)
        for block, source in zip(blocks, sources):
            also_yield(block, source.x)
        for block, source in zip(blocks, sources):
            assert block.last_op is not None
            block.last_op.operands[added] = self.build(source, block.last_op)


def _erase_unused(pending: list[Operation]) -> None:
    """The reference device runs no other pass that would, and `--check-nan` must not see them overflow."""
    while pending:
        op = pending.pop()
        if isinstance(op, Primitive) and op.parent and not op.value.uses:
            pending += (each.owner for each in op.inputs if isinstance(each.owner, Operation))
            erase(op)
