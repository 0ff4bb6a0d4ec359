"""Joins a kernel of straight scalar code to one that reads, at each point, only what that point stored.

Fusion sees no kernel's inside. Without this, the factors of each small matrix would go through memory on
their way to the solve that uses them.
"""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.ir import Block

from mlgraph.dialects.base import Op, arguments_of, erase, ops_of
from mlgraph.dialects.index import Index
from mlgraph.dialects.kernel import ApplyOp, FusedOp, LiteralOp, LoadOp, StoreOp
from mlgraph.dialects.locations import fuse_locations, split_location
from mlgraph.dialects.types import BufferType, Scalar, Value
from mlgraph.transforms.base import insert_like
from mlgraph.transforms.kernel.builder import KernelBuilder, remove_unused

MOST_OPS = 2000  # so that a long chain of solves stays in kernels that can be shared


def join_kernels(ops: Sequence[Op]) -> None:
    """The ops are in the order of the program."""
    places: dict[object, int] = {}
    for block in {op.parent for op in ops if isinstance(op, FusedOp) and op.parent}:
        places |= {op: number for number, op in enumerate(block.ops)}
    straight: set[FusedOp] = set()
    for second in ops:
        if not isinstance(second, FusedOp) or not _is_straight(second):
            continue
        for first in [each.owner for each in second.inputs]:
            if isinstance(first, FusedOp) and first in straight and _can_join(first, second, places):
                straight.remove(first)
                place, second = places[second], _joined(first, second)
                places[second] = place
        straight.add(second)


def _is_straight(kernel: FusedOp) -> bool:
    read = kernel.buffers[: len(kernel.inputs)]
    return len(kernel.domain) == 1 and max(kernel.tied.data, default=-1) < 0 and all(
        isinstance(op, LiteralOp | ApplyOp)
        or (isinstance(op, LoadOp) and op.buffer in read)
        or (isinstance(op, StoreOp) and not op.combine)
        for op in kernel.block.ops
    )  # fmt: skip


def _accesses(kernel: FusedOp, kind: type[LoadOp | StoreOp], point: Index) -> set[tuple[Value, Index]]:
    tensors = dict(zip(kernel.buffers, (*kernel.inputs, *kernel.outputs)))
    at = {kernel.domain[0]: point}
    return {(tensors[op.buffer], op.index.substitute(at)) for op in kernel.block.ops if isinstance(op, kind)}


def _can_join(first: FusedOp, second: FusedOp, places: dict[object, int]) -> bool:
    """They join where the second stands, so nothing before that may need the first."""
    block, point = second.parent, Index.of(first.domain[0])
    if block is None or first.parent is not block or first.domain[0].type != second.domain[0].type:
        return False
    users = (block.find_ancestor_op_in_block(use.operation) for each in first.outputs for use in each.uses)
    handed = {each for each in _accesses(second, LoadOp, point) if each[0].owner is first}
    return (
        all(places[user] >= places[second] for user in users)
        and handed <= _accesses(first, StoreOp, point)
        and len(first.block.ops) + len(second.block.ops) <= MOST_OPS
    )


def _joined(first: FusedOp, second: FusedOp) -> FusedOp:
    sources = [each for each in dict.fromkeys(first.inputs + second.inputs) if each.owner is not first]
    results = [
        each
        for each in first.outputs + second.outputs
        if any(use.operation is not second for use in each.uses)
    ]
    types = [BufferType.holding(each.type) for each in sources + results]
    builder = KernelBuilder(Block(arg_types=[*types, first.domain[0].type]))
    *arguments, point = arguments_of(builder.block)
    buffers = dict(zip(sources + results, arguments))
    stored: dict[tuple[Value, Index], Scalar] = {}
    for kernel in first, second:
        tensors = dict(zip(kernel.buffers, kernel.inputs + kernel.outputs))
        builder.values |= {old: buffers[tensor] for old, tensor in tensors.items() if tensor in buffers}
        builder.bind(kernel.domain[0], point)
        for op in ops_of(kernel.block):
            if isinstance(op, LoadOp | StoreOp):
                element = tensors[op.buffer], op.index.substitute(builder.indices)
                if isinstance(op, StoreOp):
                    stored[element] = builder.values[op.inputs[0]]
                elif element in stored:
                    builder.bind(op.value, stored[element])
                    continue
                if element[0] not in buffers:
                    continue
            builder.copy(op)
    remove_unused(builder.block)
    joined = FusedOp(sources, [each.type for each in results], [-1] * len(results), builder.block)
    insert_like(joined, second)
    joined.location = fuse_locations(split_location(first.location) + split_location(second.location))
    erase(second)
    for old, new in zip(results, joined.outputs):
        old.replace_all_uses_with(new)
    erase(first)
    return joined
