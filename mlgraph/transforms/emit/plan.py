"""The plan, from the lowered module."""

from __future__ import annotations

import json
from itertools import takewhile
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block

from mlgraph.core import plan
from mlgraph.core.elements import complex_of
from mlgraph.core.signature import Dense
from mlgraph.dialects.attributes import Text
from mlgraph.dialects.base import Op, arguments_of, nested_ops, ops_of, position_of
from mlgraph.dialects.buffer import (
    BranchOp,
    CheckOp,
    CommitOp,
    CopyOp,
    DataOp,
    FailureOp,
    InvokeOp,
    LaunchOp,
    ProcedureOp,
    RepeatOp,
    RepeatWhileOp,
    SaveOp,
    TemporaryOp,
)
from mlgraph.dialects.kernel import KernelOp, LibraryCallOp
from mlgraph.dialects.locations import origins_of, place_of
from mlgraph.dialects.module import members
from mlgraph.dialects.tensor import StateOp
from mlgraph.dialects.tensor.complex import is_complex_binding
from mlgraph.dialects.types import DEVICES, Buffer
from mlgraph.transforms.emit.c import c_source
from mlgraph.transforms.emit.cuda import cuda_source


def plan_of(module: ModuleOp) -> plan.Plan:
    kernels, procedures = members(module, KernelOp), members(module, ProcedureOp)
    writer = _StepWriter(kernels, procedures)
    entry: Any = procedures[-1]
    c_prelude, c_kernels = c_source([x for x in kernels if x.device.data == "cpu" and not _library_call(x)])
    cuda_prelude, cuda_kernels = cuda_source([each for each in kernels if each.device.data == "gpu"])
    functions = tuple(map(writer.function, procedures))
    undo = _undo(entry)
    return plan.Plan(
        functions=functions,
        bindings=tuple(
            _binding(module, *each) for each in zip(entry.roles.data, entry.names.data, entry.block.args)
        ),
        structure=json.loads(entry.structure.data),
        states=tuple(state.declaration for state in members(module, StateOp)),
        written_states=entry.writes.data if entry.writes else (),
        kernels=tuple(map(_kernel, kernels)),
        constants=tuple(writer.constants),
        checks=tuple(plan.Check(check.message.data, place_of(check)) for check in members(module, CheckOp)),
        undo=undo,
        arena_bytes={device: log.at + log.size for device, log in undo.logs.items()},
        live_peak_bytes={x: peak + undo.logs[x].size for x, peak in zip(DEVICES, entry.peak.data)},
        c_prelude=c_prelude,
        c_kernels=c_kernels,
        cuda_prelude=cuda_prelude,
        cuda_kernels=cuda_kernels,
    )


def _binding(module: ModuleOp, role: Any, name: str, buffer: Buffer) -> plan.Binding:
    """Pairs that were complex numbers are so again for the caller. The bytes are the same."""
    dtype, shape = buffer.type.dtype, buffer.type.shape
    if is_complex_binding(module, role, name):
        dtype, shape = complex_of(dtype), shape[:-1]
    return plan.Binding(role, name, Dense(dtype, shape), buffer.type.placement)


def _undo(entry: Any) -> plan.Undo:
    """The log lies above the entry's frame. A graph that writes no state has no commit."""
    ops = ops_of(entry.block)
    commit = next((op for op in ops if isinstance(op, CommitOp)), CommitOp())
    return plan.Undo(
        sum(map(_is_step, takewhile(lambda op: op is not commit, ops))),
        tuple(position_of(each) for each in commit.inputs),
        {
            device: plan.Buffer("arena", frame, device, "u8", size)
            for device, frame, size in zip(DEVICES, entry.frame.data, commit.log.data)
        },
    )


def _is_step(op: Op) -> bool:
    return not (op.results or isinstance(op, CommitOp))


def _record(block: Block) -> plan.Record:
    starts, rows = arguments_of(block)
    return plan.record_layout(starts.type.size, rows.type.bytes)


def _kernel(op: KernelOp) -> plan.Kernel:
    assert op.schedule is not None
    grid = op.grid.data if op.grid else tuple(each.type.size for each in op.domain)
    threads = op.threads.data if op.threads else ()
    return plan.Kernel(
        op.symbol.data,
        op.device.data,
        op.schedule.data,
        grid,
        threads,
        op.written.data,
        op.traffic.data,
        op.operations.data,
        bool(op.work_varies),
        op.custom_name.data if op.custom_name else None,
        _library_call(op),
        op.holds == Text("chunk"),
    )


def _library_call(kernel: KernelOp) -> plan.LibraryCall | None:
    op = kernel.block.first_op
    if not isinstance(op, LibraryCallOp):
        return None
    return plan.LibraryCall(op.library.data, op.function.data, op.arguments)


class _StepWriter:
    def __init__(self, kernels: list[KernelOp], procedures: list[ProcedureOp]) -> None:
        self.constants: dict[bytes, int] = {}
        self._kernels = {each.symbol.data: number for number, each in enumerate(kernels)}
        self._functions = {each.symbol.data: number for number, each in enumerate(procedures)}

    def function(self, procedure: ProcedureOp) -> plan.Function:
        temporaries = tuple(
            plan.Temporary(self._buffer(op.value), op.live.data[0], op.live.data[1], origins_of(op.location))
            for op in nested_ops(procedure.block)
            if isinstance(op, TemporaryOp) and op.live
        )
        return plan.Function(procedure.symbol.data, self._steps(procedure.block), temporaries)

    def _buffer(self, value: Buffer) -> plan.Buffer:
        op: Any = value.owner
        facts = value.type.placement, value.type.dtype, value.type.bytes
        if isinstance(op, TemporaryOp):
            assert op.offset is not None
            return plan.Buffer("arena", op.offset.data, *facts)
        if isinstance(op, DataOp):
            return plan.Buffer(
                "constant", self.constants.setdefault(op.elements.data[1], len(self.constants)), *facts
            )
        if isinstance(op, FailureOp):
            return plan.Buffer("failure", 0, *facts)
        if isinstance(op.parent_op(), SaveOp):
            return plan.Buffer("record", 0 if value is op.args[0] else _record(op).rows_at, *facts)
        return plan.Buffer("parameter", position_of(value), *facts)

    def _steps(self, block: Block) -> tuple[plan.Step, ...]:
        return tuple(self._step(op) for op in ops_of(block) if _is_step(op))

    def _step(self, op: Op) -> plan.Step:
        buffers, origins = tuple(map(self._buffer, op.inputs)), origins_of(op.location)
        if isinstance(op, LaunchOp):
            return plan.Launch(
                self._kernels[op.kernel.data], buffers, origins, op.weights.data if op.weights else ()
            )
        if isinstance(op, CopyOp):
            return plan.Copy(buffers[0], buffers[1], op.why.data, origins)
        if isinstance(op, InvokeOp):
            assert op.frame is not None
            return plan.Call(
                self._functions[op.callee.data], buffers, dict(zip(DEVICES, op.frame.data)), origins
            )
        if isinstance(op, RepeatOp):
            return plan.Repeat(op.times.data if op.times else buffers[0], self._steps(op.block), origins)
        if isinstance(op, RepeatWhileOp):
            return plan.While(buffers[0], self._steps(op.block), origins)
        if isinstance(op, SaveOp):
            record = _record(op.block) if op.block.args else None
            return plan.Save(buffers[0], record, self._steps(op.block), origins)
        assert isinstance(op, BranchOp)
        return plan.Branch(buffers[0], self._steps(op.blocks[0]), self._steps(op.blocks[1]), origins)
