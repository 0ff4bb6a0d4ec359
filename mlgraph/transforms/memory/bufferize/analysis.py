"""What bufferization needs to know about ops: what they overwrite, and whether they can fail."""

from __future__ import annotations

from xdsl.ir import Block

from mlgraph.dialects.base import Op, block_of, nested_ops, ops_of, position_of
from mlgraph.dialects.index import Index, Symbol
from mlgraph.dialects.kernel import FailOp, FusedOp, LoadOp, LoopOp, ReductionOp, StoreOp
from mlgraph.dialects.tensor import CallOp, CollectiveOp, FuncOp, IfOp, YieldOp
from mlgraph.dialects.tensor.control import Loop, yielded
from mlgraph.dialects.tensor.movement import without_reshapes
from mlgraph.dialects.types import Value
from mlgraph.transforms.kernel.accesses import index_in_full
from mlgraph.transforms.kernel.overlap import are_disjoint


class Summaries:
    """Learns each function in turn, callees first."""

    def __init__(self) -> None:
        self.reused: dict[str, dict[int, int]] = {}  # the parameter whose buffer each result takes, if any
        self._fallible: set[str] = set()

    def learn(self, function: FuncOp) -> None:
        name = function.symbol.data
        reused = self.reused[name] = {}
        for number, result in enumerate(yielded(function.block)):
            origin = self.origin(result, function.block)
            if origin.owner is function.block and position_of(origin) not in reused.values():
                reused[number] = position_of(origin)
        if any(map(self.can_fail, ops_of(function.block))):
            self._fallible.add(name)

    def can_fail(self, op: Op) -> bool:
        """A loop counts, since Ctrl-C stops it, and so does a collective, since another rank may fail."""
        if isinstance(op, CallOp):
            return op.callee.data in self._fallible
        return isinstance(op, Loop | FailOp | CollectiveOp) or any(
            self.can_fail(each) for block in op.blocks for each in block.ops
        )

    def overwritten(self, value: Value) -> Value | None:
        """The value that this one starts as, and would like the buffer of."""
        op, number = value.owner, position_of(value)
        start = None
        if isinstance(op, FusedOp) and op.tied.data[number] >= 0:
            start = op.inputs[op.tied.data[number]]
        elif isinstance(op, Loop):
            start = op.initial[number]
        elif isinstance(op, CallOp) and number in self.reused[op.callee.data]:
            start = op.inputs[self.reused[op.callee.data][number]]
        elif isinstance(op, IfOp):
            origins = [self.origin(yielded(block)[number], block) for block in op.blocks]
            outer = [each for each in dict.fromkeys(origins) if block_of(each) not in op.blocks]
            if len(outer) > 1:  # as in `if c { best = y }`, where `y` goes on and the old `best` ends
                outer.sort(key=lambda each: _is_needed_besides(each, op, number))
            start = outer[0] if outer else None
        return start and without_reshapes(start)

    def origin(self, value: Value, home: Block) -> Value:
        """The start of the chain of overwrites that ends in a value, followed to the edge of a block."""
        value = without_reshapes(value)
        while block_of(value) is home and (earlier := self.overwritten(value)):
            value = earlier
        return value


def _is_needed_besides(value: Value, branch: IfOp, result: int) -> bool:
    """After the branch, or as another of its results."""
    assert branch.parent is not None
    for use in value.uses:
        user = branch.parent.find_ancestor_op_in_block(use.operation)
        is_other_result = isinstance(use.operation, YieldOp) and user is branch and use.index != result
        if is_other_result or (user is not None and branch.is_before_in_block(user)):
            return True
    return False


def can_overwrite(kernel: FusedOp, operand: int, result: int) -> bool:
    """Whether a result can take an operand's buffer while the kernel still reads it."""
    source, target = kernel.block.args[operand], kernel.block.args[len(kernel.inputs) + result]
    if not source.uses:
        return True
    ops = list(nested_ops(kernel.block))
    reductions = [op for op in ops if isinstance(op, ReductionOp)]
    step = Index.of(Symbol(max((op.variable.type.size for op in reductions), default=1)))
    same_step = {op.variable: step for op in reductions if not op.inputs}
    loads = [(n, op) for n, op in enumerate(ops) if isinstance(op, LoadOp) and op.buffer is source]
    stores = [(n, op) for n, op in enumerate(ops) if isinstance(op, StoreOp) and op.buffer is target]
    if len(stores) != 1 or any(op.order for op in reductions) or any(isinstance(op, LoopOp) for op in ops):
        return False
    ((when, store),) = stores
    # The GPU threads that share a row all load its one element, so they must have met since.
    first = max(ops.index(op) for op in reductions) if reductions and store.parent is kernel.block else -1
    place = index_in_full(store).substitute(same_step)
    return all(
        (first < n < when and index_in_full(load).substitute(same_step) == place)
        or are_disjoint(load.index, store.index)
        for n, load in loads
    )
