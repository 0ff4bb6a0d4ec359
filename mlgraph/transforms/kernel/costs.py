"""Estimates of the work in a kernel."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from xdsl.ir import Block

from mlgraph.dialects.base import arguments_of, ops_of
from mlgraph.dialects.elementwise import FUNCTIONS
from mlgraph.dialects.index import Variable
from mlgraph.dialects.kernel import (
    ApplyOp,
    ConvolveOp,
    LoadOp,
    LoopOp,
    ProductOp,
    ReductionOp,
    StoreOp,
    work_in,
)

_Looping = ReductionOp | ProductOp | LoopOp


def steps_of(op: _Looping) -> int:
    """For a loop over part of a sparse row, an estimate."""
    if isinstance(op, ReductionOp) and op.expected:
        return op.expected.data
    return int(arguments_of(op.block)[0].type.size)


def work_of(block: Block) -> int:
    """An estimate of the work at one point, in cheap operations."""
    total = 0
    for op in ops_of(block):
        if isinstance(op, ReductionOp):
            total += steps_of(op) * (work_of(op.block) + max(1, len(work_in(op.combiner))))
        elif isinstance(op, _Looping):
            total += steps_of(op) * (1 + sum(map(work_of, op.blocks)))
        elif isinstance(op, ConvolveOp):
            total += op.geometry.depth
        elif isinstance(op, ApplyOp):
            total += FUNCTIONS[op.fn.data].cost
        else:
            total += sum(map(work_of, op.blocks)) + 2 * isinstance(op, LoadOp | StoreOp)
    return total


def operations_in(block: Block, weighted: bool = False) -> int:
    """The arithmetic at one point, counting each function as one, or `weighted` by its cost."""
    total = 0
    for op in ops_of(block):
        if isinstance(op, ProductOp):
            total += 2 * steps_of(op)
        elif isinstance(op, ConvolveOp):
            total += 2 * op.geometry.depth
        elif isinstance(op, ApplyOp):
            total += FUNCTIONS[op.fn.data].cost if weighted else 1
        else:
            inner = sum(operations_in(each, weighted) for each in op.blocks)
            total += inner * steps_of(op) if isinstance(op, _Looping) else inner
    return total


def points_in(domain: Sequence[Variable]) -> int:
    return prod(each.type.size for each in domain)
