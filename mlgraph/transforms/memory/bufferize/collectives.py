"""Collectives as library calls. On a CPU one only starts, and a later step waits for it.

A GPU needs no such step, since its streams follow the buffers that each launch touches.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from xdsl.ir import Block

from mlgraph.core.collectives import LIBRARY, WAIT
from mlgraph.core.errors import CompileError
from mlgraph.dialects.attributes import Int, Ints, Text
from mlgraph.dialects.base import arguments_of
from mlgraph.dialects.kernel import KernelOp, LibraryCallOp
from mlgraph.dialects.locations import place_of
from mlgraph.dialects.tensor import CollectiveOp
from mlgraph.dialects.types import Buffer


def starter(op: CollectiveOp, buffers: Sequence[Buffer]) -> KernelOp:
    """`buffers` are the source and the target, or one that is both."""
    if not (op.tag and op.tensors):
        raise CompileError(
            "this collective is in no bucket", place_of(op), "run mlg-bucket-collectives first"
        )
    sizes = op.inputs[0].type, op.value.type
    arguments = {
        "count": min(each.size for each in sizes),
        "ranks": op.ranks.data,
        "tensors": op.tensors.data,
        "tag": op.tag.data,
    }
    return _kernel(op.kind.data, buffers, arguments, max(each.bytes for each in sizes))


def waiter(buffers: Sequence[Buffer]) -> KernelOp:
    return _kernel(WAIT, buffers, {}, 0)


def _kernel(function: str, buffers: Sequence[Buffer], arguments: Mapping[str, int], traffic: int) -> KernelOp:
    block = Block(arg_types=[each.type for each in buffers])
    block.add_op(LibraryCallOp(arguments_of(block), LIBRARY, function, arguments))
    return KernelOp(
        block,
        symbol=Text(function),
        device=Text(buffers[0].type.placement),
        schedule=Text(LIBRARY),
        written=Ints((len(buffers) - 1,)),
        traffic=Int(traffic),
        operations=Int(0),
    )
