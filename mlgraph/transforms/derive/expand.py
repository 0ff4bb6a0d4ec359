"""Replaces each derivative and each `vmap` by ordinary ops, innermost first, so they nest in any order."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import accumulate

from xdsl.ir import Block

from mlgraph.core.errors import CompileError
from mlgraph.dialects.base import Op, arguments_of, nested_ops, replace
from mlgraph.dialects.locations import place_of
from mlgraph.dialects.tensor import (
    Builder,
    CallLike,
    CallOp,
    CustomOp,
    FuncOp,
    IotaOp,
    JacobianOp,
    JvpOp,
    VmapOp,
    YieldOp,
)
from mlgraph.dialects.tensor.control import backward_of, types_of, yielded
from mlgraph.dialects.tensor.derivatives import Derivative
from mlgraph.dialects.types import Value
from mlgraph.transforms.base import Run
from mlgraph.transforms.derive.adjoints import Adjoints
from mlgraph.transforms.derive.backward import ReverseMode
from mlgraph.transforms.derive.batching import Batcher, Variant
from mlgraph.transforms.derive.forward import Duals, ForwardMode, use_copies_after
from mlgraph.transforms.derive.functions import Functions
from mlgraph.transforms.derive.pairing import Pairing
from mlgraph.transforms.derive.residuals import remove_unused

MOST_COPIES = 2**62  # ends the count, should a rule map over its own op


class Expander:
    def __init__(self, by_name: dict[str, FuncOp], run: Run) -> None:
        self.functions, self._run = Functions(by_name, self.expand), run
        self._reverse = ReverseMode(self.functions, run)
        self._forward = ForwardMode(self.functions, self._reverse)
        self._batcher = Batcher(self.functions, run)
        self._pairing = Pairing(self.functions)
        self._copies = _copies_to_come(by_name, self.functions)

    def expand(self, op: Op) -> None:
        outer, self._reverse.copies = self._reverse.copies, self._copies.get(op, 1)
        try:
            replace(op, self._vmap(op) if isinstance(op, VmapOp) else self._derivative(op))
        except CompileError as error:
            error.place = error.place or place_of(op)
            raise
        self._reverse.copies = outer

    def _vmap(self, op: VmapOp) -> Sequence[Value]:
        if not op.rows.data:  # so not even what the rows share may fail
            return [Builder.replacing(op).full(each.type, 0) for each in op.outputs]
        parameters = arguments_of(self.functions.by_name[op.callee.data].block)
        varies = tuple(operand.type != parameter.type for operand, parameter in zip(op.inputs, parameters))
        variant = Variant(op.callee.data, op.rows.data, varies, is_masked=False, stacks_results=True)
        return Builder.replacing(op).insert(CallOp(self._batcher.function(variant), op.inputs))

    def _derivative(self, op: Op) -> Sequence[Value]:
        assert isinstance(op, Derivative) and op.parent is not None
        active = self.functions.dependence.reached_from(op.variables)
        self._pairing.mark(op, active)
        if isinstance(op, JacobianOp):
            return self._jacobian(op, active)
        if isinstance(op, JvpOp):
            duals = Duals(op.parent, active, op).like(op)
            tangents = self._forward.differentiate(op, op.tangents, duals)
            use_copies_after(op, duals.copies)
            return tangents
        adjoints = Adjoints(op.parent, active, op).like(op)
        return self._reverse.differentiate(op, [adjoints.full(op.targets[0].type, 1)], adjoints)

    def _jacobian(self, op: JacobianOp, active: set[Value]) -> Sequence[Value]:
        """One product with a vector, under `vmap` over the rows of the identity."""
        builder = Builder.replacing(op)
        if not op.rows:
            return [builder.full(each.type, 0) for each in op.outputs]
        is_forward = op.is_forward and self._forward.can_differentiate(op, active)
        seeded = op.variables if is_forward else op.targets
        *starts, directions = 0, *accumulate(each.type.size for each in seeded)
        mode = "forward" if is_forward else "reverse"
        self._run.remark("derivative", f"the Jacobian takes {directions:,} directions, in {mode} mode", op)

        block, copies = Block(arg_types=types_of(seeded)), dict[Value, Value]()
        if is_forward:
            duals = Duals(block, active).like(op)
            products, copies = self._forward.differentiate(op, arguments_of(block), duals), duals.copies
        else:
            products = self._reverse.differentiate(op, arguments_of(block), Adjoints(block, active).like(op))
        builder.inside(block).insert(YieldOp(*products, *copies.values()))
        remove_unused(block)

        bases = [_basis(builder, directions, start, each) for start, each in zip(starts, seeded)]
        rows, finals = self._batcher.in_place(block, bases, builder), yielded(block)
        stacks = [rows.like(op).stacked(each) for each in finals[: len(products)]]
        pairs = zip(copies, finals[len(products) :])
        use_copies_after(op, {old: rows.copy_of(new) for old, new in pairs if new not in rows.varying})
        block.drop_all_references()

        def part(variable: int, target: int, like: Value) -> Value:
            seed, product = (variable, target) if is_forward else (target, variable)
            matrix = builder.reshape(stacks[product], (directions, products[product].type.size))
            matrix = builder.slice_axis(matrix, 0, starts[seed], seeded[seed].type.size)
            matrix = builder.swap_last(matrix) if is_forward else matrix
            return builder.reshape(builder.cast(matrix, like.type.dtype), like.type.shape)

        return [part(*divmod(number, len(op.targets)), each) for number, each in enumerate(op.outputs)]


def _basis(builder: Builder, rows: int, start: int, like: Value) -> Value:
    """The columns of the identity matrix that belong to one tensor, each row shaped like it."""
    shape = rows, like.type.size
    row = builder.broadcast(builder.reshape(builder.add(IotaOp(rows)), (rows, 1)), shape)
    column = builder.broadcast(builder.map("add", builder.add(IotaOp(like.type.size)), start), shape)
    ones = builder.cast(builder.map("equal", row, column), like.type.dtype)
    return builder.reshape(ones, (rows, *like.type.shape))


def _copies_to_come(by_name: Mapping[str, FuncOp], functions: Functions) -> dict[Op, int]:
    """For each derivative, by how much later `vmap`s and Jacobians will multiply what it saves."""
    copies: dict[Op, int] = {}
    visited: dict[str, int] = {}

    def visit(name: str, own: int) -> None:
        if visited.get(name, 0) >= own or own > MOST_COPIES:
            return
        visited[name] = own
        ops = [x for x in nested_ops(by_name[name].block) if isinstance(x, CallLike | CustomOp | Derivative)]
        jacobians = [op for op in ops if isinstance(op, JacobianOp)]
        for op in ops:
            later = [each for each in jacobians if each is not op]
            reached = functions.dependence.reached_from(op.results) if later else set()
            factors = [1 + each.rows for each in later if not reached.isdisjoint(each.targets)]
            copies[op] = own * max(factors, default=1)
            if isinstance(op, CallLike):
                visit(op.callee.data, copies[op] * (op.rows.data if isinstance(op, VmapOp) else 1))
            if rule := backward_of(op):
                visit(rule, copies[op])

    for name in reversed(list(by_name)):  # callers first, so that most are visited once
        visit(name, 1)
    return copies
