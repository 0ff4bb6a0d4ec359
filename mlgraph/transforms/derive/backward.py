"""Gradients through calls, loops, branches and composites. What they save is ordinary values.

    %y = call f(%x)             =>      %y, %saved = call f.forward(%x)
    %g = grad(%y, %x)                   %g = call f.gradient(1, %x, %saved)

Each forward block gets a backward block, which is first built as if it could see the forward values. Those
that it cannot do without are its residuals, and each kind of op hands them over in its own way.

- A callee is split in two halves, once for each pattern of active operands and results with a gradient.
  The forward half returns the residuals. If they are too many, or the program asked to `recompute`, the
  backward half runs the callee again.
- A loop puts each iteration's residuals on a tape, which a second loop reads backwards. See `tapes`.
- An `if` yields the residuals of both sides, with `empty` for those of the side not taken.
- A composite or a custom kernel with a `backward` rule calls that. A composite without one is a call of its
  decomposition, and keeps its name if the backward half needs only its operands and results.

A backward block takes the adjoints gathered so far as accumulators. Reading one row of a large tensor then
costs one row in the gradient too, and not a tensor of zeros and an addition.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from xdsl.dialects.builtin import LocationAttr, UnitAttr
from xdsl.ir import Block, Operation

from mlgraph.core.elements import is_float, is_half
from mlgraph.core.errors import CompileError
from mlgraph.dialects.base import Op, add_argument, arguments_of, captures, erase, ops_of, replace
from mlgraph.dialects.locations import in_gradient, place_of
from mlgraph.dialects.tensor import (
    Builder,
    CallLike,
    CallOp,
    CollectiveOp,
    CompositeOp,
    CustomOp,
    EmptyOp,
    ForOp,
    FuncOp,
    IdentityOp,
    IfOp,
    ReshapeOp,
    ScatterOp,
    SliceOp,
    TensorType,
    UpdateOp,
    YieldOp,
)
from mlgraph.dialects.tensor.control import (
    OWN_GRADIENT,
    RECOMPUTE,
    REPLAYS,
    Loop,
    backward_of,
    types_of,
    yielded,
)
from mlgraph.dialects.tensor.derivatives import Derivative
from mlgraph.dialects.tensor.ops import Primitive
from mlgraph.dialects.types import Value
from mlgraph.transforms.base import Run, insert_like, move_before, set_yielded, take_block
from mlgraph.transforms.derive import rules
from mlgraph.transforms.derive.adjoints import Adjoints
from mlgraph.transforms.derive.collectives import pull_back_collective
from mlgraph.transforms.derive.functions import Functions
from mlgraph.transforms.derive.residuals import Residuals
from mlgraph.transforms.derive.tapes import LoopReversal
from mlgraph.transforms.tensor.counters import remove_guard


class _Halves(NamedTuple):
    """A function split for one pattern of gradients.

    `backward` takes an accumulator for each parameter in `accumulated`, the gradient of each live result,
    and then `needs`, which number the forward half's operands and results in one list. It returns the
    gradient of each active parameter.
    """

    forward: FuncOp
    backward: FuncOp
    accumulated: list[int]
    needs: list[int]


class ReverseMode:
    def __init__(self, functions: Functions, run: Run) -> None:
        self.copies = 1  # that a batch will make of what is being built. They share the bound on a tape
        self._functions, self._dependence, self._run = functions, functions.dependence, run
        self._halves: dict[object, _Halves] = {}
        self._locations: dict[int, tuple[LocationAttr, LocationAttr]] = {}

    def differentiate(
        self, derivative: Derivative, seeds: Sequence[Value], adjoints: Adjoints
    ) -> list[Value]:
        """The variables' gradients, given the targets'."""
        for target, seed in zip(derivative.targets, seeds):
            adjoints.accumulate(target, seed)
        variables, found = set(derivative.variables), dict[Value, Value]()
        for op in ops_before(derivative, adjoints.pending):
            if isinstance(op, IdentityOp) and op.value in variables and op.value in adjoints.pending:
                found[op.value] = adjoints.cast(adjoints.pending[op.value], op.type.dtype)
            self.pull_back(op, adjoints)
        adjoints.like(derivative)
        return [found.get(each) or adjoints.full(each.type, 0) for each in derivative.variables]

    def pull_back(self, op: Op, adjoints: Adjoints) -> None:
        """Pass the gradients of an op's results on to what it uses."""
        if not any(each in adjoints.pending for each in op.results):
            return
        if id(op.location) not in self._locations:
            self._locations[id(op.location)] = op.location, in_gradient(op.location)
        adjoints.like(op).location = self._locations[id(op.location)][1]
        gradients = {n: adjoints.take(each) for n, each in enumerate(op.results) if each in adjoints.pending}
        if isinstance(op, Primitive):
            if any(operand in adjoints.active for operand in op.inputs):
                rules.pull_back(op, gradients[0], adjoints)
        elif backward_of(op):
            self._apply_rule(op, gradients, adjoints)
        elif isinstance(op, CallLike):
            self._call(op, gradients, adjoints)
        elif isinstance(op, Loop):
            self._loop(op, gradients, adjoints)
        elif isinstance(op, IfOp):
            self._branch(op, gradients, adjoints)
        elif isinstance(op, CollectiveOp):
            pull_back_collective(op, gradients, adjoints)
        else:
            raise no_gradient(op)

    def _block(
        self, forward: Block, gradients: dict[int, Value], wanted: Mapping[Value, str], adjoints: Adjoints
    ) -> None:
        """Fill a backward block, which yields the gradients of `wanted`, each in the type given there."""
        for number, gradient in gradients.items():
            adjoints.accumulate(yielded(forward)[number], gradient)
        for op in reversed(ops_of(forward)):
            self.pull_back(op, adjoints)
        adjoints.insert(YieldOp(*(adjoints.take(*each) for each in wanted.items())))

    def _call(self, op: CallLike, gradients: dict[int, Value], adjoints: Adjoints) -> None:
        active = {n: adjoints.sum_dtype(each) for n, each in enumerate(op.inputs) if each in adjoints.active}
        key = (op.callee.data, tuple(active.items()), tuple(gradients), self.copies)
        if key not in self._halves:
            self._halves[key] = self._split(self._functions.by_name[op.callee.data], active, tuple(gradients))
        halves = self._halves[key]
        # A composite stays whole unless the backward half needs more from it than its results.
        saves_more = len(yielded(halves.forward.block)) > len(op.results)
        is_split = saves_more or isinstance(op, CallOp)
        results = insert_like(CallOp(halves.forward, op.inputs), op) if is_split else op.results
        available = (*op.inputs, *results)
        accumulators = [adjoints.take(op.inputs[number], active[number]) for number in halves.accumulated]
        operands = [*accumulators, *gradients.values(), *(available[number] for number in halves.needs)]
        for number, result in zip(active, adjoints.insert(CallOp(halves.backward, operands))):
            adjoints.accumulate(op.inputs[number], result)
        if is_split:
            replace(op, results[: len(op.results)])

    def _split(self, callee: FuncOp, active: Mapping[int, str], live: tuple[int, ...]) -> _Halves:
        """`active` has the type of the gradient for each parameter that needs one."""
        forward = callee.clone()
        arguments = arguments_of(forward.block)
        parameters: dict[Value, str] = {arguments[number]: dtype for number, dtype in active.items()}
        accumulated = [number for number in active if not self._is_handed_on(arguments[number])]
        sums = [arguments[number] for number in accumulated]
        seeds = [yielded(forward.block)[number] for number in live]
        block = Block(arg_types=[*(each.type.typed(parameters[each]) for each in sums), *types_of(seeds)])
        adjoints = Adjoints(block, self._dependence.reached_from(parameters))
        adjoints.pending = dict(zip(sums, arguments_of(block)))
        self._block(forward.block, dict(zip(live, arguments_of(block)[len(sums) :])), parameters, adjoints)

        backward = self._functions.derive(callee, "gradient", block)
        if recomputes := backward.attributes.pop(RECOMPUTE, None) is not None:
            backward.attributes[REPLAYS] = UnitAttr()
        residuals = Residuals(forward.block, block, free=arguments_of(forward.block))
        if recomputes or residuals.outgrow_their_block:
            _replay(forward.block, block)
            return _Halves(callee, backward, accumulated, list(range(len(forward.block.args))))

        results = list(yielded(forward.block))
        results += [value for value in residuals.saved if value not in results]
        set_yielded(forward.block, results)
        assert block.first_op is not None
        residuals.connect(
            {each: add_argument(block, each.type) for each in residuals.needed},
            block.first_op,
        )
        numbers = {value: number for number, value in enumerate((*arguments, *results))}
        forward = self._functions.derive(callee, "forward", take_block(forward))
        return _Halves(forward, backward, accumulated, [numbers[value] for value in residuals.needed])

    def _is_handed_on(self, value: Value) -> bool:
        """Whether a value comes back changed in part. So does its gradient, the other way,
        and adding that to an accumulator would cost the whole tensor."""
        for use in value.uses:
            op = use.operation
            if isinstance(op, UpdateOp | ScatterOp) and use.index == 0:
                return True
            if isinstance(op, ReshapeOp | SliceOp) and op.type.size == value.type.size:
                inner = op.value
            elif isinstance(op, Loop | CallOp):
                callee = self._functions.by_name[op.callee.data] if isinstance(op, CallOp) else op
                inner = callee.block.args[use.index]
            else:
                continue
            if self._is_handed_on(inner):
                return True
        return False

    def _loop(self, op: Loop, gradients: dict[int, Value], adjoints: Adjoints) -> None:
        flag = remove_guard(op) if isinstance(op, ForOp) else None
        carries = self._carries_with_gradients(op, gradients, adjoints.active)
        outer = [value for value in captures([op.block]) if value in adjoints.active]
        wanted = {op.carried[number]: op.carried[number].type.dtype for number in carries}
        wanted |= {each: _sum_dtype_over(op, each) for each in outer}
        block = Block(arg_types=[TensorType.of("i64"), *(x.type.typed(dtype) for x, dtype in wanted.items())])
        inner = adjoints.nested(block)
        inner.pending = dict(zip(outer, arguments_of(block)[1 + len(carries) :]))
        self._block(op.block, dict(zip(carries, arguments_of(block)[1:])), wanted, inner)

        initial = [gradients.get(number) or adjoints.full(op.outputs[number].type, 0) for number in carries]
        initial += (adjoints.take(each, wanted[each]) for each in outer)
        receivers = [*(op.initial[number] for number in carries), *outer]
        reversal = LoopReversal(op, flag, block, self._functions.exchanges, self._run)
        results = reversal.build(adjoints, initial, self.copies)
        for value, result in zip(receivers, results):
            adjoints.accumulate(value, result)

    def _carries_with_gradients(self, op: Loop, gradients: dict[int, Value], active: set[Value]) -> list[int]:
        feeders: dict[int, list[int]] = defaultdict(list)
        for number, fed in enumerate(self._dependence.targets_reached(op.carried, yielded(op.block))):
            for each in fed if op.carried[number] in active else ():
                feeders[each].append(number)
        found = more = set(gradients)
        while more := {number for each in more for number in feeders[each]} - found:
            found |= more
        return sorted(found)

    def _branch(self, op: IfOp, gradients: dict[int, Value], adjoints: Adjoints) -> None:
        outer = {x: adjoints.sum_dtype(x) for x in captures(op.blocks) if x in adjoints.active}
        accumulators = {value: adjoints.pending[value] for value in outer if value in adjoints.pending}
        blocks = [Block(), Block()]
        for forward, block in zip(op.blocks, blocks):
            inner = adjoints.nested(block)
            inner.pending = dict(accumulators)
            self._block(forward, gradients, outer, inner)
        adjoints.pending.update(zip(outer, adjoints.insert(IfOp(op.condition, *blocks))))

        sides = [Residuals(forward, block) for forward, block in zip(op.blocks, blocks)]
        saved = sides[0].saved + sides[1].saved
        for forward, side in zip(op.blocks, sides):
            builder = Builder(forward, forward.last_op).like(op)
            extra = [value if value in side.saved else builder.add(EmptyOp(value.type)) for value in saved]
            set_yielded(forward, [*yielded(forward), *extra])
        results = insert_like(IfOp(op.condition, take_block(op, 0), take_block(op, 1)), op)
        for side, block in zip(sides, blocks):
            assert block.first_op is not None
            side.connect(dict(zip(saved, results[len(op.results) :])), block.first_op)
        replace(op, results[: len(op.results)])

    def rule_of(self, op: Op, active: set[Value]) -> FuncOp:
        """The op's `backward` rule, ready for a higher derivative to pass through."""
        if isinstance(op, CompositeOp) and op.symbol.data == OWN_GRADIENT:
            reads = zip(op.inputs, op.settings.get("covers", ""), self._dependence.summary(op.callee.data))
            if any(operand in active and mark == "-" and results for operand, mark, results in reads):
                raise CompileError(
                    "a custom gradient covers only dense arguments, and this graph reads another variable",
                    place_of(op),
                    "pass that value as an argument, or read it through stop_gradient",
                )
        return self._functions.expanded(backward_of(op) or "")

    def _apply_rule(self, op: Op, gradients: dict[int, Value], adjoints: Adjoints) -> None:
        rule = self.rule_of(op, adjoints.active)
        given = [
            gradients.get(number) or adjoints.full(each.type, 0) for number, each in enumerate(op.outputs)
        ]
        # What the rule does not read must not be saved, nor count towards the size of a tape.
        forward = [
            each if parameter.uses or each.type.size < 0 else adjoints.add(EmptyOp(each.type))
            for each, parameter in zip((*op.inputs, *op.outputs), rule.block.args)
        ]
        results = adjoints.insert(CallOp(rule, [*forward, *given]))
        for operand, gradient in zip([each for each in op.inputs if is_float(each.type.dtype)], results):
            adjoints.accumulate(operand, gradient)


def _sum_dtype_over(loop: Loop, captured: Value) -> str:
    """A half's gradient is summed in f32, unless each iteration reads a layer of its own."""
    dtype = captured.type.dtype
    if not is_half(dtype):
        return dtype

    def takes_own_layer(op: Operation) -> bool:
        if not (isinstance(op, SliceOp) and isinstance(loop, ForOp) and op.parent is loop.block):
            return False
        return any(x is loop.counter and op.type.shape[n] == 1 for n, x in op.run_time_offsets.items())

    readers = (use.operation for use in captured.uses if loop.is_ancestor(use.operation))
    return dtype if all(map(takes_own_layer, readers)) else "f32"


def no_gradient(op: Op) -> CompileError:
    if isinstance(op, CustomOp):
        hint = "name a graph that computes it with 'backward', or wrap the call in stop_gradient"
        return CompileError(f"the kernel {op.symbol.data} has no gradient", place_of(op), hint)
    return CompileError(f"{op.name} has no gradient", place_of(op))


def ops_before(derivative: Derivative, pending: Collection[Value]) -> Iterator[Op]:
    """Backwards, and out through the blocks around a derivative, until the caller has emptied `pending`."""
    block, op = derivative.parent, derivative.prev_op
    while pending:
        assert block is not None
        if isinstance(op, Op):
            current: Op = op
            op = op.prev_op  # before the current one is replaced
            yield current
        elif any(argument in pending for argument in block.args):
            raise CompileError(
                "grad's first argument also depends on the variable through an earlier iteration",
                hint="take the gradient after the loop, or use stop_gradient on what is carried",
            )
        else:
            parent = block.parent_op()
            assert parent is not None
            block, op = parent.parent, parent.prev_op


def _replay(forward: Block, backward: Block) -> None:
    """Make the backward block take the forward one's arguments too, and start with its work."""
    first = backward.first_op
    *work, terminator = ops_of(forward)
    erase(terminator)
    for op in work:
        move_before(op, first)
    for argument in forward.args:
        argument.replace_all_uses_with(add_argument(backward, argument.type))
