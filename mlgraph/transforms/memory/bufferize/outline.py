"""Makes a kernel that stands alone, and the list of buffers to launch it on."""

from __future__ import annotations

import json
from collections.abc import Sequence

from xdsl.ir import Block

from mlgraph.core.elements import item_size
from mlgraph.core.symbols import LINK_PRAGMA
from mlgraph.dialects.attributes import Int, Ints, Text
from mlgraph.dialects.base import Op, arguments_of, nested_ops
from mlgraph.dialects.kernel import (
    ConvolveOp,
    FusedOp,
    KernelOp,
    ProductOp,
    ReductionOp,
    ScheduledOp,
    StoreOp,
)
from mlgraph.dialects.tensor import CustomOp
from mlgraph.dialects.types import Buffer
from mlgraph.transforms.base import take_block
from mlgraph.transforms.kernel.accesses import accesses
from mlgraph.transforms.kernel.costs import operations_in, points_in, steps_of
from mlgraph.transforms.kernel.scheduled import Grid, Source, Tasks, kernel_from_text


def outline_fused(
    op: FusedOp, inputs: Sequence[Buffer | None], outputs: Sequence[Buffer]
) -> tuple[KernelOp, list[Buffer]]:
    """The kernel takes each buffer once, so that its compiler may assume that none overlap."""
    device, points = _device_of(op), points_in(op.domain)
    block = take_block(op)
    parameters: dict[Buffer, Buffer] = {}
    for argument, buffer in list(zip(arguments_of(block), [*inputs, *outputs])):
        if buffer is None or parameters.setdefault(buffer, argument) is not argument:
            if buffer is not None:
                argument.replace_all_uses_with(parameters[buffer])
            block.erase_arg(argument)
    buffers = list(parameters)
    kernel = KernelOp(
        block,
        symbol=Text(_kind_of(block)),
        device=Text(device),
        written=Ints(tuple(sorted(buffers.index(each) for each in outputs))),
        traffic=Int(_traffic(block, points)),
        operations=Int(points * operations_in(block)),
        work_varies=Int(1) if any(isinstance(x, ReductionOp) and x.inputs for x in block.ops) else None,
    )
    return kernel, buffers


def outline_scheduled(op: ScheduledOp | CustomOp) -> KernelOp:
    """The kernel takes a buffer for each operand and each result."""
    device, written = _device_of(op), Ints(tuple(range(len(op.inputs), len(op.inputs) + len(op.results))))
    if isinstance(op, CustomOp):
        op = _scheduled(op, device)
    return KernelOp(take_block(op), device=Text(device), written=written, **op.properties)


def _scheduled(op: CustomOp, device: str) -> ScheduledOp:
    body = op.cuda if device == "gpu" else op.c
    assert body is not None
    file, line, text = body.data
    if op.link and device != "gpu":  # the toolchain reads this line
        directive = f"#line {line} {json.dumps(file, ensure_ascii=False)}"
        text = f"{LINK_PRAGMA}{json.dumps(op.link.data)}\n{directive}\n{text}"
    source = Source(text, op.names.data, op.definitions.data, file, int(line))
    launch: Tasks | Grid = Tasks(op.tasks.data if op.tasks else 1)
    if device == "gpu" and op.launch:
        launch = Grid(op.launch.data[:3], op.launch.data[3:])
    # The prefix keeps it clear of the C library's names.
    name = "custom_" + "".join(char if char.isascii() else "u" for char in op.symbol.data)
    schedule = op.schedule.data if op.schedule else "custom"
    kernel = kernel_from_text(name, schedule, op.inputs, [each.type for each in op.outputs], source, launch)
    kernel.operands = ()  # it never enters the module, so it must not count as a use
    if not op.schedule:
        kernel.properties["custom_name"] = op.symbol
    return kernel


def _device_of(op: Op) -> str:
    return next((each.type.device for each in (*op.outputs, *op.inputs)), None) or "cpu"


def _kind_of(block: Block) -> str:
    for op in nested_ops(block):
        if isinstance(op, ProductOp):
            return "product"
        if isinstance(op, ConvolveOp):
            return "convolution"
        if isinstance(op, ReductionOp):
            return op.order.data if op.order else "sparse" if op.inputs else "reduce"
    return "map"


def _traffic(block: Block, points: int) -> int:
    """The bytes that must move: each buffer is read once and written once at most."""
    touched: dict[tuple[Buffer, bool], int] = {}
    for op in accesses(block):
        count, parent = points, op.parent_op()
        while parent is not None:
            count *= steps_of(parent) if isinstance(parent, ReductionOp | ProductOp) else 1
            if isinstance(parent, ProductOp):  # a left operand serves every column, and a right one every row
                count //= arguments_of(block)[-1 if parent.left.is_ancestor(op) else -2].type.size
            if isinstance(parent, ConvolveOp):  # it reads each element that its index can reach
                count = points_in(op.inputs[op.LEADING :])
            parent = parent.parent_op()
        key, size = (op.buffer, isinstance(op, StoreOp)), op.buffer.type.size
        total = touched.get(key, 0) + count
        touched[key] = total if size < 0 else min(total, size)
    return sum(count * item_size(buffer.type.dtype) for (buffer, _), count in touched.items())
