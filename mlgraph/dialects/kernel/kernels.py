"""The ops that hold a kernel."""

from __future__ import annotations

from collections.abc import Sequence, Set
from typing import Any

from xdsl.ir import Attribute, Block, Operation
from xdsl.irdl import (
    irdl_op_definition,
    opt_prop_def,
    prop_def,
    region_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.traits import (
    EffectInstance,
    IsolatedFromAbove,
    MemoryEffect,
    MemoryWriteEffect,
    NoMemoryEffect,
    NoTerminator,
)

from mlgraph.dialects.attributes import Int, Ints, Text
from mlgraph.dialects.base import Op, arguments_of
from mlgraph.dialects.kernel.scalar import FailOp
from mlgraph.dialects.types import DEVICES, Buffer, BufferType, IndexType, IndexValue, TensorType, Value


class Body(Op):
    """An op whose block takes buffers and then indices."""

    @property
    def buffers(self) -> list[Buffer]:
        return [each for each in arguments_of(self.block) if isinstance(each.type, BufferType)]

    @property
    def domain(self) -> list[IndexValue]:
        return [each for each in arguments_of(self.block) if isinstance(each.type, IndexType)]


class _EffectsOfChecks(MemoryEffect):
    """On tensors a kernel is a function of its operands, whatever it stores, but it may fail the call."""

    @classmethod
    def get_effects(cls, op: Operation) -> Set[EffectInstance]:
        can_fail = any(isinstance(each, FailOp) for each in op.walk())
        return MemoryWriteEffect.get_effects(op) if can_fail else frozenset()


@irdl_op_definition
class FusedOp(Body):
    """One kernel on tensors. Its block runs once for each point of the domain, in any order.

    The block takes a buffer for each operand and each result, and then the point: one index, or three
    (batch, row, column) if it holds a `product`. Result `r` starts as a copy of operand `tied[r]`, unless
    that is -1 and the block writes all of it.
    """

    name = "mlg_kernel.fused"
    arguments = var_operand_def(TensorType)
    returned = var_result_def(TensorType)
    tied = prop_def(Ints)
    body = region_def("single_block")
    traits = traits_def(IsolatedFromAbove(), NoTerminator(), _EffectsOfChecks())

    def __init__(
        self, arguments: Sequence[Value], types: Sequence[Attribute], tied: Sequence[int], block: Block
    ) -> None:
        self.define(arguments, types, [block], tied=Ints(tuple(tied)))

    def verify_(self) -> None:
        expected = [BufferType.holding(each.type) for each in (*self.inputs, *self.outputs)]
        self.require([each.type for each in self.buffers] == expected, "one buffer for each tensor")
        self.require(len(self.tied.data) == len(self.results), "say for each result what it is tied to")
        self.require(all(each.type.size > 0 for each in self.domain), "the domain cannot be empty")
        for tied, result, buffer in zip(self.tied.data, self.outputs, self.buffers[len(self.inputs) :]):
            self.require(-1 <= tied < len(self.inputs), "a result is tied to an operand, or to -1")
            self.require(tied < 0 or expected[tied] == buffer.type, "a tied operand must fit its result")
            self.require(buffer.uses or not result.type.size, "the block must write each result")


@irdl_op_definition
class ScheduledOp(Body):
    """One kernel on tensors that needs no lowering, such as a composite's schedule or a library call.

    Its block takes a buffer for each operand and each result, and is otherwise that of a lowered `kernel`,
    whose properties these are. A result that nothing uses is scratch memory, in the arena.

    1. The block takes one buffer for each tensor.
    """

    name = "mlg_kernel.scheduled"
    arguments = var_operand_def(TensorType)
    returned = var_result_def(TensorType)
    symbol = prop_def(Text)
    schedule = prop_def(Text)
    traffic = prop_def(Int)
    operations = prop_def(Int)
    grid = opt_prop_def(Ints)
    threads = opt_prop_def(Ints)
    custom_name = opt_prop_def(Text)
    body = region_def("single_block")
    traits = traits_def(IsolatedFromAbove(), NoTerminator(), NoMemoryEffect())

    def __init__(
        self, arguments: Sequence[Value], types: Sequence[Attribute], block: Block, **properties: Any
    ) -> None:
        self.define(arguments, types, [block], **properties)

    def verify_(self) -> None:
        expected = [BufferType.holding(each.type) for each in (*self.inputs, *self.outputs)]
        self.require([each.type for each in self.buffers] == expected, "one buffer for each tensor")


@irdl_op_definition
class KernelOp(Body):
    """A kernel that can be launched on buffers. It writes those in `written`.

    Its block is that of a `fused` op until lowering names its `schedule`. From then on it is one task's
    work on a CPU, and takes the task's number, or one thread's work in a `grid` of `threads` on a GPU.

    A kernel that `holds` a `loop`, or one `chunk` of a long one, has a point for each independent row.

    `traffic` and `operations` count its work, and are estimates if `work_varies` with the data.
    A kernel whose body the program gave has a `custom_name`. Only such a one may be given a buffer twice.
    """

    name = "mlg_kernel.kernel"
    symbol = prop_def(Text)
    device = prop_def(Text)
    written = prop_def(Ints)
    traffic = prop_def(Int)
    operations = prop_def(Int)
    schedule = opt_prop_def(Text)
    grid = opt_prop_def(Ints)
    threads = opt_prop_def(Ints)
    work_varies = opt_prop_def(Int)
    holds = opt_prop_def(Text)
    custom_name = opt_prop_def(Text)
    body = region_def("single_block")
    traits = traits_def(IsolatedFromAbove(), NoTerminator())

    def __init__(self, block: Block, **properties: Any) -> None:
        self.define(blocks=[block], **properties)

    def verify_(self) -> None:
        self.require(self.device.data in DEVICES, "the device must be cpu or gpu")
        self.require(set(self.written.data) <= set(range(len(self.buffers))), "'written' must number buffers")
        self.require(not self.holds or self.holds.data in ("loop", "chunk"), "it holds a loop or a chunk")
        self.require(self.schedule or all(x.type.size > 0 for x in self.domain), "the domain cannot be empty")
