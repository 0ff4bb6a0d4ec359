"""`mlg_buffer`: the schedule. Steps run in order, on mutable buffers, and have no results."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from xdsl.ir import Block, Dialect
from xdsl.irdl import (
    irdl_op_definition,
    opt_operand_def,
    opt_prop_def,
    prop_def,
    region_def,
    result_def,
    traits_def,
    var_operand_def,
)
from xdsl.traits import (
    IsolatedFromAbove,
    MemoryAllocEffect,
    MemoryReadEffect,
    MemoryWriteEffect,
    NoTerminator,
    Pure,
)

from mlgraph.dialects.attributes import Elements, Int, Ints, Text, Texts
from mlgraph.dialects.base import Op, arguments_of, operand_of
from mlgraph.dialects.types import Buffer, BufferType


@irdl_op_definition
class ProcedureOp(Op):
    """A sequence of steps. The last procedure in a module is its entry.

    For each argument the entry has a role (`argument`, `state` or `result`) and a name, and the argument's
    type keeps the tensor's shape. `frame` is the arena space that the procedure and its callees need, and
    `peak` the most of it that is live at once: each for the CPU and then the GPU.

    1. Its name is unique in the module, it stands after all that it runs, and its arguments are buffers.
    2. `roles` and `names` come together, with one item for each argument.
    3. `frame` and `peak` hold two numbers each.
    """

    name = "mlg_buffer.procedure"
    symbol = prop_def(Text)
    roles = opt_prop_def(Texts)
    names = opt_prop_def(Texts)
    writes = opt_prop_def(Texts)
    structure = opt_prop_def(Text)
    frame = opt_prop_def(Ints)
    peak = opt_prop_def(Ints)
    body = region_def("single_block")
    traits = traits_def(IsolatedFromAbove(), NoTerminator())

    def __init__(self, block: Block, **properties: Any) -> None:
        self.define(blocks=[block], **properties)

    def verify_(self) -> None:
        arguments = self.block.args
        self.require(all(isinstance(x.type, BufferType) for x in arguments), "its arguments must be buffers")
        if self.roles or self.names:
            counts = [len(each.data) if each else None for each in (self.roles, self.names)]
            self.require(counts == [len(arguments)] * 2, "give each argument a role and a name")
        for sizes in (self.frame, self.peak):
            self.require(not sizes or len(sizes.data) == 2, "give one size for the CPU and one for the GPU")


@irdl_op_definition
class CheckOp(Op):
    """Declares a way to fail. A kernel reports it by its position among the module's checks, from 1."""

    name = "mlg_buffer.check"
    message = prop_def(Text)

    def __init__(self, message: Text) -> None:
        self.define(message=message)


@irdl_op_definition
class TemporaryOp(Op):
    """A buffer in the arena. Preallocation gives it an offset in the frame, and the steps when it is live.

    1. `offset` is not negative, and `live` is a first and a last step.
    """

    name = "mlg_buffer.temporary"
    offset = opt_prop_def(Int)
    live = opt_prop_def(Ints)
    result = result_def(BufferType)
    traits = traits_def(MemoryAllocEffect())

    def __init__(self, type_: BufferType) -> None:
        self.define([], [type_])

    def verify_(self) -> None:
        self.require(not self.offset or self.offset.data >= 0, "the offset cannot be negative")
        self.require(not self.live or len(self.live.data) == 2, "'live' is a first and a last step")


@irdl_op_definition
class DataOp(Op):
    """A read-only buffer of known numbers.

    1. `elements` fills the buffer exactly.
    """

    name = "mlg_buffer.data"
    elements = prop_def(Elements)
    result = result_def(BufferType)
    traits = traits_def(Pure())

    def __init__(self, elements: Elements, device: str | None) -> None:
        self.define([], [BufferType.of(elements.dtype, (elements.array.size,), device)], elements=elements)

    def verify_(self) -> None:
        given, type_ = (self.elements.dtype, self.elements.array.size), self.value.type
        self.require(given == (type_.dtype, type_.size), "the elements must fill the buffer")


@irdl_op_definition
class FailureOp(Op):
    """A device's failure record: the number of the check that failed, or 0, and the offending value."""

    name = "mlg_buffer.failure"
    result = result_def(BufferType)
    traits = traits_def(Pure())

    def __init__(self, device: str) -> None:
        self.define([], [BufferType.of("i64", (2,), device)])


@irdl_op_definition
class LaunchOp(Op):
    """Runs a kernel. Buffers that it writes are distinct from all its others.

    If the kernel holds a loop, `weights` estimates the millionths of its work for each line in the location.

    1. The kernel is declared earlier, and takes buffers of these types, sizes and devices.
    """

    name = "mlg_buffer.launch"
    buffers = var_operand_def(BufferType)
    kernel = prop_def(Text)
    weights = opt_prop_def(Ints)
    traits = traits_def(MemoryReadEffect(), MemoryWriteEffect())

    def __init__(self, kernel: str, buffers: Sequence[Buffer]) -> None:
        self.define(buffers, kernel=Text(kernel))


@irdl_op_definition
class CopyOp(Op):
    """Copies a whole buffer, on one device or between two."""

    name = "mlg_buffer.copy"
    source = operand_of(BufferType)
    target = operand_of(BufferType)
    why = prop_def(Text)
    traits = traits_def(MemoryReadEffect(), MemoryWriteEffect())

    def __init__(self, source: Buffer, target: Buffer, why: str) -> None:
        self.define([source, target], why=Text(why))

    def verify_(self) -> None:
        self.require(self.source.type.bytes == self.target.type.bytes, "the buffers must be of one size")


@irdl_op_definition
class InvokeOp(Op):
    """Runs a procedure, whose frame starts at `frame` in the caller's: on the CPU, and on the GPU.

    1. The procedure is declared earlier, and takes buffers of these types, sizes and devices.
    """

    name = "mlg_buffer.invoke"
    buffers = var_operand_def(BufferType)
    callee = prop_def(Text)
    frame = opt_prop_def(Ints)
    traits = traits_def(MemoryReadEffect(), MemoryWriteEffect())

    def __init__(self, callee: str, buffers: Sequence[Buffer]) -> None:
        self.define(buffers, callee=Text(callee))


@irdl_op_definition
class RepeatOp(Op):
    """Runs its steps a fixed number of `times`, or as often as a buffer says when the loop starts."""

    name = "mlg_buffer.repeat"
    count = opt_operand_def(BufferType)
    times = opt_prop_def(Int)
    body = region_def("single_block")
    traits = traits_def(NoTerminator(), MemoryReadEffect(), MemoryWriteEffect())

    def __init__(self, times: int | Buffer, block: Block) -> None:
        if isinstance(times, int):
            self.define(blocks=[block], times=Int(times))
        else:
            self.define([times], blocks=[block])

    def verify_(self) -> None:
        self.require(bool(self.inputs) != bool(self.times), "give either a buffer or a number of times")


@irdl_op_definition
class RepeatWhileOp(Op):
    """Runs its steps for as long as any element of a buffer is true.

    Several are a flag for each row, as in `mlg_tensor.while`. A row whose flag is false must not change.
    """

    name = "mlg_buffer.while"
    condition = operand_of(BufferType)
    body = region_def("single_block")
    traits = traits_def(NoTerminator(), MemoryReadEffect(), MemoryWriteEffect())

    def __init__(self, condition: Buffer, block: Block) -> None:
        self.define([condition], blocks=[block])


@irdl_op_definition
class BranchOp(Op):
    """Runs one of two sequences of steps."""

    name = "mlg_buffer.if"
    condition = operand_of(BufferType)
    then = region_def("single_block")
    otherwise = region_def("single_block")
    traits = traits_def(NoTerminator(), MemoryReadEffect(), MemoryWriteEffect())

    def __init__(self, condition: Buffer, then: Block, otherwise: Block) -> None:
        self.define([condition], blocks=[then, otherwise])


@irdl_op_definition
class SaveOp(Op):
    """Keeps what the next steps overwrite in a state, so that a call that fails can put it back.

    Its block fills a record of the log, which it takes as two buffers: where each of some equally long rows
    starts, and the rows. If the block takes none, or the log is full, the whole state is copied to a place
    outside the arena. From then on it does nothing, as it does for a buffer that the `commit` does not name.

    1. The block takes nothing, or `i64` starts and as many rows of the buffer's type, on the buffer's device.
    """

    name = "mlg_buffer.save"
    state = operand_of(BufferType)
    body = region_def("single_block")
    traits = traits_def(NoTerminator(), MemoryReadEffect(), MemoryWriteEffect())

    def __init__(self, state: Buffer, block: Block) -> None:
        self.define([state], blocks=[block])

    def verify_(self) -> None:
        state, record = self.state.type, [each.type for each in arguments_of(self.block)]
        if record:
            kinds = [(each.dtype, each.device) for each in record]
            self.require(
                kinds == [("i64", state.device), (state.dtype, state.device)]
                and 0 < record[0].size <= record[1].size
                and record[1].size % record[0].size == 0,
                "its block must take the starts of some rows, and the rows",
            )


@irdl_op_definition
class CommitOp(Op):
    """Ends the steps that may fail or be interrupted. They write no states but these, and `save` them first.

    `log` is the room for the saved rows, in bytes: on the CPU, and on the GPU.

    1. It stands directly in the entry, whose arguments its operands are.
    2. `log` holds two numbers, neither negative.
    """

    name = "mlg_buffer.commit"
    states = var_operand_def(BufferType)
    log = prop_def(Ints)
    traits = traits_def(MemoryReadEffect(), MemoryWriteEffect())

    def __init__(self, states: Sequence[Buffer] = ()) -> None:
        self.define(states, log=Ints((0, 0)))

    def verify_(self) -> None:
        entry = self.parent_op()
        self.require(isinstance(entry, ProcedureOp) and entry.roles, "it must stand directly in the entry")
        self.require(
            all(each.owner is self.parent for each in self.inputs), "it must name the entry's states"
        )
        sizes = self.log.data
        self.require(len(sizes) == 2 and min(sizes) >= 0, "give one size for the CPU and one for the GPU")


# fmt: off
BUFFER = Dialect(
    "mlg_buffer",
    [
        ProcedureOp, CheckOp, TemporaryOp, DataOp, FailureOp, LaunchOp, CopyOp, InvokeOp, RepeatOp,
        RepeatWhileOp, BranchOp, SaveOp, CommitOp,
    ],
    [BufferType],
)
# fmt: on
