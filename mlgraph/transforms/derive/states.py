"""Makes a derivative by a state count the reads that stand inside, or before, a call, a loop or a branch.

    y = w * x                                   y = (w + nudge) * x
    if c { w := v }                     =>      if c { w := v }
    grad(y + w, w)                              grad(y + w, w) + where(not c, grad(y + w, nudge), 0)

The `w` that `grad` is given is only the last of the names that the state's present value has had. The reads
of each earlier name get a zero, whose gradient counts if no write came after that name. To tell, the
position of the last write is threaded beside the state. Calls on the way are inlined.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cached_property

from xdsl.ir import Block, BlockArgument, Operation, OpResult, Use

from mlgraph.core.errors import CompileError
from mlgraph.dialects.base import Op, add_argument, arguments_of, block_of, ops_of
from mlgraph.dialects.locations import place_of
from mlgraph.dialects.tensor import Builder, CallOp, ForOp, FuncOp, IfOp, JvpOp, TensorType
from mlgraph.dialects.tensor.aliases import Aliases, may_not_run
from mlgraph.dialects.tensor.control import Loop, yielded
from mlgraph.dialects.tensor.dependence import Dependence
from mlgraph.dialects.tensor.derivatives import Derivative
from mlgraph.dialects.types import AnyValue, Value
from mlgraph.transforms.base import Run, add_result, also_yield
from mlgraph.transforms.tensor.inline import inline_call

_POSITION = TensorType.of("i64")


class StateReads:
    def __init__(self, functions: Mapping[str, FuncOp], run: Run) -> None:
        self.functions, self._run = functions, run
        self.dependence = Dependence(functions, differentiable=True)
        self.aliases = Aliases(functions, self.dependence)
        self._without_updates = Dependence(functions, differentiable=True, through_grad=False)

    def count_all(self, grad: Derivative) -> None:
        numbers = grad.state_numbers
        grad.properties.pop("states", None)
        starts = []
        for number in numbers:
            carriers = self.aliases.trace(grad.variables[number]).carriers
            starts += [each for each in carriers if isinstance(each, BlockArgument)]
            if len(carriers) > 1:
                _Thread(self, grad, number).count_earlier_reads()
        for block in dict.fromkeys(each.block for each in starts):
            loop, carries = block.parent_op(), [each for each in starts if each.block is block]
            if isinstance(loop, Loop) and self._misses_reads(grad, loop, carries):
                message = "this loop updates the state, so grad leaves out the reads before this iteration"
                hint = "use stop_gradient on what they gave, or take the gradient after an inner loop"
                self._run.remark("warning", message, grad, hint)

    def _misses_reads(self, grad: Derivative, loop: Loop, carries: list[BlockArgument]) -> bool:
        """Whether `y` uses a state's value from before the loop, or from an iteration that left it alone."""
        offset, finals = len(loop.inputs) - len(loop.results), yielded(loop.block)
        fed = self._without_updates.targets_reached(loop.carried, [*finals, *grad.targets])
        for carry in carries:
            number = carry.index - offset
            if carry in self.aliases.trace(finals[number], loop.block).entries and any(
                max(fed[other], default=0) >= len(finals)
                for other in fed[number]
                if number != other < len(finals)
            ):
                return True
            names = self.aliases.trace(loop.initial[number]).carriers
            avoided = {*names, carry}.__contains__
            if any(self._without_updates.uses_reaching(each, grad, avoided) for each in names):
                return True
        return False


class _Thread:
    """The names of one state's present value, back to each write that may have been the last."""

    def __init__(self, reads: StateReads, grad: Derivative, number: int) -> None:
        self._reads, self._grad, self._number = reads, grad, number
        self._around_grad = set(_blocks_around(grad.parent))
        self._names: dict[Value, None] = {}
        self._links: set[tuple[Operation, int]] = set()  # the uses that only hand the value on
        self._overwriting: set[Block] = set()  # the blocks that always write the state
        self._last_writes: dict[Value, Value] = {}
        self._follow(grad, grad.first_variable + number)

    def count_earlier_reads(self) -> None:
        grad = self._grad
        found = {name: uses for name in list(self._names)[1:] if (uses := self._reads_of(name))}
        nudges = {name: self._nudge(name, uses) for name, uses in found.items()}
        if not nudges:
            return
        last_write, before = (
            self._last_write(grad, grad.first_variable + self._number),
            Builder.replacing(grad),
        )
        counts = {
            x: before.map("less_equal", last_write, self._positions[name]) for name, x in nudges.items()
        }
        if isinstance(grad, JvpOp):
            tangent = grad.tangents[self._number]
            tangents = [_counted(before, tangent, each) for each in counts.values()]
            grad.operands = [*grad.targets, *grad.tangents, *tangents, *grad.variables, *counts]
            return
        assert grad.parent is not None
        after, targets = Builder(grad.parent, grad.next_op).like(grad), len(grad.targets)
        results = grad.outputs[self._number * targets :][:targets]
        users, totals = [list(each.uses) for each in results], list(results)
        grad.operands = [*grad.inputs, *counts]
        for each in counts.values():
            totals = [after.map("add", x, _counted(after, add_result(grad, x.type), each)) for x in totals]
        for uses, total in zip(users, totals):
            for use in uses:
                use.operation.operands[use.index] = total

    def _follow(self, user: Operation, operand: int) -> None:
        while isinstance(call := user.operands[operand].owner, CallOp):
            inline_call(call, self._reads.functions[call.callee.data])
        self._links.add((user, operand))
        name: AnyValue = user.operands[operand]
        if name in self._names:
            return
        self._names[name] = None
        if isinstance(name, BlockArgument) and name.block not in self._around_grad:
            loop = name.block.parent_op()
            assert loop is not None
            self._follow(loop, name.index)
        elif isinstance(name, OpResult) and isinstance(op := name.op, IfOp | Loop):
            for block in op.blocks:
                assert block.last_op is not None
                self._follow(block.last_op, name.index)
                if not self._reads.aliases.trace(yielded(block)[name.index], block).entries:
                    self._overwriting.add(block)
            if isinstance(op, Loop) and may_not_run(op):
                self._follow(op, len(op.inputs) - len(op.results) + name.index)

    def _reads_of(self, name: Value) -> list[Use]:
        """Those that can reach `y` with no write of the state on the way."""
        later_writes = self._overwriting - set(_blocks_around(block_of(name)))

        def is_too_late(value: Value) -> bool:
            return value in self._names or not later_writes.isdisjoint(_blocks_around(block_of(value)))

        uses = self._reads.dependence.uses_reaching(name, self._grad, is_too_late)
        return [use for use in uses if (use.operation, use.index) not in self._links]

    def _nudge(self, name: Value, uses: list[Use]) -> Value:
        """Add a zero to the value at these uses, in the last iteration of any loops, and return the zero."""
        blocks = list(_blocks_around(block_of(name)))
        home = next(each for each in blocks if each in self._around_grad)
        nudge = added = Builder(home, home.first_op).like(self._grad).full(name.type, -0.0)
        following = blocks[0].first_op if isinstance(name.owner, Block) else name.owner.next_op
        builder = Builder(blocks[0], nudge.owner.next_op if following is nudge.owner else following)
        builder.like(self._grad)
        for block in blocks[: blocks.index(home)]:
            if isinstance(loop := block.parent_op(), Loop):
                if not isinstance(loop, ForOp) or block not in self._overwriting:
                    raise self._refusal(loop)
                is_last = builder.map("equal", builder.map("add", loop.counter, 1), loop.count)
                added = builder.map("where", builder.broadcast(is_last, name.type.shape), added, -0.0)
        nudged = builder.map("add", name, added)
        for use in uses:
            use.operation.operands[use.index] = nudged
        return nudge

    def _refusal(self, loop: Loop) -> CompileError:
        line = f" on line {place.line}" if (place := place_of(loop)) else ""
        return CompileError(
            f"the loop{line} updates this state, and grad cannot tell which reads saw its present value",
            place_of(self._grad),
            "update the state outside that loop, or use stop_gradient on the reads that should not count",
        )

    def _last_write(self, user: Operation, operand: int) -> Value:
        """The position of the write that made an operand, for its user to take too."""
        name: AnyValue = user.operands[operand]
        if name in self._last_writes:
            return self._last_writes[name]
        if (user, operand) not in self._links or not isinstance(op := name.owner, IfOp | Loop):
            return Builder.replacing(user).full(_POSITION, self._positions[name])
        assert isinstance(name, OpResult)
        self._last_writes[name] = add_result(op, _POSITION)
        if isinstance(op, Loop):
            start = len(op.block.args) - len(op.results) + 1 + name.index
            self._last_writes[arguments_of(op.block)[start]] = add_argument(op.block, _POSITION)
            op.operands = [*op.inputs, self._last_write(op, start)]
        for block in op.blocks:
            assert block.last_op is not None
            also_yield(block, self._last_write(block.last_op, name.index))
        return self._last_writes[name]

    @cached_property
    def _positions(self) -> dict[Value, int]:
        *_, body = _blocks_around(self._grad.parent)
        return {value: position for position, value in enumerate(_in_order(body))}


def _counted(builder: Builder, term: Value, counts: Value) -> Value:
    return builder.map("where", builder.broadcast(counts, term.type.shape), term, 0)


def _in_order(block: Block) -> Iterator[Value]:
    yield from arguments_of(block)
    for op in ops_of(block):
        for inner in op.blocks:
            yield from _in_order(inner)
        yield from op.results


def _blocks_around(block: Block | None) -> Iterator[Block]:
    """The block itself and those that hold it, out to its function's."""
    while block is not None and isinstance(block.parent_op(), Op):
        yield block
        block = block.parent_block()
