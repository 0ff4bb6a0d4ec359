"""Forward mode: a copy of the work between the variables and the targets, with a tangent beside each value.

    %e = map(%x) "exp"                  %e2 = map(%x) "exp"
    %t = jvp(%e, %v, %x)        =>      %t = map(%v, %e2) "chain"

The copy stands where the derivative did, so the tangents may be computed later than the targets. Later ops
read the copy, which most often leaves the original dead. Nothing is saved.

- A loop or a branch carries and yields the tangents too.
- A callee gets a variant that takes and returns them, once for each pattern of operands that have one.
- An op with a `backward` rule keeps to it. If the rule is linear in the results' gradients, its own
  gradient by those is the tangent. See `linearity`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from xdsl.ir import Block, Operation

from mlgraph.core.elements import is_float
from mlgraph.core.errors import CompileError
from mlgraph.dialects.base import Op, add_argument, arguments_of, captures, clone, ops_of
from mlgraph.dialects.locations import place_of
from mlgraph.dialects.tensor import (
    Builder,
    CallLike,
    CallOp,
    CollectiveOp,
    ForOp,
    FuncOp,
    IdentityOp,
    IfOp,
    WhileOp,
    YieldOp,
)
from mlgraph.dialects.tensor.control import Loop, backward_of, types_of, yielded
from mlgraph.dialects.tensor.derivatives import Derivative
from mlgraph.dialects.tensor.ops import Primitive
from mlgraph.dialects.types import AnyValue, Value
from mlgraph.transforms.derive.adjoints import Adjoints
from mlgraph.transforms.derive.backward import ReverseMode, no_gradient, ops_before
from mlgraph.transforms.derive.collectives import collective_tangents
from mlgraph.transforms.derive.functions import Functions
from mlgraph.transforms.derive.linearity import Linearity
from mlgraph.transforms.derive.residuals import remove_unused
from mlgraph.transforms.derive.tangent_rules import Tangent, or_zeros, push_forward, total


class Duals(Builder):
    """Builds the copy, and knows each value's copy and tangent."""

    def __init__(self, block: Block, active: set[Value], before: Operation | None = None) -> None:
        super().__init__(block, before)
        self.active = active  # the values that depend on a variable
        self.copies: dict[Value, Value] = {}
        self.tangents: dict[Value, Tangent] = {}

    def nested(self, block: Block) -> Duals:
        inner = Duals(block, self.active)
        inner.location, inner.pin = self.location, self.pin
        inner.copies, inner.tangents = self.copies, self.tangents
        return inner

    def pack(self, values: Sequence[Value], numbers: Sequence[int]) -> list[Value]:
        """The copies of some values, and then the tangents of those with these numbers."""
        tangents = [or_zeros(self, self.tangents.get(values[n]), values[n]) for n in numbers]
        return [*(self.copies.get(each, each) for each in values), *tangents]

    def unpack(self, values: Sequence[Value], numbers: Sequence[int], packed: Sequence[Value]) -> None:
        self.copies.update(zip(values, packed))
        self.tangents.update(zip((values[n] for n in numbers), packed[len(values) :]))

    def active_among(self, values: Sequence[Value]) -> list[int]:
        return [number for number, value in enumerate(values) if value in self.active]


class ForwardMode:
    def __init__(self, functions: Functions, reverse: ReverseMode) -> None:
        self._functions, self._reverse = functions, reverse
        self._linearity = Linearity(functions)
        self._variants: dict[tuple[str, tuple[int, ...]], tuple[FuncOp, list[int]]] = {}

    def can_differentiate(self, derivative: Derivative, active: set[Value]) -> bool:
        return self._linearity.allows_forward_mode(_ops_between(derivative, active))

    def differentiate(self, derivative: Derivative, seeds: Sequence[Value], duals: Duals) -> list[Value]:
        """The targets' tangents, given the variables'."""
        seeded: dict[Value, list[Value]] = {}
        for variable, seed in zip(derivative.variables, seeds):
            seeded.setdefault(variable, []).append(seed)
        for op in _ops_between(derivative, duals.active):
            if isinstance(op, IdentityOp) and op.role.data == "anchor":  # a later derivative must pass it
                duals.tangents[op.value] = total(duals, [duals.tangents.get(op.x), *seeded.get(op.value, ())])
            else:
                self._push(op, duals)
        targets = derivative.targets
        return duals.like(derivative).pack(targets, range(len(targets)))[len(targets) :]

    def _push(self, op: Op, duals: Duals) -> None:
        duals.like(op)
        if not duals.active_among(op.results):
            duals.insert(clone(op, duals.copies))
        elif isinstance(op, Primitive):
            duals.insert(copy := clone(op, duals.copies))
            assert isinstance(copy, Primitive)
            tangents = [duals.tangents.get(each) for each in op.inputs]
            duals.tangents[op.value] = push_forward(copy, tangents, duals) if any(tangents) else None
        elif backward_of(op):
            self._transpose_rule(op, duals)
        elif isinstance(op, CallLike):
            self._call(op, duals)
        elif isinstance(op, Loop):
            self._loop(op, duals)
        elif isinstance(op, IfOp):
            numbers = duals.active_among(op.results)
            blocks = [self._block(each, numbers, duals.nested(Block())) for each in op.blocks]
            (condition,) = duals.pack([op.condition], ())
            duals.unpack(op.results, numbers, duals.insert(IfOp(condition, *blocks)))
        elif isinstance(op, CollectiveOp):
            duals.insert(copy := clone(op, duals.copies))
            assert isinstance(copy, CollectiveOp)
            if moving := {n: t for n, each in enumerate(op.inputs) if (t := duals.tangents.get(each))}:
                pairs = zip(moving, collective_tangents(op, copy, moving, duals))
                duals.tangents.update((op.outputs[number], tangent) for number, tangent in pairs)
        else:
            raise no_gradient(op)

    def _block(self, block: Block, numbers: Sequence[int], duals: Duals) -> Block:
        """Fill the copy of a block, which also yields the tangents of the results with these numbers."""
        for op in ops_of(block)[:-1]:
            self._push(op, duals)
        duals.insert(YieldOp(*duals.pack(yielded(block), numbers)))
        remove_unused(duals.block)
        return duals.block

    def _call(self, op: CallLike, duals: Duals) -> None:
        moving = tuple(number for number, operand in enumerate(op.inputs) if duals.tangents.get(operand))
        key = op.callee.data, moving
        if key not in self._variants:
            callee = self._functions.by_name[op.callee.data]
            parameters = arguments_of(callee.block)
            block = Block(arg_types=types_of([*parameters, *(parameters[number] for number in moving)]))
            inner = Duals(block, self._functions.dependence.reached_from(parameters[n] for n in moving))
            inner.unpack(parameters, moving, arguments_of(block))
            numbers = inner.active_among(yielded(callee.block))
            self._block(callee.block, numbers, inner)
            self._variants[key] = self._functions.derive(callee, "tangent", block), numbers
        variant, numbers = self._variants[key]
        duals.unpack(op.results, numbers, duals.insert(CallOp(variant, duals.pack(op.inputs, moving))))

    def _loop(self, op: Loop, duals: Duals) -> None:
        numbers = duals.active_among(op.carried)
        initial = duals.pack(op.initial, numbers)
        block = Block(arg_types=types_of(initial))
        duals.unpack(op.carried, numbers, arguments_of(block))
        if isinstance(op, ForOp):
            duals.copies[op.counter] = add_argument(block, op.counter.type, 0)
        self._block(op.block, numbers, duals.nested(block))
        if isinstance(op, ForOp):
            copy: Loop = ForOp(duals.copies.get(op.count, op.count), initial, block)
        else:
            copy = WhileOp(initial, block)
        duals.unpack(op.results, numbers, duals.insert(copy))

    def _transpose_rule(self, op: Op, duals: Duals) -> None:
        rule = self._reverse.rule_of(op, duals.active)
        if not self._linearity.has_linear_rule(op):
            raise CompileError(
                "jvp cannot pass through a backward graph that is not linear in the gradients, op by op",
                place_of(op),
                "use vjp or jacobian; or for a solve, let the backward graph call the custom graph itself",
            )
        duals.insert(copy := clone(op, duals.copies))
        zeros = [duals.full(each.type, 0) for each in op.outputs]
        gradients = duals.insert(call := CallOp(rule, [*copy.inputs, *copy.results, *zeros]))
        adjoints = Adjoints(duals.block, {x for x in zeros if is_float(x.type.dtype)}, duals.before)
        floats = [each for each in op.inputs if is_float(each.type.dtype)]
        adjoints.pending = {g: t for g, x in zip(gradients, floats) if (t := duals.tangents.get(x))}
        self._reverse.pull_back(call, adjoints)
        tangents = [adjoints.take(each) if each in adjoints.pending else None for each in zeros]
        duals.tangents.update(zip(op.results, tangents))


def _ops_between(derivative: Derivative, active: set[Value]) -> list[Op]:
    """Those that depend on a variable and that a target depends on, in order."""
    needed, found = active.intersection(derivative.targets), []
    for op in ops_before(derivative, needed):
        if not needed.isdisjoint(op.results):
            needed.difference_update(op.results)
            needed.update(active.intersection((*op.inputs, *captures(op.blocks))))
            found.append(op)
    return found[::-1]


def use_copies_after(derivative: Derivative, copies: Mapping[AnyValue, AnyValue]) -> None:
    """Primitives that are equal get merged anyway. A loop or a call would run twice."""
    op = derivative.next_op
    while op is not None:
        for user in op.walk():
            if any(operand in copies for operand in user.operands):
                user.operands = [copies.get(operand, operand) for operand in user.operands]
        op = op.next_op
